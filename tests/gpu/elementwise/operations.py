"""The elementwise operations from host arrays to host arrays, and what they must give."""

import cupy as cp
import numpy as np
import pytest

import warpmark as wm
from tests.formulas import ACTIVATIONS
from tests.gpu.single_arrays import assert_accurate, on_device

FORMULAS = ACTIVATIONS | {"add": np.add, "multiply": np.multiply}
ROUNDED_ONCE = ("relu", "add", "multiply")

each_operation = pytest.mark.parametrize("name", FORMULAS)


def operand_count(name: str) -> int:
    return 1 if name in ACTIVATIONS else 2


def apply(name: str, *operands: np.ndarray) -> np.ndarray:
    result = getattr(wm, name)(*map(on_device, operands))
    assert (type(result), result.dtype) == (cp.ndarray, operands[0].dtype)
    return result.get()


def exact(name: str, *operands: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.asarray(FORMULAS[name](*(operand.astype(np.float64) for operand in operands)))


def assert_right(name: str, result: np.ndarray, *operands: np.ndarray) -> None:
    expected = exact(name, *operands)
    if name in ROUNDED_ONCE:
        with np.errstate(all="ignore"):
            rounded = expected.astype(result.dtype).astype(np.float64)
            np.testing.assert_array_equal(result.astype(np.float64), rounded, strict=True)
    else:
        assert_accurate(result, expected)


def check(name: str, *operands: np.ndarray) -> None:
    assert_right(name, apply(name, *operands), *operands)
