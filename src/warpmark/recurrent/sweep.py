"""The schedule for narrow states: fused sweeps that keep the state in registers."""

from typing import NamedTuple

from warpmark.recurrent.finish import ArraySum, decay_shares, partial_target
from warpmark.recurrent.problem import Gradients, Problem, by_value_rows
from warpmark.recurrent.scan import Recurrence, Timeline, cut_time, scan, segment_ends
from warpmark.recurrent.variants import CHUNK, PARTS, tensor_kernel
from warpmark.runtime.device import Gpu
from warpmark.runtime.params import loaded, stored
from warpmark.runtime.plan import SAVED, SCRATCH, Plan
from warpmark.runtime.views import View, divide_up, round_up

_SQUARE = 64
_DEEPEST = 128
_SHARES_PER_BLOCK = 8


class Slicing(NamedTuple):
    """The part of a pass's state that one block carries, and how many such parts there are."""

    depth: int
    width: int
    depth_slices: int
    width_slices: int

    @classmethod
    def of(cls, full_depth: int, full_width: int, depth: int, width: int) -> "Slicing":
        return cls(depth, width, divide_up(full_depth, depth), divide_up(full_width, width))

    @classmethod
    def widest(cls, full_depth: int, full_width: int) -> "Slicing":
        """Two squares of the state fill a warpgroup's registers."""
        depth = round_up(full_depth, _SQUARE)
        return cls.of(full_depth, full_width, depth, 2 * _SQUARE if depth == _SQUARE < full_width else _SQUARE)

    @property
    def blocks(self) -> int:
        return self.depth_slices * self.width_slices

    def fits(self, gpu: Gpu, dtype: str, width_tiles: int = 1) -> bool:
        """Whether one stage fits shared memory, as kernels/sweep.cuh counts it."""
        numbers = CHUNK * (2 * self.depth + width_tiles * self.width) + self.depth * self.width
        staging = 16384 if gpu.is_hopper else 0 if dtype == "float32" else 8192
        return 3072 + staging + 2 * PARTS[dtype] * numbers <= gpu.shared_bytes


class Job(NamedTuple):
    """SweepJob in kernels/sweep.cuh."""

    entering: View | None = None
    leaving: View | None = None
    decay_shares: View | None = None
    depth_slices: int = 0
    width_slices: int = 0
    adds_to_output: bool = False

    @property
    def blocks(self) -> int:
        return self.depth_slices * self.width_slices

    def idle(self) -> "Job":
        return self._replace(depth_slices=0)


def _timeline(gpu: Gpu, problem: Problem) -> Timeline:
    return cut_time(gpu, problem, Slicing.widest(problem.latent, problem.embedding).blocks, CHUNK, 1.5)


def _units(gpu: Gpu, problem: Problem) -> int:
    return problem.batch * problem.heads * _timeline(gpu, problem).segments


def _forward_slicing(gpu: Gpu, problem: Problem) -> Slicing:
    widest = Slicing.widest(problem.latent, problem.embedding)
    narrow = Slicing.of(problem.latent, problem.embedding, widest.depth, _SQUARE)
    has_room = _units(gpu, problem) * narrow.blocks <= gpu.multiprocessors
    return narrow if has_room or not widest.fits(gpu, problem.dtype) else widest


def _is_tiny(gpu: Gpu, problem: Problem) -> bool:
    """Whether every square of all three backward passes can have a multiprocessor to itself."""
    squares = divide_up(problem.latent, _SQUARE) * divide_up(problem.embedding, _SQUARE)
    return 3 * squares * _units(gpu, problem) <= gpu.multiprocessors


def _backward_slicings(gpu: Gpu, problem: Problem) -> tuple[Slicing, Slicing]:
    """For the query's and the key's pass, and for the value's."""
    sizes = (problem.embedding, problem.latent), (problem.latent, problem.embedding)
    if _is_tiny(gpu, problem):
        return Slicing.of(*sizes[0], _SQUARE, _SQUARE), Slicing.of(*sizes[1], _SQUARE, _SQUARE)
    # The decay's terms leave the first two passes no registers for a second square of width.
    return Slicing.of(*sizes[0], round_up(problem.embedding, _SQUARE), _SQUARE), _forward_slicing(gpu, problem)


def takes_forward(gpu: Gpu, problem: Problem) -> bool:
    return problem.latent <= _DEEPEST and _forward_slicing(gpu, problem).fits(gpu, problem.dtype)


