"""Paged attention over uneven sequences in PyTorch, which gathers them into a padded or a packed batch.

Indices and masks are made beforehand, as a server makes them once for all its layers.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from warpmark_bench.workloads.attention_reference import PlanArguments

MOST_PADDED_ELEMENTS = 1 << 29  # of the mask, the queries or the keys
FLASH_MOST_WIDTH = 256
_MASK_ALIGNMENT = 16


def additive_mask(is_seen: Any, dtype: Any) -> Any:
    """With aligned rows, or PyTorch would copy it in every call."""
    *others, length = is_seen.shape
    mask = is_seen.new_zeros((*others, length + -length % _MASK_ALIGNMENT), dtype=dtype)[..., :length]
    return mask.masked_fill_(~is_seen, -torch.inf)


class PaddedBatch:
    """Every sequence is padded to the most rows and tokens. The heads that share a key head become further rows."""

    @staticmethod
    def fits(plan: PlanArguments, tensors: Sequence[Any]) -> bool:
        (_, heads, width), key_heads = tensors[0].shape, tensors[-1].shape[2]
        rows, length = int(np.bincount(plan.sequence_ids).max()), int(max(plan.lengths))
        largest = max(heads // key_heads * rows * length, heads * rows * width, key_heads * length * width)
        return bool(len(plan.lengths) * largest <= MOST_PADDED_ELEMENTS)

    def __init__(self, plan: PlanArguments, scale: float, tensors: Sequence[Any]) -> None:
        query, counts = tensors[0], np.bincount(plan.sequence_ids)
        is_row = np.arange(counts.max()) < counts[:, None]
        rows = np.minimum(np.arange(counts.max()), counts[:, None] - 1) + (np.cumsum(counts) - counts)[:, None]
        # Padding repeats real rows and slots, because gradients that meet in one place are added one by one.
        slots = np.stack([np.resize(plan.slots(sequence), max(plan.lengths)) for sequence in range(len(counts))])
        self._rows, self._slots, self._real, positions = (
            torch.tensor(indices, dtype=torch.int64, device=query.device)
            for indices in (rows, slots, np.flatnonzero(is_row), np.asarray(plan.positions)[rows])
        )
        self._scale, self._group = scale, query.shape[1] // tensors[-1].shape[2]
        is_seen = torch.arange(slots.shape[1], device=query.device) <= positions.repeat(1, self._group)[..., None]
        self._mask = additive_mask(is_seen[:, None], query.dtype)

    def attend(self, back_end: Any, *tensors: Any) -> Any:
        key, value = (_gather(cache.flatten(0, 1), self._slots) for cache in tensors[-2:])
        query = tensors[0]
        if len(tensors) == 4:  # MLA
            query, key, value = torch.cat(tensors[:2], 2), torch.cat([key, value], 3), key
        query = _gather(query, self._rows).unflatten(1, (-1, self._group)).flatten(2, 3)
        with sdpa_kernel(back_end):
            output = scaled_dot_product_attention(query, key, value, self._mask, scale=self._scale)
        by_row = output.unflatten(2, (self._group, -1)).flatten(1, 2).transpose(1, 2).flatten(0, 1)
        return by_row.index_select(0, self._real)


class PackedBatch:
    """The sequences end to end, for FlashAttention-2's kernels of variable length."""

    @staticmethod
    def suits(tensors: Sequence[Any]) -> bool:
        return len(tensors) == 3 and tensors[0].dtype != torch.float32 and tensors[0].shape[2] <= FLASH_MOST_WIDTH

    def __init__(self, plan: PlanArguments, scale: float, device: Any) -> None:
        sizes = np.bincount(plan.sequence_ids), plan.lengths
        self._slots = torch.tensor(np.concatenate([plan.slots(at) for at in range(len(plan.lengths))]), device=device)
        self._starts = [torch.tensor(np.cumsum([0, *of]), dtype=torch.int32, device=device) for of in sizes]
        self._longest, self._scale = [int(max(of)) for of in sizes], scale

    def attend(self, query: Any, key_cache: Any, value_cache: Any) -> Any:
        tokens = (cache.flatten(0, 1).index_select(0, self._slots) for cache in (key_cache, value_cache))
        options = {"dropout_p": 0.0, "is_causal": True, "return_debug_mask": False, "scale": self._scale}
        return torch.ops.aten._flash_attention_forward(query, *tokens, *self._starts, *self._longest, **options)[0]


def _gather(tokens: Any, indices: Any) -> Any:
    """[N,H,D] at [B,T] gives [B,H,T,D]."""
    return tokens.index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)
