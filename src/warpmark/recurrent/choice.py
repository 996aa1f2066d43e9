"""Chooses each pass's schedule: the one whose estimated time is least. Nothing is timed, and strides play no part."""

from functools import lru_cache
from operator import attrgetter

from warpmark.recurrent import blocked_schedule, direct, sweep_schedule
from warpmark.recurrent.blocked_schedule import Blocking
from warpmark.recurrent.direct import Direct
from warpmark.recurrent.problem import Sizes
from warpmark.recurrent.sweep_schedule import Backward, Forward
from warpmark.runtime.device import Gpu

ForwardOption = Forward | Blocking | Direct

_BY_TIME = attrgetter("us")
_WIDEST_ALWAYS_SWEPT = 128  # blocks would seldom be faster, and would add kernels to compile


def _may_block(sizes: Sizes, has_sweeps: bool) -> bool:
    return not has_sweeps or max(sizes.latent, sizes.embedding) > _WIDEST_ALWAYS_SWEPT


def _kept_segment_length(before: ForwardOption, sizes: Sizes, grad_decay: bool) -> int:
    """Of the segments whose states a backward sweep can take from the forward pass, or zero."""
    is_refined = grad_decay and sizes.refines_for_decay
    return before.segment_length if isinstance(before, Forward) and not is_refined else 0


def forward_options(gpu: Gpu, sizes: Sizes) -> list[ForwardOption]:
    options: list[ForwardOption] = [*sweep_schedule.forward_options(gpu, sizes)]
    if _may_block(sizes, bool(options)):
        options += blocked_schedule.forward_options(gpu, sizes)
    return [*options, *direct.forward_options(gpu, sizes)]


def decay_sweep(gpu: Gpu, sizes: Sizes, blocking: Blocking) -> Backward | None:
    """What forms the decay's gradient, where the blocks' rounded states and scores would not do."""
    if not sizes.needs_refined_terms(blocking.length):
        return None
    return min(sweep_schedule.decay_options(gpu, sizes), key=_BY_TIME)


def backward_options(gpu: Gpu, sizes: Sizes, grad_decay: bool) -> list[Backward | Blocking]:
    """Their estimates count on a Saved, so that the choice is the same without one."""
    before = forward(gpu, sizes)
    kept_length = _kept_segment_length(before, sizes, grad_decay)
    options: list[Backward | Blocking] = [*sweep_schedule.backward_options(gpu, sizes, grad_decay, kept_length)]
    if _may_block(sizes, bool(options)):
        kept = before if isinstance(before, Blocking) else None
        blocking = kept or min(blocked_schedule.forward_options(gpu, sizes), key=_BY_TIME)
        beside = decay_sweep(gpu, sizes, blocking) if grad_decay else None
        us = blocked_schedule.backward_us(gpu, sizes, blocking, grad_decay and not beside, is_kept=bool(kept))
        options.append(blocking._replace(us=us + (beside.us if beside else 0)))
    return options


@lru_cache(maxsize=256)
def forward(gpu: Gpu, sizes: Sizes) -> ForwardOption:
    return min(forward_options(gpu, sizes), key=_BY_TIME)


@lru_cache(maxsize=256)
def backward(gpu: Gpu, sizes: Sizes, grad_decay: bool) -> Backward | Blocking:
    return min(backward_options(gpu, sizes, grad_decay), key=_BY_TIME)


def can_reuse(gpu: Gpu, sizes: Sizes, grad_decay: bool) -> bool:
    """Whether the backward pass reads the intermediates that the forward pass makes."""
    before, after = forward(gpu, sizes), backward(gpu, sizes, grad_decay)
    if isinstance(after, Backward):
        return after.segment_length == _kept_segment_length(before, sizes, grad_decay)
    return isinstance(before, Blocking)
