"""Sizes, broadcasting, layouts and writing in place."""

from functools import partial

import cupy as cp
import numpy as np
import pytest

import warpmark as wm
from tests.gpu import layouts
from tests.gpu.calls import on_both_paths
from tests.gpu.elementwise.operations import assert_right, check, each_operation, operand_count
from tests.gpu.layouts import fenced
from tests.gpu.single_arrays import normal, on_device, through_buffer
from tests.gpu.transfers import Mirror, ending_with, far_end
from warpmark.runtime.launch import loaded_kernel_count

pytestmark = on_both_paths

each_width = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
SHAPE = 2, 3, 37, 72
MOST_VARIANTS = 6


def check_sum_inside_poison(x, y, layout=fenced):
    call = partial(wm.add, on_device(x), on_device(y))
    assert_right("add", through_buffer(call, np.broadcast_shapes(x.shape, y.shape), x.dtype, layout), x, y)


@each_width
@pytest.mark.usefixtures("unpooled_memory")
def test_ragged_ends_at_every_offset(dtype):
    for size in (1, 3, 4, 7, 9, 255, 257, 1023, 1025, 4095, 4097, 8191, 8193, 1_000_003):
        x, y = normal((size,), dtype), normal((size,), dtype, seed=1)
        check("add", x, y)
        for offsets in ((0, 0, 0), (1, 1, 1), (1, 2, 3), (0, 0, 5)):
            check_sum_inside_poison(fenced(x, offsets[0]), fenced(y, offsets[1]), partial(fenced, offset=offsets[2]))


@each_operation
def test_no_axes_and_no_elements(name):
    for shape in ((), (0,), (3, 0, 5)):
        check(name, *(normal(shape, seed=seed) for seed in range(operand_count(name))))


@each_width
def test_operands_broadcast_as_in_numpy(dtype):
    pairs = [
        ((), (5, 72)),
        ((5, 72), (72,)),
        ((5, 71), (71,)),
        ((5, 72), (5, 1)),
        ((301, 1), (1, 64)),
        ((301, 1), (301, 1)),
        ((4, 1, 8), (3, 1)),
        ((0, 1), (1, 8)),
        ((2, 1, 3, 1, 2, 1, 3, 1), (3, 1, 2, 1, 3, 1, 8)),
        ((2, 1) * 6, (1, 2) * 6),
    ]
    for shapes in pairs:
        x, y = (normal(shape, dtype, seed) for seed, shape in enumerate(shapes))
        check("add", x, y)
        check("add", y, x)


@each_width
def test_views_of_operands_and_results(dtype):
    x, y = normal(SHAPE, dtype), normal(SHAPE, dtype, seed=1)
    for layout in layouts.VIEWS:
        check_sum_inside_poison(layout(x), fenced(y))
        check_sum_inside_poison(fenced(x), fenced(y), layout)
        check_sum_inside_poison(layout(x), layout(y), layout)


@each_width
@pytest.mark.usefixtures("unpooled_memory")
def test_large_arrays_that_run_along_different_axes(dtype):
    x, y = (normal((2, 3, 301, 203), dtype, seed) for seed in range(2))
    check("add", x.mT.copy().mT, y)
    check_sum_inside_poison(fenced(x), fenced(y), layouts.transposed_rows)
    check_sum_inside_poison(layouts.transposed_rows(x), y[0, 0, 0])
    target = Mirror(fenced(x))
    wm.add(target.device, on_device(layouts.transposed_rows(y)), out=target.device)
    assert_right("add", target.read_inside_poison(), x, y)


def test_axes_in_any_order():
    random = np.random.default_rng(0)
    x, y = normal((2, 3, 4, 5, 3, 8)), normal((2, 3, 4, 5, 3, 8), seed=1)
    for _ in range(10):
        orders = [random.permutation(x.ndim) for _ in range(2)]
        views = (
            fenced(array.transpose(order)).transpose(np.argsort(order))
            for array, order in zip((x, y), orders, strict=True)
        )
        check_sum_inside_poison(*views)


def test_an_activation_of_a_broadcast_view():
    check("gelu", np.broadcast_to(normal((37, 1)), SHAPE))


@each_operation
def test_in_place(name):
    operands = [normal(SHAPE, seed=seed) for seed in range(operand_count(name))]
    for layout in (fenced, layouts.packed):
        for replaced in range(len(operands)):
            mirrors = [Mirror(layout(operand)) for operand in operands]
            getattr(wm, name)(*(mirror.device for mirror in mirrors), out=mirrors[replaced].device)
            assert_right(name, mirrors[replaced].read_inside_poison(), *operands)


def test_in_place_with_one_array_for_all_three_and_with_a_broadcast_row():
    x, row = normal(SHAPE), normal(SHAPE[-1:])
    array = on_device(x)
    wm.multiply(array, array, out=array)
    wm.add(array, on_device(row), out=array)
    np.testing.assert_array_equal(array.get(), x * x + row)


def test_a_hundred_sizes_need_few_kernels():
    before = loaded_kernel_count()
    for index in range(100):
        wm.add(*2 * [cp.zeros((1 + index % 7, index + round(100_000 ** (index / 99))), "float32")])
    assert loaded_kernel_count() - before <= MOST_VARIANTS


@pytest.mark.usefixtures("large_gpu", "meter")
@pytest.mark.parametrize(
    ("shape", "other_shape"),
    [((2**32 + 720,), (2**32 + 720,)), ((2**26, 72), (72,)), ((2**26, 72), (2**26, 1))],
    ids=["flat", "row", "column"],
)
def test_live_data_past_two_to_the_32_elements(shape, other_shape):
    end = (720,) if len(shape) == 1 else (10, 72)
    x, y = normal(end, "bfloat16"), normal(tuple(map(min, end[-len(other_shape) :], other_shape)), "bfloat16", seed=1)
    result = wm.multiply(ending_with(x, shape), ending_with(y, other_shape))
    assert_right("multiply", far_end(result, end).get(), x, y)
    assert not result.ravel()[:720].get().any()
