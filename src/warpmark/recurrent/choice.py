"""Chooses each pass's schedule: the one whose estimated time is least. Nothing is timed, and strides play no part."""

from functools import lru_cache
from operator import attrgetter

from warpmark.recurrent import blocked_schedule, sweep_schedule
from warpmark.recurrent.blocked_schedule import Blocking
from warpmark.recurrent.problem import Sizes
from warpmark.recurrent.sweep_schedule import Backward, Forward
from warpmark.runtime.device import Gpu

_BY_TIME = attrgetter("us")


def forward_options(gpu: Gpu, sizes: Sizes) -> list[Forward | Blocking]:
    return [*sweep_schedule.forward_options(gpu, sizes), *blocked_schedule.forward_options(gpu, sizes)]


def backward_options(gpu: Gpu, sizes: Sizes, grad_decay: bool) -> list[Backward | Blocking]:
    """They count on a Saved, as a call without one is rarely in a hurry."""
    before = forward(gpu, sizes)
    keeps_states = isinstance(before, Forward) and not (grad_decay and sizes.refines_for_decay)
    sweeps = sweep_schedule.backward_options(gpu, sizes, grad_decay, before.segment_length if keeps_states else 0)  # type: ignore[union-attr]
    kept = before if isinstance(before, Blocking) else None
    return [*sweeps, blocked_schedule.backward_option(gpu, sizes, grad_decay, kept)]


@lru_cache(maxsize=256)
def forward(gpu: Gpu, sizes: Sizes) -> Forward | Blocking:
    return min(forward_options(gpu, sizes), key=_BY_TIME)


@lru_cache(maxsize=256)
def backward(gpu: Gpu, sizes: Sizes, grad_decay: bool) -> Backward | Blocking:
    return min(backward_options(gpu, sizes, grad_decay), key=_BY_TIME)


def can_reuse(gpu: Gpu, sizes: Sizes, grad_decay: bool) -> bool:
    """Whether the backward pass reads the intermediates that the forward pass makes."""
    before, after = forward(gpu, sizes), backward(gpu, sizes, grad_decay)
    if isinstance(before, Forward) and isinstance(after, Backward):
        return before.segment_length == after.segment_length and not (grad_decay and sizes.refines_for_decay)
    return isinstance(before, Blocking) and isinstance(after, Blocking)
