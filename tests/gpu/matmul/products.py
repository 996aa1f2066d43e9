"""`wm.matmul` from host arrays to host arrays, and its references."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import cupy as cp
import numpy as np

import warpmark as wm
from tests.formulas import ACTIVATIONS
from tests.gpu.layouts import Layout, fenced
from tests.gpu.single_arrays import assert_accurate, normal, on_device, through_buffer

# Ragged against every tile, yet with aligned rows. Most tests take these sizes, so that they share kernel variants.
BATCH, ROWS, DEPTH, COLUMNS = 3, 200, 328, 264
RESULT_SHAPE = BATCH, ROWS, COLUMNS

Epilogue = Sequence[str | np.ndarray]


def operands(
    dtype: str = "float32",
    sizes: tuple[int, int, int] = (ROWS, DEPTH, COLUMNS),
    batches: tuple[tuple[int, ...], tuple[int, ...]] = ((BATCH,), (BATCH,)),
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """Normal values whose product has unit variance."""
    rows, depth, columns = sizes
    scale = max(depth, 1) ** -0.25
    a = normal((*batches[0], rows, depth), dtype, 2 * seed, scale)
    return a, normal((*batches[1], depth, columns), dtype, 2 * seed + 1, scale)


def fused(dtype: str, columns: int = COLUMNS) -> Epilogue:
    return ["relu", normal((columns,), dtype), "gelu"]


def transposed(array: np.ndarray) -> np.ndarray:
    return fenced(array.mT).mT


def multiply(a: np.ndarray, b: np.ndarray, epilogue: Epilogue = (), **options: Any) -> np.ndarray:
    result = _call(a, b, epilogue, **options)
    assert (type(result), result.dtype) == (cp.ndarray, a.dtype)
    return result.get()


def exact(a: np.ndarray, b: np.ndarray, epilogue: Epilogue = ()) -> np.ndarray:
    with np.errstate(all="ignore"):
        return _finished(a.astype(np.float64) @ b.astype(np.float64), epilogue, np.float64)


def cublas(a: np.ndarray, b: np.ndarray, epilogue: Epilogue = ()) -> np.ndarray:
    """The plain formula: cuBLAS's float32 product, with it and every step rounded to the input type."""
    product = cp.matmul(*(cp.asarray(np.ascontiguousarray(array, np.float32)) for array in (a, b))).get()
    with np.errstate(all="ignore"):
        return _finished(product.astype(a.dtype), epilogue, a.dtype)


def assert_right(result: np.ndarray, a: np.ndarray, b: np.ndarray, epilogue: Epilogue = ()) -> None:
    assert_accurate(result, exact(a, b, epilogue), lambda: cublas(a, b, epilogue))


def check(a: np.ndarray, b: np.ndarray, epilogue: Epilogue = ()) -> None:
    assert_right(multiply(a, b, epilogue), a, b, epilogue)


def check_inside_poison(a: np.ndarray, b: np.ndarray, epilogue: Epilogue = (), layout: Layout = fenced) -> None:
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    assert_right(through_buffer(partial(_call, a, b, epilogue), shape, a.dtype, layout), a, b, epilogue)


def _call(a: np.ndarray, b: np.ndarray, epilogue: Epilogue, **options: Any) -> cp.ndarray:
    return wm.matmul(on_device(a), on_device(b), epilogue=[on_device(step) for step in epilogue], **options)


def _finished(product: np.ndarray, epilogue: Epilogue, dtype: Any) -> np.ndarray:
    for step in epilogue:
        wide = product.astype(np.float64)
        product = (ACTIVATIONS[step](wide) if isinstance(step, str) else wide + step.astype(np.float64)).astype(dtype)
    return product
