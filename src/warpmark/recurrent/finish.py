"""Plans the ordered sums that turn partial results into results."""

from math import prod
from typing import NamedTuple

from warpmark.recurrent.variants import plain_kernel
from warpmark.runtime.params import Divisor, Int64, Struct
from warpmark.runtime.plan import Plan
from warpmark.runtime.views import View, divide_up, round_up

_THREADS, _MOST_RUNS = 256, 64
_DECAY_SHARES = "decay shares"


class ArraySum(NamedTuple):
    """`parts` has a multiple of the total's heads. Without parts the total is zero."""

    parts: View | None
    total: View

    @property
    def vectors(self) -> int:
        return prod(self.total.shape[:-1]) * self.total.row_vectors

    @property
    def runs(self) -> int:
        return min(self.total.shape[0], divide_up(self.vectors, _THREADS), _MOST_RUNS)

    @property
    def blocks(self) -> int:
        return round_up(divide_up(self.vectors, _THREADS), self.runs)

    @property
    def params(self) -> Struct:
        _, heads, rows, _ = self.total.shape
        count = self.parts.shape[1] // heads if self.parts else 0
        divisors = map(Divisor, (self.total.row_vectors, rows, heads, self.runs))
        return self.parts, self.total, Int64(self.vectors), *divisors, count, self.blocks, self.blocks // self.runs


_NO_SUM = None, None, Int64(0), *[Divisor(0)] * 4, 0, 0, 0


def partial_target(plan: Plan, sums: list[ArraySum], total: View, heads: int, dtype: str | None = None) -> View:
    """Where a kernel that writes `heads` heads puts its result. If those are parts of the total, their sum is noted."""
    if heads == total.shape[1]:
        return total
    parts = plan.allocate(dtype or total.dtype, (total.shape[0], heads, *total.shape[2:]))
    sums.append(ArraySum(parts, total))
    return parts


def decay_shares(plan: Plan, count: int, heads: int) -> View:
    """Room for `count` more terms of each head's decay gradient."""
    return View.contiguous(
        _DECAY_SHARES, "float32", (1, 1, count, heads), plan.reserve(_DECAY_SHARES, 4 * count * heads)
    )


def finish(plan: Plan, sums: list[ArraySum], grad_decay: View | None = None) -> None:
    """The sums must have the same types. `grad_decay` gets the sum of all shares so far."""
    sums = [array_sum for array_sum in sums if array_sum.vectors]
    heads = grad_decay.shape[1] if grad_decay else 0
    while sums or heads:
        pair, sums = sums[:2], sums[2:]
        element = pair[0].total.dtype if pair else "float32"
        part = pair[0].parts.dtype if pair and pair[0].parts else element
        count = plan.sizes[_DECAY_SHARES] // (4 * heads) if heads else 0
        plan.launch(
            plain_kernel("finish", _THREADS, 32, element=element, part=part),
            heads + sum(array_sum.blocks for array_sum in pair),
            *(array_sum.params for array_sum in pair),
            *[_NO_SUM] * (2 - len(pair)),
            View.contiguous(_DECAY_SHARES, "float32", (1, 1, count, heads)) if count else None,
            grad_decay,
        )
        heads = 0
