"""Cuts a plan into the items that the paged kernel's blocks take one after another.

The heads that share a key head are packed into rows: packed row m of a sequence is its sorted row m // group, with
head m % group. A tile is a run of a sequence's packed rows, and an item is a tile with a range of keys.
"""

from typing import NamedTuple

import numpy as np

from warpmark.flash.balance import Pieces, choose_pieces, expand, running_order
from warpmark.flash.page_plan import PagePlan
from warpmark.flash.shares import ShareCosts, Shares, choose_shares
from warpmark.runtime.views import divide_up

ENTRY_WORDS = 8
_MEMORY_BOUND_ROWS = 64  # tiles no taller spend their time reading keys


class Geometry(NamedTuple):
    """All that a work list or key tiles depend on besides their plan."""

    tile_rows: int
    block_keys: int
    group: int  # heads to a key head
    copies: int  # runs of each item: key heads times value slices
    multiprocessors: int
    causal: bool
    share_costs: ShareCosts | None = None  # the backward pass shares tiles instead of cutting them into pieces
    prune: bool = True  # without it, every tile runs over all of its sequence's keys


class WorkList(NamedTuple):
    rows: np.ndarray  # query row, position; sorted by sequence, position and row
    items: np.ndarray  # sequence, first_row, first_packed, packed_count, key_begin, key_end, shared_end, slot
    merges: np.ndarray  # 0, first_row, first_packed, packed_count, first_slot, pieces, 0, 0
    slots: int
    shares: Shares


def _entries(*columns: np.ndarray | int, count: int) -> np.ndarray:
    entries = np.zeros((count, ENTRY_WORDS), np.int32)
    for index, column in enumerate(columns):
        entries[:, index] = column
    return entries


def row_order_keys(sequences: np.ndarray, positions: np.ndarray) -> np.ndarray:
    keys: np.ndarray = sequences.astype(np.int64) << 32 | positions
    return keys


def _sorted_rows(plan: PagePlan, row_count: int) -> np.ndarray:
    order = np.argsort(row_order_keys(plan.sequence_ids, plan.positions), kind="stable")
    rows = np.zeros((row_count, 2), np.int32)
    rows[: len(order), 0], rows[: len(order), 1] = order, plan.positions[order]
    rows[len(order) :, 0] = np.arange(len(order), row_count)
    return rows


def build_work_list(plan: PagePlan, geometry: Geometry, row_count: int) -> WorkList:
    """Rows from the plan's count up to `row_count` form one more sequence, which is empty."""
    tile_rows, block_keys, group, copies, multiprocessors, causal, share_costs, prune = geometry
    rows = _sorted_rows(plan, row_count)
    sequence_rows = np.bincount(plan.sequence_ids, minlength=len(plan.lengths) + 1)
    sequence_rows[-1] = row_count - plan.row_count

    sequence, tile_index = expand(divide_up(sequence_rows * group, tile_rows))
    first_row = (sequence_rows.cumsum() - sequence_rows)[sequence]
    first_packed = tile_index * tile_rows
    packed_count = np.minimum(sequence_rows[sequence] * group - first_packed, tile_rows)
    lengths = key_end = shared_end = np.concatenate([plan.lengths, [0]])[sequence]
    if causal:
        positions = rows[:, 1]
        key_end = np.minimum(lengths, positions[first_row + (first_packed + packed_count - 1) // group] + 1)
        shared_end = np.minimum(key_end, positions[first_row + first_packed // group] + 1)
    columns = sequence, first_row, first_packed, packed_count, 0, key_end if prune else lengths, shared_end, -1
    items = _entries(*columns, count=len(sequence))

    # Tiles are weighed as if pruned, so that pruning changes nothing else.
    blocks = divide_up(key_end, block_keys)
    is_memory_bound = packed_count[blocks > 0].max(initial=0) <= _MEMORY_BOUND_ROWS
    pieces = None if share_costs else choose_pieces(blocks, copies, multiprocessors, is_memory_bound)
    merges = items[:0]
    if pieces:
        (items, merges), blocks = _cut(items, pieces, block_keys), pieces.blocks
    order = running_order(blocks, items[:, 0], copies, multiprocessors)
    shares = choose_shares(blocks[order], copies, multiprocessors, share_costs)
    return WorkList(rows, items[order], merges, int(merges[:, 5].sum()), shares)


def _cut(tiles: np.ndarray, pieces: Pieces, block_keys: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the items and the merges."""
    items, counts = tiles[pieces.tile], np.bincount(pieces.tile)
    items[:, 4] = pieces.begin * block_keys
    items[:, 5:7] = np.minimum(items[:, 5:7], ((pieces.begin + pieces.blocks) * block_keys)[:, None])
    is_split = counts > 1
    slot_counts = counts[is_split]
    items[is_split[pieces.tile], 7] = np.arange(slot_counts.sum())
    first_slot = slot_counts.cumsum() - slot_counts
    return items, _entries(0, *tiles[is_split, 1:4].T, first_slot, slot_counts, count=len(slot_counts))
