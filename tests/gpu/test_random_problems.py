"""Combinations of sizes, options and layouts that no other test spells out. Every run draws the same ones."""

import math

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import warpmark as wm
from tests.gpu.calls import check_inputs, each_dtype, on_both_paths
from tests.gpu.layouts import VIEWS, fenced
from tests.gpu.transfers import map_arrays
from tests.recurrent_cases import Problem, make_inputs

pytestmark = on_both_paths

OPTIONS = ("has_key", "has_state", "has_decay", "has_grad_state", "include_current")
# The error of a result with fewer rows or columns than this is down to luck, and so is the plain formula's.
FEWEST_SAMPLES = 32


@st.composite
def problems(draw: st.DrawFn, dtype: str) -> Problem:
    heads, length = draw(st.integers(1, 5)), draw(st.integers(1, 300))
    key_width, value_width = draw(st.integers(1, 200)), draw(st.integers(1, 160))
    batch = draw(st.integers(0, 2)) + math.ceil(FEWEST_SAMPLES / min(length, key_width, value_width))
    options = {name: draw(st.booleans()) for name in OPTIONS}
    return Problem(batch, heads, draw(st.sampled_from([1, heads])), length, key_width, value_width, dtype, **options)


@each_dtype
# Shrinking would compile kernels for minutes.
@settings(max_examples=12, derandomize=True, deadline=None, phases=[Phase.generate])
@given(data=st.data())
def test_random_problem(dtype: str, data: st.DataObject) -> None:
    inputs = make_inputs(data.draw(problems(dtype)))
    layouts = st.sampled_from([fenced, *VIEWS])
    inputs = map_arrays(lambda array: data.draw(layouts)(array), inputs)
    check_inputs(inputs, saved=wm.Saved() if data.draw(st.booleans(), label="has_saved") else None)
