"""Deals a plan's live cache slots into the tiles that the backward pass sums key and value gradients in.

A slot is live if it holds a token of a sequence with rows, which is then one of its users. It lies in one tile, which
its users visit in the order of their ids, so its gradient is one sum in a fixed order.

A page belongs to its first user. Each owner's pages are lined up, those with the same users together and in the
owner's order, and the line is cut into tiles. A slot's place counts the tiles' rows before it.
"""

from typing import NamedTuple

import numpy as np

from warpmark.flash.balance import expand, running_order
from warpmark.flash.page_plan import PagePlan
from warpmark.flash.shares import Shares, choose_shares
from warpmark.flash.work_list import Geometry, row_order_keys
from warpmark.runtime.views import divide_up

VISIT_WORDS = 5
ABSENT = 2**31 - 1  # the position of a slot that a sequence does not have, which no row reaches


class KeyTiles(NamedTuple):
    tiles: np.ndarray  # first_visit, visit_count; in running order
    visits: np.ndarray  # first_row, row_count, first_seeing, first_seeing_all, sequence
    slots: np.ndarray  # for each tile's rows: page * page_size + slot, or -1
    positions: np.ndarray  # for each visit: where its sequence has the tile's slots, or ABSENT
    covered: np.ndarray  # for each page: how many of its leading slots are live


class _Uses(NamedTuple):
    """The table entries of the sequences with rows, sorted by page and then by sequence."""

    page: np.ndarray
    sequence: np.ndarray
    first_position: np.ndarray
    tokens: np.ndarray


def _uses(plan: PagePlan, sequence_rows: np.ndarray) -> _Uses:
    lengths = plan.lengths.astype(np.int64) * (sequence_rows > 0)
    sequence, entry = expand(divide_up(lengths, plan.page_size))
    page = plan.tables[sequence, entry].astype(np.int64)
    order = np.argsort(page, kind="stable")
    sequence, position = sequence[order], entry[order] * plan.page_size
    return _Uses(page[order], sequence, position, np.minimum(lengths[sequence] - position, plan.page_size))


def _runs(sorted_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The starts and lengths of the runs of equal values, which are not negative."""
    starts = np.flatnonzero(np.diff(sorted_values, prepend=-1))
    return starts, np.diff(starts, append=len(sorted_values))


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each start and the numbers after it, `counts` in all."""
    numbers: np.ndarray = (starts - (counts.cumsum() - counts)).repeat(counts)
    numbers += np.arange(len(numbers))
    return numbers


def _scrambled(ids: np.ndarray) -> np.ndarray:
    """Numbers whose sums tell sets of ids apart. A collision only costs some visits."""
    bits = ids.astype(np.uint64) + np.uint64(1)
    for _ in range(2):
        bits *= np.uint64(0x9E3779B97F4A7C15)
        bits ^= bits >> np.uint64(29)
    return bits


def _line_up(
    uses: _Uses, first_use: np.ndarray, users: np.ndarray, live: np.ndarray, key_rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the place of each live page's first slot, and each tile's owner."""
    owner = uses.sequence[first_use]
    user_set = np.add.reduceat(_scrambled(uses.sequence), first_use)
    # The most users come first, as in a tree of prefixes, whose pages so keep the owner's order.
    order = np.lexsort((uses.first_position[first_use], user_set, -users, owner))
    owner, live = owner[order], live[order]
    first_page, pages = _runs(owner)
    tiles = divide_up(np.add.reduceat(live, first_page), key_rows)
    before = live.cumsum() - live
    places = np.empty_like(order)
    places[order] = before + ((tiles.cumsum() - tiles) * key_rows - before[first_page]).repeat(pages)
    return places, owner[first_page].repeat(tiles)


def _visits(uses: _Uses, places: np.ndarray, key_rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each visit's tile, sequence and positions, given the place of each use's first slot."""
    ends = places + uses.tokens
    use, later_tiles = expand(divide_up(ends, key_rows) - places // key_rows)
    place = places[use]
    tile = place // key_rows + later_tiles
    begin = np.maximum(place, tile * key_rows)
    tokens = np.minimum(ends[use], (tile + 1) * key_rows) - begin
    pairs, visit = np.unique(tile << 32 | uses.sequence[use], return_inverse=True)
    positions = np.full((len(pairs), key_rows), ABSENT, np.int32)
    first_position = uses.first_position[use] + begin - place
    positions.ravel()[_ranges(visit * key_rows + begin % key_rows, tokens)] = _ranges(first_position, tokens)
    return pairs >> 32, pairs & 0xFFFFFFFF, positions


def build_key_tiles(plan: PagePlan, geometry: Geometry) -> tuple[KeyTiles, Shares]:
    """The plan's caches have fewer than 2**31 slots. The geometry's tiles have keys, and its blocks packed rows."""
    key_rows, block_rows, group, copies, multiprocessors, causal, share_costs, prune = geometry
    sequence_rows = np.bincount(plan.sequence_ids, minlength=len(plan.lengths))
    uses = _uses(plan, sequence_rows)
    first_use, users = _runs(uses.page)
    pages, live = uses.page[first_use], np.maximum.reduceat(uses.tokens, first_use)
    covered = np.zeros((plan.page_count, 1), np.int32)
    covered[pages, 0] = live
    places, owners = _line_up(uses, first_use, users, live, key_rows)
    slots = np.full((len(owners), key_rows), -1, np.int32)
    slots.ravel()[_ranges(places, live)] = _ranges(pages * plan.page_size, live)

    tile, sequence, positions = _visits(uses, places.repeat(users), key_rows)
    first_row, row_count = (sequence_rows.cumsum() - sequence_rows)[sequence], sequence_rows[sequence]
    reach = plan.positions if causal else np.full_like(plan.positions, ABSENT - 1)
    sorted_rows = np.sort(row_order_keys(plan.sequence_ids, reach))
    first_seeing, first_seeing_all = (
        sorted_rows.searchsorted(row_order_keys(sequence, position)) - first_row
        for position in (positions.min(axis=1), positions.max(axis=1))
    )
    visits = np.stack([first_row, row_count, first_seeing * prune, first_seeing_all, sequence], axis=1, dtype=np.int32)

    # Tiles are weighed as if pruned, so that pruning changes nothing else.
    first_visit, visit_count = _runs(tile)
    blocks = np.add.reduceat(divide_up((row_count - first_seeing) * group, block_rows), first_visit)
    order = running_order(blocks, owners, copies, multiprocessors)
    shares = choose_shares(blocks[order], copies, multiprocessors, share_costs)
    tiles = np.stack([first_visit, visit_count], axis=1, dtype=np.int32)
    return KeyTiles(tiles[order], visits, slots[order], positions, covered), shares
