"""How far a result is from its reference. Both are NumPy arrays or both are CuPy arrays, of any float type."""

import math
from typing import TypeAlias

from warpmark_bench.arrays import Array, Arrays, array_module, to_float64

ERROR_BOUNDS = {"float32": 1e-6, "float16": 5e-4, "bfloat16": 4e-3}
ELEMENTWISE_METRICS = ("max_abs", "mean_abs", "rmse", "max_rel")
MAX_REL_DENOMINATOR_FLOOR = 1e-6

Errors: TypeAlias = dict[str, dict[str, float]]  # by result, then by metric


def relative_error(x: Array, ref: Array, magnitude: Array | None = None) -> float:
    """‖x − ref‖₂ / ‖ref‖₂, or over ‖magnitude‖₂ where `ref` is a sum that cancels.

    An exact result gives 0, also against zeros. Where no finite ratio exists the result is NaN,
    which, unlike inf, fails a comparison with any bound.
    """
    distance = _norm(_difference(x, ref))
    if distance == 0:
        return 0.0
    scale = _norm(to_float64(ref if magnitude is None else magnitude))
    return distance / scale if math.isfinite(distance) and scale > 0 else math.nan


def elementwise_errors(x: Array, ref: Array) -> dict[str, float]:
    """max_abs, mean_abs, rmse and max_rel, whose denominator is at least 1e-6."""
    distance = abs(_difference(x, ref))
    if distance.size == 0:
        return dict.fromkeys(ELEMENTWISE_METRICS, 0.0)
    denominator = array_module(ref).maximum(abs(to_float64(ref)), MAX_REL_DENOMINATOR_FLOOR)
    return {
        "max_abs": float(distance.max()),
        "mean_abs": float(distance.sum()) / distance.size,
        "rmse": _norm(distance) / math.sqrt(distance.size),
        "max_rel": float((distance / denominator).max()),
    }


def differing_bits(results: Arrays, others: Arrays) -> int:
    """Over all results, which are contiguous."""
    count = 0
    for name, result in results.items():
        changed = result.view("uint8") ^ others[name].view("uint8")
        if changed.size and changed.max():  # CuPy's `any` would compile for seconds
            count += int(array_module(changed).unpackbits(changed[changed != 0]).sum())
    return count


def allowed_error(dtype: str, plain_error: float = 0.0) -> float:
    """The accuracy rule: twice the plain formula's error, or the bound for the input type if that is more."""
    bound = ERROR_BOUNDS[dtype]
    return max(bound, 2 * plain_error) if math.isfinite(plain_error) else bound


def error_floor(dtype: str) -> float:
    """Smaller errors are recorded as this. So an error that has more than doubled is above a tenth of the bound."""
    return ERROR_BOUNDS.get(dtype, ERROR_BOUNDS["float32"]) / 20


def compare(results: Arrays, reference: Arrays) -> Errors:
    """For each result: "relative", the elementwise metrics, and "reference_rms", which gives those a scale."""
    return {
        name: {
            "relative": relative_error(result, reference[name], reference.get(f"{name}_magnitude")),
            **elementwise_errors(result, reference[name]),
            "reference_rms": _norm(to_float64(reference[name])) / math.sqrt(max(result.size, 1)),
        }
        for name, result in results.items()
    }


def describe_excess(errors: Errors, bound: float) -> str | None:
    """Names the results whose relative error is over the bound or not a number, if there are any."""
    excess = [f"{name} {error['relative']:.2e}" for name, error in errors.items() if not error["relative"] <= bound]
    return f"wrong result: relative error of {', '.join(excess)}, where {bound:g} is allowed" if excess else None


def _difference(x: Array, ref: Array) -> Array:
    if x.shape != ref.shape:
        raise ValueError(f"the result has shape {x.shape}, but its reference has shape {ref.shape}")
    return to_float64(x) - to_float64(ref)


def _norm(array: Array) -> float:
    return math.sqrt(float((array * array).sum()))
