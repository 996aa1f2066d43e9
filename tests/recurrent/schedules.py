"""Narrows the choice of a schedule, so that small problems take those that estimates reserve for large ones."""

from contextlib import contextmanager

import pytest

from warpmark.recurrent import choice
from warpmark.recurrent.blocked_schedule import Blocking
from warpmark.recurrent.direct import Direct
from warpmark.recurrent.sweep_schedule import Backward, Forward


def any_schedule(sizes, option):
    return True


def direct(sizes, option):
    return isinstance(option, Direct)


def blocked(sizes, option):
    return (
        isinstance(option, Blocking)
        and option.slice_depth >= sizes.latent
        and (option.length < sizes.length) == (sizes.length > 256)
    )


def sliced_blocks(sizes, option):
    return isinstance(option, Blocking) and option.slice_depth < sizes.latent


def whole_sweeps(sizes, option):
    return isinstance(option, Forward | Backward) and option.segment_length >= sizes.length


def segmented_sweeps(sizes, option):
    return isinstance(option, Forward | Backward) and option.segment_length < sizes.length


def by_sizes(sizes, option):
    """For tests that name a schedule by its sizes alone."""
    if isinstance(option, Direct):
        return sizes.heads <= 2
    narrow = segmented_sweeps if 2000 < sizes.length < 4200 else any_schedule
    rules = (128, narrow), (256, blocked), (264, sliced_blocks), (512, whole_sweeps)
    return next((rule for widest, rule in rules if sizes.latent <= widest), any_schedule)(sizes, option)


@contextmanager
def preferring(rule):
    """Options that break the rule are taken only where no other exists."""

    def narrowed(options_of):
        def options(gpu, sizes, *rest):
            every = list(options_of(gpu, sizes, *rest))
            return [option for option in every if rule(sizes, option)] or every

        return options

    def forget():
        choice.forward.cache_clear()
        choice.backward.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        for name in ("forward_options", "backward_options"):
            patch.setattr(choice, name, narrowed(getattr(choice, name)))
        patch.setattr(choice.blocked_schedule, "forward_options", narrowed(choice.blocked_schedule.forward_options))
        forget()
        try:
            yield
        finally:
            forget()
