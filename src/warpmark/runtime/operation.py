"""Runs one public call. Checks, planning and compiling happen once for each set of layouts."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from cuda.bindings import driver

from warpmark.runtime.arrays import Array, Layout, Library, library_for, require_cuda_array
from warpmark.runtime.autotune import Candidates, Tuning
from warpmark.runtime.capture import hold_if_capturing, is_capturing, release_finished
from warpmark.runtime.checks import InPlace, require_disjoint
from warpmark.runtime.device import on_forget, open_device
from warpmark.runtime.driver import checked
from warpmark.runtime.launch import BoundLaunch, Launcher, launch_all, load_kernels
from warpmark.runtime.plan import SAVED, Plan
from warpmark.runtime.upload import DeviceMatrix, Queue
from warpmark.runtime.views import View

ANY_ORIGIN = object()  # of a Saved whose holder vouches for the arrays of the backward call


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


def enter_context(context: int) -> bool:
    """Makes a context current. Returns whether that changed anything, and so calls for `leave_context`."""
    if int(driver.cuCtxGetCurrent()[1]) == context:
        return False
    checked(driver.cuCtxPushCurrent(context))
    return True


def leave_context() -> None:
    checked(driver.cuCtxPopCurrent())


class _Signature:
    """The arrays of a public function, by name."""

    def __init__(self, inputs: Sequence[str], outputs: Sequence[str], in_place: InPlace) -> None:
        self.inputs, self.names, self.in_place = inputs, (*inputs, *outputs), in_place

    def _read(self, arrays: Sequence[Array]) -> tuple[Library, tuple[Layout | None, ...], list[int], list[Array]]:
        """Returns the library, the layouts, the addresses, and the arrays that keep those addresses valid."""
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
        return library, tuple(layouts), addresses, owners

    def _views(self, library: Library, layouts: tuple[Layout | None, ...]) -> tuple[dict[str, View], int]:
        """Returns the views of the arrays that were given, and their device."""
        given = {name: layout for name, layout in zip(self.names, layouts, strict=True) if layout}
        if not given:
            raise TypeError(f"{self.names[0]} is None; expected a CUDA array")
        first, *_ = given
        ordinal = given[first][3]
        for name, layout in given.items():
            if layout[3] != ordinal:
                raise ValueError(f"{name} is on GPU {layout[3]}; expected GPU {ordinal}, like {first}")
        return {name: library.view(name, layout) for name, layout in given.items()}, ordinal


def view_and_device(name: str, array: Array) -> tuple[View, int]:
    """Reads one array as a call would."""
    signature = _Signature((name,), (), ())
    views, ordinal = signature._views(*signature._read((array,))[:2])
    return views[name], ordinal


class Operation(_Signature):
    """A public function: its arrays by name, and `make_plan(gpu, views, *options)`.

    A function that takes a Saved gives `forward_inputs`: so many arrays, with the first option, are what the Saved
    depends on. Its `make_plan` then gets `uses_saved` before the options.
    """

    def __init__(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        make_plan: Callable[..., Plan | Candidates],
        *,
        forward_inputs: int = 0,
        fills_saved: bool = False,
        in_place: InPlace = (),
    ) -> None:
        super().__init__(inputs, outputs, in_place)
        self.make_plan, self.forward_inputs, self.fills_saved = make_plan, forward_inputs, fills_saved
        self._prepared = lru_cache(maxsize=512)(self._prepare)
        on_forget.append(self._prepared.cache_clear)

    def __call__(
        self, arrays: Sequence[Array], options: tuple[Hashable, ...], saved: Saved | None = None
    ) -> list[Array]:
        """`arrays` holds the inputs and then the output buffers, None where left out. Returns the results."""
        library, layouts, addresses, owners = self._read(arrays)
        origin = None
        if saved is not None:
            if not isinstance(saved, Saved):
                raise TypeError(f"saved is a {type(saved).__name__}; expected a warpmark.Saved")
            origin = (layouts[: self.forward_inputs], addresses[: self.forward_inputs], options[0])
            if self.fills_saved:
                saved._origin = saved._owners = None
            elif saved._origin not in (origin, ANY_ORIGIN):
                saved = None

        call = self._prepared(library, layouts, saved is not None, options)
        with_other_context = enter_context(call.context)
        try:
            stream = library.current_stream(call.device)
            if saved is not None and self.fills_saved and call.saved_bytes:
                memory, saved._address = library.scratch(call.saved_bytes, call.device, stream)
                saved._owners = memory, owners[: self.forward_inputs]
            results = call.run(library, stream, arrays, addresses, saved._address if saved else 0)
        finally:
            if with_other_context:
                leave_context()
        if saved is not None and self.fills_saved and call.saved_bytes:
            saved._origin = origin
        return results

    def _prepare(
        self, library: Library, layouts: tuple[Layout | None, ...], uses_saved: bool, options: tuple[Any, ...]
    ) -> "PreparedCall | TunedCall":
        views, ordinal = self._views(library, layouts)
        options = (uses_saved, *options) if self.forward_inputs else options
        planned = self.make_plan(open_device(ordinal).gpu, views, *options)
        prepare = partial(PreparedCall, self, views, ordinal=ordinal)
        return prepare(planned) if isinstance(planned, Plan) else TunedCall(planned, prepare, ordinal)


class Placed(NamedTuple):
    """One part of an index, on the device. Launches depend on its layout, and never on its contents."""

    buffer: str
    layout: Hashable
    matrix: DeviceMatrix


class IndexedOperation(_Signature):
    """A public function whose kernels also read an index that the host makes from `source`, such as a page plan.

    `check(gpu, views, *options)` gives a problem, once for each set of layouts. Every call runs
    `place(problem, source, queue)`, which gives hashable choices and the index's parts. The launches are
    `problem.plan(*choices, *layouts of the parts)`.
    """

    def __init__(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        check: Callable[..., Any],
        place: Callable[[Any, Any, Queue], tuple[tuple[Hashable, ...], list[Placed]]],
    ) -> None:
        super().__init__(inputs, outputs, ())
        self._make_problem, self._place = check, place
        self._checked = lru_cache(maxsize=512)(self._check)
        self._prepared = lru_cache(maxsize=1024)(self._prepare)
        on_forget.extend([self._checked.cache_clear, self._prepared.cache_clear])

    def __call__(self, arrays: Sequence[Array], options: tuple[Hashable, ...], source: object) -> list[Array]:
        library, layouts, addresses, _owners = self._read(arrays)
        problem, device, context = self._checked(library, layouts, options)
        with_other_context = enter_context(context)
        try:
            queue = Queue.current(library, device, context)
            choices, parts = self._place(problem, source, queue)
            buffers, part_layouts, matrices = zip(*parts, strict=True)
            call = self._prepared(library, layouts, problem, buffers, choices + part_layouts)
            for matrix in matrices:
                addresses.append(matrix.address)
                if queue.is_capturing:
                    hold_if_capturing(queue.stream, matrix.owner)
            return call.run(library, queue.stream, arrays, addresses)
        finally:
            if with_other_context:
                leave_context()

    def _check(
        self, library: Library, layouts: tuple[Layout | None, ...], options: tuple[Any, ...]
    ) -> tuple[Any, int, int]:
        views, ordinal = self._views(library, layouts)
        device = open_device(ordinal)
        return self._make_problem(device.gpu, views, *options), ordinal, device.context

    def _prepare(
        self,
        library: Library,
        layouts: tuple[Layout | None, ...],
        problem: Any,
        buffers: tuple[str, ...],
        arguments: tuple[Hashable, ...],
    ) -> "PreparedCall":
        views, ordinal = self._views(library, layouts)
        return PreparedCall(self, views, problem.plan(*arguments), ordinal, buffers)


class PreparedCall:
    def __init__(
        self, signature: _Signature, views: Mapping[str, View], plan: Plan, ordinal: int, index: Sequence[str] = ()
    ) -> None:
        """`index` names further buffers, whose addresses follow those of the arrays."""
        device = open_device(ordinal)
        self.device, self.context = ordinal, device.context
        self.saved_bytes = plan.sizes[SAVED]
        self._allocated = [(at, view) for at, view in enumerate(plan.results) if view and view.buffer not in views]
        self._restrided = [(at, view.strides) for at, view in self._allocated if not view.is_contiguous]
        self._offsets, self._scratch_bytes = plan.call_buffers()
        self._names, self._in_place = (*signature.names, *index), signature.in_place
        self._input_count = len(signature.inputs)
        self._inputs = [view for name, view in views.items() if name in signature.inputs]
        self._buffers = [view for name, view in views.items() if name not in signature.inputs]
        self._launcher = Launcher(plan, device)

    def run(
        self, library: Library, stream: int, arrays: Sequence[Array], addresses: list[int], saved_address: int = 0
    ) -> list[Array]:
        """Allocates what is missing, launches, and returns the results. The device's context must be current."""
        results = list(arrays[self._input_count :])
        for at, view in self._allocated:
            results[at], addresses[self._input_count + at] = library.empty(view.shape, view.dtype, self.device)
        for at, strides in self._restrided:
            results[at] = library.restrided(results[at], strides)
        scratch_address = 0
        if self._scratch_bytes:
            release_finished()
            _scratch, scratch_address = library.scratch(self._scratch_bytes, self.device, stream)
        launch_all(_bound(self, stream, scratch_address, saved_address, *addresses))
        return results

    def _bind(self, stream: int, scratch: int, saved: int, *arrays: int) -> list[BoundLaunch]:
        addresses = dict(zip(self._names, arrays, strict=True))
        if self._buffers:
            require_disjoint(self._buffers, self._inputs, addresses, self._in_place)
        addresses |= {buffer: scratch + offset for buffer, offset in self._offsets.items()} | {SAVED: saved}
        return self._launcher.bind(addresses, stream)


