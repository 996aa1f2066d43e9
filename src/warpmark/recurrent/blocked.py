"""The schedule for wide states: long blocks of tokens, all worked on at once as matrix products.

Within a block the context is the quadratic form, lower triangle only. A scan stores the state between blocks.
"""

from math import sqrt
from typing import NamedTuple

from warpmark.recurrent.finish import ArraySum, decay_shares, partial_target
from warpmark.recurrent.problem import Gradients, Problem, Recurrence
from warpmark.recurrent.scan import scan
from warpmark.recurrent.variants import PARTS, plain_kernel, tensor_kernel, widest_accumulator
from warpmark.runtime.params import Divisor, Struct, loaded, stored
from warpmark.runtime.plan import SAVED, SCRATCH, Plan
from warpmark.runtime.views import View, divide_up, round_up

_TILE_ROWS = 128
_SHARES_PER_TILE = 8
_CARRY_TERM_ROWS, _CARRY_TERM_WARPS = 16, 4
_PRODUCTS_PER_STORED_NUMBER = 440  # multiply-adds in the time that writing and reading one number takes


def block_length(problem: Problem) -> int:
    """Balances the scores, which grow with a block's length, against the snapshots, which shrink with it."""
    harmonic = problem.latent * problem.embedding / (problem.latent + problem.embedding)
    balanced = max(sqrt(2 * _PRODUCTS_PER_STORED_NUMBER * harmonic), harmonic)
    # Below 4 LE / (L + E) tokens the quadratic form takes fewer products than carrying a state does.
    is_short = problem.length <= max(balanced, 0 if problem.state else 4 * harmonic)
    return round_up(problem.length, _TILE_ROWS) if is_short else max(1, round(balanced / _TILE_ROWS)) * _TILE_ROWS


class Intermediates(NamedTuple):
    snapshots: View | None
    scores: View | None
    slopes: View | None


