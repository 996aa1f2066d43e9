"""Sizes, batch broadcasting and layouts."""

import numpy as np
import pytest

import warpmark as wm
from tests.gpu import layouts
from tests.gpu.calls import each, each_dtype, on_both_paths
from tests.gpu.layouts import fenced
from tests.gpu.matmul.products import (
    BATCH,
    COLUMNS,
    DEPTH,
    ROWS,
    check,
    check_inside_poison,
    fused,
    multiply,
    operands,
    transposed,
)
from tests.gpu.single_arrays import assert_same_bits, normal, on_device
from warpmark.runtime.launch import loaded_kernel_count
from warpmark_bench.errors import allowed_error, relative_error

pytestmark = on_both_paths

each_width = pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
on_each_kind = pytest.mark.usefixtures("each_kind")
AROUND_TILES = (1, 2, 15, 17, 31, 33, 63, 65, 127, 129, 191, 193, 255, 257, 509)
MOST_VARIANTS = 12


@each_width
@pytest.mark.usefixtures("unpooled_memory")
def test_ragged_ends(dtype):
    random = np.random.default_rng(0)
    for sizes in zip(*(random.permutation(AROUND_TILES).tolist() for _ in range(3)), strict=True):
        check_inside_poison(*map(fenced, operands(dtype, sizes, ((2,), (2,)))))


@each_width
@pytest.mark.usefixtures("unpooled_memory")
@on_each_kind
def test_aligned_rows_that_end_with_their_allocation(dtype):
    for sizes in ((1, 8, 8), (63, 56, 72), (129, 72, 120), (257, 136, 264), (256, 64, 256)):
        check(*operands(dtype, sizes))


@each_width
@each(
    "sizes",
    {
        "one_by_one": (1, 1, 1),
        "one_row": (1, 2048, 2056),
        "few_rows": (7, 2048, 2056),
        "one_column": (2051, 1024, 1),
        "outer_product": (300, 1, 520),
        "dot_product": (1, 100_003, 1),
        "long_sum": (24, 1 << 17, 40),
    },
)
def test_skinny_products(sizes, dtype):
    a, b = operands(dtype, sizes, ((), ()))
    # A sum that happens to cancel says nothing about accuracy.
    check_inside_poison(*(fenced(abs(array) if sizes[0] == sizes[2] == 1 else array) for array in (a, b)))


@each_width
@on_each_kind
def test_the_epilogue_of_a_long_sum_runs_once_on_the_whole(dtype):
    check(*operands(dtype, (24, 1 << 16, 40)), fused(dtype, 40))


@each_width
@on_each_kind
def test_many_more_tiles_than_multiprocessors(dtype):
    check(*operands(dtype, (1100, 136, 1304), ((7,), (7,))))


@each_width
@on_each_kind
def test_a_product_that_fills_the_gpu_for_long_is_right_every_time(dtype):
    """A race between loading and multiplying spoils a rare tile, and only under full load."""
    a, b = operands(dtype, (2048, 2048, 2048), ((4, 1), (2,)))
    arrays, probes = (on_device(a), on_device(b)), normal((2048, 4)).astype(np.float64)
    first = wm.to_host(wm.matmul(*arrays))
    assert relative_error(first @ probes, a @ (b @ probes)) <= allowed_error(dtype)
    for result in [wm.matmul(*arrays) for _ in range(8)]:
        assert np.array_equal(wm.to_host(result).view(np.uint32), first.view(np.uint32))


@each_dtype
def test_no_depth_gives_zeros_and_then_the_epilogue(dtype):
    a, b = operands(dtype, (ROWS, 0, COLUMNS))
    assert_same_bits(multiply(a, b), np.zeros((BATCH, ROWS, COLUMNS), a.dtype))
    check_inside_poison(a, b, fused(dtype))


@pytest.mark.parametrize(
    ("sizes", "batches"),
    [((0, 8, 8), ((2,), (2,))), ((8, 8, 0), ((), ())), ((8, 8, 8), ((0,), (1,))), ((0, 0, 0), ((3, 0), ()))],
)
def test_empty_results(sizes, batches):
    check(*operands("float32", sizes, batches))


BATCHES = [
    ((), ()),
    ((3,), ()),
    ((), (3,)),
    ((1,), (3,)),
    ((2, 3), (3,)),
    ((2, 1), (1, 3)),
    ((2, 1, 3), (4, 1)),
    ((2, 1, 2, 1), (1, 3, 1, 2)),
    ((2, 1, 2, 1, 2, 1, 2), (2, 1, 2, 1, 2, 1)),
    ((1, 1, 1, 1, 1, 1, 1, 1, 2), (2,)),
]


@each_width
@on_each_kind
@pytest.mark.usefixtures("unpooled_memory")
def test_odd_sizes_with_crossed_batches(dtype):
    for sizes in ((131, 197, 67), (70, 21, 201), (9, 1301, 131), (201, 333, 27), (70, 202, 134)):
        check(*operands(dtype, sizes, ((2, 1), (3,))))


@each_width
def test_large_operands_with_odd_rows(dtype):
    a, b = operands(dtype, (1301, 1099, 1203), ((), ()))
    check_inside_poison(transposed(a), fenced(b), fused(dtype, 1203))


@each_width
def test_batches_broadcast_as_in_numpy(dtype):
    for batches in BATCHES:
        check_inside_poison(*operands(dtype, (70, 72, 136), batches))


@each_width
@on_each_kind
def test_batches_that_no_one_stride_reaches(dtype):
    a, b = operands(dtype, batches=((2, 3, 2), (2, 3, 2)))
    permuted = fenced(a.transpose(2, 1, 0, 3, 4)).transpose(2, 1, 0, 3, 4)
    check_inside_poison(permuted, np.broadcast_to(b[:, :1], b.shape), layout=layouts.second_axis_major)


@each_width
@each("layout_pair", {"a": (transposed, fenced), "b": (fenced, transposed), "both": (transposed, transposed)})
@on_each_kind
def test_transposed_operands(layout_pair, dtype):
    check_inside_poison(*(layout(array) for layout, array in zip(layout_pair, operands(dtype), strict=True)))


def test_an_array_times_its_own_transpose():
    a, _ = operands()
    check(a, a.mT)


@each_width
@on_each_kind
def test_views_of_operands_and_results(dtype):
    a, b = operands(dtype, batches=((2, 2), (2, 2)))
    for layout in layouts.VIEWS:
        check_inside_poison(layout(a), layout(b), layout=layout)


@on_each_kind
def test_rows_and_columns_of_stride_zero():
    a, b = operands()
    check(np.broadcast_to(a[:, :1], a.shape), np.broadcast_to(b[..., :1], b.shape))
    check(np.broadcast_to(a[..., :1], a.shape), np.broadcast_to(b[:, :1], b.shape))


def test_a_hundred_lengths_and_batch_sizes_need_few_kernels():
    before = loaded_kernel_count()
    for index in range(100):
        multiply(*operands("bfloat16", (index + round(2000 ** (index / 99)), DEPTH, COLUMNS), ((1 + index % 3,), ())))
    assert loaded_kernel_count() - before <= MOST_VARIANTS
