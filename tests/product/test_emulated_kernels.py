"""The real product kernels, run on the CPU."""

import shutil

import numpy as np
import pytest

from tests.emulator.execute import execute, view_of
from tests.formulas import ACTIVATIONS, DTYPES, relative_error
from warpmark.product.planning import plan_with
from warpmark.product.problem import addend_name, check_product, four_dimensional
from warpmark.product.schedule import Direct, Light, Tiles
from warpmark.runtime.device import Gpu
from warpmark_bench.errors import ERROR_BOUNDS

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")

HOPPER, PORTABLE = Gpu("sm_90a", 2), Gpu("sm_80", 2)
WHOLE = 1024  # slabs in a piece
each_float32_kernel = pytest.mark.parametrize(
    "schedule",
    [Tiles(128, 128, WHOLE), Tiles(128, 128, WHOLE, packs=True), Light(32, 64, WHOLE)],
    ids=["split", "packed", "light"],
)


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(DTYPES[dtype])


def multiply(a, b, schedule, epilogue=(), gpu=HOPPER, precision="full", **out):
    steps = [step if isinstance(step, str) else None for step in epilogue]
    arrays = {"a": a, "b": b} | {addend_name(at): epilogue[at] for at, step in enumerate(steps) if step is None}
    arrays |= out
    problem = check_product({name: view_of(name, array) for name, array in arrays.items()}, steps, precision)
    return execute(plan_with(gpu, problem, schedule, list(four_dimensional(problem))), arrays, {})[0]


def formula(a, b, epilogue=()):
    result = a.astype(float) @ b.astype(float)
    for step in epilogue:
        result = ACTIVATIONS[step](result) if isinstance(step, str) else result + step.astype(float)
    return result


@pytest.mark.parametrize(
    ("gpu", "dtype", "schedule", "sizes", "transposed"),
    [
        (HOPPER, "bfloat16", Tiles(128, 256, WHOLE), (136, 264, 328), False),
        (HOPPER, "bfloat16", Tiles(128, 192, WHOLE), (136, 328, 392), False),
        (HOPPER, "float16", Tiles(128, 192, WHOLE), (70, 203, 72), True),
        (HOPPER, "float16", Tiles(128, 192, 1), (72, 200, 72), True),
        (HOPPER, "float16", Tiles(64, 64, 2), (131, 67, 301), True),
        (PORTABLE, "float16", Tiles(128, 128, WHOLE), (72, 136, 136), True),
        (HOPPER, "float32", Tiles(128, 128, WHOLE), (132, 136, 196), False),
        (HOPPER, "float32", Tiles(64, 64, 2), (67, 69, 193), True),
        (PORTABLE, "float32", Tiles(128, 64, WHOLE), (132, 68, 132), False),
        (HOPPER, "float32", Tiles(128, 64, WHOLE), (70, 67, 72), True),
        (HOPPER, "float32", Tiles(128, 128, WHOLE, packs=True), (132, 136, 260), False),
        (PORTABLE, "float32", Tiles(128, 64, WHOLE), (67, 69, 131), False),
        (HOPPER, "bfloat16", Tiles(64, 128, WHOLE), (70, 131, 72), False),
        (HOPPER, "float32", Light(64, 64, WHOLE), (132, 200, 76), False),
        (HOPPER, "float32", Light(16, 64, 2), (9, 131, 302), True),
        (PORTABLE, "float32", Light(32, 32, WHOLE), (40, 67, 14), True),
        (PORTABLE, "float32", Light(64, 64, 2), (67, 69, 131), True),
        (HOPPER, "float16", Light(64, 64, WHOLE), (67, 131, 134), False),
        (HOPPER, "bfloat16", Light(64, 32, WHOLE), (136, 27, 136), True),
        (HOPPER, "float16", Light(16, 16, 1), (17, 24, 1301), False),
        (HOPPER, "bfloat16", Direct(4, WHOLE), (5, 7, 45), True),
        (HOPPER, "float32", Direct(2, 3), (2, 3, 3001), False),
    ],
)
def test_batched_product_with_every_kind_of_step(gpu, dtype, schedule, sizes, transposed):
    rows, columns, depth = sizes
    a = normal(2, depth, rows, dtype=dtype).mT if transposed else normal(2, rows, depth, dtype=dtype)
    b = normal(2, columns, depth, dtype=dtype).mT if transposed else normal(2, depth, columns, dtype=dtype)
    bias, residual, column = (normal(*shape, dtype=dtype) for shape in [(columns,), (2, rows, columns), (rows, 1)])
    epilogue = [residual, "relu", bias, "gelu", column]
    result = multiply(a, b, schedule, epilogue, gpu)
    assert relative_error(result, formula(a, b, epilogue)) < ERROR_BOUNDS[dtype]


