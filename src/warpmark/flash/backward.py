"""Plans the launches of attention's backward pass: the preparation, and then the passes in groups."""

from collections.abc import Callable
from typing import NamedTuple

from warpmark.flash.backward_preparation import prepare
from warpmark.flash.backward_tiling import Pass, choose_passes, normalises
from warpmark.flash.backward_visits import Visits
from warpmark.flash.kept_scores import KeptShape
from warpmark.flash.tiling import PANEL
from warpmark.flash.work import Attention, Gradients, computing_warps, has_elements, new_stashes
from warpmark.runtime.compiler import Kernel, template_config
from warpmark.runtime.params import Divisor, by_rows, loaded
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import ITEM_BYTES, View

_Results = tuple[View | None, View | None, View | None]  # in the order of Part in kernels/visit_feed.cuh


class _Launch(NamedTuple):
    of: Pass
    results: _Results
    visits: Visits

    @property
    def counters(self) -> int:
        """The queue, and each warp's arrivals at shared tiles."""
        return 1 + self.visits.shares.tiles * computing_warps(self.of.threads)


class Backward:
    """With `covered`, the call is paged."""

    def __init__(
        self, plan: Plan, attention: Attention, grads: Gradients, kept: KeptShape | None, covered: View | None = None
    ) -> None:
        self._plan, self._attention, self._grads, self._covered = plan, attention, grads, covered
        self._dtype = dtype = attention.query.dtype
        self._query_pass, self._key_pass = choose_passes(plan.gpu, attention, bool(kept))
        self._kept = plan.allocate(dtype, (kept.row_blocks, attention.key.shape[1], kept.keys, PANEL)) if kept else None
        self._deltas = self._one_for_each_row() if grads.needs_queries or grads.needs_keys else None
        self._normalisers = self._one_for_each_row() if normalises(dtype) else None

    def launch(self, visits: Callable[[Pass], Visits]) -> None:
        plan, groups = self._plan, self._groups(visits)
        counters = plan.allocate("int32", (1, 1, 1, sum(launch.counters for group in groups for launch in group)))
        prepare(plan, self._attention, self._grads, self._deltas, self._covered, counters)
        for group in groups:
            with plan.reusing_scratch():
                for launch in group:
                    self._launch_pass(launch, counters, leads_group=launch is group[0])
                    counters = counters.sliced(3, launch.counters, counters.shape[3])

    def _one_for_each_row(self) -> View:
        *leading, length, _ = self._attention.lse.shape
        return self._plan.allocate("float32", (*leading, 1, length)).transposed().sliced(2, 0, length)

    def _groups(self, visits: Callable[[Pass], Visits]) -> list[list[_Launch]]:
        """The launches of one group run side by side."""

        def launches(of: Pass, *results: _Results) -> list[_Launch]:
            finds_normalisers = self._normalisers and not of.is_key_pass
            wanted = [own for own in results if finds_normalisers or any(map(has_elements, own))]
            return [_Launch(of, own, work) for own in wanted] if wanted and (work := visits(of)).tickets else []

        grads = self._grads
        queries = launches(self._query_pass, (grads.query, grads.query_rope, None))
        if self._key_pass.splits_results:
            keys = launches(self._key_pass, (grads.key, None, None), (None, None, grads.value))
        else:
            keys = launches(self._key_pass, (grads.key, grads.key_rope, grads.value))
        return [queries, keys] if self._normalisers else [keys, queries] if self._kept else [keys + queries]

    def _kernel(self, of: Pass, results: _Results) -> Kernel:
        scoring, rope, values = results
        sums_both = of.is_key_pass and self._attention.query_rope is not None
        config = template_config(
            element=self._dtype,
            paged=bool(self._covered),
            key_pass=of.is_key_pass,
            forms_scoring=bool(scoring or rope),
            forms_values=bool(values) or sums_both,
            value_is_key=sums_both,
            keeps_scores=bool(self._kept and of.is_key_pass and (scoring or rope)),
            **of.tiling._asdict(),
        )
        return Kernel("flash", of.kernel, of.threads, of.shared_bytes, config, uses_tensor_cores=True)

    def _launch_pass(self, launch: _Launch, counters: View, leads_group: bool) -> None:
        (of, results, (visits, tickets, shares)), plan, attention = launch, self._plan, self._attention
        slots = shares.tiles * shares.each
        tickets += slots - shares.tiles
        blocks = min(tickets, plan.gpu.multiprocessors)
        stashes = new_stashes(plan, slots + of.stashes * blocks, of.threads, of.sum_columns)
        arrivals_shape = 1, 1, shares.tiles, computing_warps(of.threads)
        arrivals = View.contiguous(
            counters.buffer, "int32", arrivals_shape, counters.offset_bytes + ITEM_BYTES["int32"]
        )

        queries = attention.query, attention.query_rope, self._grads.output
        keys = attention.key, attention.key_rope, attention.value
        sides = (keys, queries) if of.is_key_pass else (queries, keys)
        slices = attention.widths.slices(of.tiling.depth)
        is_scaled = of.kernel == "kept_gradient" and self._key_pass.kernel == "latent_gradient"  # which kept scale * dS
        plan.launch(
            self._kernel(of, results),
            blocks,
            *(tuple(map(by_rows, side)) for side in (*sides, results)),
            *(loaded(self._kept), attention.lse, self._deltas, self._normalisers, visits),
            *((stashes, arrivals, Divisor(shares.each), shares.first, slots), counters if tickets > blocks else None),
            *(1.0 if is_scaled else attention.scale, slices.both, slices.first_rope, of.result_slices, leads_group),
        )
