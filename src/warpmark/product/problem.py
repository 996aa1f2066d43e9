"""Checks a product's arguments, and brings any number of batch dimensions down to the kernels' two."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

from warpmark.runtime.broadcast import as_matrices, broadcast_shape, broadcast_to, merge_axes
from warpmark.runtime.checks import require_float, require_rank, require_type, required, result
from warpmark.runtime.params import loaded
from warpmark.runtime.views import ITEM_BYTES, VECTOR_BYTES, View, divide_up

ACTIVATIONS = ("relu", "gelu", "tanh")
PRECISIONS = ("full", "tf32")
MOST_STEPS = 16
SLAB = 64  # the depth of one step along K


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


class Operand(NamedTuple):
    """As it is best loaded."""

    view: View
    is_transposed: bool  # K runs down its columns
    has_boxes: bool

    @property
    def has_unit_stride(self) -> bool:
        return self.view.steps[3] == 1 or self.view.shape[3] == 1

    @property
    def load_width(self) -> int:
        """How many elements one aligned load may take, at a unit stride."""
        view, item_bytes = self.view, ITEM_BYTES[self.view.dtype]
        if view.has_vectors:
            return VECTOR_BYTES // item_bytes
        counts = view.offset_bytes // item_bytes, view.shape[3], *view.steps[:3]
        return 2 if view.buffer_is_aligned and not any(count % 2 for count in counts) else 1


@dataclass(frozen=True)
class Problem:
    """Every view has the result's leading dimensions, and the addends have its whole shape."""

    a: View
    b: View
    out: View
    steps: tuple[str | View, ...]
    precision: str

    @cached_property
    def matrices(self) -> int:
        return prod(self.out.shape[:-2])

    @cached_property
    def sizes(self) -> tuple[int, int, int]:
        """M, N and K."""
        return self.out.shape[-2], self.out.shape[-1], self.a.shape[-1]

    @property
    def addends(self) -> list[View]:
        return [step for step in self.steps if isinstance(step, View)]

    @cached_property
    def slabs(self) -> int:
        return divide_up(self.a.shape[-1], SLAB)

    @property
    def is_float32(self) -> bool:
        return self.a.dtype == "float32"

    @property
    def argument_bytes(self) -> int:
        """Of the operands and the result. What a broadcast repeats counts once."""
        views = self.a, self.b, self.out
        elements = sum(prod(size for size, step in zip(view.shape, view.steps, strict=True) if step) for view in views)
        return elements * ITEM_BYTES[self.a.dtype]

    @property
    def parts(self) -> int:
        """How many 16-bit numbers stand for a value in a large tile."""
        return 2 if self.is_float32 and self.precision == "full" else 1

    @property
    def run_slabs(self) -> int:
        """How many slabs are packed together, which in float32 share a scale."""
        return 2 // self.parts if self.is_float32 else 1

    @cached_property
    def vectors(self) -> tuple[View, View]:
        """Of a four-dimensional problem: the operands, with their rows along K."""
        return self.a, self.b.transposed()

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        return tuple(map(_as_loaded, self.vectors))

    def with_views(self, a: View, b: View, out: View, *addends: View) -> "Problem":
        remaining = iter(addends)
        steps = tuple(next(remaining) if isinstance(step, View) else step for step in self.steps)
        return Problem(a, b, out, steps, self.precision)


def _as_loaded(vectors: View) -> Operand:
    """The better of its two orientations: for TMA, or else for neighbouring threads."""
    choices = (
        Operand(view, flag, loaded(view).has_boxes) for view, flag in ((vectors, False), (vectors.transposed(), True))
    )
    return max(choices, key=lambda operand: (operand.has_boxes, operand.view.steps[3] == 1, operand.has_unit_stride))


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
    for place in product(*(range(sizes[axis]) for axis in looped)):
        offsets = (sum(index * view.strides[axis] for index, axis in zip(place, looped, strict=True)) for view in views)
        a, b, out, *addends = (
            as_matrices(view, kept)._replace(offset_bytes=ITEM_BYTES[view.dtype] * offset)
            for view, offset in zip(views, offsets, strict=True)
        )
        # The kernels write along rows, so a transposed result is formed as the transposed product.
        if out.steps[2] == 1 and out.steps[3]:
            a, b, out, *addends = (view.transposed() for view in (b, a, out, *addends))
        yield problem.with_views(a, b, out, *addends)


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
