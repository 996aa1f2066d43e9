"""A call's arrays, and the parameters of kernels/work.cuh, which the forward and the backward pass share."""

from typing import NamedTuple, TypeGuard

import numpy as np

from warpmark.runtime.params import Divisor, Struct
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import ITEM_BYTES, View, divide_up

_SECTION_BYTES = 10 << 20  # of keys and values, that stay in L2 together
_WARP_ROWS = 16
_NO_SLICE = 1 << 20


class Slices(NamedTuple):
    """How many slices of one size cover the scores' depth with its rope part, and how many both that and the values."""

    scores: int
    both: int
    first_rope: int


class Widths(NamedTuple):
    scores: int
    rope: int
    values: int

    def slices(self, size: int) -> Slices:
        plain, rope = divide_up(self.scores, size), divide_up(self.rope, size)
        return Slices(plain + rope, max(plain + rope, divide_up(self.values, size)), plain if rope else _NO_SLICE)


class Attention(NamedTuple):
    """A cache's batch dimension counts pages. In MLA the value is the key."""

    query: View
    query_rope: View | None
    key: View
    key_rope: View | None
    value: View
    output: View
    lse: View
    causal: bool
    scale: float

    @property
    def group(self) -> int:
        return self.query.shape[1] // max(self.key.shape[1], 1)

    @property
    def packed_rows(self) -> int:
        return self.query.shape[2] * self.group

    @property
    def widths(self) -> Widths:
        return Widths(self.query.shape[3], self.query_rope.shape[3] if self.query_rope else 0, self.value.shape[3])

    def _heads(self, slices: int) -> Struct:
        return tuple(map(Divisor, (self.group, self.key.shape[1], slices)))

    def _sections(self, slices: int) -> tuple[int, int]:
        """How many units have tiles, and how many of them take turns."""
        batch, key_heads, key_length, value_depth = self.value.shape
        units = batch * key_heads * slices
        unit_bytes = key_length * (self.key.shape[3] + value_depth) * ITEM_BYTES[self.key.dtype]
        return units, max(1, min(units, _SECTION_BYTES // max(unit_bytes, 1))) if self.causal else 1

    def tile_ranks(self, slices: int, tiles: int) -> np.ndarray:
        """For each of DenseWork's tickets, how many of its unit's tiles come before."""
        (units, section), ranks = self._sections(slices), np.arange(tiles)
        return np.concatenate([ranks.repeat(units % section), np.tile(ranks.repeat(section), units // section)])

    def dense_work(
        self, key_range: View | None, slices: int, tiles: int, split_tiles: int = 0, pieces: int = 1
    ) -> tuple[Struct, int]:
        """Returns DenseWork and its tickets. Each key head has `tiles` tiles for each slice of its results."""
        key_length, query_length = self.value.shape[2], self.query.shape[2]
        units, section = self._sections(slices)
        if max(self.packed_rows, units * tiles) >= 1 << 30:
            raise ValueError(
                f"query has shape {self.query.shape}; expected fewer than 2**30 rows for one key head, and tiles"
            )
        whole = units * tiles - split_tiles
        tickets = whole + split_tiles * pieces
        order = map(Divisor, (units % section, section, tiles, pieces))
        return (self._heads(slices), key_range, *order, whole, tickets, query_length, key_length, self.causal), tickets

    def paged_work(
        self, slices: int, tables: View | None, rows: View, items: View | None, merges: View | None
    ) -> Struct:
        page_size = Divisor(self.key.shape[2])
        return self._heads(slices), tables, rows, items, merges, page_size, self.query.shape[2], self.causal


class Gradients(NamedTuple):
    """The two gradients that come in, and the buffers of those that are wanted. MLA has no `value`."""

    output: View
    lse: View | None
    query: View | None
    query_rope: View | None
    key: View | None
    key_rope: View | None
    value: View | None

    @property
    def needs_queries(self) -> bool:
        return bool(self.query or self.query_rope)

    @property
    def needs_keys(self) -> bool:
        """Their factor of the scores, not the values."""
        return bool(self.key or self.key_rope)


def has_elements(view: View | None) -> TypeGuard[View]:
    return view is not None and view.nbytes > 0


def computing_warps(threads: int) -> int:
    return threads // 32 - 4


def new_stashes(plan: Plan, slots: int, threads: int, columns: int) -> View:
    """What Stash in kernels/stash.cuh reads, for a kernel of so many threads."""
    return plan.allocate("float32", (slots, 1, computing_warps(threads), _WARP_ROWS * columns))
