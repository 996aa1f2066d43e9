import math

import ml_dtypes
import numpy as np
import pytest

from warpmark_bench.errors import allowed_error, compare, describe_excess, elementwise_errors, relative_error


def test_relative_error_is_a_ratio_of_l2_norms():
    assert relative_error(np.array([3.0, 4.5]), np.array([3.0, 4.0])) == pytest.approx(0.1)


def test_a_magnitude_replaces_the_reference_as_denominator():
    assert relative_error(np.array([1.0]), np.array([0.0]), np.array([50.0])) == pytest.approx(0.02)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
def test_narrow_types_are_compared_in_float64(dtype):
    assert relative_error(np.full(4096, 512, dtype), np.full(4096, 512 + 2**-30)) == pytest.approx(2**-39)


@pytest.mark.parametrize("size", [0, 3])
def test_an_exact_result_has_no_error_even_against_zeros(size):
    zeros = np.zeros(size)
    assert set(compare({"x": zeros}, {"x": zeros})["x"].values()) == {0}


@pytest.mark.parametrize(("x", "ref"), [(math.inf, 1.0), (math.nan, 1.0), (1e-30, 0.0)])
def test_an_error_with_no_finite_ratio_passes_no_bound(x, ref):
    assert not relative_error(np.array([x]), np.array([ref])) <= math.inf


def test_shapes_are_never_broadcast():
    with pytest.raises(ValueError, match=r"\(2, 1\).*\(2, 3\)"):
        relative_error(np.zeros((2, 1)), np.zeros((2, 3)))


def test_elementwise_errors():
    errors = elementwise_errors(np.array([1e-3, 13.0, -4.0]), np.array([0.0, 10.0, -8.0]))
    assert errors == pytest.approx(
        {"max_abs": 4, "mean_abs": 7.001 / 3, "rmse": math.sqrt(25.000001 / 3), "max_rel": 1000}
    )


@pytest.mark.parametrize(("plain", "allowed"), [(1e-7, 1e-6), (3e-6, 6e-6), (math.inf, 1e-6), (math.nan, 1e-6)])
def test_the_accuracy_rule(plain, allowed):
    assert allowed_error("float32", plain) == allowed


def test_excess_names_only_the_wrong_results():
    ones = np.ones(2)
    reference = {"good": ones, "off": ones, "spoiled": ones, "sum": ones, "sum_magnitude": 1e9 * ones}
    errors = compare({"good": ones, "off": 2 * ones, "spoiled": math.nan * ones, "sum": 2 * ones}, reference)
    assert "of off 1.00e+00, spoiled nan, where" in describe_excess(errors, 1e-6)
    assert describe_excess({name: errors[name] for name in ("good", "sum")}, 1e-6) is None
