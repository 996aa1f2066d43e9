"""Lays a kernel's parameters out as the compiler does. tiles/matrix.cuh has the matching structs."""

import struct
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import NamedTuple

from warpmark.runtime.views import View, divide_up, round_up

# A tuple is a struct. Its fields are structs, a View or None (a Matrix), the classes below, float, int or bool.
Struct = tuple[object, ...]

TENSOR_MAP_BYTES = 128
_MATRIX = struct.Struct("<Q4q3i4x")


class Access(IntEnum):
    ELEMENTS = 0
    VECTORS = 1
    BOXES = 2


class Int64(NamedTuple):
    value: int


class Pointer(NamedTuple):
    """The address of a view's first element."""

    view: View


def count_type(count: int) -> str:
    """The narrowest type with which a FlatIndexOf reaches a little past `count`."""
    return "u32" if count < 1 << 30 else "u64"


class Divisor(int):
    """The struct of that name in tiles/basics.cuh."""

    def packed(self) -> bytes:
        shift = 31 + (self - 1).bit_length()
        return struct.pack("<iII", self, divide_up(1 << shift, self) if self else 0, shift)


class Tiled(NamedTuple):
    """A TiledMatrix, which TMA moves in boxes 128 bytes wide where the layout allows."""

    view: View | None
    box_rows: int

    @property
    def has_boxes(self) -> bool:
        view = self.view
        if view is None or not view.has_vectors or not self.box_rows:
            return False
        repeats_rows = view.shape[2] > 1 and view.strides[2] == 0
        return not repeats_rows and all(0 <= step < 1 << 38 for step in view.steps)


def loaded(view: View | None) -> Tiled:
    return Tiled(view, 64)


def stored(view: View | None) -> Tiled:
    return Tiled(view, 16)


def by_rows(view: View | None) -> Tiled:
    """For a matrix whose rows are gathered or scattered, which needs no tensor map."""
    return Tiled(view, 0)


def all_have_boxes(field: object) -> bool:
    if isinstance(field, Tiled):
        return field.view is None or (field.has_boxes if field.box_rows else field.view.has_vectors)
    return not isinstance(field, tuple) or isinstance(field, View) or all(map(all_have_boxes, field))


def _alignment(field: object) -> int:
    if isinstance(field, Tiled):
        return 64
    if field is None or isinstance(field, View | Int64 | Pointer):
        return 8
    return max(map(_alignment, field)) if isinstance(field, tuple) else 4


class PackedParams:
    """Parameters with holes where addresses go."""

    def __init__(self, params: Struct, has_tma: bool) -> None:
        self._has_tma = has_tma
        self._template = bytearray()
        self._pointers: list[tuple[int, View]] = []
        self._maps: list[tuple[int, Tiled, View]] = []
        self._append(params)

    def bind(self, addresses: Mapping[str, int], encode_map: Callable[[Tiled, int], bytes]) -> bytearray:
        packed = self._template.copy()
        for place, view in self._pointers:
            struct.pack_into("<Q", packed, place, addresses[view.buffer] + view.offset_bytes)
        for place, tiled, view in self._maps:
            packed[place : place + TENSOR_MAP_BYTES] = encode_map(tiled, addresses[view.buffer] + view.offset_bytes)
        return packed

    def _pad(self, alignment: int) -> None:
        self._template += bytes(round_up(len(self._template), alignment) - len(self._template))

    def _append(self, field: object) -> None:
        alignment = _alignment(field)
        self._pad(alignment)
        if isinstance(field, Tiled):
            has_boxes = self._has_tma and field.has_boxes
            if has_boxes and field.view:
                self._maps.append((len(self._template), field, field.view))
            self._template += bytes(TENSOR_MAP_BYTES)
            self._append_matrix(field.view, has_boxes)
        elif field is None or isinstance(field, View):
            self._append_matrix(field, False)
        elif isinstance(field, Pointer):
            self._pointers.append((len(self._template), field.view))
            self._template += bytes(alignment)
        elif isinstance(field, Int64):
            self._template += struct.pack("<q", field.value)
        elif isinstance(field, Divisor):
            self._template += field.packed()
        elif isinstance(field, tuple):
            for member in field:
                self._append(member)
        else:
            self._template += struct.pack("<f" if isinstance(field, float) else "<i", field)
        self._pad(alignment)

    def _append_matrix(self, view: View | None, has_boxes: bool) -> None:
        if view is None:
            self._template += bytes(_MATRIX.size)
            return
        access = Access.BOXES if has_boxes else Access.VECTORS if view.has_vectors else Access.ELEMENTS
        self._pointers.append((len(self._template), view))
        self._template += _MATRIX.pack(0, *view.steps, *view.shape[2:], access)
