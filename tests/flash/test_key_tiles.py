"""Each live slot has one tile, and a tile's visits reach exactly the rows that see it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpmark.flash.index import KEY_TILES, build_part
from warpmark.flash.key_tiles import ABSENT, KeyTiles
from warpmark.flash.page_plan import PagePlan
from warpmark.flash.shares import ShareCosts
from warpmark.flash.work_list import Geometry, build_work_list

COSTS = ShareCosts(company=1, stash=0.1)
GQA = Geometry(128, 64, group=4, copies=8, multiprocessors=132, causal=True, share_costs=COSTS)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


@st.composite
def plans(draw):
    """Few pages, so that sequences share them at different positions and fill them to different depths."""
    page_size, page_count = draw(st.sampled_from([1, 3, 4, 16, 70])), draw(st.integers(0, 9))
    lengths = draw(st.lists(st.integers(0, page_size * page_count), min_size=1, max_size=5))
    tables = [draw(st.permutations(range(page_count))) for _ in lengths]
    rows = draw(st.lists(st.tuples(st.integers(0, len(lengths) - 1), st.integers(0, 10**6)), max_size=20))
    positions = [place % (lengths[sequence] or 50) for sequence, place in rows]
    return PagePlan(page_size, page_count, tables, lengths, [row[0] for row in rows], positions)


geometries = st.builds(
    Geometry,
    *map(st.sampled_from, ([4, 8, 64], [4, 64], [1, 20], [1, 8], [1, 132], [False, True], [COSTS], [False, True])),
)


def read_back(plan, geometry):
    """The arrays as the kernel finds them, with the tiles cut off where their list ends."""
    part = build_part(plan, (KEY_TILES, geometry))
    words, views = part.padded().ravel(), part.layout.views()
    assert not any(view.offset_bytes % 16 for view in views)
    index = KeyTiles(*(words[view.offset_bytes // 4 :][: view.nbytes // 4].reshape(view.shape[2:]) for view in views))
    count = np.argmin([*index.tiles[:, 1], 0])
    return index._replace(tiles=index.tiles[:count], slots=index.slots[:count])


def positions_by_slot(plan, sequence):
    tokens = np.arange(plan.lengths[sequence])
    slots = plan.tables[sequence, tokens // plan.page_size] * plan.page_size + tokens % plan.page_size
    return dict(zip(slots.tolist(), tokens.tolist(), strict=True))


@seeded
@given(plans(), geometries)
def test_each_live_slot_has_one_tile_that_all_of_its_users_visit_in_order(plan, geometry):
    index = read_back(plan, geometry)
    sequences = {sequence: positions_by_slot(plan, sequence) for sequence in sorted(set(plan.sequence_ids.tolist()))}
    live = sorted(set().union(*sequences.values()))
    assert sorted(index.slots[index.slots != -1].tolist()) == live
    covered = enumerate(index.covered[:, 0])
    assert [page * plan.page_size + slot for page, count in covered for slot in range(count)] == live
    assert (index.slots == -1).any(axis=1).sum() <= len(sequences)

    for (first_visit, visit_count), slots in zip(index.tiles, index.slots.tolist(), strict=True):
        users = [sequence for sequence, positions in sequences.items() if positions.keys() & slots]
        assert visit_count == len(users)
        for visit, sequence in enumerate(users, first_visit):
            positions = [sequences[sequence].get(slot, ABSENT) for slot in slots]
            assert index.positions[visit].tolist() == positions
            rows = plan.positions[plan.sequence_ids == sequence]
            sees = positions < np.where(geometry.causal, rows + 1, ABSENT)[:, None]
            blind_rows = (~sees.any(axis=1)).sum() * geometry.prune
            expected = [(plan.sequence_ids < sequence).sum(), len(rows), blind_rows, (~sees.all(axis=1)).sum()]
            assert index.visits[visit].tolist() == [*expected, sequence]


@seeded
@given(plans(), geometries)
def test_pruning_changes_nothing_but_the_first_row_of_a_visit(plan, geometry):
    pruned, whole = (read_back(plan, geometry._replace(prune=prune)) for prune in (True, False))
    pruned.visits[:, 2] = 0
    assert all(map(np.array_equal, pruned, whole))
    assert len({build_part(plan, (KEY_TILES, geometry._replace(prune=prune))).layout for prune in (True, False)}) == 1


@seeded
@given(plans(), st.booleans())
def test_the_query_pass_keeps_its_tiles_whole_and_without_pruning_takes_every_key(plan, causal):
    geometry = Geometry(4, 8, 3, 1, 132, causal, share_costs=COSTS)
    pruned, whole = (build_work_list(plan, geometry._replace(prune=prune), plan.row_count) for prune in (True, False))
    assert pruned.items[:, 3].sum() == 3 * plan.row_count
    assert (pruned.items[:, [4, 7]] == [0, -1]).all()
    pruned.items[:, 5] = plan.lengths[pruned.items[:, 0]]
    assert (pruned.items.tolist(), pruned.shares) == (whole.items.tolist(), whole.shares)
    assert np.array_equal(pruned.rows, whole.rows)


def prefixed(sequences, prefix, own, page_size):
    """Sequences on scattered pages, with a row for each of their own tokens."""
    shared_pages, own_pages = prefix // page_size, -(-own // page_size)
    pages = np.random.default_rng(0).permutation(shared_pages + sequences * own_pages)
    tables = np.hstack([np.tile(pages[:shared_pages], (sequences, 1)), pages[shared_pages:].reshape(sequences, -1)])
    rows = np.arange(sequences).repeat(own), np.tile(prefix + np.arange(own), sequences)
    return PagePlan(page_size, len(pages), tables, [prefix + own] * sequences, *rows)


@pytest.mark.parametrize("page_size", [1, 16, 48, 384])
def test_a_shared_prefix_gets_full_tiles_of_consecutive_tokens(page_size):
    index = read_back(prefixed(8, 768, 256, page_size), GQA)
    assert index.tiles[:, 1].tolist() == [8] * 6 + [1] * 16
    assert (np.diff(index.positions[: index.tiles[:, 1].sum()]) == 1).all()


def test_pages_with_the_same_users_share_tiles_wherever_they_lie():
    pages = np.arange(32)
    plan = PagePlan(16, 32, [pages, pages[::2], pages[1::2]], [512, 256, 256], [0, 1, 2], [511, 255, 255])
    assert read_back(plan, GQA).tiles[:, 1].tolist() == [2] * 4


def test_prefill_takes_one_sequence_after_another_with_its_heavy_tiles_first():
    index = read_back(prefixed(8, 0, 4096, 16), GQA)
    first_row, _, first_seeing, *_ = index.visits[index.tiles[:, 0]].T
    assert (np.diff(first_row[:192]) >= 0).all()
    assert (first_seeing[:192].reshape(6, -1) == np.arange(0, 4096, 128)).all()
