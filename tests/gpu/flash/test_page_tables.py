"""Page sizes, shared pages, orders of rows, and random plans. Every run draws the same ones."""

from tests.attention_cases import make_inputs, make_paged_inputs
from tests.gpu.calls import assert_same_bits, each, each_dtype, on_both_paths
from tests.gpu.flash.calls import check_each, check_inputs, check_layouts, run
from tests.gpu.flash.plans import CROSSED_PLAN, PAGE_SIZES, check_random_plans
from tests.gpu.flash.schedules import DECODE, MLA, MLA_DECODE, PREFILL
from warpmark_bench.workloads.page_tables import as_arrays

pytestmark = on_both_paths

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
    check_each(
        check_inputs, {causal: make_paged_inputs(problem.but(causal=causal), CROSSED_PLAN) for causal in (True, False)}
    )


@each_paged_schedule
def test_padding_of_a_table_is_never_read(problem):
    inputs = make_inputs(problem)
    expected = run(inputs)
    check_each(
        lambda padding: assert_same_bits(run(inputs | {"plan": as_arrays(inputs["plan"], padding)}), expected),
        [0, -1, 2**31 - 1],
    )


@each_dtype
@each("problem", {"paged": PREFILL, "mla": MLA})
def test_random_plans(problem, dtype):
    check_random_plans(check_inputs, problem.but(dtype=dtype), examples=25)
