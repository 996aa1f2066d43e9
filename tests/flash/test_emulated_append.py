"""The real append kernel, run on the CPU."""

import shutil

import numpy as np
import pytest

from tests.emulator.execute import execute, view_of
from warpmark.flash.index import Limits
from warpmark.flash.page_plan import PagePlan
from warpmark.flash.planning import plan_append_on_host
from warpmark.runtime.device import Gpu

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("depth", "step"), [(5, 1), (256, 1), (16, -2)])
@pytest.mark.parametrize("limits", [None, Limits(7, 3, 12)])
def test_rows_reach_their_slots_and_nothing_else_changes(dtype, depth, step, limits):
    page_plan = PagePlan(3, 6, [[4, 1, 5], [], [4, 0]], [8, 0, 4], [0, 1, 2, 0], [7, 2, 3, 5])
    rng = np.random.default_rng(0)
    memory = rng.standard_normal((6, 3, 2, 3, depth * abs(step))).astype(dtype)
    rows = rng.standard_normal((6 if limits else 4, 3, depth)).astype(dtype)
    expected = memory.copy()
    expected[:, :, 1, :, ::step][[5, 0, 1], [1, 0, 2]] = rows[[0, 2, 3]]

    arrays = {"cache": memory[:, :, 1, :, ::step], "rows": rows}
    views = {name: view_of(name, array) for name, array in arrays.items()}
    plan, index = plan_append_on_host(Gpu("sm_90a", 132), views, page_plan, limits)
    execute(plan, arrays | index, {})
    np.testing.assert_array_equal(memory, expected)
