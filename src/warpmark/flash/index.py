"""Lays out the parts of a plan that kernels read: its tables, its append targets, its work lists and its key tiles.

Launches depend on a part's layout alone. A plan's layouts are rounded up, so that the next step's plan usually has
the same, and a PlanBuffer's follow from its limits.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from warpmark.flash.balance import most_slots
from warpmark.flash.key_tiles import VISIT_WORDS, build_key_tiles
from warpmark.flash.page_plan import PagePlan
from warpmark.flash.shares import Shares
from warpmark.flash.targets import row_targets
from warpmark.flash.work_list import ENTRY_WORDS, Geometry, build_work_list
from warpmark.runtime.views import VECTOR_BYTES, View, divide_up, round_up

TABLES, TARGETS, WORK, KEY_TILES = "page tables", "append targets", "work list", "key tiles"
PartKey = str | tuple[str, Geometry]  # TABLES or TARGETS, or WORK or KEY_TILES with a geometry

_ROWS_PER_ENTRY = ENTRY_WORDS // 2
_WORD_BYTES = 4
_ENTRY_BYTES = _WORD_BYTES * ENTRY_WORDS
_TABLE_GRANULE = 16


class Limits(NamedTuple):
    max_rows: int
    max_sequences: int
    max_length: int


class Part(NamedTuple):
    """int32 `values`, which go into the top left corner of a device matrix of shape `room`."""

    buffer: str
    values: np.ndarray
    room: tuple[int, int]
    layout: Hashable

    def padded(self) -> np.ndarray:
        """The matrix as a kernel finds it, with a page that cannot exist wherever nothing was written."""
        matrix = np.full(self.room, np.iinfo(np.int32).max, np.int32)
        matrix[: len(self.values), : self.values.shape[1]] = self.values
        return matrix


def matrix_view(buffer: str, shape: tuple[int, int], offset_bytes: int = 0) -> View:
    return View.contiguous(buffer, "int32", (1, 1, *shape), offset_bytes)


class WorkLayout(NamedTuple):
    """The capacities of a work list, whose items, merges and rows follow each other in one buffer."""

    rows: int
    items: int
    merges: int
    slots: int
    may_queue: bool
    shares: Shares

    def views(self) -> tuple[View, View, View | None]:
        """The rows, the items and the merges."""
        merges = matrix_view(WORK, (self.merges, ENTRY_WORDS), self.items * _ENTRY_BYTES)
        return (
            matrix_view(WORK, (self.rows, 2), (self.items + self.merges) * _ENTRY_BYTES),
            matrix_view(WORK, (self.items, ENTRY_WORDS)),
            merges if self.merges else None,
        )


class KeyLayout(NamedTuple):
    """The capacities of key tiles, whose arrays follow each other in one buffer."""

    key_rows: int = 0
    tiles: int = 0
    visits: int = 0
    pages: int = 0
    shares: Shares = Shares()

    def views(self) -> list[View]:
        """In the order of KeyTiles' fields."""
        key_rows, tiles, visits, pages, _ = self
        views, offset_bytes = [], 0
        for shape in (tiles, 2), (visits, VISIT_WORDS), (tiles, key_rows), (visits, key_rows), (pages, 1):
            views.append(matrix_view(KEY_TILES, shape, offset_bytes))
            offset_bytes += round_up(views[-1].nbytes, VECTOR_BYTES)
        return views


def rounded_capacity(count: int, granule: int = 1) -> int:
    """At most a quarter more, once past the granule."""
    return round_up(count, max(granule, 1 << max(count.bit_length() - 3, 0)))


def build_part(plan: PagePlan, key: PartKey, limits: Limits | None = None) -> Part:
    row_count = limits.max_rows if limits else plan.row_count
    if isinstance(key, tuple):
        kind, geometry = key
        return _work_part(plan, geometry, row_count, limits) if kind == WORK else _key_part(plan, geometry)
    if key == TARGETS:
        return Part(TARGETS, row_targets(plan, row_count), (row_count, 2), (row_count, 2))
    shape = (limits.max_sequences, divide_up(limits.max_length, plan.page_size)) if limits else plan.tables.shape
    sequences, width = (rounded_capacity(max(size, 1), _TABLE_GRANULE) for size in shape)
    return Part(TABLES, plan.tables, (sequences, width), (sequences, width))


def _work_part(plan: PagePlan, geometry: Geometry, row_count: int, limits: Limits | None) -> Part:
    rows, items, merges, slots, shares = build_work_list(plan, geometry, row_count)
    one_round = geometry.multiprocessors // geometry.copies
    if limits:
        item_room, merge_room, slot_room = _room_within(limits, geometry)
    else:
        item_room, merge_room = rounded_capacity(len(items)), rounded_capacity(len(merges))
        slot_room = min(rounded_capacity(slots), most_slots(geometry.copies, geometry.multiprocessors))
        if len(items) <= one_round:
            item_room = min(item_room, one_round)
    layout = WorkLayout(row_count, item_room, merge_room, slot_room, item_room > one_round, shares)
    room = item_room + merge_room + divide_up(row_count, _ROWS_PER_ENTRY), ENTRY_WORDS
    values = np.zeros(room, np.int32)
    values[:item_room][: len(items)] = items
    values[item_room : item_room + merge_room][: len(merges)] = merges
    values[item_room + merge_room :].reshape(-1, 2)[:row_count] = rows
    return Part(WORK, values, room, layout)


def _key_part(plan: PagePlan, geometry: Geometry) -> Part:
    arrays, shares = build_key_tiles(plan, geometry)
    tiles, visits = rounded_capacity(len(arrays.tiles)), rounded_capacity(len(arrays.visits))
    layout = KeyLayout(geometry.tile_rows, tiles, visits, plan.page_count, shares)
    views = layout.views()
    room = 1, (views[-1].offset_bytes + views[-1].nbytes) // _WORD_BYTES
    values = np.zeros(room, np.int32)
    for view, array in zip(views, arrays, strict=True):
        values[0, view.offset_bytes // _WORD_BYTES :][: array.size] = array.ravel()
    return Part(KEY_TILES, values, room, layout)


def _room_within(limits: Limits, geometry: Geometry) -> tuple[int, int, int]:
    """The most items, merges and slots of any plan within the limits."""
    # Each sequence with rows may end in a partial tile, and so may the padding rows.
    sequences = min(limits.max_sequences + 1, limits.max_rows)
    tiles = (limits.max_rows * geometry.group + sequences * (geometry.tile_rows - 1)) // geometry.tile_rows
    blocks = divide_up(limits.max_length, geometry.block_keys)
    slots = min(most_slots(geometry.copies, geometry.multiprocessors), tiles * blocks)
    if blocks < 2 or slots < 2:
        return tiles, 0, 0
    return tiles + slots - 1, min(tiles, slots // 2), slots
