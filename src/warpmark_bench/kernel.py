"""Turns anybody's CuPy, PyTorch or Triton function into asv series."""

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import cupy

from warpmark_bench import gpu
from warpmark_bench.arrays import Array, Arrays, array_module, to_float64
from warpmark_bench.errors import error_floor, relative_error
from warpmark_bench.selection import is_selected
from warpmark_bench.timing import as_samples, call_times, device_times, synchronize

# Part of every series' version. Raise it when a change here or in the timers makes values incomparable.
METHOD_VERSION = 1
DEVICE_SAMPLES = 20
CALL_SAMPLES = 30

# By method and by pass or result. Text is the reason for a failure.
CaseValues: TypeAlias = dict[tuple[str, str], float | dict[str, Any] | str]
Measured: TypeAlias = dict[str, CaseValues | str]


class Kernel:
    """Subclass this in a file of `benchmarks/`, with `cases`, `inputs`, `function` and `reference`."""

    cases: ClassVar[Mapping[str, Any]]  # by name, whatever `inputs` needs
    outputs: ClassVar[Sequence[str]] = ("output",)  # a name for each array that `function` returns
    gradients: ClassVar[Sequence[str]] = ()  # the inputs by which to differentiate the first output
    tolerance: ClassVar[float] = 0.02  # a result with a larger relative error is wrong, and is not timed
    version: ClassVar[str] = "1"  # raise it when the cases or the inputs change

    inputs: Callable[..., Arrays]  # (case) -> the arguments by name, the same on every call
    function: Callable[..., Any]  # (**inputs)
    reference: Callable[..., Any]  # (**inputs in float64)
    backward: Callable[..., Any]  # (grad_output, **inputs) -> the gradients; without it, autograd finds them
    reference_backward: Callable[..., Any]  # the same in float64

    def __init_subclass__(cls) -> None:
        if not hasattr(cls, "cases"):  # a base for other kernels
            return
        _check_declaration(cls)
        passes = ["forward", "forward_backward"] if cls.gradients else ["forward"]
        _add_series(cls, "track_device_time", "seconds", "pass", passes)
        _add_series(cls, "track_call_time", "seconds", "pass", passes)
        _add_series(cls, "track_error", "relative L2 error", "result", _result_names(cls))

        def setup_cache(self: Kernel) -> Measured:
            return _measure_cases(self) if gpu.is_present() else {}

        # asv shares one cache among all functions with the same module and line, so this one takes the class's.
        setup_cache.__module__ = cls.__module__
        vars(setup_cache)["__wrapped__"] = cls
        cls.setup_cache = setup_cache  # type: ignore[attr-defined]


def _check_declaration(kernel: type[Kernel]) -> None:
    if missing := [name for name in ("inputs", "function", "reference") if not hasattr(kernel, name)]:
        raise TypeError(f"{kernel.__name__} must define {' and '.join(missing)}")
    if not (isinstance(kernel.cases, Mapping) and kernel.cases and all(isinstance(name, str) for name in kernel.cases)):
        raise TypeError(f"{kernel.__name__}.cases must be a dict with names for keys, such as {{'small': 1024}}")
    for name in ("outputs", "gradients"):
        if isinstance(text := getattr(kernel, name), str):
            raise TypeError(f"{kernel.__name__}.{name} must be a list of names, such as [{text!r}]")


def _result_names(kernel: type[Kernel]) -> list[str]:
    return [*kernel.outputs, *(f"grad_{name}" for name in kernel.gradients)]


def _add_series(kernel: type[Kernel], method: str, unit: str, column: str, columns: list[str]) -> None:
    def track(self: Kernel, measured: Measured, case: str, name: str) -> Any:
        values = measured.get(case, {})
        value = values if isinstance(values, str) else values.get((method, name), math.nan)  # asv skips NaN
        if isinstance(value, str):
            raise RuntimeError(f"{case}: {value}")
        return value

    track.__name__ = method
    version, params = f"{METHOD_VERSION}.{kernel.version}", (list(kernel.cases), columns)
    vars(track).update(unit=unit, version=version, params=params, param_names=("case", column))
    setattr(kernel, method, track)


def _measure_cases(kernel: Kernel) -> Measured:
    measured: Measured = {}
    for name in filter(is_selected, kernel.cases):
        try:
            measured[name] = _measure(kernel, kernel.inputs(kernel.cases[name]))
        except NotImplementedError:  # this commit lacks the operation
            continue
        except Exception:  # one broken case must not cost the others their results
            measured[name] = traceback.format_exc()
    return measured


