"""The real elementwise kernel, run on the CPU."""

import shutil

import numpy as np
import pytest

from tests.emulator.execute import execute, view_of
from tests.formulas import ACTIVATIONS, DTYPES
from warpmark.elementwise.planning import plan_map
from warpmark.runtime.device import Gpu

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")


def apply(function, *inputs, kernel="map", **more):
    arrays = dict(zip("xy", inputs, strict=False))
    views = {name: view_of(name, array) for name, array in (arrays | more).items()}
    plan = plan_map(Gpu("sm_90a", 2), views, function.title(), tuple(arrays))
    assert all(launch.kernel.name == kernel for launch in plan.launches)
    return execute(plan, arrays | more, {})[0]


def normal(*shape, dtype=np.float16):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float16", 7e-4)])
def test_gelu_is_accurate_in_its_negative_tail_too(dtype, tolerance):
    x = np.linspace(-3.5, 20, 4096).astype(DTYPES[dtype])
    np.testing.assert_allclose(apply("gelu", x).astype(float), ACTIVATIONS["gelu"](x.astype(float)), rtol=tolerance)


@pytest.mark.parametrize(
    ("function", "expected"), [("gelu", [np.nan, np.inf, 0, 0, 1e30]), ("relu", [np.nan, np.inf, 0, 0, 1e30])]
)
def test_extreme_values(function, expected):
    x = np.array([np.nan, np.inf, -np.inf, -1e30, 1e30], np.float32)
    np.testing.assert_array_equal(apply(function, x), np.array(expected, np.float32))


@pytest.mark.parametrize(
    ("x", "y"),
    [
        pytest.param(normal(), normal(), id="no dimensions"),
        pytest.param(normal(3, 0), normal(1), id="empty"),
        pytest.param(normal(5, 3, 40), normal(40), id="row"),
        pytest.param(normal(5, 3, 40), normal(3, 1), id="column"),
        pytest.param(normal(70, 33).T[::-1], normal(70), id="strided"),
        pytest.param(normal(101, 77), normal(77), id="several elements to a thread"),
        pytest.param(normal((1 << 20) + 3), normal((1 << 20) + 3), id="ragged end"),
    ],
)
def test_broadcasting(x, y):
    np.testing.assert_array_equal(apply("multiply", x, y), x * y, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_arrays_that_run_along_different_axes(dtype):
    x, y = normal(70, 3, 2, 131, dtype=dtype).T, normal(131, 2, 3, 70, dtype=dtype)
    np.testing.assert_array_equal(apply("multiply", x, y, kernel="map_squares"), x * y)
    np.testing.assert_array_equal(apply("relu", x[::-1], kernel="map_squares", out=y), np.maximum(x[::-1], 0))


def test_in_place_on_a_transposed_slice():
    memory = normal(16, 24)
    expected = memory.copy()
    expected[:, 8:] *= expected[:, 8:]
    view = memory[:, 8:].T
    apply("multiply", view, view, out=view)
    np.testing.assert_array_equal(memory, expected)


def test_result_is_laid_out_like_a_transposed_input():
    x = normal(4, 6, 16).transpose(2, 0, 1)
    result = apply("multiply", normal(6), x)
    assert result.strides == x.strides
    np.testing.assert_array_equal(result, normal(6) * x)