class Blocks:
    """Plans the kernels of one problem."""

    def __init__(self, plan: Plan, problem: Problem) -> None:
        self.plan, self.problem = plan, problem
        self.length = block_length(problem)
        self.count = divide_up(problem.length, self.length)
        last_length = problem.length - (self.count - 1) * self.length
        self.row_tiles = self.length // _TILE_ROWS, divide_up(last_length, _TILE_ROWS)  # of a block, and of the last

    def new_scores(self, buffer: str = SCRATCH) -> View:
        return self.plan.allocate(self.problem.stored_dtype, (*self.problem.query.shape[:3], self.length), buffer)

    def snapshots(self, recurrence: Recurrence, buffer: str = SCRATCH) -> View | None:
        """Scans. Returns the state that enters each block, or None if that is zero throughout."""
        problem, snapshots = self.problem, None
        if recurrence.initial or self.count > 1:
            shape = problem.batch, problem.heads * self.count, problem.embedding, problem.latent
            snapshots = self.plan.allocate(problem.stored_dtype, shape, buffer)
        if snapshots or recurrence.final:
            scan(self.plan, problem, recurrence, snapshots, self.length)
        return snapshots

    def intermediates(
        self, final_state: View | None, buffer: str, *, states: bool, scores: bool, slopes: bool
    ) -> Intermediates:
        problem = self.problem
        kept = Intermediates(
            self.snapshots(problem.recurrence(final_state), buffer) if states else None,
            self.new_scores(buffer) if scores else None,
            self.new_scores(buffer) if slopes else None,
        )
        if scores or slopes:
            self.score(problem.query, problem.key, kept.scores, slopes=kept.slopes)
        return kept

    def for_backward(self, final_state: View | None) -> Intermediates:
        return self.intermediates(final_state, SAVED, states=True, scores=True, slopes=self.problem.decay is not None)

    def _grid(self, tiles_per_block: int, tiles_of_last: int, shares_per_tile: int) -> tuple[int, Struct]:
        """The number of tiles, and the BlockGrid of kernels/blocks.cuh."""
        problem = self.problem
        tiles_per_head = (self.count - 1) * tiles_per_block + tiles_of_last
        tiles = problem.batch * problem.heads * tiles_per_head
        count = problem.batch * tiles_per_head * shares_per_tile
        shares = decay_shares(self.plan, count, problem.heads) if count else None
        divisors = map(Divisor, (problem.heads, tiles_per_head, tiles_per_block))
        return tiles, (problem.decay, shares, *divisors, problem.length, self.length, self.count, tiles)

    def score(
        self,
        rows: View,
        columns: View,
        scores: View | None,
        *,
        slopes: View | None = None,
        partner_slopes: View | None = None,
        mirrors: bool = False,
    ) -> None:
        problem, (whole, last) = self.problem, (side * (side + 1) // 2 for side in self.row_tiles)
        tiles, grid = self._grid(whole, last, _SHARES_PER_TILE * bool(partner_slopes))
        self.plan.launch(
            tensor_kernel(self.plan.gpu, "block_scores", Element=problem.dtype, Stored=problem.stored_dtype),
            min(tiles, self.plan.gpu.multiprocessors),
            *(loaded(rows), loaded(columns), stored(scores), stored(slopes), loaded(partner_slopes)),
            *(grid, problem.include_current, rows == columns, mirrors),
        )

    def mix(
        self,
        arrays: tuple[View, View | None, View | None, View],
        output: View | None,
        *,
        reverse: bool = False,
        is_latent: bool = False,
        partner: View | None = None,
        both_triangles: bool = False,
        adds: bool = False,
    ) -> None:
        """`arrays` are the pass's queries, snapshots, scores and values. With `is_latent` the output is L wide."""
        problem, gpu = self.problem, self.plan.gpu
        _, snapshots, _, values = arrays
        partner = snapshots and partner
        if not output and not partner:
            return
        columns = widest_accumulator(gpu, problem.dtype) if values.shape[3] > 128 else 128
        if not gpu.is_hopper and PARTS[problem.dtype] > 1:
            columns = 64  # leaves registers for the second accumulator
        whole, last = (rows * divide_up(values.shape[3], columns) for rows in self.row_tiles)
        tiles, grid = self._grid(whole, last, _SHARES_PER_TILE * bool(partner))
        resident = min(tiles, gpu.multiprocessors)
        self.plan.launch(
            tensor_kernel(
                gpu,
                "block_mix",
                Element=problem.dtype,
                Stored=problem.stored_dtype,
                kColumns=columns,
                kReverse=reverse,
                kStateTransposed=is_latent,
            ),
            resident,
            *(*map(loaded, arrays), loaded(partner), stored(output), grid),
            *(*map(Divisor, (*self.row_tiles, resident)), both_triangles, adds),
        )

    def carry_term(self, states: View, adjoints: View) -> None:
        per_block = divide_up(self.problem.embedding, _CARRY_TERM_ROWS)
        tiles, grid = self._grid(per_block, per_block, _CARRY_TERM_WARPS)
        kernel = plain_kernel(
            "block_carry_term", 32 * _CARRY_TERM_WARPS, 0, Stored=states.dtype, kRows=_CARRY_TERM_ROWS
        )
        self.plan.launch(kernel, tiles, states, adjoints, grid)


def forward(plan: Plan, problem: Problem, context: View, final_state: View | None, saves: bool) -> None:
    blocks = Blocks(plan, problem)
    if saves:
        kept = blocks.for_backward(final_state)
    else:
        kept = blocks.intermediates(final_state, SCRATCH, states=True, scores=True, slopes=False)
    blocks.mix((problem.query, kept.snapshots, kept.scores, problem.value), context)


def backward(plan: Plan, problem: Problem, grads: Gradients, is_saved: bool) -> list[ArraySum]:
    blocks, sums = Blocks(plan, problem), list[ArraySum]()
    query, key, value = problem[:3]
    grad_key = grads.key if problem.has_key else grads.query
    if is_saved:
        with plan.already_run():
            kept = blocks.for_backward(None)
        if problem.refines_states:
            kept = kept._replace(snapshots=blocks.snapshots(problem.recurrence(None)))
    else:
        kept = blocks.intermediates(
            None, SCRATCH, states=bool(grads.query or grads.decay), scores=bool(grads.value), slopes=bool(grads.decay)
        )

    adjoint, adjoints = grads.recurrence(problem), None
    if grad_key or grads.value or grads.decay:
        adjoints = blocks.snapshots(adjoint)
    elif grads.state:
        scan(plan, problem, adjoint)
    if grads.decay and kept.snapshots and adjoints:
        blocks.carry_term(kept.snapshots, adjoints)

    if grads.query or grad_key or grads.decay:
        grad_scores = blocks.new_scores() if grads.query or grad_key else None
        blocks.score(grads.context, value, grad_scores, partner_slopes=grads.decay and kept.slopes)
        # Both of the query's roles then multiply the same values, so their scores add up first.
        is_symmetric = bool(grads.query and not problem.has_key and not adjoints)
        if is_symmetric:
            blocks.score(value, grads.context, grad_scores, mirrors=True)
        query_pass = grads.context, kept.snapshots, grad_scores, key
        blocks.mix(query_pass, grads.query, is_latent=True, partner=grads.decay and query, both_triangles=is_symmetric)
        if not is_symmetric:
            key_pass = value, adjoints, grad_scores, query
            blocks.mix(
                key_pass, grad_key, reverse=True, is_latent=True, partner=grads.decay and key, adds=not problem.has_key
            )
    if grads.value:
        target = partial_target(plan, sums, grads.value, problem.heads)
        blocks.mix((key, adjoints, kept.scores, grads.context), target, reverse=True)
    return sums
