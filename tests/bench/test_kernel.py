"""The public API: what a `Kernel` makes of right, wrong and badly declared functions."""

import math
import pickle
from typing import ClassVar

import cupy
import numpy as np
import pytest

from warpmark_bench import Kernel, gpu, kernel


@pytest.fixture(params=["numpy", pytest.param("cupy", marks=pytest.mark.gpu)])
def square(request, monkeypatch):
    """x², with its gradient. NumPy and a timer that always says 1 stand in for a GPU."""
    xp = cupy if request.param == "cupy" else np
    if xp is np:
        monkeypatch.setattr(gpu, "is_present", lambda: True)
        monkeypatch.setattr(cupy, "asarray", np.asarray)
        monkeypatch.setattr(kernel, "synchronize", lambda: None)
        for timer in ("device_times", "call_times"):
            monkeypatch.setattr(kernel, timer, lambda calls, samples: {"": [1.0] * samples})

    class Square(Kernel):
        cases: ClassVar = {"some": 1000}
        gradients = ("x",)

        def inputs(self, size):
            return {"x": xp.linspace(1, 2, size, dtype="float32"), "power": 2}

        def function(self, x, power):
            return x * x

        def backward(self, grad_output, x, power):
            return 2 * x * grad_output

        def reference(self, x, power):
            assert (x.dtype, power) == ("float64", 2)
            return x**power

        def reference_backward(self, grad_output, x, power):
            return power * x ** (power - 1) * grad_output

    return Square


def tracked(kernel_class):
    """Each point of the first case as asv would record it: a value, a number of samples, or the failure's text."""
    instance, points = kernel_class(), {}
    measured = pickle.loads(pickle.dumps(instance.setup_cache()))
    for name in ("device_time", "call_time", "error"):
        method = getattr(instance, f"track_{name}")
        for column in method.params[1]:
            try:
                value = method(measured, method.params[0][0], column)
                points[name, column] = len(value["samples"]) if isinstance(value, dict) else value
            except RuntimeError as error:
                points[name, column] = str(error)
    return points


RIGHT = {
    ("device_time", "forward"): 20,
    ("device_time", "forward_backward"): 20,
    ("call_time", "forward"): 30,
    ("call_time", "forward_backward"): 30,
    ("error", "output"): pytest.approx(5e-8),
    ("error", "grad_x"): pytest.approx(5e-8),
}


def test_a_right_kernel_gets_times_and_floored_errors(square):
    assert tracked(square) == RIGHT


@pytest.mark.parametrize(("factor", "error"), [(1.5, pytest.approx(0.5)), (math.nan, "some: grad_x is not finite")])
def test_a_wrong_gradient_is_not_timed_but_the_forward_pass_is(square, factor, error):
    class Wrong(square):
        def backward(self, grad_output, x, power):
            return factor * 2 * x * grad_output

    points = tracked(Wrong)
    assert (points["device_time", "forward"], points["error", "grad_x"]) == (20, error)
    assert "wrong result" in points["device_time", "forward_backward"]
    assert "wrong result" in points["call_time", "forward_backward"]


def test_a_function_may_work_in_place(square):
    class InPlace(square):
        gradients = ()

        def function(self, x, power):
            x *= x
            return x

    assert tracked(InPlace)["error", "output"] < 1e-7


def test_a_function_may_have_several_outputs(square):
    class Both(square):
        outputs = ("square", "third")

        def function(self, x, power):
            return x * x, (x / 3).astype("float16")

        def reference(self, x, power):
            return x * x, x / 3

    points = tracked(Both)
    assert points["error", "square"] < 1e-7 < 1e-4 < points["error", "third"] < 5e-4


def test_an_operation_that_a_commit_lacks_is_skipped(square):
    class Absent(square):
        def function(self, x, power):
            raise NotImplementedError

    assert all(map(math.isnan, tracked(Absent).values()))


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("inputs", lambda self, size: (1, 2), "inputs must return a dict"),
        ("function", lambda self, x, power: None, "function must return one array for each of: output"),
        ("reference", lambda self, x, power: x[1:], "but its reference has shape"),
    ],
)
def test_a_misfit_fails_with_its_cause(square, name, method, message):
    assert message in tracked(type("Misfit", (square,), {name: method}))["error", "output"]


def test_a_bad_declaration_is_refused(square):
    with pytest.raises(TypeError, match="Empty must define inputs and function and reference"):
        type("Empty", (Kernel,), {"cases": {"a": 1}})
    with pytest.raises(TypeError, match="cases must be a dict"):
        type("Listed", (square,), {"cases": [1, 2]})
    with pytest.raises(TypeError, match="gradients must be a list"):
        type("Bare", (square,), {"gradients": "x"})


def test_kernels_that_share_a_base_do_not_share_their_measurements(square):
    class Other(square):
        pass

    cache_key = pytest.importorskip("asv_runner.benchmarks._base").get_setup_cache_key
    assert cache_key(Other().setup_cache) != cache_key(square().setup_cache)


@pytest.mark.gpu
def test_pytorch_finds_the_gradients():
    torch = pytest.importorskip("torch")

    class Gated(Kernel):
        cases: ClassVar = {"some": (256, 512)}
        gradients = ("x", "gate")

        def inputs(self, shape):
            torch.manual_seed(0)
            return {name: torch.randn(shape, device="cuda", dtype=torch.bfloat16) for name in self.gradients}

        def function(self, x, gate):
            return (x * torch.nn.functional.silu(gate)).T

        def reference(self, x, gate):
            return (x * gate / (1 + torch.exp(-gate))).T

    points = tracked(Gated)
    assert points["device_time", "forward_backward"] == 20
    assert all(1e-3 < points["error", name] < 4e-3 for name in ("output", "grad_x", "grad_gate"))
