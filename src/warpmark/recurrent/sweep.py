"""Plans fused sweeps, which keep slices of the state in registers."""

from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

from warpmark.recurrent.finish import ArraySum, decay_shares, partial_target
from warpmark.recurrent.problem import Gradients, Problem
from warpmark.recurrent.scan import Scan, Timeline, scan_to_final
from warpmark.recurrent.slicing import Slicing
from warpmark.recurrent.sweep_schedule import Backward, Forward
from warpmark.recurrent.variants import CHUNK, tensor_kernel
from warpmark.runtime.params import Divisor, Tiled, all_have_boxes, loaded, stored
from warpmark.runtime.plan import SAVED, SCRATCH, Plan
from warpmark.runtime.views import View, divide_up

_SHARES_PER_BLOCK = 8


class DecayTerms(IntEnum):
    NONE = 0
    WITH_CARRY = 1
    WITH_SCORES = 2


class Refinement(IntEnum):
    NONE = 0
    STATES = 1
    TERMS = 2


class Job(NamedTuple):
    """SweepJob in kernels/sweep_stages.cuh. Its states have a row for each column of the output."""

    inputs: tuple[Tiled, ...] = (loaded(None),) * 4
    output: Tiled = stored(None)
    entering: View | None = None
    leaving: View | None = None
    final_adjoint: View | None = None
    decay_shares: View | None = None
    depth_slices: Divisor = Divisor(0)
    width_slices: Divisor = Divisor(0)
    batch: int = 0
    block_sequences: int = 1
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
            batch=problem.batch,
            include_current=problem.include_current,
        )

    @property
    def blocks(self) -> int:
        return self.depth_slices * self.width_slices

    def between(self, entering: View | None, leaving: View | None) -> "Job":
        """For a pass whose output is E wide, from [L,E] states."""
        return self._replace(entering=entering and entering.transposed(), leaving=leaving and leaving.transposed())


def _runs(problem: Problem, timeline: Timeline, block_sequences: int) -> int:
    return divide_up(problem.batch, block_sequences) * problem.heads * timeline.segments


def _resident(plan: Plan, jobs: tuple[Job, ...], *slicings: Slicing) -> int:
    return 1 + (all(slicing.can_share(plan.gpu) for slicing in slicings) and all_have_boxes(jobs))


def forward(
    plan: Plan, problem: Problem, schedule: Forward, context: View, final_state: View | None, saves: bool
) -> list[ArraySum]:
    slicing, timeline, sums = schedule.slicing, Timeline.of(problem, schedule.segment_length), list[ArraySum]()
    scan = Scan.for_segments(plan.gpu, problem.sizes)
    ends = scan.segment_ends(plan, problem, problem.recurrence(final_state), timeline, SAVED if saves else SCRATCH)
    target = partial_target(plan, sums, context, problem.heads * slicing.depth_slices)
    job = Job.of(problem, slicing, problem[:3], target).between(*ends)
    job, blocks = job._replace(block_sequences=schedule.round.block_sequences), job.blocks
    # Every slice of time reads the entering state, so the last one must not replace it.
    if timeline.segments == 1 and not problem.may_update_in_place:
        job = job._replace(slice_chunks=schedule.round.slice_chunks)
        blocks *= divide_up(problem.length, job.slice_chunks * CHUNK)
    kernel = tensor_kernel(
        plan.gpu,
        "sweep_forward",
        _resident(plan, (job,), slicing),
        element=problem.dtype,
        depth=slicing.depth,
        width=slicing.width,
        has_key=problem.has_key,
    )
    plan.launch(kernel, _runs(problem, timeline, job.block_sequences) * blocks, job, timeline, Divisor(blocks))
    return sums


def _latent_targets(
    plan: Plan, problem: Problem, grads: Gradients, schedule: Backward, sums: list[ArraySum]
) -> tuple[View | None, View | None]:
    """Where the query's and the key's pass write."""
    heads = problem.heads * schedule.latent_slicing.depth_slices
    if problem.has_key:
        query, key = (total and partial_target(plan, sums, total, heads) for total in (grads.query, grads.key))
        return query, key
    if not grads.query or schedule.adds:
        return grads.query, grads.query
    parts = partial_target(plan, sums, grads.query, 2 * heads)
    return parts.sliced(1, 0, heads), parts.sliced(1, heads, 2 * heads)


