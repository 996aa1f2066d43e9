"""Tuning changes no bit, and its cache can cost time but never a result. Each call here is a new process's first."""

import hashlib
import os
from itertools import product

import cupy as cp
import numpy as np
import pytest

import warpmark as wm
from tests.gpu.matmul.products import assert_right, fused, multiply, operands, transposed
from tests.gpu.processes import in_fork, in_new_process
from tests.gpu.single_arrays import assert_same_bits, on_device
from warpmark.product import planning
from warpmark.product.schedule import Tiles
from warpmark.runtime.device import forget_gpus, open_device

pytestmark = pytest.mark.gpu

SIZES = 1000, 1032, 1016
LARGEST_CHOICE_BYTES = 2048  # any compiled kernel is larger


def digest_of(result):
    return hashlib.sha256(result.tobytes()).hexdigest()


def digest(dtype):
    return digest_of(multiply(*operands(dtype, SIZES)))


def digest_of_bfloat16():
    return digest("bfloat16")


def digest_from_a_fork():
    return in_fork(digest_of_bfloat16)


def digest_from_a_graph():
    with cp.cuda.Stream(non_blocking=True) as stream:
        a, b = map(on_device, operands("bfloat16", SIZES))
        stream.begin_capture()
        result = wm.matmul(a, b)
        graph = stream.end_capture()
        graph.launch()
        return digest_of(result.get())


def tuned(cache, function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("WARPMARK_AUTOTUNE")
        patch.setenv("WARPMARK_CACHE_DIR", os.fspath(cache))
        return in_new_process(function, *arguments)


def stored_choices(cache):
    return [path for path in cache.rglob("*") if path.is_file() and 0 < path.stat().st_size <= LARGEST_CHOICE_BYTES]


@pytest.mark.usefixtures("instruction_path")
def test_a_tuned_process_gives_the_bits_of_the_heuristic(tmp_path):
    assert tuned(tmp_path, digest, "float32") == digest("float32")


@pytest.mark.usefixtures("instruction_path")
@pytest.mark.parametrize("layout", [np.asarray, transposed])
def test_every_tile_shape_gives_the_same_bits(layout, monkeypatch):
    if not open_device(0).gpu.is_hopper:
        pytest.skip("only Hopper has clusters and tiles this wide")
    a, b = operands("bfloat16", (504, 712, 584))
    results = []
    for shape in [(64, 64), *product([128], [128, 192, 256])]:
        for cluster_blocks in (1, 2)[: 1 + (shape[1] % 128 == 0)]:
            tiles = Tiles(*shape, 1024, cluster_blocks)
            monkeypatch.setattr(planning, "choose_schedules", lambda *_, tiles=tiles: [tiles])
            forget_gpus()
            results.append(multiply(a, layout(b), fused("bfloat16", 584)))
    forget_gpus()
    assert_right(results[0], a, b, fused("bfloat16", 584))
    for result in results:
        assert_same_bits(result, results[0])


def test_a_damaged_choice_is_tuned_again(tmp_path):
    expected = digest_of_bfloat16()
    assert tuned(tmp_path, digest_of_bfloat16) == expected
    choices = stored_choices(tmp_path)
    assert choices
    damaged = [path.read_bytes()[: path.stat().st_size // 2] + b"\xff" for path in choices]
    for path, content in zip(choices, damaged, strict=True):
        path.write_bytes(content)
    assert tuned(tmp_path, digest_of_bfloat16) == expected
    assert [path.read_bytes() for path in choices] != damaged


def test_a_fork_tunes_with_no_usable_cache(tmp_path):
    (tmp_path / "file").touch()  # unlike a missing permission, this stops root too
    assert tuned(tmp_path / "file" / "cache", digest_from_a_fork) == digest_of_bfloat16()


def test_a_first_call_under_capture_is_not_tuned(tmp_path):
    assert tuned(tmp_path, digest_from_a_graph) == digest_of_bfloat16()
    assert not stored_choices(tmp_path)
