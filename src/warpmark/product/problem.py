"""Checks a product's arguments, and brings any number of batch dimensions down to the kernels' two."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import NamedTuple

from warpmark.runtime.broadcast import broadcast_shape, broadcast_to, merge_axes
from warpmark.runtime.checks import require_float, require_rank, require_type, required, result
from warpmark.runtime.params import Tiled, all_have_boxes, loaded, stored
from warpmark.runtime.views import ITEM_BYTES, View

ACTIVATIONS = ("relu", "gelu", "tanh")
PRECISIONS = ("full", "tf32")
MOST_STEPS = 16


def addend_name(step: int) -> str:
    return f"epilogue[{step}]"


def checked_steps(epilogue: object, precision: object) -> tuple[str | None, ...]:
    """The epilogue with None for each array."""
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}; expected {' or '.join(map(repr, PRECISIONS))}")
    if not isinstance(epilogue, tuple | list):
        raise TypeError(f"epilogue is a {type(epilogue).__name__}; expected a list of steps, such as ['relu', bias]")
    if len(epilogue) > MOST_STEPS:
        raise ValueError(f"epilogue has {len(epilogue)} steps; expected at most {MOST_STEPS}")
    steps: list[str | None] = []
    for at, step in enumerate(epilogue):
        if isinstance(step, str) and step not in ACTIVATIONS:
            raise ValueError(f"{addend_name(at)} is {step!r}; expected {', '.join(map(repr, ACTIVATIONS))} or an array")
        steps.append(step if isinstance(step, str) else None)
    return tuple(steps)


class Problem(NamedTuple):
    """Every view has the result's leading dimensions, and the addends have its whole shape."""

    a: View
    b: View
    out: View
    steps: tuple[str | View, ...]
    precision: str

    @property
    def matrices(self) -> int:
        return prod(self.out.shape[:-2])

    @property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        return self.out.shape[-2], self.out.shape[-1], self.a.shape[-1]

    @property
    def addends(self) -> list[View]:
        return [step for step in self.steps if isinstance(step, View)]

    @property
    def operands(self) -> tuple[tuple[Tiled, bool], tuple[Tiled, bool]]:
        """Of a four-dimensional problem: each as it is best loaded, and whether K then runs down its columns."""
        return _as_loaded(self.a), _as_loaded(self.b.transposed())

    @property
    def is_aligned(self) -> bool:
        """Whether TMA can move the tiles of both operands and of the result."""
        return all_have_boxes((*self.operands, stored(self.out)))

    def with_views(self, a: View, b: View, out: View, *addends: View) -> "Problem":
        remaining = iter(addends)
        steps = tuple(next(remaining) if isinstance(step, View) else step for step in self.steps)
        return Problem(a, b, out, steps, self.precision)


@lru_cache(maxsize=16)
def _as_loaded(vectors: View) -> tuple[Tiled, bool]:
    transposed = vectors.transposed()
    if loaded(vectors).has_boxes or loaded(transposed).has_boxes:
        is_transposed = not loaded(vectors).has_boxes
    else:
        is_transposed = vectors.shape[2] > 1 and abs(vectors.strides[2]) < abs(vectors.strides[3])
    return loaded(transposed if is_transposed else vectors), is_transposed


def check_product(views: Mapping[str, View], steps: Sequence[str | None], precision: str) -> Problem:
    a, b = required(views, "a"), required(views, "b")
    require_float(a)
    require_type(b, a.dtype)
    require_rank(a, "...,M,K")
    require_rank(b, "...,K,N")
    if b.shape[-2] != a.shape[-1]:
        raise ValueError(f"b has shape {b.shape}; expected [...,K,N] with K = {a.shape[-1]}, as a has shape {a.shape}")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    if batch is None:
        raise ValueError(f"b has shape {b.shape}; expected a batch that broadcasts with a's, {a.shape[:-2]}")
    shape = (*batch, a.shape[-2], b.shape[-1])
    return Problem(
        broadcast_to(a, batch + a.shape[-2:]),
        broadcast_to(b, batch + b.shape[-2:]),
        result(views.get("out"), "out", a.dtype, "...,M,N", shape),
        tuple(step or _addend(required(views, addend_name(at)), a.dtype, shape) for at, step in enumerate(steps)),
        precision,
    )


def _addend(view: View, dtype: str, shape: tuple[int, ...]) -> View:
    require_type(view, dtype)
    if broadcast_shape(view.shape, shape) != shape:
        raise ValueError(f"{view.buffer} has shape {view.shape}; expected one that broadcasts to the result's, {shape}")
    return broadcast_to(view, shape)


def four_dimensional(problem: Problem) -> Iterator[Problem]:
    """Problems of one shape that make up the whole. There is just one, unless over two batch axes resist merging."""
    views = [problem.a, problem.b, problem.out, *problem.addends]
    batches = merge_axes(views, range(len(problem.out.shape) - 2))
    views = [
        view._replace(shape=batch.shape + view.shape[-2:], strides=batch.strides + view.strides[-2:])
        for view, batch in zip(views, batches, strict=True)
    ]
    views = _with_batch_as_rows(views)
    sizes = views[0].shape[:-2]
    by_size = sorted(range(len(sizes)), key=sizes.__getitem__)
    looped, kept = by_size[:-2], [*sorted(by_size[-2:]), -2, -1]
    padding = 4 - len(kept)
    for place in product(*(range(sizes[axis]) for axis in looped)):
        yield problem.with_views(
            *(
                view._replace(
                    shape=(1,) * padding + tuple(view.shape[axis] for axis in kept),
                    strides=(0,) * padding + tuple(view.strides[axis] for axis in kept),
                    offset_bytes=ITEM_BYTES[view.dtype]
                    * sum(index * view.strides[axis] for index, axis in zip(place, looped, strict=True)),
                )
                for view in views
            )
        )


def _with_batch_as_rows(views: list[View]) -> list[View]:
    """Matrices that share their right operand are one tall matrix, if their rows are evenly spaced."""
    a, b, *rest = views
    if len(b.shape) < 3 or b.strides[-3]:
        return views
    rows = merge_axes([a, *rest], (-3, -2))
    if len(rows[0].shape) > 1:
        return views
    a, *rest = (
        view._replace(
            shape=(*view.shape[:-3], *tall.shape, view.shape[-1]),
            strides=(*view.strides[:-3], *tall.strides, view.strides[-1]),
        )
        for view, tall in zip([a, *rest], rows, strict=True)
    )
    return [a, b._replace(shape=b.shape[:-3] + b.shape[-2:], strides=b.strides[:-3] + b.strides[-2:]), *rest]
