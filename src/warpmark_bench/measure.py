"""Measures one workload: errors first, and then, for what is right, times beside its rivals'."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from warpmark_bench import gpu
from warpmark_bench.arrays import Arrays, on_device
from warpmark_bench.errors import Errors, compare
from warpmark_bench.memory import release_cached_memory, scratch_bytes
from warpmark_bench.profiles import PROFILES, Profile
from warpmark_bench.timing import Replay, call_times, device_times, measuring_stream, wall_time
from warpmark_bench.workload import Call, Rival, Workload

# A rival this slow does not feel the others' traces, so it takes a third of the samples, after theirs.
SLOW_SECONDS = 0.01
# Peers round more than warpmark may, so this only tells whether one computes the same function.
RIVAL_ERROR_LIMIT = 0.02
_OURS, _OURS_IN_TORCH = "warpmark", "warpmark.torch"


@dataclass
class Timing:
    """Samples in seconds. With a `failure` there are none."""

    device: list[float] = field(default_factory=list)
    call: list[float] = field(default_factory=list)
    failure: str | None = None


@dataclass
class RivalResult:
    is_baseline: bool
    error: float | None = None
    timing: Timing = field(default_factory=Timing)


@dataclass
class PassResult:
    scratch_bytes: int | None
    timing: Timing = field(default_factory=Timing)
    rivals: dict[str, RivalResult] = field(default_factory=dict)
    clocks: gpu.Clocks | None = None
    through_torch: Timing | None = None


@dataclass
class CaseResult:
    workload: Workload
    errors: Errors = field(default_factory=dict)
    passes: dict[str, PassResult] = field(default_factory=dict)
    differing_bits: int | None = None


class _Contender(NamedTuple):
    """A call whose result was right."""

    call: Call
    replay: Call | None
    timing: Timing


def measure(workload: Workload, rival_kinds: Collection[str] = (), profile: Profile = PROFILES["full"]) -> CaseResult:
    with measuring_stream():
        result = _measure_case(workload, rival_kinds, profile)
        release_cached_memory()
    return result


def check(workload: Workload) -> CaseResult:
    """The errors alone."""
    with measuring_stream():
        inputs = workload.inputs()
        results = workload.untimed_results(inputs)
        for call in workload.calls(inputs).values():
            results |= call()
        return CaseResult(workload, compare(results, workload.reference(inputs)))


def _measure_case(workload: Workload, rival_kinds: Collection[str], profile: Profile) -> CaseResult:
    inputs = workload.inputs()
    reference = workload.reference(inputs)
    result = CaseResult(workload, compare(workload.untimed_results(inputs), reference))
    result.differing_bits = workload.differing_bits(inputs)
    untimed_failure = workload.describe_failure(result.errors, inputs, reference)
    with workload.rivals(inputs, reference, rival_kinds) as rivals, _torch_calls(workload, inputs, profile) as in_torch:
        for pass_name, call in workload.calls(inputs).items():
            release_cached_memory()
            scratch = scratch_bytes(call)  # also the warm-up for the capture
            measured = result.passes[pass_name] = PassResult(scratch if workload.allocates_from_cupy else None)
            replay = Replay(call) if workload.has_device_time else None
            errors = compare(_replayed_results(replay) if replay else call(), reference)
            result.errors |= errors
            measured.timing.failure = workload.describe_failure(errors, inputs, reference) or untimed_failure
            if measured.timing.failure is None:
                ours = {_OURS: _Contender(call, replay, measured.timing)}
                if pass_name in in_torch:
                    ours |= _check_through_torch(measured, in_torch[pass_name], workload, inputs, reference)
                _time_pass(measured, ours, rivals, pass_name, profile)
                del ours
            del replay
    return result


@contextmanager
def _torch_calls(workload: Workload, inputs: Arrays, profile: Profile) -> Iterator[Mapping[str, Callable[[], Arrays]]]:
    if not profile.through_torch:
        yield {}
        return
    from warpmark_bench.torch_peer import running_peers  # imports PyTorch

    with running_peers():
        yield workload.torch_calls(inputs)


def _check_through_torch(
    result: PassResult, call: Callable[[], Arrays], workload: Workload, inputs: Arrays, reference: Arrays
) -> dict[str, _Contender]:
    from warpmark_bench.torch_peer import TorchReplay

    timing = result.through_torch = Timing()
    try:
        replay = TorchReplay(call) if workload.has_device_time else None
        if replay:
            replay()
        results = {name: on_device(tensor) for name, tensor in (replay.result if replay else call()).items()}
        timing.failure = workload.describe_failure(compare(results, reference), inputs, reference)
    except Exception as error:  # the other interface keeps its figures
        timing.failure = f"{type(error).__name__}: {error}"
    return {} if timing.failure else {_OURS_IN_TORCH: _Contender(call, replay, timing)}


def _replayed_results(replay: Replay[Arrays]) -> Arrays:
    """Results that only the graph can have written: all-ones bytes are NaN in every float type."""
    for array in replay.result.values():
        array.data.memset_async(0xFF, array.nbytes)
    replay()
    return replay.result


def _time_pass(
    result: PassResult,
    ours: Mapping[str, _Contender],
    rivals: list[Rival],
    pass_name: str,
    profile: Profile,
) -> None:
    calls = {name: own.call for name, own in ours.items()}
    replays = {name: own.replay for name, own in ours.items() if own.replay}
    timings = {name: own.timing for name, own in ours.items()}
    for rival in (rival for rival in rivals if pass_name in rival.calls):
        outcome = result.rivals[rival.name] = RivalResult(rival.is_baseline)
        try:
            outcome.error = rival.error()
            if not outcome.error <= RIVAL_ERROR_LIMIT:
                raise ValueError(f"wrong result: its error is {outcome.error:.2e}")
            rival.calls[pass_name]()
            if rival.capture:
                replays[rival.name] = rival.capture(rival.calls[pass_name])
        except Exception as error:  # a peer that cannot run this case must not cost the other figures
            outcome.timing.failure = f"{type(error).__name__}: {error}"
        else:
            calls[rival.name], timings[rival.name] = rival.calls[pass_name], outcome.timing

    warmup, least = profile.warmup, profile.repetitions
    samples = max(least, profile.device_samples)
    for name, seconds in device_times(replays, samples, warmup, profile.first_rest_seconds).items():
        timings[name].device = seconds
    result.clocks = gpu.clocks()
    slow = {name: calls.pop(name) for name in list(calls) if name not in ours and wall_time(calls[name]) > SLOW_SECONDS}
    times = call_times(calls, max(least, profile.call_samples), warmup, lead_in=True)
    for name, seconds in (times | call_times(slow, max(least, profile.call_samples // 3), warmup=0)).items():
        timings[name].call = seconds
