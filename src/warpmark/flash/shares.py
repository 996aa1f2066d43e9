"""Chooses which tiles of a backward pass are shared among blocks (kernels/shares.cuh). Time is counted in blocks."""

from typing import NamedTuple

import numpy as np

from warpmark.flash.balance import ITEM_COST, TOLERANCE, finish_times, most_slots
from warpmark.runtime.views import divide_up

_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_MOST_SLOTS = 512  # on any GPU, which keeps the widest sums within the scratch allowance


class ShareCosts(NamedTuple):
    company: float  # the work of this pass and of those that fill its gaps, over its own
    stash: float  # of storing or adding one share


class Shares(NamedTuple):
    """The first `tiles` tiles in running order get `each` shares."""

    tiles: int = 0
    each: int = 1


def choose_shares(blocks: np.ndarray, copies: int, multiprocessors: int, costs: ShareCosts | None) -> Shares:
    """`blocks` has each tile's, in running order. A tile runs `copies` times."""
    if costs is None:
        return Shares()
    longest, total = int(blocks.max(initial=0)), int(blocks.sum()) + ITEM_COST * len(blocks)
    even_time = costs.company * total * copies / multiprocessors
    if even_time + longest <= TOLERANCE * even_time:
        return Shares()

    def time(shares: Shares) -> float:
        tiles, count = shares
        shared = divide_up(blocks[:tiles], count).repeat(count) + costs.stash
        runs = np.concatenate([shared, blocks[tiles:]]) + ITEM_COST
        finish = finish_times(runs, copies, multiprocessors)
        joining = bool(tiles) * count * costs.stash
        spread = even_time + (runs.sum() - total + tiles * joining) * copies / multiprocessors
        return float(max(spread, finish.max(), finish[: len(shared) * copies].max(initial=0) + joining))

    # Either all tiles that are longer than a share of the longest, or as many as the last round would have.
    last_round = divide_up(len(blocks) * copies % multiprocessors, copies)
    room = min(most_slots(copies, multiprocessors), _MOST_SLOTS // copies)
    best, best_time = Shares(), time(Shares()) / TOLERANCE
    if best_time <= even_time:
        return best
    for count in _COUNTS[: np.searchsorted(_COUNTS, longest // 2, "right")]:
        heavy = int(np.flatnonzero(blocks * count > longest)[-1]) + 1
        for tiles in sorted({min(heavy, room // count), min(last_round, room // count)} - {0}):
            if (own_time := time(Shares(tiles, count))) < best_time:
                best, best_time = Shares(tiles, count), own_time
    return best
