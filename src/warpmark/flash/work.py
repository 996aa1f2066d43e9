"""The parameters of kernels/work.cuh, which the forward and the backward pass share."""

from typing import NamedTuple

from warpmark.runtime.compiler import Kernel
from warpmark.runtime.params import Divisor, Struct
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import ITEM_BYTES, View, divide_up

_SECTION_BYTES = 10 << 20  # of keys and values, that stay in L2 together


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

    def depth_slices(self, size: int) -> tuple[int, int]:
        """Into how many slices of this size the scores' depth falls, and the first one of MLA's rope part."""
        first_rope = max(1, divide_up(self.query.shape[3], size))
        return first_rope + (divide_up(self.query_rope.shape[3], size) if self.query_rope else 0), first_rope

    def _heads(self, slices: int) -> Struct:
        return tuple(map(Divisor, (self.group, self.key.shape[1], slices)))

    def dense_work(
        self, key_range: View | None, slices: int, tiles: int, split_tiles: int = 0, pieces: int = 1
    ) -> tuple[Struct, int]:
        """Returns DenseWork and its tickets. Each key head has `tiles` tiles for each slice of its results."""
        (batch, key_heads, key_length, value_depth), query_length = self.value.shape, self.query.shape[2]
        units = batch * key_heads * slices
        if max(self.packed_rows, units * tiles) >= 1 << 30:
            raise ValueError(
                f"query has shape {self.query.shape}; expected fewer than 2**30 rows for one key head, and tiles"
            )
        whole = units * tiles - split_tiles
        tickets = whole + split_tiles * pieces
        unit_bytes = key_length * (self.key.shape[3] + value_depth) * ITEM_BYTES[self.key.dtype]
        section = max(1, min(units, _SECTION_BYTES // max(unit_bytes, 1))) if self.causal else 1
        order = map(Divisor, (units % section, section, tiles, pieces))
        return (self._heads(slices), key_range, *order, whole, tickets, query_length, key_length, self.causal), tickets

    def paged_work(
        self, slices: int, tables: View | None, rows: View, items: View | None, merges: View | None
    ) -> Struct:
        page_size = Divisor(self.key.shape[2])
        return self._heads(slices), tables, rows, items, merges, page_size, self.query.shape[2], self.causal


def new_queue(plan: Plan) -> View:
    """A ticket counter, at zero."""
    queue = plan.allocate("int32", (1, 1, 1, 1))
    plan.launch(Kernel("flash", "reset_queue", 32, 0, ()), 1, queue)
    return queue
