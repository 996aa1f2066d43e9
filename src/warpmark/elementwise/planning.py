"""Checks an elementwise call and plans its launches."""

from collections.abc import Mapping, Sequence
from math import prod

from warpmark.runtime.broadcast import as_matrices, broadcast_shape, broadcast_to, merge_axes
from warpmark.runtime.checks import MAX_EXTENT, require_float, require_type, required, result
from warpmark.runtime.compiler import Kernel, template_config
from warpmark.runtime.device import SQUARE_BYTES, SQUARE_SIDE, Gpu
from warpmark.runtime.params import Divisor, Int64, Pointer, count_type
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import ITEM_BYTES, VECTOR_BYTES, View, divide_up

_THREADS = 256
_ELEMENTS_PER_THREAD = 8  # without vectors, where one each would take over a wave of blocks
_RESIDENT_THREADS = 2048
_NARROWEST_SQUARE = 24
_WORTH_TWO_LAUNCHES = 1 << 20  # elements


def plan_map(gpu: Gpu, views: Mapping[str, View], function: str, names: Sequence[str]) -> Plan:
    """`function` is a struct of the kernel's, and `names` are its arguments."""
    inputs = [required(views, name) for name in names]
    first, last = inputs[0], inputs[-1]
    require_float(first)
    require_type(last, first.dtype)
    shape = broadcast_shape(first.shape, last.shape)
    if shape is None:
        raise ValueError(f"{last.buffer} has shape {last.shape}; expected one that broadcasts with {first.shape}")
    plan = Plan(gpu)
    out = result(views.get("out"), "out", first.dtype, "...", shape)
    if "out" not in views:
        out = _laid_out_like(out, first if first.shape == shape else last)
    plan.results = [out]
    if out.nbytes:
        arrays = [out, *(broadcast_to(x, shape) for x in inputs)]
        _plan_launches(plan, function, merge_axes(arrays, _memory_order(out), first_is_unlimited=True))
    return plan


def _memory_order(view: View) -> list[int]:
    return sorted(range(len(view.shape)), key=lambda axis: -abs(view.strides[axis]))


def _laid_out_like(out: View, model: View) -> View:
    """As in NumPy, a transposed input gives a transposed result, so that both are reached in order."""
    order = [axis for axis in _memory_order(model) if model.shape[axis] > 1]
    if model.shape != out.shape or order == sorted(order) or not all(model.strides[axis] for axis in order):
        return out
    strides = {axis: prod(out.shape[inner] for inner in order[at + 1 :]) for at, axis in enumerate(order)}
    return out._replace(strides=tuple(strides.get(axis, 1) for axis in range(len(out.shape))))


def _plan_launches(plan: Plan, function: str, views: list[View]) -> None:
    """The result comes first in `views`."""
    views = [broadcast_to(view, view.shape or (1,)) for view in views]
    shape, width = views[0].shape, VECTOR_BYTES // ITEM_BYTES[views[0].dtype]
    if max(shape[1:], default=0) > MAX_EXTENT:
        raise ValueError(f"the arrays have an inner dimension of {max(shape[1:]):,}; expected at most {MAX_EXTENT:,}")
    last, whole, crossing = len(shape) - 1, shape[-1] // width * width, _crossing_axis(views)
    vectors = [view.sliced(last, 0, whole) for view in views]
    has_vectors = whole > 0 and all(view.has_vectors or view.strides[-1] == 0 for view in vectors)
    if crossing is not None and not _fits_one_wave(plan, prod(shape)):
        _launch_squares(plan, function, views, crossing)
    elif not has_vectors or (whole < shape[-1] and prod(shape) < _WORTH_TWO_LAUNCHES):
        _launch(plan, function, views, 1)
    else:
        _launch(plan, function, vectors, width)
        _launch(plan, function, [view.sliced(last, whole, shape[-1]) for view in views], 1)


def _fits_one_wave(plan: Plan, threads: int) -> bool:
    return threads <= _RESIDENT_THREADS * plan.gpu.multiprocessors


def _crossing_axis(views: list[View]) -> int | None:
    """An axis along which an input runs in memory, unlike the result, if squares across the two suit the arrays."""
    shape = views[0].shape
    if len(shape) > 4 or max(shape) > MAX_EXTENT:
        return None
    for view in views[1:]:
        axis = next((axis for axis in reversed(_memory_order(view)) if view.strides[axis]), -1)
        if abs(view.strides[axis]) < abs(view.strides[-1]) and min(shape[axis], shape[-1]) >= _NARROWEST_SQUARE:
            return axis
    return None


def _launch_squares(plan: Plan, function: str, views: list[View], row_axis: int) -> None:
    *outer, last = (axis for axis in range(len(views[0].shape)) if axis != row_axis)
    out, *inputs = (as_matrices(view, (*outer, row_axis, last)) for view in views)
    batches, heads, rows, columns = out.shape
    extents = divide_up(columns, SQUARE_SIDE), divide_up(rows, SQUARE_SIDE), heads
    config = template_config(element=out.dtype, function=function, inputs=len(inputs))
    kernel = Kernel("elementwise", "map_squares", _THREADS, len(inputs) * SQUARE_BYTES, config)
    plan.launch(kernel, batches * prod(extents), out, *inputs, *map(Divisor, extents))


def _launch(plan: Plan, function: str, views: list[View], width: int) -> None:
    out, *inputs = views
    extents = (out.shape[-1] // width, *out.shape[-2::-1])
    packets = prod(extents)
    per_thread = 1 if width > 1 or _fits_one_wave(plan, packets) else _ELEMENTS_PER_THREAD
    config = template_config(
        element=out.dtype,
        function=function,
        count=count_type(packets),
        rank=len(extents),
        inputs=len(inputs),
        packets=per_thread,
        has_vectors=width > 1,
        repeats=sum(1 << at for at, view in enumerate(inputs) if width > 1 and view.strides[-1] == 0),
    )
    plan.launch(
        Kernel("elementwise", "map", _THREADS, 0, config),
        divide_up(packets, _THREADS * per_thread),
        *((Pointer(view), *map(Int64, (view.strides[-1] * width, *view.strides[-2::-1]))) for view in views),
        Int64(packets),
        tuple(map(Divisor, (*extents[:-1], 1))),
    )
