"""Turns a plan's arguments into checked int32 arrays that share no memory with the caller's."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from warpmark.runtime.checks import MAX_EXTENT
from warpmark.runtime.views import divide_up


def count(name: str, value: object, least: int = 0) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    if not least <= int(value) <= MAX_EXTENT:
        raise ValueError(f"{name} is {value}; expected {least} to {MAX_EXTENT:,}")
    return int(value)


def _integers(name: str, values: Any, rank: int) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} is a {type(values).__name__}; expected integers in host memory ({error})") from None
    if array.ndim != rank:
        raise ValueError(f"{name} has shape {array.shape}; expected a {rank}-D array")
    if array.dtype.kind in "iu":
        return array
    if array.size:
        raise TypeError(f"{name} has type {array.dtype}; expected integers of at most 64 bits")
    return array.astype(np.int32)


def _first_outside(values: np.ndarray, stop: int) -> int | None:
    """The flat index of the first value that is negative or at least `stop`."""
    if not values.size or (values.min() >= 0 and values.max() < stop):
        return None
    return int(np.argmax((values < 0) | (values >= stop)))


def checked_lengths(given: object) -> np.ndarray:
    lengths = _integers("lengths", given, 1)
    if (sequence := _first_outside(lengths, MAX_EXTENT + 1)) is not None:
        raise ValueError(f"sequence {sequence} has length {lengths[sequence]}; expected 0 to {MAX_EXTENT:,}")
    return lengths.astype(np.int32)


def checked_rows(given_ids: object, given_positions: object, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    ids, positions = _integers("sequence_ids", given_ids, 1), _integers("positions", given_positions, 1)
    if len(positions) != len(ids):
        raise ValueError(f"positions has {len(positions)} rows; expected {len(ids)}, like sequence_ids")
    if (row := _first_outside(ids, len(lengths))) is not None:
        raise ValueError(f"row {row} has sequence id {ids[row]}; expected one of the {len(lengths)} sequences")
    if (row := _first_outside(positions, MAX_EXTENT)) is not None:
        raise ValueError(f"row {row} has position {positions[row]}; expected 0 to {MAX_EXTENT - 1:,}")
    ids, positions = ids.astype(np.int32), positions.astype(np.int32)
    row_lengths = lengths[ids]
    is_past_end = (positions >= row_lengths) & (row_lengths > 0)
    if is_past_end.any():
        row = int(is_past_end.argmax())
        raise ValueError(
            f"row {row} has position {positions[row]}; "
            f"expected less than {row_lengths[row]}, the length of sequence {ids[row]}"
        )
    return ids, positions


def checked_tables(given: object, lengths: np.ndarray, page_size: int, page_count: int) -> np.ndarray:
    """The result is as wide as the longest sequence needs, and its padding depends on nothing but the lengths."""
    needed = divide_up(lengths, np.int32(page_size))
    width = int(needed.max(initial=0))
    tables = _rectangle(given, needed, width)
    is_padding = None
    if needed.min(initial=width) < width:
        is_padding = np.arange(width, dtype=np.int32) >= needed[:, None]
        tables = tables.copy()
        np.copyto(tables, 0, where=is_padding)
    if (place := _first_outside(tables, page_count)) is not None:
        # Padding is page 0 here, which is out of range only if there are no pages.
        sequence, entry = divmod(place, width) if page_count else (int(np.argmax(needed > 0)), 0)
        raise ValueError(
            f"sequence {sequence} has page {tables[sequence, entry]} at entry {entry} of its table; "
            f"expected one of the {page_count} pages"
        )
    tables = tables.astype(np.int32, order="C", copy=is_padding is None)
    if is_padding is not None:
        # Each column gets its own negative number, so that padding never looks like a repeated page.
        np.copyto(tables, ~np.arange(width, dtype=np.int32), where=is_padding)
    _require_distinct_pages(tables)
    return tables


def _rectangle(given: object, needed: np.ndarray, width: int) -> np.ndarray:
    if not isinstance(given, Sequence) and getattr(given, "dtype", None) != np.dtype(object):
        tables = _integers("tables", given, 2)
        _require_entries(np.full(len(tables), tables.shape[1]), needed)
        return tables[:, :width]
    ragged = [_integers(f"the table of sequence {sequence}", table, 1) for sequence, table in enumerate(given)]  # type: ignore[arg-type,var-annotated]
    _require_entries(np.array([len(table) for table in ragged]), needed)
    tables = np.zeros((len(ragged), width), np.int64)
    for row, table, pages in zip(tables, ragged, needed.tolist(), strict=True):
        row[:pages] = table[:pages]
    return tables


def _require_entries(entries: np.ndarray, needed: np.ndarray) -> None:
    if len(entries) != len(needed):
        raise ValueError(f"tables has {len(entries)} sequences; expected {len(needed)}, like lengths")
    is_short = entries < needed
    if is_short.any():
        sequence = int(is_short.argmax())
        raise ValueError(
            f"sequence {sequence} has a table of {entries[sequence]} pages; its length needs {needed[sequence]}"
        )


def _require_distinct_pages(tables: np.ndarray) -> None:
    ordered = np.sort(tables, axis=1)
    repeats = ordered[:, 1:] == ordered[:, :-1]
    if repeats.any():
        sequence, entry = np.argwhere(repeats)[0]
        raise ValueError(f"sequence {sequence} uses page {ordered[sequence, entry]} twice; expected distinct pages")
