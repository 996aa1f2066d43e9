"""NumPy's broadcasting on views, and the fewest axes that describe a set of them."""

from collections.abc import Sequence
from itertools import zip_longest

from warpmark.runtime.checks import MAX_EXTENT
from warpmark.runtime.views import View


def broadcast_shape(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...] | None:
    """None if the two do not broadcast."""
    pairs = list(zip_longest(reversed(first), reversed(second), fillvalue=1))[::-1]
    if any(1 not in pair and pair[0] != pair[1] for pair in pairs):
        return None
    return tuple(other if size == 1 else size for size, other in pairs)


def broadcast_to(view: View, shape: tuple[int, ...]) -> View:
    return view._replace(shape=shape, strides=(0,) * (len(shape) - len(view.shape)) + view.steps)


def as_matrices(view: View, axes: Sequence[int]) -> View:
    """The four-dimensional view along up to four axes, the last two of which give its rows and columns."""
    return view.with_axes(*[None] * (4 - len(axes)), *axes)


def merge_axes(views: Sequence[View], axes: Sequence[int], first_is_unlimited: bool = False) -> list[View]:
    """Views of one shape along `axes` alone, in that order, with neighbours joined where every view allows it.

    Axes of one element are dropped. None grows past MAX_EXTENT, except the first if that is unlimited.
    """
    sizes: list[int] = []
    steps: list[list[int]] = []
    for axis in axes:
        size, inner = views[0].shape[axis], [view.strides[axis] for view in views]
        if size == 1:
            continue
        continues = bool(sizes) and steps[-1] == [step * size for step in inner]
        if continues and ((first_is_unlimited and len(sizes) == 1) or sizes[-1] * size <= MAX_EXTENT):
            size *= sizes.pop()
            steps.pop()
        sizes.append(size)
        steps.append(inner)
    return [
        view._replace(shape=tuple(sizes), strides=tuple(axis[at] for axis in steps)) for at, view in enumerate(views)
    ]
