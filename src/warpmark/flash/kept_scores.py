"""Decides whether the key pass keeps the scores' gradient for the query pass (kernels/kept_scores.cuh)."""

from typing import NamedTuple

from warpmark.flash.tiling import PANEL
from warpmark.flash.work import Attention, Gradients
from warpmark.runtime.device import Gpu
from warpmark.runtime.plan import SCRATCH_ALLOWANCE_BYTES
from warpmark.runtime.views import ITEM_BYTES, View, divide_up

_STASH_BYTES = 192 << 20  # the most that a group of passes takes beside kept scores
_NARROW = 128  # such a head's score is formed about as fast as it is written and read back
# Passes that keep scores cannot overlap. Up to this depth, that costs more than a short query pass saves.
_UNSLICED, _LEAST_SCORES_EACH_MULTIPROCESSOR = 256, 1 << 17


class KeptShape(NamedTuple):
    """For each key head."""

    row_blocks: int
    keys: int

    def within(self, scores: range) -> "KeptShape | None":
        return self if self.row_blocks * PANEL * self.keys in scores else None


def keepable_scores(gpu: Gpu, attention: Attention, grads: Gradients) -> range:
    """How many scores of one key head are worth keeping, and fit."""
    dtype, key_heads, (depth, _, value_depth) = attention.query.dtype, attention.key.shape[1], attention.widths
    is_formed_twice, depth = grads.needs_queries and grads.needs_keys, max(depth, value_depth)
    if not (is_formed_twice and key_heads and gpu.is_hopper and dtype != "float32" and depth > _NARROW):
        return range(0)
    least = gpu.multiprocessors * _LEAST_SCORES_EACH_MULTIPROCESSOR if depth <= _UNSLICED else 1
    arrays = {view.buffer: view.nbytes for view in (*attention, *grads) if isinstance(view, View)}
    room = SCRATCH_ALLOWANCE_BYTES - _STASH_BYTES + sum(arrays.values()) - 2 * attention.lse.nbytes
    return range(divide_up(least, key_heads), room // (ITEM_BYTES[dtype] * key_heads))
