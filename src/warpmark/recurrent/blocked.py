"""Plans the schedule for wide states: long blocks of tokens, all worked on at once as matrix products.

Within a block the context is the quadratic form, lower triangle only. A scan stores the state between blocks.
"""

from typing import NamedTuple

from warpmark.recurrent.blocked_schedule import TILE_ROWS, Blocking, mix_columns, tile_bands
from warpmark.recurrent.finish import ArraySum, decay_shares, partial_target
from warpmark.recurrent.problem import Gradients, Problem, Recurrence, Tiles
from warpmark.recurrent.scan import Scan, scan_to_final
from warpmark.recurrent.variants import banded_kernel, plain_kernel, resident_blocks
from warpmark.runtime.params import Divisor, Struct, by_rows, loaded, stored
from warpmark.runtime.plan import SAVED, SCRATCH, Plan
from warpmark.runtime.views import View, divide_up

_WARPS_PER_BAND = 4  # each writes a share of the decay's gradient
_CARRY_TERM_ROWS, _CARRY_TERM_WARPS = 64, 4


class Intermediates(NamedTuple):
    snapshots: Tiles | None
    scores: Tiles | None
    slopes: Tiles | None


class Blocks:
    """Plans the kernels of one problem."""

    def __init__(self, plan: Plan, problem: Problem, blocking: Blocking) -> None:
        self.plan, self.problem, self.length, self.slice_depth = plan, problem, blocking.length, blocking.slice_depth
        self.count, self.slices = divide_up(problem.length, self.length), divide_up(problem.latent, self.slice_depth)
        self.bands = tile_bands(plan.gpu, problem.sizes)
        self.room = plan.gpu.multiprocessors * resident_blocks(plan.gpu, self.bands)
        last_length = problem.length - (self.count - 1) * self.length
        self.row_tiles = self.length // TILE_ROWS, divide_up(last_length, TILE_ROWS)  # of a block, and of the last

    def _allocate(self, per_head: int, rows: int, columns: int, buffer: str) -> Tiles:
        problem = self.problem
        matrices = problem.batch, problem.heads * per_head
        values = self.plan.allocate(problem.dtype, (*matrices, rows, columns), buffer)
        squares = *matrices, divide_up(rows, TILE_ROWS), divide_up(columns, TILE_ROWS)
        if problem.dtype != "float16":
            return Tiles(values, None)
        return Tiles(values, self.plan.allocate("float32", squares, buffer).sliced(3, 0, squares[3]))

    def new_scores(self, slices: int, buffer: str = SCRATCH) -> Tiles:
        return self._allocate(slices, self.problem.length, min(self.length, self.problem.length), buffer)

    def snapshots(self, recurrence: Recurrence, buffer: str = SCRATCH) -> Tiles | None:
        """Scans. Returns the state that enters each block, or None if that is zero throughout."""
        problem, initial = self.problem, recurrence.initial
        is_operand = problem.dtype == "float32" and not problem.may_update_in_place
        if self.count == 1 and (is_operand or not initial):
            if recurrence.final:
                scan_to_final(self.plan, problem, recurrence)
            return initial and Tiles(initial, None)
        snapshots = self._allocate(self.count, problem.latent, problem.embedding, buffer)
        Scan.for_blocks(self.plan.gpu, problem.sizes).run(self.plan, problem, recurrence, snapshots, self.length)
        return snapshots

    def intermediates(
        self, final_state: View | None, buffer: str, *, states: bool, scores: bool, slopes: bool
    ) -> Intermediates:
        problem = self.problem
        kept_scores, kept_slopes = (self.new_scores(self.slices, buffer) if kept else None for kept in (scores, slopes))
        snapshots = self.snapshots(problem.recurrence(final_state), buffer) if states else None
        if scores or slopes:
            self.score(problem.query, problem.key, kept_scores, slopes=kept_slopes, is_over_latent=True)
        return Intermediates(snapshots, kept_scores, kept_slopes)

    def for_backward(self, final_state: View | None) -> Intermediates:
        return self.intermediates(final_state, SAVED, states=True, scores=True, slopes=self.problem.decay is not None)

    def _grid(
        self, tiles_of_blocks: tuple[int, int], shares_per_tile: int, *, is_sliced: bool, is_over_latent: bool
    ) -> tuple[int, Struct]:
        """From the tiles of a block and of the last: all tiles, and the BlockGrid of kernels/blocks.cuh."""
        problem, slices, (whole, last) = self.problem, self.slices if is_sliced else 1, tiles_of_blocks
        tiles_per_head = (self.count - 1) * whole + last
        tiles = problem.batch * slices * problem.heads * tiles_per_head
        count = tiles // problem.heads * shares_per_tile
        shares = decay_shares(self.plan, count, problem.heads) if count else None
        divisors = map(Divisor, (problem.heads, slices, tiles_per_head, whole))
        lengths = problem.length, self.length, self.count, tiles, self.slice_depth * is_over_latent
        return tiles, (problem.decay, shares, *divisors, *lengths)

    def score(
        self,
        rows: View,
        columns: View,
        scores: Tiles | None,
        *,
        is_over_latent: bool = False,
        slopes: Tiles | None = None,
        partner_slopes: Tiles | None = None,
        mirrors: bool = False,
    ) -> None:
        problem, (whole, last) = self.problem, (side * (side + 1) // 2 for side in self.row_tiles)
        tiles, grid = self._grid(
            (whole, last),
            self.bands * _WARPS_PER_BAND * bool(partner_slopes),
            is_sliced=is_over_latent or bool(partner_slopes),
            is_over_latent=is_over_latent,
        )
        self.plan.launch(
            banded_kernel(self.plan.gpu, "block_scores", self.bands, element=problem.dtype),
            min(tiles, self.room),
            *(loaded(rows), loaded(columns), Tiles.params(scores, stored), Tiles.params(slopes, stored)),
            *(Tiles.params(partner_slopes, loaded), grid, problem.include_current, rows == columns, mirrors),
        )

    def mix(
        self,
        arrays: tuple[View, Tiles | None, Tiles | None, View],
        recurrence: Recurrence,
        output: View | None,
        *,
        is_latent: bool = False,
        partner: View | None = None,
        both_triangles: bool = False,
        adds: bool = False,
    ) -> None:
        """`arrays` are the pass's queries, the recurrence's snapshots, scores and values.

        With `is_latent` the output is L wide. Otherwise it has a part for each slice of L.
        """
        problem, gpu, (queries, snapshots, scores, values) = self.problem, self.plan.gpu, arrays
        partner = snapshots and partner
        if not output and not partner:
            return
        columns = mix_columns(gpu, problem.sizes, values.shape[3])
        whole, last = (rows * divide_up(values.shape[3], columns) for rows in self.row_tiles)
        shares = self.bands * _WARPS_PER_BAND * bool(partner)
        tiles, grid = self._grid((whole, last), shares, is_sliced=not is_latent, is_over_latent=not is_latent)
        resident = min(tiles, self.room)
        stateless_block = -1 if recurrence.initial and snapshots else (self.count - 1) * recurrence.reverse
        config = {"columns": columns, "reverse": recurrence.reverse, "is_latent": is_latent}
        self.plan.launch(
            banded_kernel(gpu, "block_mix", self.bands, element=problem.dtype, **config),
            resident,
            *(loaded(queries), Tiles.params(snapshots, loaded), Tiles.params(scores, loaded), loaded(values)),
            *(loaded(partner), stored(output), grid, *map(Divisor, (*self.row_tiles, resident))),
            *(stateless_block, both_triangles, adds),
        )

    def carry_term(self, states: Tiles, adjoints: Tiles) -> None:
        column_tiles = divide_up(self.problem.embedding, TILE_ROWS)
        per_block = divide_up(self.problem.latent, _CARRY_TERM_ROWS) * column_tiles
        tiles, grid = self._grid((per_block, per_block), _CARRY_TERM_WARPS, is_sliced=False, is_over_latent=False)
        threads = 32 * _CARRY_TERM_WARPS
        kernel = plain_kernel("block_carry_term", threads, 0, element=states.values.dtype, rows=_CARRY_TERM_ROWS)
        factors = (Tiles.params(factor, by_rows) for factor in (states, adjoints))
        self.plan.launch(kernel, tiles, *factors, grid, Divisor(column_tiles))


def forward(
    plan: Plan, problem: Problem, blocking: Blocking, context: View, final_state: View | None, saves: bool
) -> list[ArraySum]:
    blocks, sums = Blocks(plan, problem, blocking), list[ArraySum]()
    if saves:
        kept = blocks.for_backward(final_state)
    else:
        kept = blocks.intermediates(final_state, SCRATCH, states=True, scores=True, slopes=False)
    target = partial_target(plan, sums, context, problem.heads * blocks.slices)
    blocks.mix((problem.query, kept.snapshots, kept.scores, problem.value), problem.recurrence(None), target)
    return sums


def backward(plan: Plan, problem: Problem, blocking: Blocking, grads: Gradients, is_saved: bool) -> list[ArraySum]:
    blocks, sums = Blocks(plan, problem, blocking), list[ArraySum]()
    query, key, value = problem[:3]
    grad_key = grads.key if problem.has_key else grads.query
    states, adjoint, adjoints = problem.recurrence(None), grads.recurrence(problem), None
    if is_saved:
        with plan.already_run():
            kept = blocks.for_backward(None)
        if problem.refines_states:
            kept = kept._replace(snapshots=blocks.snapshots(states))
    else:
        kept = blocks.intermediates(
            None, SCRATCH, states=bool(grads.query or grads.decay), scores=bool(grads.value), slopes=bool(grads.decay)
        )

    if grad_key or grads.value or grads.decay:
        adjoints = blocks.snapshots(adjoint)
    elif grads.state:
        scan_to_final(plan, problem, adjoint)
    if grads.decay and blocks.count == 1 and states.initial and adjoint.initial:
        blocks.carry_term(Tiles(states.initial, None), Tiles(adjoint.initial, None))  # unrounded
    elif grads.decay and kept.snapshots and adjoints:
        blocks.carry_term(kept.snapshots, adjoints)

    if grads.query or grad_key or grads.decay:
        grad_scores = blocks.new_scores(1) if grads.query or grad_key else None
        blocks.score(grads.context, value, grad_scores, partner_slopes=grads.decay and kept.slopes)
        # Both of the query's roles then multiply the same values, so their scores add up first.
        is_symmetric = bool(grads.query and not problem.has_key and not adjoints)
        if is_symmetric:
            blocks.score(value, grads.context, grad_scores, mirrors=True)
        if grads.query or grads.decay:
            query_pass, partner = (grads.context, kept.snapshots, grad_scores, key), grads.decay and query
            blocks.mix(query_pass, states, grads.query, is_latent=True, partner=partner, both_triangles=is_symmetric)
        if not is_symmetric:
            key_pass, partner = (value, adjoints, grad_scores, query), grads.decay and key
            blocks.mix(key_pass, adjoint, grad_key, is_latent=True, partner=partner, adds=not problem.has_key)
    if grads.value:
        target = partial_target(plan, sums, grads.value, problem.heads * blocks.slices)
        blocks.mix((key, adjoints, kept.scores, grads.context), adjoint, target)
    return sums
