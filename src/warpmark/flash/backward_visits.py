"""Each backward pass's work, as kernels/visits.cuh reads it."""

from typing import NamedTuple

import numpy as np

from warpmark.flash.backward_tiling import Pass
from warpmark.flash.shares import Shares, choose_shares
from warpmark.flash.work import Attention
from warpmark.runtime.params import Struct
from warpmark.runtime.views import View, divide_up

_MOST_ROUNDS_SHARED = 64  # with more, the last round hardly counts


class Visits(NamedTuple):
    """One pass's work. Tickets and shared tiles count each key head and slice."""

    params: Struct
    tickets: int
    shares: Shares


class BackwardIndex(NamedTuple):
    """What PagedWork and PagedKeyVisits read, and for each page how many of its first slots lie in tiles."""

    tables: View | None
    rows: View
    items: View
    tiles: View
    visits: View
    slots: View
    positions: View
    covered: View
    query_shares: Shares
    key_shares: Shares


def dense_visits(attention: Attention, key_range: View | None, multiprocessors: int, of: Pass) -> Visits:
    tiles = divide_up(attention.key.shape[2] if of.is_key_pass else attention.packed_rows, of.tiling.rows)
    params, tickets = attention.dense_work(key_range, of.tile_slices, tiles)
    if not 0 < tickets <= _MOST_ROUNDS_SHARED * multiprocessors:
        return Visits(params, tickets, Shares())
    blocks = _dense_blocks(attention, of, tiles)[attention.tile_ranks(of.tile_slices, tiles)]
    return Visits(params, tickets, choose_shares(blocks, 1, multiprocessors, of.share_costs))


def _dense_blocks(attention: Attention, of: Pass, tiles: int) -> np.ndarray:
    """How many blocks stream past each of one head's tiles, the heaviest first."""
    rows, keys, group = attention.query.shape[2], attention.key.shape[2], attention.group
    passed = np.arange(tiles) * of.tiling.rows * attention.causal
    seeing_rows = np.minimum(keys - passed, rows) if attention.causal else rows - passed
    streamed = group * seeing_rows if of.is_key_pass else keys - passed // group
    return divide_up(np.maximum(streamed, 1), of.tiling.keys)


def paged_visits(attention: Attention, index: BackwardIndex, of: Pass) -> Visits:
    params = attention.paged_work(of.tile_slices, index.tables, index.rows, index.items, None)
    if of.is_key_pass:
        params = params, index.tiles, index.visits, index.slots, index.positions
    tiles, shares = (index.tiles, index.key_shares) if of.is_key_pass else (index.items, index.query_shares)
    copies = attention.key.shape[1] * of.tile_slices
    return Visits(params, tiles.shape[2] * copies, Shares(shares.first * copies, shares.tiles * copies, shares.each))
