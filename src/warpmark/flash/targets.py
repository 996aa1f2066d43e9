"""The cache slots that a plan's rows are appended to."""

import numpy as np

from warpmark.flash.page_plan import PagePlan

_APPENDABLE = "appendable"
_MARKS_PER_ENTRY = 64  # beyond this many pages for each table entry, searching is cheaper than marking pages


def row_targets(plan: PagePlan, row_count: int) -> np.ndarray:
    """Each row's page and slot. Rows of empty sequences, and those past the plan's, have page -1."""
    targets = np.full((row_count, 2), -1, np.int32)
    rows = np.flatnonzero(plan.lengths[plan.sequence_ids])
    entries, targets[rows, 1] = np.divmod(plan.positions[rows], plan.page_size)
    targets[rows, 0] = plan.tables[plan.sequence_ids[rows], entries]
    return targets


def require_appendable(plan: PagePlan) -> None:
    """Raises ValueError if two rows have one target, or if a target lies in a page of several sequences."""
    if _APPENDABLE in plan.derived:
        return
    targets = row_targets(plan, plan.row_count)
    rows = np.flatnonzero(targets[:, 0] >= 0)
    pages, slots = targets[rows].T
    places = pages.astype(np.int64) << 32 | slots
    order = np.argsort(places, kind="stable")
    if len(repeats := np.flatnonzero(np.diff(places[order]) == 0)):
        first, second = order[repeats[0] : repeats[0] + 2]
        raise ValueError(
            f"rows {rows[first]} and {rows[second]} both append to slot {slots[first]} of page {pages[first]}; "
            "expected one row for each slot"
        )
    if len(shared := _shared_pages(plan, pages)):
        row = rows[np.argmax(pages == shared[0])]
        sequence = plan.sequence_ids[row]
        other = next(user for user in np.nonzero(plan.tables == shared[0])[0] if user != sequence)
        raise ValueError(
            f"row {row} of sequence {sequence} appends to page {shared[0]}, which sequence {other} uses too; "
            "expected a page of its own"
        )
    plan.derived[_APPENDABLE] = True


def _shared_pages(plan: PagePlan, pages: np.ndarray) -> np.ndarray:
    """Those of `pages` that are in the tables more than once."""
    entries = plan.tables.ravel()
    if plan.page_count > _MARKS_PER_ENTRY * len(entries):
        is_wanted = np.isin(entries, pages)
    else:
        # Padding is negative, so it finds the unmarked end.
        marks = np.zeros(plan.page_count + plan.tables.shape[1], bool)
        marks[pages] = True
        is_wanted = marks.take(entries)
    uses = np.sort(entries[is_wanted])
    shared: np.ndarray = uses[1:][uses[1:] == uses[:-1]]
    return shared
