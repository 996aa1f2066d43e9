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
    """From the `first` in running order on, so many `tiles` get `each` shares."""

    first: int = 0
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
        first, tiles, each = shares
        shared = divide_up(blocks[first : first + tiles], each).repeat(each) + costs.stash
        runs = np.concatenate([blocks[:first], shared, blocks[first + tiles :]]) + ITEM_COST
        finish = finish_times(runs, copies, multiprocessors)
        joining = each * costs.stash
        spread = even_time + (runs.sum() - total + tiles * joining) * copies / multiprocessors
        return float(max(spread, finish.max(), finish[: (first + len(shared)) * copies].max() + joining))

    # Sharing begins with the first tile that would end late, and goes on to the last that is longer than a share,
    # or than a quarter of one.
    finish = finish_times(blocks + ITEM_COST, copies, multiprocessors)
    best, best_time = Shares(), finish.max() / TOLERANCE
    if best_time <= even_time:
        return best
    first = int(np.argmax(finish > TOLERANCE * even_time)) // copies
    late, room = blocks[first:], min(most_slots(copies, multiprocessors), _MOST_SLOTS // copies)
    for each in _COUNTS[: np.searchsorted(_COUNTS, min(late.max(), room), "right")]:
        ends = {int(np.flatnonzero(late * each * part > late.max())[-1]) + 1 for part in (1, 4)}
        for shares in sorted({Shares(first, min(end, room // each), each) for end in ends}):
            if (own_time := time(shares)) < best_time:
                best, best_time = shares, own_time
    return best
