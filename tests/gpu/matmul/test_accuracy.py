"""float32 accuracy over float32's whole range, beside cuBLAS."""

import numpy as np
import pytest

from tests.gpu.calls import each, each_dtype, on_both_paths
from tests.gpu.matmul.products import COLUMNS, DEPTH, ROWS, check, cublas, exact, fused, multiply, operands
from tests.gpu.single_arrays import normal
from warpmark_bench.errors import allowed_error, relative_error

pytestmark = [*on_both_paths, pytest.mark.usefixtures("each_kind")]

SIZE = 1024


def spanning(shape, random):
    """Magnitudes from 1e-20 to 1e20."""
    return np.exp(np.float32(np.log(1e20)) * (2 * random.random(shape, np.float32) - 1))


def powers_of_two(count, most):
    return np.exp2(np.random.default_rng(count).integers(-most, most + 1, count)).astype(np.float32)


def normal_operands(depth, random):
    return normal((SIZE, depth)), normal((depth, SIZE), seed=1)


def uniform_operands(depth, random):
    return random.random((SIZE, depth), np.float32), random.random((depth, SIZE), np.float32)


def wide_rows(depth, random):
    a, b = normal_operands(depth, random)
    return np.copysign(spanning(a.shape, random), a), b


def wide_rows_whose_every_term_counts(depth, random):
    (a, b), scales = normal_operands(depth, random), spanning(depth, random)
    return a * scales, b / scales[:, None]


@pytest.mark.parametrize(
    ("draw", "depth"),
    [
        (normal_operands, 1024),
        (normal_operands, 4096),
        (uniform_operands, 1024),
        (uniform_operands, 16384),
        (wide_rows, 2048),
        (wide_rows_whose_every_term_counts, 2048),
    ],
)
def test_float32_error_is_at_most_twice_that_of_cublas(draw, depth):
    a, b = draw(depth, np.random.default_rng(0))
    rows = slice(None, None, 17)
    expected = exact(a[rows], b)
    assert relative_error(multiply(a, b)[rows], expected) <= 2 * relative_error(cublas(a, b)[rows], expected)


@each_dtype
def test_plain_and_fused_products(dtype):
    check(*operands(dtype))
    check(*operands(dtype), fused(dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_same_signed_sixteen_bit_terms_are_summed_in_float32(dtype):
    check(*(abs(array) for array in operands(dtype, (ROWS, 16384, COLUMNS), ((), ()))))


@pytest.mark.parametrize(
    "exponents", [(-12, 0), (0, -24), (17, 0), (-60, -40), (60, 55), (-100, 100), (125, -120), (-130, 120)], ids=str
)
def test_operands_of_any_scale(exponents):
    check(*(np.ldexp(array, exponent) for array, exponent in zip(operands(), exponents, strict=True)))


def test_weights_that_fade_into_subnormal_numbers():
    a, b = operands()
    check(np.exp(-abs(a) * np.float32(400)), b)


def test_the_largest_float32_stays_finite():
    a, b = operands()
    a[:, ::7, 5] = np.finfo(np.float32).max
    check(a, np.ldexp(b, -30))


@each("most_exponents", {"rows": (80, 0), "columns": (0, 80), "both": (45, 45), "within_float16": (12, 12)})
def test_rows_and_columns_of_very_different_scale_are_each_accurate(most_exponents):
    a, b = operands(batches=((), ()))
    row_scales, column_scales = (
        powers_of_two(ROWS, most_exponents[0])[:, None],
        powers_of_two(COLUMNS, most_exponents[1]),
    )
    a, b, scales = a * row_scales, b * column_scales, row_scales.astype(np.float64) * column_scales
    ours, plain, expected = (product(a, b) / scales for product in (multiply, cublas, exact))
    for lines in (zip(ours, plain, expected, strict=True), zip(ours.T, plain.T, expected.T, strict=True)):
        for our_line, plain_line, line in lines:
            assert relative_error(our_line, line) <= allowed_error("float32", relative_error(plain_line, line))


@each("scale", {"huge": 1e20, "tiny": 1e-20})
def test_a_scale_that_changes_late_in_the_sum_or_in_one_batch(scale):
    a, b = operands()
    a[1, :, DEPTH - 20 :] *= np.float32(scale)
    b[1, DEPTH - 20 :] /= np.float32(scale)
    check(a, b)


def test_large_elements_that_meet_only_zeros_cost_the_others_nothing():
    a, b = operands()
    a[..., 70], b[:, 70] = 1e30, 0
    check(a, b)


@each_dtype
def test_infinities_and_nan_land_where_a_float32_product_puts_them(dtype):
    a, b = operands(dtype)
    a[0, 3, 9] = a[0, 150, 9] = a[0, 150, 300] = b[2, DEPTH - 1, COLUMNS - 1] = np.inf
    a[1, ROWS - 1, 0] = -np.inf
    a[1, 70, 64] = b[0, 200, 130] = np.nan
    b[0, 9, :4] = 0, 1, -0.5, 1e-7 if dtype == "float16" else 1e-30  # what infinity meets, with no low parts
    check(a, b)
    check(a, b, fused(dtype))


def test_sums_past_the_range_are_infinite():
    a, b = (abs(array) for array in operands())
    a[0, 5], a[2, 190], b[..., 7] = 1e30, -1e30, 1e30
    result = multiply(a, b)
    assert np.argwhere(~np.isfinite(result)).tolist() == [[0, 5, 7], [2, 190, 7]]
    assert (result[0, 5, 7], result[2, 190, 7]) == (np.inf, -np.inf)


def test_a_float16_sum_may_pass_its_types_range_on_the_way():
    a, b = (np.full_like(array, 256) for array in operands("float16"))
    a[..., DEPTH // 2 : -1] = -256
    b[:, -1] = -255
    check(a, b)


@pytest.mark.parametrize("exponent", [0, 60, -60])
def test_tf32_keeps_the_range_and_ten_bits(exponent):
    a, b = operands()
    a = np.ldexp(a, exponent)
    expected = exact(a, b)
    truncated = ((array.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32) for array in (a, b))
    assert relative_error(multiply(a, b, precision="tf32"), expected) <= 2 * relative_error(exact(*truncated), expected)