def _measure(kernel: Kernel, inputs: Arrays) -> CaseValues:
    """Times plain calls, not graphs, so that any function will do. The rests let the host queue them in good time."""
    if not isinstance(inputs, Mapping) or not set(kernel.gradients) <= set(inputs):
        raise TypeError("inputs must return a dict of the arguments by name, with all that `gradients` names")
    precise = {name: _widened(value) for name, value in inputs.items()}  # first, as the function may work in place
    calls = {"forward": lambda: _named(kernel.outputs, kernel.function(**inputs), "function")}
    results = calls["forward"]()
    if kernel.gradients:
        grad_output = _random_like(results[kernel.outputs[0]])
        calls["forward_backward"] = _differentiated(kernel, "function", "backward", inputs, grad_output)
        results = calls["forward_backward"]() | results
        expected = _differentiated(kernel, "reference", "reference_backward", precise, _widened(grad_output))()
    else:
        expected = _named(kernel.outputs, kernel.reference(**precise), "reference")
    synchronize()

    errors = {name: relative_error(_as_cupy(result), _as_cupy(expected[name])) for name, result in results.items()}
    values: CaseValues = {}
    for name, error in errors.items():
        floor = error_floor(str(results[name].dtype).removeprefix("torch."))
        values["track_error", name] = max(error, floor) if math.isfinite(error) else f"{name} is not finite"
    del precise, results, expected
    for pass_name, call in calls.items():
        names = kernel.outputs if pass_name == "forward" else errors
        if wrong := ", ".join(f"{name} {errors[name]:.2e}" for name in names if not errors[name] <= kernel.tolerance):
            failure = f"wrong result: relative error of {wrong}, where the tolerance is {kernel.tolerance:g}"
            values["track_device_time", pass_name] = values["track_call_time", pass_name] = failure
        else:
            values["track_device_time", pass_name] = as_samples(device_times({"": call}, DEVICE_SAMPLES)[""])
            values["track_call_time", pass_name] = as_samples(call_times({"": call}, CALL_SAMPLES)[""])
    return values


def _differentiated(
    kernel: Kernel, forward: str, backward: str, inputs: Arrays, grad_output: Array
) -> Callable[[], Arrays]:
    """A call of the two named methods, which returns the outputs and the gradients."""
    uses_autograd = not hasattr(kernel, backward)
    if uses_autograd:
        if not _is_tensor(grad_output):
            raise TypeError(f"only PyTorch has autograd, so {type(kernel).__name__} must define {backward}")
        import torch

        inputs = inputs | {name: inputs[name].detach().requires_grad_() for name in kernel.gradients}
    names = _result_names(type(kernel))[len(kernel.outputs) :]

    def call() -> Arrays:
        outputs = _named(kernel.outputs, getattr(kernel, forward)(**inputs), forward)
        if uses_autograd:
            grads = torch.autograd.grad(outputs[kernel.outputs[0]], [inputs[n] for n in kernel.gradients], grad_output)
        else:
            grads = getattr(kernel, backward)(grad_output, **inputs)
        return outputs | _named(names, grads, backward)

    return call


def _named(names: Sequence[str], returned: Any, method: str) -> Arrays:
    arrays = returned if isinstance(returned, tuple | list) else [returned]
    if returned is None or len(arrays) != len(names):
        raise TypeError(f"{method} must return one array for each of: {', '.join(names)}")
    return dict(zip(names, arrays, strict=True))


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "is_floating_point")


def _widened(value: Any) -> Any:
    """A copy of an array, in float64 if it holds floats."""
    if _is_tensor(value):
        return (value.double() if value.is_floating_point() else value).detach().clone()
    if hasattr(value, "dtype"):
        return value.astype("float64") if "float" in value.dtype.name else value.copy()
    return value


def _as_cupy(array: Array) -> Array:
    return cupy.asarray(array.detach().double().contiguous() if _is_tensor(array) else to_float64(array))


def _random_like(array: Array) -> Array:
    if _is_tensor(array):
        import torch

        generator = torch.Generator(array.device).manual_seed(1729)
        return torch.randn(array.shape, generator=generator, device=array.device).to(array.dtype)
    return array_module(array).random.RandomState(1729).standard_normal(array.shape).astype(array.dtype)
