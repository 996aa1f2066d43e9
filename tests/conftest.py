"""Skips the tests marked `gpu` where there is no device."""

import functools
import os

import pytest

import warpmark as wm


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--require-gpu", action="store_true", help="fail the GPU tests without a device, not skip them")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("numprocesses", default=None):
        # Workers inherit this. Each would otherwise start a BLAS thread for every core, and they would all crawl.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and (reason := _why_no_device()):
        if item.config.getoption("--require-gpu"):
            pytest.fail(f"--require-gpu was given: {reason}", pytrace=False)
        pytest.skip(reason)


@functools.cache
def _why_no_device() -> str | None:
    try:
        wm.require_device()
    except wm.NoDeviceError as error:
        return str(error)
    return None