def takes_backward(gpu: Gpu, problem: Problem) -> bool:
    if max(problem.latent, problem.embedding) > _DEEPEST:
        return False
    latent_pass, value_pass = _backward_slicings(gpu, problem)
    return latent_pass.fits(gpu, problem.dtype, 1 + problem.has_key) and value_pass.fits(gpu, problem.dtype)


def _state_ends(plan: Plan, problem: Problem, final_state: View | None, saves: bool) -> tuple[View | None, View | None]:
    recurrence = Recurrence(problem.key, problem.value, problem.state, final_state, reverse=False)
    return segment_ends(plan, problem, recurrence, _timeline(plan.gpu, problem), SAVED if saves else SCRATCH)


def forward(plan: Plan, problem: Problem, context: View, final_state: View | None, saves: bool) -> None:
    slicing = _forward_slicing(plan.gpu, problem)
    job = Job(*_state_ends(plan, problem, final_state, saves), None, *slicing[2:])
    plan.launch(
        tensor_kernel(
            plan.gpu,
            "sweep_forward",
            Element=problem.dtype,
            kDepth=slicing.depth,
            kWidth=slicing.width,
            kHasKey=problem.has_key,
        ),
        _units(plan.gpu, problem) * job.blocks,
        *(loaded(problem.query), loaded(problem.key), loaded(problem.value), stored(context)),
        *(_timeline(plan.gpu, problem), job, problem.include_current),
    )


def _latent_targets(
    plan: Plan, problem: Problem, grads: Gradients, slices: int, sums: list[ArraySum]
) -> tuple[View | None, View | None]:
    """Where the query's and the key's pass write. If that is one place, the second must follow the first and add."""
    heads = problem.heads * slices
    if problem.has_key:
        query, key = (total and partial_target(plan, sums, total, heads) for total in (grads.query, grads.key))
        return query, key
    if not grads.query or not _is_tiny(plan.gpu, problem):
        return grads.query, grads.query
    parts = partial_target(plan, sums, grads.query, 2 * heads)
    return parts.sliced(1, 0, heads), parts.sliced(1, heads, 2 * heads)


def backward(plan: Plan, problem: Problem, grads: Gradients, is_saved: bool) -> list[ArraySum]:
    gpu, sums = plan.gpu, list[ArraySum]()
    timeline = _timeline(gpu, problem)
    latent_pass, value_pass = _backward_slicings(gpu, problem)
    query_target, key_target = _latent_targets(plan, problem, grads, latent_pass.depth_slices, sums)
    value_target = grads.value and partial_target(plan, sums, grads.value, problem.heads * value_pass.depth_slices)
    key_follows = query_target is not None and key_target == query_target

    def latent_job(entering: View | None, adds: bool) -> Job:
        count = problem.batch * timeline.segments * latent_pass.blocks * _SHARES_PER_BLOCK
        shares = grads.decay and decay_shares(plan, count, problem.heads)
        return Job(by_value_rows(entering), None, shares, *latent_pass[2:], adds)

    query_job = key_job = value_job = Job()
    if query_target or grads.decay:
        with plan.already_run(is_saved):
            query_job = latent_job(_state_ends(plan, problem, None, is_saved)[0], False)
    adjoint = Recurrence(problem.query, grads.context, grads.final_state, grads.state, reverse=True)
    if key_target or grads.decay or value_target:
        entering, leaving = segment_ends(plan, problem, adjoint, timeline)
        if key_target or grads.decay:
            key_job = latent_job(entering, key_follows)
        if value_target or leaving:
            value_job = Job(entering, leaving, None, *value_pass[2:])
    elif grads.state:
        scan(plan, problem, adjoint)

    kernel = tensor_kernel(
        gpu,
        "sweep_backward",
        Element=problem.dtype,
        kLatentPassDepth=latent_pass.depth,
        kLatentPassWidth=latent_pass.width,
        kValuePassDepth=value_pass.depth,
        kValuePassWidth=value_pass.width,
        kHasKey=problem.has_key,
        kGradDecay=grads.decay is not None,
    )
    rounds = [(query_job, key_job, value_job)]
    if key_follows:
        rounds = [(query_job, key_job.idle(), Job()), (Job(), key_job, value_job)]
    for jobs in rounds:
        plan.launch(
            kernel,
            _units(gpu, problem) * sum(job.blocks for job in jobs),
            *map(loaded, (problem.query, problem.key, problem.value, grads.context)),
            *map(stored, (query_target, key_target, value_target)),
            *(timeline, *jobs, problem.include_current),
        )
    return sums
