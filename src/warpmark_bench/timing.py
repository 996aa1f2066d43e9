"""Device time and call time, in seconds. Several calls are timed in alternating order, so that drift hits all alike."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import cupy

import warpmark
from warpmark_bench.memory import private_pool
from warpmark_bench.workload import Call

# Several times any L2. Reading it also takes over 100 µs, in which the host queues the work to be timed.
FLUSH_BYTES = 512 << 20

# Work that runs back to back meets the power cap after a varying time, and the clocks then stay low for about 0.1 s.
# So the GPU rests before a series, and after each sample for a multiple of the sample's time.
FIRST_REST_SECONDS = 0.2
REST_FACTOR = 3
LONGEST_REST_SECONDS = 0.03
# A rest adds some microseconds to the next call's wall time. Calls that wait less for the GPU stay under the cap.
SHORTEST_RESTED_WAIT_SECONDS = 0.5e-3

_REST_SOURCE = r"""
__device__ unsigned long long now() {
  unsigned long long nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

extern "C" __global__ void rest(unsigned long long nanoseconds) {
  const unsigned long long end = now() + nanoseconds;
  while (now() < end) __nanosleep(2000);
}
"""

Result = TypeVar("Result")


@functools.cache
def measuring_stream() -> Any:
    """The one stream of all measurements, since the default stream cannot be captured."""
    return cupy.cuda.Stream(non_blocking=True)


def synchronize() -> None:
    cupy.cuda.runtime.deviceSynchronize()


class Replay(Generic[Result]):
    """A warmed-up call, captured from CuPy's current stream. Calling it runs the graph, which rewrites `result`."""

    def __init__(self, call: Callable[[], Result]) -> None:
        stream = cupy.cuda.get_current_stream()
        # The graph keeps using memory that the call has freed, so nothing else may be given that memory.
        self._memory = getattr(warpmark, "GraphMemory", contextlib.nullcontext)()  # old commits have none
        with self._memory, cupy.cuda.using_allocator(private_pool(self).malloc):
            stream.begin_capture()
            try:
                self.result = call()
            finally:
                self._graph = stream.end_capture()

    def __call__(self) -> None:
        self._graph.launch()


def device_times(
    replays: Mapping[str, Call], samples: int, warmup: int = 1, first_rest_seconds: float = FIRST_REST_SECONDS
) -> dict[str, list[float]]:
    """The time between CUDA events round each replay, which starts with none of its data in L2."""
    stream = cupy.cuda.get_current_stream()
    flush = cupy.zeros(FLUSH_BYTES // 4, cupy.int32)
    events = {name: [(cupy.cuda.Event(), cupy.cuda.Event()) for _ in range(warmup + samples)] for name in replays}
    rests = {name: _rest_after(min(wall_time(replay), wall_time(replay))) for name, replay in replays.items()}
    _rest(first_rest_seconds)
    for sample, name in _alternate(replays, warmup + samples):
        start, stop = events[name][sample]
        flush.max()  # a write would leave dirty lines, and the replay would pay to evict them
        start.record(stream)
        replays[name]()
        stop.record(stream)
        _rest(rests[name])
    synchronize()
    return {name: [cupy.cuda.get_elapsed_time(*pair) / 1e3 for pair in events[name][warmup:]] for name in replays}


def call_times(
    calls: Mapping[str, Call], samples: int, warmup: int = 1, lead_in: bool = False
) -> dict[str, list[float]]:
    """The wall time of each call.

    With `lead_in`, a call that follows another's first runs once untimed. It would otherwise pay for the other's
    traces: cold processor caches, and a memory pool that hands out other addresses.
    """
    times: dict[str, list[float]] = {name: [] for name in calls}
    previous = None
    for _, name in _alternate(calls, warmup + samples):
        if lead_in and previous not in (None, name):
            calls[name]()
        on_host, waiting = _host_and_waiting_time(calls[name])
        times[name].append(on_host + waiting)
        if waiting > SHORTEST_RESTED_WAIT_SECONDS:
            _rest(_rest_after(waiting))
        previous = name
    return {name: values[warmup:] for name, values in times.items()}


def wall_time(call: Call) -> float:
    """From an idle GPU to an idle GPU."""
    return sum(_host_and_waiting_time(call))


def as_samples(seconds: Iterable[float]) -> dict[str, Any]:
    """The form in which a `track_*` gets asv's statistics. Whole nanoseconds keep the result files small."""
    return {"samples": [round(sample, 9) for sample in seconds], "number": 1}


def _host_and_waiting_time(call: Call) -> tuple[float, float]:
    synchronize()
    start = time.perf_counter()
    call()
    returned = time.perf_counter()
    synchronize()
    return returned - start, time.perf_counter() - returned


def _rest(seconds: float) -> None:
    """Holds the current stream with one sleeping thread. Unlike an idle GPU, it keeps its clocks and its queue."""
    _rest_kernel()((1,), (1,), (cupy.uint64(seconds * 1e9),))


def _rest_after(seconds: float) -> float:
    return min(REST_FACTOR * seconds, LONGEST_REST_SECONDS)


@functools.cache
def _rest_kernel() -> Any:
    return cupy.RawKernel(_REST_SOURCE, "rest")


def _alternate(calls: Mapping[str, Call], rounds: int) -> Iterator[tuple[int, str]]:
    names = list(calls)
    for index in range(rounds):
        yield from ((index, name) for name in names)
        names.reverse()
