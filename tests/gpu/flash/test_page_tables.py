"""Page sizes, shared pages, orders of rows, and random plans. Every run draws the same ones."""

import numpy as np
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.attention_cases import PlanArguments, make_inputs, make_paged_inputs
from tests.gpu.calls import assert_same_bits, each, each_dtype, on_both_paths
from tests.gpu.flash.calls import check_each, check_inputs, check_layouts, run
from tests.gpu.flash.schedules import DECODE, MLA, MLA_DECODE, PREFILL
from warpmark_bench.workloads.page_tables import as_arrays

pytestmark = on_both_paths

PAGE_SIZES = (1, 2, 3, 7, 8, 16, 24, 32, 48, 64, 100, 128, 256, 1000, 4096)
# The error of fewer rows than this is down to luck, and so is the plain formula's.
FEWEST_SEEING_ROWS = 8

each_paged_schedule = each("problem", {"paged": PREFILL, "decode": DECODE, "mla": MLA, "mla_decode": MLA_DECODE})


@each("dtype", {"float32": "float32", "bfloat16": "bfloat16"})
@each_paged_schedule
def test_page_sizes(problem, dtype):
    check_each(check_layouts, [problem.but(dtype=dtype, page_size=size) for size in PAGE_SIZES])


@each_paged_schedule
def test_shared_prefixes_and_rows_in_any_order_with_repeats(problem):
    changes = [{"shared_pages": 4}, {"shared_pages": 200}, {"shuffled_rows": True}]
    changes += [{"lengths": (3, 0, 130, 1), "rows": (15, 2, 300, 9), "shuffled_rows": True, "shared_pages": 1}]
    check_each(check_layouts, [problem.but(causal=causal, **change) for change in changes for causal in (True, False)])


@each_paged_schedule
def test_pages_shared_at_other_positions_and_to_another_length(problem):
    tables, lengths = [[4, 1, 3], [3, 4, 1], [1, 5]], [41, 35, 20]
    plan = PlanArguments(16, 7, tables, lengths, [2, 0, 1, 1, 0, 2, 1], [19, 40, 34, 0, 16, 15, 16])
    check_each(check_inputs, {causal: make_paged_inputs(problem.but(causal=causal), plan) for causal in (True, False)})


@each_paged_schedule
def test_padding_of_a_table_is_never_read(problem):
    inputs = make_inputs(problem)
    expected = run(inputs)
    check_each(
        lambda padding: assert_same_bits(run(inputs | {"plan": as_arrays(inputs["plan"], padding)}), expected),
        [0, -1, 2**31 - 1],
    )


@st.composite
def plans(draw):
    """Every sequence takes its pages from one small pool, so many are shared."""
    page_size = draw(st.sampled_from(PAGE_SIZES[:-2]))
    lengths = [draw(st.integers(1, 1500)), *draw(st.lists(st.just(0) | st.integers(1, 400), max_size=6))]
    page_count = -(-max(lengths) // page_size) + draw(st.integers(0, 40))
    generator = np.random.default_rng(draw(st.integers(0, 2**16), label="seed"))
    tables = [generator.permutation(page_count)[: -(-length // page_size)].tolist() for length in lengths]
    other_rows = generator.integers(len(lengths), size=draw(st.integers(0, 250)))
    sequence_ids = generator.permutation([*[0] * FEWEST_SEEING_ROWS, *other_rows])
    positions = generator.integers(np.maximum(lengths, 1)[sequence_ids])
    return PlanArguments(page_size, page_count, tables, lengths, sequence_ids, positions)


@each_dtype
@each("problem", {"paged": PREFILL, "mla": MLA})
# Shrinking would hold the GPU for minutes.
@settings(max_examples=25, derandomize=True, deadline=None, phases=[Phase.generate])
@given(plan=plans(), key_heads=st.integers(1, 3), ratio=st.integers(2, 5), causal=st.booleans())
def test_random_plan(problem, dtype, plan, key_heads, ratio, causal):
    problem = problem.but(dtype=dtype, heads=key_heads * ratio, key_heads=key_heads, causal=causal)
    check_inputs(make_paged_inputs(problem, plan))