# Allocators hand out the same few addresses again and again. One cache for all calls bounds the memory.
_bound = lru_cache(maxsize=4096)(PreparedCall._bind)


class TunedCall:
    """A PreparedCall of the fastest candidate. Its first run outside a capture times them, unless one is known."""

    def __init__(self, candidates: Candidates, prepare: Callable[[Plan], PreparedCall], ordinal: int) -> None:
        device = open_device(ordinal)
        self.device, self.context = ordinal, device.context
        self.saved_bytes = max(plan.sizes[SAVED] for plan in candidates.plans)
        self._plans, self._prepare, self._tuning = candidates.plans, prepare, Tuning(candidates, device.name)
        choice = self._tuning.known_choice()
        self._chosen = None if choice is None else prepare(self._plans[choice])

    def run(
        self, library: Library, stream: int, arrays: Sequence[Array], addresses: list[int], saved_address: int = 0
    ) -> list[Array]:
        arguments = library, stream, arrays, addresses, saved_address
        if self._chosen is None:
            if is_capturing(stream):
                return self._prepare(self._plans[0]).run(*arguments)
            kernels = [launch.kernel for plan in self._plans for launch in plan.launches]
            load_kernels(kernels, open_device(self.device))  # compiles them side by side
            calls = [self._prepare(plan) for plan in self._plans]
            self._chosen = calls[self._tuning.choose([partial(call.run, *arguments) for call in calls], stream)]
        return self._chosen.run(*arguments)
