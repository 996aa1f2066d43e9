"""Argument checks that every family shares."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from types import SimpleNamespace

import numpy as np

from warpmark.runtime.views import FLOAT_TYPES, ITEM_BYTES, View

MAX_EXTENT = 2**31 - 2**16  # kernels count along one dimension in 32 bits, and look a tile past its end
InPlace = Collection[tuple[str, str]]  # outputs, each with an input that it may replace


def required(views: Mapping[str, View], name: str) -> View:
    if name not in views:
        raise TypeError(f"{name} is None; expected a CUDA array")
    return views[name]


def require_float(view: View) -> None:
    if view.dtype not in FLOAT_TYPES:
        raise TypeError(f"{view.buffer} has type {view.dtype}; expected float32, float16 or bfloat16")


def require_type(view: View, dtype: str) -> None:
    if view.dtype != dtype:
        raise TypeError(f"{view.buffer} has type {view.dtype}; expected {dtype}")


def require_rank(view: View, axes: str) -> None:
    """`axes` may begin with "...", for any number of further ones."""
    rank, has_batch = len(axes.removeprefix("...,").split(",")), axes.startswith("...,")
    if len(view.shape) < rank or (len(view.shape) > rank and not has_batch):
        raise ValueError(f"{view.buffer} has shape {view.shape}; expected [{axes}]")
    if max(view.shape) > MAX_EXTENT:
        raise ValueError(f"{view.buffer} has shape {view.shape}; no dimension may exceed {MAX_EXTENT:,}")


def require(view: View | None, dtype: str, axes: str, *shapes: tuple[int, ...]) -> None:
    """An array that was given must have this type and one of these shapes."""
    if view is None:
        return
    require_type(view, dtype)
    if view.shape not in shapes:
        expected = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"{view.buffer} has shape {view.shape}; expected [{axes}] = {expected}")


def result(given: View | None, name: str, dtype: str, axes: str, shape: tuple[int, ...]) -> View:
    """The caller's buffer for a result, checked, or else the layout of the array that will be allocated."""
    if given is None:
        return View.contiguous(name, dtype, shape)
    require(given, dtype, axes, shape)
    reach = 0
    for step, size in sorted((abs(step), size) for step, size in zip(given.strides, shape, strict=True) if size > 1):
        if step <= reach and given.nbytes:
            raise ValueError(f"{name} has strides {given.strides} (in elements), so it overlaps itself")
        reach += step * (size - 1)
    return given


def output_buffers(out: object, count: int) -> tuple[object, ...]:
    """`out=` as one entry for each result."""
    buffers = tuple(out) if isinstance(out, tuple | list) else (out,)
    if len(buffers) > count:
        raise ValueError(f"out has {len(buffers)} entries; expected at most {count}, in the order of the results")
    return buffers + (None,) * (count - len(buffers))


def output_buffer(out: object) -> object:
    """`out=` of a function with one result."""
    return out if out is None else output_buffers(out, 1)[0]


def needed_gradients(need: Iterable[str] | None, names: Sequence[str]) -> frozenset[str]:
    if isinstance(need, str):
        need = (need,)
    elif need is not None and not isinstance(need, Iterable):
        raise TypeError(f"need is {need!r}; expected a tuple of names among {', '.join(names)}")
    needed = frozenset(names if need is None else need)
    if unknown := needed.difference(names):
        raise ValueError(f"need names {', '.join(sorted(map(repr, unknown)))}; expected names among {', '.join(names)}")
    return needed


def gradient_outputs(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"out[{index}] (gradient of {name})" for index, name in enumerate(names))


def gradient_results(views: Mapping[str, View], axes: Mapping[str, str], need: Collection[str]) -> list[View | None]:
    """A result for each differentiable input that `axes` names, or None if it was left out or is not needed."""
    results: list[View | None] = []
    for output, name in zip(gradient_outputs(axes), axes, strict=True):
        is_wanted = name in views and name in need
        if output in views and not is_wanted:
            reason = "need does not name it" if name in views else f"{name} was left out"
            raise ValueError(f"{output} was given, but {reason}; expected None")
        results.append(
            result(views.get(output), output, views[name].dtype, axes[name], views[name].shape) if is_wanted else None
        )
    return results


def _stand_in(view: View, address: int) -> np.ndarray:
    """A NumPy array at a device address, only ever asked about overlap."""
    item_bytes = ITEM_BYTES[view.dtype]
    strides = tuple(step * item_bytes for step in view.steps)
    interface = {"version": 3, "typestr": f"<u{item_bytes}", "shape": view.shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"data": (address, True)}))


def require_disjoint(
    outputs: Sequence[View], inputs: Sequence[View], addresses: Mapping[str, int], in_place: InPlace
) -> None:
    """No output may share an element with another array, unless it is exactly an input that it may replace."""
    arrays = {view: _stand_in(view, addresses[view.buffer]) for view in (*outputs, *inputs) if view.nbytes}
    for index, output in enumerate(outputs):
        for other in (*inputs, *outputs[:index]):
            replaces = (output.buffer, other.buffer) in in_place
            if replaces and (addresses[output.buffer], output.steps) == (addresses[other.buffer], other.steps):
                continue
            if output in arrays and other in arrays and np.shares_memory(arrays[output], arrays[other]):
                expected = (
                    f"the very same view as {other.buffer}, or separate memory" if replaces else "separate memory"
                )
                raise ValueError(f"{output.buffer} overlaps {other.buffer}; expected {expected}")