def _backward_jobs(
    plan: Plan, problem: Problem, schedule: Backward, grads: Gradients, is_saved: bool, sums: list[ArraySum]
) -> tuple[Job, ...]:
    """Plans what must come before the query's, the key's and the value's pass. A pass that is not needed is empty."""
    (query, key, value), timeline = problem[:3], Timeline.of(problem, schedule.segment_length)
    latent_pass, value_pass = schedule.latent_slicing, schedule.value_slicing
    query_target, key_target = _latent_targets(plan, problem, grads, schedule, sums)
    value_target = grads.value and partial_target(plan, sums, grads.value, problem.heads * value_pass.depth_slices)

    def with_terms(job: Job, terms: DecayTerms) -> Job:
        if not grads.decay:
            return job
        count = problem.batch * timeline.segments * job.blocks * _SHARES_PER_BLOCK
        return job._replace(decay_shares=decay_shares(plan, count, problem.heads), decay_terms=terms)

    scan, adjoint = Scan.for_segments(plan.gpu, problem.sizes), grads.recurrence(problem)
    adjoints = leaving = None
    if key_target or value_target or grads.decay:
        adjoints, leaving = scan.segment_ends(plan, problem, adjoint, timeline)
    elif grads.state:
        scan_to_final(plan, problem, adjoint)

    query_job = key_job = value_job = Job()
    if query_target or grads.decay:
        with plan.already_run(is_saved):
            states, _ = scan.segment_ends(
                plan, problem, problem.recurrence(None), timeline, SAVED if is_saved else SCRATCH
            )
        query_job = Job.of(problem, latent_pass, (grads.context, value, key), query_target, query)
        query_job = with_terms(query_job._replace(entering=states, final_adjoint=adjoints), DecayTerms.WITH_CARRY)
    if key_target or grads.decay:
        key_job = Job.of(problem, latent_pass, (value, grads.context, query), key_target, key)
        key_job = key_job._replace(entering=adjoints, reverse=True, adds_to_output=schedule.adds)
        key_job = with_terms(key_job, DecayTerms.WITH_SCORES)
    if value_target or leaving:
        value_job = Job.of(problem, value_pass, (key, query, grads.context), value_target)
        value_job = value_job.between(adjoints, leaving)._replace(reverse=True)
    return query_job, key_job, value_job


def _refinement(problem: Problem, timeline: Timeline) -> Refinement:
    if problem.refines_states and problem.sizes.needs_refined_terms(CHUNK):
        return Refinement.TERMS
    is_lone = problem.refines_states and problem.sizes.has_few_runs(timeline.segments)
    return Refinement.STATES if is_lone else Refinement.NONE


def backward(plan: Plan, problem: Problem, schedule: Backward, grads: Gradients, is_saved: bool) -> list[ArraySum]:
    timeline, sums = Timeline.of(problem, schedule.segment_length), list[ArraySum]()
    jobs = _backward_jobs(plan, problem, schedule, grads, is_saved, sums)
    latent_pass, value_pass = schedule.latent_slicing, schedule.value_slicing
    kernel = tensor_kernel(
        plan.gpu,
        "sweep_backward",
        _resident(plan, jobs, latent_pass, value_pass),
        element=problem.dtype,
        latent_pass_depth=latent_pass.depth,
        latent_pass_width=latent_pass.width,
        value_pass_depth=value_pass.depth,
        value_pass_width=value_pass.width,
        has_key=problem.has_key,
        grad_decay=grads.decay is not None,
        refinement=int(_refinement(problem, timeline)),
    )
    for members, launch in schedule.rounds:
        running = tuple(
            job._replace(block_sequences=launch.block_sequences) if index in members else Job()
            for index, job in enumerate(jobs)
        )
        *starts, blocks = accumulate(job.blocks for job in running)
        runs = _runs(problem, timeline, launch.block_sequences)
        plan.launch(kernel, runs * blocks, running, timeline, *starts, Divisor(blocks))
    return sums