@pytest.mark.parametrize(
    ("left", "right"),
    [((), ()), ((3,), ()), ((2, 1), (3,)), ((2, 1, 4, 1), (3, 1, 2)), ((2, 3, 4), (2, 1, 1)), ((1, 1), (1,))],
)
@pytest.mark.parametrize(("rows", "depth"), [(1, 5), (3, 5), (3, 0)])
def test_batches_broadcast(left, right, rows, depth):
    a, b, bias = normal(*left, rows, depth), normal(*right, depth, 2), normal(*right, 1, 2)
    result, expected = multiply(a, b, Direct(1, WHOLE), [bias]), formula(a, b, [bias])
    assert result.shape == expected.shape
    assert relative_error(result, expected) < 1e-6


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_packing_takes_any_strides_and_crossed_batches(dtype):
    a, b = normal(2, 1, 40, 140, dtype=dtype)[..., ::-1, ::2], normal(3, 70, 3, 50, dtype=dtype)[..., 1, :]
    assert relative_error(multiply(a, b, Tiles(64, 64, WHOLE)), formula(a, b)) < ERROR_BOUNDS[dtype]


@each_float32_kernel
def test_zeros_beside_a_coarse_column_are_not_formed_again(schedule):
    a, b = normal(20, 128), normal(128, 64)
    a[3], b[5, 7] = 0, 0
    expected = multiply(a, b, schedule)
    b[5, 7] = 1e-40
    np.testing.assert_array_equal(multiply(a, b, schedule), expected)


def test_a_transposed_result():
    a, b, bias, out = normal(70, 72), normal(72, 40), normal(40), np.empty((40, 70), np.float32).T
    assert relative_error(multiply(a, b, Light(64, 64, WHOLE), [bias], out=out), formula(a, b, [bias])) < 1e-6


def test_tile_width_changes_no_bit():
    a, b = normal(64, 200), normal(200, 128)
    np.testing.assert_array_equal(multiply(a, b, Tiles(128, 64, WHOLE)), multiply(a, b, Tiles(128, 128, WHOLE)))


@pytest.mark.parametrize("packs", [False, True])
def test_tf32_has_its_precision_at_any_scale(packs):
    a, b = normal(32, 420) * np.float32(1e-25), normal(420, 64) * np.float32(1e30)
    a[:, 128:256] *= 4
    result = multiply(a, b, Tiles(128, 128, 4, packs=packs), precision="tf32")
    assert 1e-4 < relative_error(result, formula(a, b)) < 4e-4


def powers_of_ten(span, *shape):
    return (10.0 ** np.random.default_rng(shape).uniform(-span, span, shape)).astype(np.float32)


@pytest.mark.parametrize(
    ("left_scale", "right_scale"),
    [
        pytest.param(powers_of_ten(15, 32, 1), powers_of_ten(15, 1, 64), id="rows and columns"),
        pytest.param(powers_of_ten(20, 32, 128), np.float32(1), id="elements"),
        pytest.param(powers_of_ten(20, 1, 128), 1 / powers_of_ten(20, 1, 128).T, id="scales that cancel"),
        pytest.param(powers_of_ten(3, 1, 128), 1 / powers_of_ten(3, 1, 128).T, id="mild scales that cancel"),
        pytest.param(np.float32(1e-42), np.float32(1e36), id="subnormal"),
        pytest.param(np.float32(1e-30), np.float32(5e37), id="near the largest"),
    ],
)
@each_float32_kernel
def test_float32_range(left_scale, right_scale, schedule):
    a, b = normal(32, 128) * left_scale, normal(128, 64) * right_scale
    errors = abs(multiply(a, b, schedule) - formula(a, b))
    assert (errors / formula(abs(a), abs(b))).max() < 4e-7


@each_float32_kernel
def test_one_small_value_in_a_row_survives_the_identity(schedule):
    mirror = np.eye(64, dtype=np.float32)[::-1].copy()
    for column in range(4):  # each lane that shares the row
        a = normal(16, 64)
        a[5, column] = 1e-20
        assert multiply(a, mirror, schedule)[5, 63 - column] == a[5, column]


@each_float32_kernel
def test_small_values_beside_large_ones_survive_the_identity(schedule):
    a, identity = normal(32, 128) * powers_of_ten(20, 32, 128), np.eye(128, dtype=np.float32)
    np.testing.assert_array_equal(multiply(a, identity, schedule), a)
    np.testing.assert_array_equal(multiply(identity, a.T.copy(), schedule), a.T)


@each_float32_kernel
def test_infinities_and_nan_land_as_in_float32(schedule):
    a, b = normal(64, 128), normal(128, 64)
    a[3, 70], a[40, 5], b[70, 9], b[100, 20] = np.inf, np.nan, 0, -np.inf
    with np.errstate(invalid="ignore"):
        expected = formula(a, b)
    np.testing.assert_allclose(multiply(a, b, schedule), expected, rtol=0, atol=2e-5)
