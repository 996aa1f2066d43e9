"""Where each sequence's tokens lie in a paged cache, and which token each query row is."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from warpmark.flash.plan_checks import checked_lengths, checked_rows, checked_tables, count
from warpmark.flash.tickets import issue_ticket


@dataclass(frozen=True, init=False, eq=False, repr=False)
class PagePlan:
    """One step's view of a paged cache. It is immutable, compares and hashes by content, and needs no GPU to build.

    Args:
        page_size: the tokens that a page holds.
        page_count: the pages that the caches hold.
        tables: each sequence's pages, as ragged lists or one 2-D integer array. Token j of sequence s lies in page
            `tables[s][j // page_size]` at slot `j % page_size`. Entries past a sequence's length are never read.
        lengths: each sequence's tokens, including those being appended.
        sequence_ids, positions: the sequence of each query row and its position there, in any order, with repeats.

    Raises:
        ValueError: for a page or sequence id out of range, a table too short for its length, a page used twice by one
            sequence, a negative position, or a position at or past a non-zero length.
    """

    page_size: int
    page_count: int
    tables: np.ndarray
    lengths: np.ndarray
    sequence_ids: np.ndarray
    positions: np.ndarray
    derived: dict[Hashable, Any]  # what kernel calls have worked out, so that all the layers of a model share it
    ticket: Any

    def __init__(
        self, page_size: int, page_count: int, tables: Any, lengths: Any, sequence_ids: Any, positions: Any
    ) -> None:
        page_size, page_count = count("page_size", page_size, least=1), count("page_count", page_count)
        lengths = checked_lengths(lengths)
        tables = checked_tables(tables, lengths, page_size, page_count)
        sequence_ids, positions = checked_rows(sequence_ids, positions, lengths)
        vars(self).update(page_size=page_size, page_count=page_count, derived={})
        vars(self).update(tables=tables, lengths=lengths, sequence_ids=sequence_ids, positions=positions)
        for array in self._arrays:
            array.flags.writeable = False
        # A compiled backward pass holds the ticket alone, which keeps a twin after the caller has dropped this plan.
        twin = object.__new__(PagePlan)
        vars(twin).update(vars(self))
        vars(self).update(ticket=issue_ticket(twin))

    @property
    def row_count(self) -> int:
        return len(self.positions)

    @cached_property
    def most_sequence_rows(self) -> int:
        return int(np.bincount(self.sequence_ids).max(initial=0))

    @property
    def _arrays(self) -> tuple[np.ndarray, ...]:
        return self.tables, self.lengths, self.sequence_ids, self.positions

    @cached_property
    def _content(self) -> tuple[Hashable, ...]:
        return self.page_size, self.page_count, *(array.tobytes() for array in self._arrays)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, PagePlan) and self._content == other._content)

    def __hash__(self) -> int:
        return hash(self._content)

    def __reduce__(self) -> tuple[Any, ...]:
        return PagePlan, (self.page_size, self.page_count, *self._arrays)

    def __repr__(self) -> str:
        pages = f"{self.page_count} pages of {self.page_size}"
        return f"<PagePlan: {self.row_count} rows of {len(self.lengths)} sequences in {pages}>"
