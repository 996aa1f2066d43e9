"""The schedule for narrow states: fused sweeps that keep the state in registers."""

from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

from warpmark.recurrent.finish import ArraySum, decay_shares, partial_target
from warpmark.recurrent.problem import AVERAGING_RUNS, Gradients, Problem, by_value_rows
from warpmark.recurrent.scan import Timeline, cut_time, scan, segment_ends
from warpmark.recurrent.variants import CHUNK, PARTS, tensor_kernel
from warpmark.runtime.device import SMALL_BYTES, Gpu
from warpmark.runtime.params import Divisor, Tiled, loaded, stored
from warpmark.runtime.plan import SAVED, SCRATCH, Plan
from warpmark.runtime.views import ITEM_BYTES, View, divide_up, round_up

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
        landing = _SQUARE**2 * ITEM_BYTES[dtype] if gpu.is_hopper and PARTS[dtype] > 1 else 0
        return SMALL_BYTES + staging + landing + 2 * PARTS[dtype] * numbers <= gpu.shared_bytes


class DecayTerms(IntEnum):
    NONE = 0
    WITH_CARRY = 1
    WITH_SCORES = 2


class Job(NamedTuple):
    """SweepJob in kernels/sweep.cuh."""

    inputs: tuple[Tiled, ...] = (loaded(None),) * 4
    output: Tiled = stored(None)
    entering: View | None = None
    leaving: View | None = None
    final_adjoint: View | None = None
    decay_shares: View | None = None
    depth_slices: Divisor = Divisor(0)
    width_slices: Divisor = Divisor(0)
    slice_chunks: int = 1 << 30
    reverse: bool = False
    adds_to_output: bool = False
    include_current: bool = False
    decay_terms: DecayTerms = DecayTerms.NONE

    @classmethod
    def of(
        cls,
        problem: Problem,
        slicing: Slicing,
        arrays: tuple[View, View, View],
        output: View | None,
        partner: View | None = None,
    ) -> "Job":
        """`arrays` are the pass's queries, keys and values."""
        return cls(
            tuple(map(loaded, (*arrays, partner))),
            stored(output),
            depth_slices=Divisor(slicing.depth_slices),
            width_slices=Divisor(slicing.width_slices),
            include_current=problem.include_current,
        )

    @property
    def blocks(self) -> int:
        return self.depth_slices * self.width_slices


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
    recurrence = problem.recurrence(final_state)
    return segment_ends(plan, problem, recurrence, _timeline(plan.gpu, problem), SAVED if saves else SCRATCH)


def forward(plan: Plan, problem: Problem, context: View, final_state: View | None, saves: bool) -> None:
    slicing = _forward_slicing(plan.gpu, problem)
    entering, leaving = _state_ends(plan, problem, final_state, saves)
    job = Job.of(problem, slicing, problem[:3], context)._replace(entering=entering, leaving=leaving)
    timeline, units = _timeline(plan.gpu, problem), _units(plan.gpu, problem)
    chunks, room = divide_up(problem.length, CHUNK), plan.gpu.multiprocessors // (units * job.blocks)
    blocks = job.blocks
    # Every slice of time reads the entering state, so the last one must not replace it.
    if room > 1 and timeline.segments == 1 and not problem.may_update_in_place:
        job = job._replace(slice_chunks=divide_up(chunks, room))
        blocks *= divide_up(chunks, job.slice_chunks)
    plan.launch(
        tensor_kernel(
            plan.gpu,
            "sweep_forward",
            Element=problem.dtype,
            kDepth=slicing.depth,
            kWidth=slicing.width,
            kHasKey=problem.has_key,
        ),
        units * blocks,
        *(job, timeline, Divisor(blocks)),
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


def _backward_jobs(plan: Plan, problem: Problem, grads: Gradients, is_saved: bool, sums: list[ArraySum]) -> list[Job]:
    """Plans what must come before the query's, the key's and the value's pass. A pass that is not needed is empty."""
    (query, key, value), timeline = problem[:3], _timeline(plan.gpu, problem)
    latent_pass, value_pass = _backward_slicings(plan.gpu, problem)
    query_target, key_target = _latent_targets(plan, problem, grads, latent_pass.depth_slices, sums)
    value_target = grads.value and partial_target(plan, sums, grads.value, problem.heads * value_pass.depth_slices)

    def with_terms(job: Job, terms: DecayTerms) -> Job:
        if not grads.decay:
            return job
        count = problem.batch * timeline.segments * job.blocks * _SHARES_PER_BLOCK
        return job._replace(decay_shares=decay_shares(plan, count, problem.heads), decay_terms=terms)

    adjoint = grads.recurrence(problem)
    adjoints = leaving = None
    if key_target or value_target or grads.decay:
        adjoints, leaving = segment_ends(plan, problem, adjoint, timeline)
    elif grads.state:
        scan(plan, problem, adjoint)

    query_job = key_job = value_job = Job()
    if query_target or grads.decay:
        has_states = is_saved and not problem.refines_states
        with plan.already_run(has_states):
            states, _ = _state_ends(plan, problem, None, has_states)
        query_job = Job.of(problem, latent_pass, (grads.context, value, key), query_target, query)
        query_job = query_job._replace(entering=by_value_rows(states), final_adjoint=by_value_rows(adjoints))
        query_job = with_terms(query_job, DecayTerms.WITH_CARRY)
    if key_target or grads.decay:
        adds = key_target is not None and key_target == query_target
        key_job = Job.of(problem, latent_pass, (value, grads.context, query), key_target, key)
        key_job = key_job._replace(entering=by_value_rows(adjoints), reverse=True, adds_to_output=adds)
        key_job = with_terms(key_job, DecayTerms.WITH_SCORES)
    if value_target or leaving:
        value_job = Job.of(problem, value_pass, (key, query, grads.context), value_target)
        value_job = value_job._replace(entering=adjoints, leaving=leaving, reverse=True)
    return [query_job, key_job, value_job]


def backward(plan: Plan, problem: Problem, grads: Gradients, is_saved: bool) -> list[ArraySum]:
    gpu, sums = plan.gpu, list[ArraySum]()
    jobs = _backward_jobs(plan, problem, grads, is_saved, sums)
    latent_pass, value_pass = _backward_slicings(gpu, problem)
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
        kRefined=problem.refines_states and problem.batch * _timeline(gpu, problem).segments < AVERAGING_RUNS,
    )
    rounds = [[0], [1, 2]] if jobs[1].adds_to_output else [[0, 1, 2]]
    if PARTS[problem.dtype] > 1 and latent_pass[:2] != value_pass[:2]:
        # Memory is not their limit, and side by side two such kernels evict each other's instructions.
        rounds = [*([index for index in members if index < 2] for members in rounds), [2]]
    for members in rounds:
        running = [job if index in members else Job() for index, job in enumerate(jobs)]
        starts = list(accumulate(job.blocks for job in running))
        plan.launch(
            kernel,
            _units(gpu, problem) * starts[-1],
            tuple(running),
            _timeline(gpu, problem),
            *starts[:2],
            Divisor(starts[2]),
        )
    return sums
