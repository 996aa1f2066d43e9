"""Runs one public call. Checks, planning and compiling happen once for each set of layouts."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from cuda.bindings import driver

from warpmark.runtime.arrays import Array, Layout, Library, library_for, require_cuda_array
from warpmark.runtime.capture import release_finished
from warpmark.runtime.checks import require_disjoint
from warpmark.runtime.device import on_forget, open_device
from warpmark.runtime.driver import checked
from warpmark.runtime.launch import BoundLaunch, Launcher, launch_all
from warpmark.runtime.plan import SAVED, Plan
from warpmark.runtime.views import View


class Saved:
    """What a forward call keeps for its backward call.

    Pass one object to both. It holds the forward call's inputs, which must not change in between. A backward call
    on other arrays ignores it and recomputes.
    """

    __slots__ = ("_address", "_origin", "_owners")

    def __init__(self) -> None:
        self._origin: object = None
        self._address = 0
        self._owners: object = None


class Operation:
    """A public function: its arrays by name, and `make_plan(gpu, views, uses_saved, *options)`.

    The first `forward_inputs` arrays are those that a Saved depends on, with the first option.
    """

    def __init__(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        make_plan: Callable[..., Plan],
        *,
        forward_inputs: int,
        fills_saved: bool,
        in_place: Mapping[str, str] | None = None,
    ) -> None:
        self.inputs, self.names = inputs, (*inputs, *outputs)
        self.make_plan, self.in_place = make_plan, in_place or {}
        self.forward_inputs, self.fills_saved = forward_inputs, fills_saved
        self._prepared = lru_cache(maxsize=512)(self._prepare)
        on_forget.append(self._prepared.cache_clear)

    def __call__(self, arrays: Sequence[Array], options: tuple[Hashable, ...], saved: Saved | None) -> list[Array]:
        """`arrays` holds the inputs and then the output buffers, None where left out. Returns the results."""
        library = library_for(type(arrays[0]))  # type: ignore[arg-type]
        layouts: list[Layout | None] = []
        addresses, owners = [], []
        for array in arrays:
            layout, address = None, 0
            if array is not None:
                if not isinstance(array, library.array_type):
                    array = library.adopt(self.names[len(layouts)], array)
                layout, address = library.describe(array)
                if layout[3] < 0:
                    require_cuda_array(self.names[len(layouts)], array)
                owners.append(array)
            layouts.append(layout)
            addresses.append(address)

        origin = None
        if saved is not None:
            if not isinstance(saved, Saved):
                raise TypeError(f"saved is a {type(saved).__name__}; expected a warpmark.Saved")
            origin = (layouts[: self.forward_inputs], addresses[: self.forward_inputs], options[0])
            if self.fills_saved:
                saved._origin = saved._owners = None
            elif saved._origin != origin:
                saved = None

        call = self._prepared(library, tuple(layouts), saved is not None, options)
        results = list(arrays[len(self.inputs) :])
        with_other_context = int(driver.cuCtxGetCurrent()[1]) != call.context
        if with_other_context:
            checked(driver.cuCtxPushCurrent(call.context))
        try:
            stream = library.current_stream(call.device)
            for index, view in call.allocated:
                results[index], addresses[len(self.inputs) + index] = library.empty(view.shape, view.dtype, call.device)
            scratch_address = 0
            if call.scratch_bytes:
                release_finished()
                _scratch, scratch_address = library.scratch(call.scratch_bytes, call.device, stream)
            if saved is not None and self.fills_saved and call.saved_bytes:
                memory, saved._address = library.scratch(call.saved_bytes, call.device, stream)
                saved._owners = memory, owners[: self.forward_inputs]
            launch_all(call.bind(stream, scratch_address, saved._address if saved else 0, *addresses))
        finally:
            if with_other_context:
                checked(driver.cuCtxPopCurrent())
        if saved is not None and self.fills_saved and call.saved_bytes:
            saved._origin = origin
        return results

    def _prepare(
        self, library: Library, layouts: tuple[Layout | None, ...], uses_saved: bool, options: tuple[Any, ...]
    ) -> "PreparedCall":
        given = {name: layout for name, layout in zip(self.names, layouts, strict=True) if layout}
        first, *_ = given
        ordinal = given[first][3]
        for name, layout in given.items():
            if layout[3] != ordinal:
                raise ValueError(f"{name} is on GPU {layout[3]}; expected GPU {ordinal}, like {first}")
        views = {name: library.view(name, layout) for name, layout in given.items()}
        return PreparedCall(self, views, self.make_plan(open_device(ordinal).gpu, views, uses_saved, *options), ordinal)


class PreparedCall:
    def __init__(self, operation: Operation, views: Mapping[str, View], plan: Plan, ordinal: int) -> None:
        device = open_device(ordinal)
        self.device, self.context = ordinal, device.context
        self.allocated = [(index, view) for index, view in enumerate(plan.results) if view and view.buffer not in views]
        self._offsets, self.scratch_bytes = plan.call_buffers()
        self.saved_bytes = plan.sizes[SAVED]
        self._operation = operation
        self._inputs = [view for name, view in views.items() if name in operation.inputs]
        self._buffers = [view for name, view in views.items() if name not in operation.inputs]
        self._launcher = Launcher(plan, device)
        # Allocators hand out the same few addresses again and again.
        self.bind = lru_cache(maxsize=128)(self._bind)

    def _bind(self, stream: int, scratch: int, saved: int, *arrays: int) -> list[BoundLaunch]:
        addresses = dict(zip(self._operation.names, arrays, strict=True))
        if self._buffers:
            require_disjoint(self._buffers, self._inputs, addresses, self._operation.in_place)
        addresses |= {buffer: scratch + offset for buffer, offset in self._offsets.items()} | {SAVED: saved}
        return self._launcher.bind(addresses, stream)
