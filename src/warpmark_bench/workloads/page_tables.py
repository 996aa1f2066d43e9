"""Seeded plans for the paged cases and tests. Changing what these return breaks the history."""

from collections.abc import Sequence

import numpy as np

from warpmark_bench.workloads.attention_reference import PlanArguments

SPARE_PAGES = 2


def shuffled_plan(
    lengths: Sequence[int], rows: int | Sequence[int], page_size: int, shared_pages: int = 0, seed: int = 0
) -> PlanArguments:
    """Ragged tables of shuffled pages, which all start with the same `shared_pages`.

    A sequence's rows are its last positions, which repeat if they are too few. Page 0 is spare, so that a read
    through a zeroed index finds no token.
    """
    needed = [-(-length // page_size) for length in lengths]
    own = [max(count - shared_pages, 0) for count in needed]
    page_count = shared_pages + sum(own) + SPARE_PAGES
    shuffled = 1 + np.random.default_rng(seed).permutation(page_count - 1)
    shared, *private = np.split(shuffled, np.cumsum([shared_pages, *own]))
    tables = [[*shared[:count].tolist(), *pages.tolist()] for count, pages in zip(needed, private, strict=False)]

    row_counts = np.broadcast_to(np.asarray(rows, np.int64), len(lengths))
    sequence_ids = np.repeat(np.arange(len(lengths)), row_counts)
    from_end = np.arange(len(sequence_ids)) - np.cumsum(row_counts)[sequence_ids]
    positions = from_end % np.maximum(np.array(lengths, np.int64), 1)[sequence_ids]
    return PlanArguments(page_size, page_count, tables, list(lengths), sequence_ids, positions)


def with_shuffled_rows(plan: PlanArguments, seed: int = 0) -> PlanArguments:
    order = np.random.default_rng(seed).permutation(len(plan.positions))
    return plan._replace(sequence_ids=np.asarray(plan.sequence_ids)[order], positions=np.asarray(plan.positions)[order])


def as_arrays(plan: PlanArguments, padding: int = -1) -> PlanArguments:
    """The same plan as a server holds it: int32 arrays, with one padded table for all sequences."""
    tables = np.full((len(plan.tables), max(map(len, plan.tables), default=0)), padding, np.int32)
    for row, table in zip(tables, plan.tables, strict=True):
        row[: len(table)] = table
    vectors = (np.array(vector, np.int32) for vector in (plan.lengths, plan.sequence_ids, plan.positions))
    return PlanArguments(plan.page_size, plan.page_count, tables, *vectors)
