"""Splits and orders tiles so that the multiprocessors finish together.

Time is counted in blocks of keys. An item runs once for each of `copies` key heads and value slices, and each run
goes to the multiprocessor that falls idle first.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from warpmark.runtime.views import divide_up

ITEM_COST = 1  # loading the query and storing the result
MERGE_COST = 2
_SLOTS_PER_MULTIPROCESSOR = 4
_SATURATING_SHARE = 0.76  # of the multiprocessors, which reads memory as fast as all of them do
TOLERANCE = 1.04  # a smaller gain is within the error of these estimates
_ROUNDS_OF_PIECES = (1, 1.5, 2, 3, 4)
_SORTED_ROUNDS = 2


def most_slots(copies: int, multiprocessors: int) -> int:
    return _SLOTS_PER_MULTIPROCESSOR * multiprocessors // copies


def finish_times(costs: np.ndarray, copies: int, multiprocessors: int) -> np.ndarray:
    """Estimates when each run ends, for costs in running order.

    Dealing runs out in turn is exact for equal costs. For others, a run starts at the latest when the work before it
    would end if it were spread evenly.
    """
    count = len(costs) * copies
    runs = np.zeros(count + -count % multiprocessors)
    runs[:count] = costs.repeat(copies)
    in_turn = runs.reshape(-1, multiprocessors).cumsum(axis=0).ravel()
    spread = runs + (runs.cumsum() - runs) / multiprocessors
    finish: np.ndarray = np.minimum(in_turn, spread)[:count]
    return finish


def expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For members that come `counts` to an owner: each one's owner, and its place among that owner's."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


class Pieces(NamedTuple):
    """Runs of blocks, sorted by tile and then by key."""

    tile: np.ndarray
    begin: np.ndarray
    blocks: np.ndarray

    def cut_evenly(self, counts: np.ndarray) -> "Pieces":
        whole, place = expand(counts)
        blocks, counts = self.blocks[whole], counts[whole]
        begin, end = place * blocks // counts, (place + 1) * blocks // counts
        return Pieces(self.tile[whole], self.begin[whole] + begin, end - begin)

    def cut_at(self, limit: int) -> "Pieces":
        whole, place = expand(np.maximum(divide_up(self.blocks, limit), 1))
        begin = place * limit
        return Pieces(self.tile[whole], self.begin[whole] + begin, np.minimum(self.blocks[whole] - begin, limit))


def _even_time(blocks: np.ndarray, copies: int, multiprocessors: int) -> float:
    return (int(blocks.sum()) + ITEM_COST * len(blocks)) * copies / multiprocessors


def choose_pieces(blocks: np.ndarray, copies: int, multiprocessors: int, is_memory_bound: bool) -> Pieces | None:
    """Cuts the keys of the tiles that would keep the others waiting. Returns None where that does not pay."""
    return _chosen_pieces(blocks.astype(np.int64, copy=False).tobytes(), copies, multiprocessors, bool(is_memory_bound))


@lru_cache(maxsize=8)  # a decoding step often has as many blocks as the step before
def _chosen_pieces(packed_blocks: bytes, copies: int, multiprocessors: int, is_memory_bound: bool) -> Pieces | None:
    blocks = np.frombuffer(packed_blocks, np.int64)
    slots = most_slots(copies, multiprocessors)
    if slots < 2 or not len(blocks):
        return None
    even_time, longest = _even_time(blocks, copies, multiprocessors), blocks.max()
    good_enough = TOLERANCE * (even_time + MERGE_COST)
    if even_time + longest + ITEM_COST <= good_enough:
        return None
    finish = finish_times(np.sort(blocks)[::-1] + ITEM_COST, copies, multiprocessors)
    whole_time = finish.max()
    busy_to_the_end = np.count_nonzero(finish * TOLERANCE >= whole_time)
    if whole_time <= good_enough or (is_memory_bound and busy_to_the_end >= _SATURATING_SHARE * multiprocessors):
        return None

    tiles = Pieces(np.arange(len(blocks)), np.zeros_like(blocks), blocks)
    time, pieces = _cut_late_pieces(tiles, copies, multiprocessors)
    if time > good_enough and longest > even_time >= 1:
        # Pieces that fill a multiprocessor's whole share leave the slots to small ones, which even out the end.
        other_time, other = _cut_late_pieces(tiles.cut_at(int(even_time)), copies, multiprocessors)
        if other_time < time:
            time, pieces = other_time, other
    return pieces if time * TOLERANCE < whole_time else None


def _cut_late_pieces(pieces: Pieces, copies: int, multiprocessors: int) -> tuple[float, Pieces]:
    """Returns the best time within the slots, which may be infinite, and its pieces."""
    order = np.argsort(-pieces.blocks, kind="stable")
    finish = finish_times(pieces.blocks[order] + ITEM_COST, copies, multiprocessors)[copies - 1 :: copies]
    late = order[finish > TOLERANCE * _even_time(pieces.blocks, copies, multiprocessors) + ITEM_COST]
    best_counts = np.ones_like(order)
    best_time = math.inf
    for cuts in _candidates(pieces.blocks[late], copies, multiprocessors):
        counts = np.ones_like(order)
        counts[late] = cuts
        tile_counts = np.bincount(pieces.tile, counts)
        if tile_counts[tile_counts > 1].sum() <= most_slots(copies, multiprocessors):
            costs = np.sort(divide_up(pieces.blocks, counts).repeat(counts))[::-1] + ITEM_COST
            time = finish_times(costs, copies, multiprocessors).max() + MERGE_COST
            if time < best_time:
                best_time, best_counts = time, counts
    return best_time, pieces.cut_evenly(best_counts)


def _candidates(blocks: np.ndarray, copies: int, multiprocessors: int) -> np.ndarray:
    """For each number of rounds, the finest cuts whose pieces fill no more than those."""
    room = np.maximum(np.array(_ROUNDS_OF_PIECES) * multiprocessors // copies, 1).astype(np.int64)
    # The longest piece is bisected for. Rounding up adds less than one piece to each tile.
    total, longest = int(blocks.sum()), max(int(blocks.max(initial=0)), 1)
    high = np.clip(divide_up(total, np.maximum(room - len(blocks) + 1, 1)), 1, longest)
    low = np.clip(divide_up(total, room), 1, high)
    while (low < high).any():
        middle = (low + high) // 2
        fits = divide_up(blocks, middle[:, None]).sum(axis=1) <= room
        low, high = np.where(fits, low, np.minimum(middle + 1, high)), np.where(fits, middle, high)
    limits = np.array(sorted(set(high.tolist()), reverse=True))
    cuts: np.ndarray = np.maximum(divide_up(blocks, limits[:, None]), 1)
    return cuts


def running_order(blocks: np.ndarray, sequences: np.ndarray, copies: int, multiprocessors: int) -> np.ndarray:
    """Heavy items go first, but a sequence's items stay together, so that they find its keys in L2.

    The last rounds go by weight alone, since they decide how evenly the work ends. `sequences` is sorted.
    """
    starts = np.flatnonzero(np.concatenate([[True], sequences[1:] != sequences[:-1]]))
    if len(starts) >= len(blocks):
        return np.argsort(-blocks, kind="stable")
    heaviest = np.maximum.reduceat(blocks, starts).repeat(np.diff(starts, append=len(blocks)))
    order = np.lexsort((-blocks, sequences, -heaviest))
    costs = blocks[order] + ITEM_COST
    remaining = costs[::-1].cumsum()[::-1] * copies
    last = np.argmax(remaining <= max(_SORTED_ROUNDS * multiprocessors, copies) * costs)
    order[last:] = order[last:][np.argsort(-costs[last:], kind="stable")]
    return order
