"""Work lists cover what each row sees exactly once, and keep the multiprocessors evenly busy."""

import heapq

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpmark.flash.index import TABLES, WORK, Limits, build_part
from warpmark.flash.page_plan import PagePlan
from warpmark.flash.work_list import Geometry, build_work_list

GQA = Geometry(tile_rows=64, block_keys=128, group=4, copies=8, multiprocessors=132, causal=True)
MLA = GQA._replace(block_keys=64, group=16, copies=1)
SATURATING_MULTIPROCESSORS = 100


def plan_of(lengths, sequence_ids, positions, page_size=16):
    width = -(-max(lengths, default=0) // page_size)
    tables = np.tile(np.arange(width), (len(lengths), 1))
    return PagePlan(page_size, width, tables, lengths, sequence_ids, positions)


def last_rows(lengths, rows=1):
    positions = np.array(lengths)[:, None] - rows + np.arange(rows)
    return plan_of(lengths, np.arange(len(lengths)).repeat(rows), positions.ravel())


@st.composite
def plans(draw):
    lengths = draw(st.lists(st.integers(0, 12) | st.integers(0, 900), min_size=1, max_size=6))
    rows = draw(st.lists(st.tuples(st.integers(0, len(lengths) - 1), st.integers(0, 10**6)), max_size=24))
    return plan_of(lengths, [row[0] for row in rows], [place % (lengths[sequence] or 50) for sequence, place in rows])


geometries = st.builds(
    Geometry,
    *map(st.sampled_from, ([4, 16, 64], [8, 64], [1, 3, 20], [1, 2, 8, 600], [1, 3, 16, 132])),
    st.booleans(),
    share_costs=st.none(),
    prune=st.just(True),
)


def read_back(part):
    """The rows, items and merges as the kernel finds them."""
    words = part.padded().ravel()
    rows, items, merges = (
        words[view.offset_bytes // 4 :][: np.prod(view.shape)].reshape(view.shape[2:]) if view else np.zeros((0, 8))
        for view in part.layout.views()
    )
    return rows, items[: np.argmin([*items[:, 3], 0])], merges[merges[:, 3] > 0]


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(plans(), geometries, st.none() | st.integers(0, 9))
def test_every_row_and_head_gets_its_keys_once_and_in_order(plan, geometry, spare_rows):
    limits = None
    if spare_rows is not None:
        limits = Limits(plan.row_count + spare_rows, len(plan.lengths), int(plan.lengths.max()))
    part = build_part(plan, (WORK, geometry), limits)
    rows, items, merges = read_back(part)
    visible = np.zeros(len(rows), int)
    visible[: plan.row_count] = plan.lengths[plan.sequence_ids]
    if geometry.causal:
        visible[: plan.row_count] = np.minimum(visible[: plan.row_count], plan.positions + 1)

    tiles = {}
    for sequence, *tile, begin, end, shared_end, slot in items.tolist():
        tiles.setdefault(tuple(tile), []).append((slot, begin, end, shared_end, sequence))
    covered, expected_merges, slots = [], [], []
    for (first_row, first_packed, packed_count), pieces in tiles.items():
        assert 1 <= packed_count <= geometry.tile_rows
        sorted_rows, heads = np.divmod(first_packed + np.arange(packed_count), geometry.group)
        query_rows, positions = rows[first_row + sorted_rows].T
        covered += zip(query_rows.tolist(), heads.tolist(), strict=True)
        piece_slots, begins, ends, shared_ends, sequences = map(list, zip(*sorted(pieces), strict=True))
        if query_rows[0] < plan.row_count:
            assert {*plan.sequence_ids[query_rows]} == {*sequences} == {sequences[0]}
            assert positions.tolist() == sorted(positions) == plan.positions[query_rows].tolist()
        assert [*begins, visible[query_rows].max()] == [0, *ends]
        assert not any(begin % geometry.block_keys for begin in begins)
        assert shared_ends == [min(end, visible[query_rows].min()) for end in ends]
        if piece_slots != [-1]:
            assert piece_slots == list(range(piece_slots[0], piece_slots[0] + len(pieces)))
            expected_merges.append([0, first_row, first_packed, packed_count, piece_slots[0], len(pieces), 0, 0])
            slots += piece_slots
    assert sorted(covered) == [(row, head) for row in range(len(rows)) for head in range(geometry.group)]
    assert sorted(merges.tolist()) == sorted(expected_merges)
    assert sorted(slots) == list(range(len(slots)))
    assert len(slots) <= part.layout.slots <= 4 * geometry.multiprocessors // geometry.copies
    assert part.layout.may_queue or part.layout.items * geometry.copies <= geometry.multiprocessors
    if limits:
        assert part.layout == build_part(plan_of([], [], []), (WORK, geometry), limits).layout


@pytest.mark.parametrize(
    ("sequences", "length", "geometry", "items", "slots", "may_queue"),
    [
        (64, 4096, GQA, 64, 0, True),
        (256, 512, GQA, 256, 0, True),
        (1, 32768, GQA, 16, 16, False),
        (64, 4096, MLA, 128, 128, False),
        (64, 4096, MLA._replace(group=128), 128, 0, False),
        (104, 4096, MLA, 104, 0, False),
        (1, 200, GQA, 1, 0, False),
    ],
)
def test_decoding_splits_keys_only_where_it_pays(sequences, length, geometry, items, slots, may_queue):
    part = build_part(last_rows([length] * sequences), (WORK, geometry))
    assert (len(read_back(part)[1]), part.layout.slots, part.layout.may_queue) == (items, slots, may_queue)


def modelled_decoding_blocks(lengths, geometry):
    work = build_work_list(last_rows(lengths), geometry, len(lengths))
    blocks = -(-(work.items[:, 5] - work.items[:, 4]) // geometry.block_keys)
    ends = [0] * geometry.multiprocessors
    for cost in (blocks + 1).repeat(geometry.copies).tolist():
        heapq.heapreplace(ends, ends[0] + cost)
    slowdown = np.maximum(1, np.arange(len(ends), 0, -1) / SATURATING_MULTIPROCESSORS)
    return np.diff(sorted(ends), prepend=0) @ slowdown + 2 * bool(work.slots)


@pytest.mark.parametrize("geometry", [GQA, MLA], ids=["gqa", "mla"])
@pytest.mark.parametrize(
    "weights",
    [
        [63] + [1] * 63,
        [10**4] + [1] * 63,
        [100] * 17 + [1] * 47,
        [100] * 34 + [1] * 30,
        np.arange(1, 65),
        *(np.random.default_rng(1).lognormal(0, spread, count) for spread in (0.5, 1, 2) for count in (64, 256)),
    ],
)
def test_an_uneven_batch_costs_little_more_than_an_even_one(weights, geometry):
    lengths = np.ceil(np.divide(weights, np.mean(weights)) * 4096).astype(int).tolist()
    even = modelled_decoding_blocks([4096] * len(lengths), geometry)
    assert modelled_decoding_blocks(lengths, geometry) <= 1.15 * even


def test_prefill_takes_one_sequence_after_another_with_its_heavy_tiles_first():
    plan = last_rows([4096] * 8, rows=4096)
    items = build_work_list(plan, GQA._replace(tile_rows=128), plan.row_count).items
    assert (np.diff(items[:, 0]) >= 0).all()
    assert (np.diff(-(-items[:, 5].reshape(8, -1) // GQA.block_keys)) <= 0).all()


def test_a_growing_batch_meets_few_layouts():
    steps = [last_rows([length + 37 * sequence for sequence in range(8)]) for length in range(4000, 4200)]
    assert len({(build_part(plan, TABLES).layout, build_part(plan, (WORK, GQA)).layout) for plan in steps}) <= 4
