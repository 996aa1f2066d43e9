"""A plan at fixed device addresses, which a captured CUDA graph can read step after step."""

import threading
import weakref
from contextlib import ExitStack

from warpmark.flash.index import TARGETS, Limits, Part, PartKey, build_part
from warpmark.flash.page_plan import PagePlan
from warpmark.flash.plan_checks import count
from warpmark.flash.targets import require_appendable
from warpmark.flash.tickets import issue_ticket
from warpmark.runtime.operation import Placed, enter_context, leave_context
from warpmark.runtime.upload import Queue, refill, upload


class PlanBuffer:
    """Stands in for a PagePlan in the forward functions and `append_to_cache`. It starts with no sequences.

    A call may have any number of rows from the loaded plan's up to `max_rows`. Those past the plan's give zeros, and
    are not appended. Like an array, a buffer is the caller's to order between streams.

    Args:
        page_size, page_count: those of every plan that it loads.
        max_rows, max_sequences, max_length: the most that a plan may have.
    """

    def __init__(self, page_size: int, page_count: int, max_rows: int, max_sequences: int, max_length: int) -> None:
        self._plan = PagePlan(page_size, page_count, [], [], [], [])
        self._limits = Limits(*map(count, Limits._fields, (max_rows, max_sequences, max_length)))
        self._lock = threading.Lock()
        self._parts: dict[tuple[int, PartKey], Placed] = {}
        self._latest_queues: dict[int, Queue] = {}
        self._graph_appends = False
        self.ticket = issue_ticket(weakref.proxy(self))

    @property
    def plan(self) -> PagePlan:
        """The plan that was loaded last."""
        return self._plan

    @property
    def limits(self) -> Limits:
        return self._limits

    def load(self, plan: PagePlan) -> None:
        """Refills the buffer on the current stream of the library that used it last. The host does not wait.

        A plan that does not fit raises ValueError and changes nothing. Once a graph has captured `append_to_cache`
        with this buffer, so does a plan that `append_to_cache` would refuse.
        """
        self._require_fit(plan)
        with self._lock:
            if self._graph_appends:
                require_appendable(plan)
            parts = {key: build_part(plan, key, self._limits) for _, key in self._parts}
            for latest in list(self._latest_queues.values()):
                self._refill(parts, latest)
            self._plan = plan

    def _refill(self, parts: dict[PartKey, Part], latest: Queue) -> None:
        with ExitStack() as stack:
            if enter_context(latest.context):
                stack.callback(leave_context)
            queue = Queue.current(latest.library, latest.device, latest.context)
            if queue.is_capturing:
                raise RuntimeError("load was called during a graph's capture; expected it before, or between replays")
            for (device, key), placed in self._parts.items():
                if device == queue.device:
                    refill(placed.matrix, parts[key].values, queue)

    def _require_fit(self, plan: PagePlan) -> None:
        if not isinstance(plan, PagePlan):
            raise TypeError(f"plan is a {type(plan).__name__}; expected a warpmark.PagePlan")
        for name in ("page_size", "page_count"):
            if (given := getattr(plan, name)) != (own := getattr(self._plan, name)):
                raise ValueError(f"plan has {name} = {given}; expected {own}, like the buffer")
        max_rows, max_sequences, max_length = self._limits
        if plan.row_count > max_rows:
            raise ValueError(f"plan has {plan.row_count} rows; expected at most max_rows = {max_rows}")
        if len(plan.lengths) > max_sequences:
            raise ValueError(
                f"plan has {len(plan.lengths)} sequences; expected at most max_sequences = {max_sequences}"
            )
        if (longest := plan.lengths.max(initial=0)) > max_length:
            raise ValueError(
                f"sequence {plan.lengths.argmax()} has length {longest}; expected at most max_length = {max_length}"
            )

    def _place(self, key: PartKey, queue: Queue) -> Placed:
        """A part on the queue's device. From its first use on, `load` keeps it up to date."""
        with self._lock:
            placed = self._parts.get((queue.device, key))
            if placed is None:
                part = build_part(self._plan, key, self._limits)
                placed = Placed(part.buffer, part.layout, upload(part.values, part.room, queue))
                # The caller cannot know of this write, so cannot order other streams after it.
                queue.wait()
                self._parts[queue.device, key] = placed
            self._latest_queues[queue.device] = queue
            self._graph_appends |= queue.is_capturing and key == TARGETS
        return placed
