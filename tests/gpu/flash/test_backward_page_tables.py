"""Page sizes, shared pages, orders of rows, random plans and workspaces. Each check also runs unpruned."""

import warpmark as wm
from tests.attention_cases import make_inputs, make_paged_inputs, make_plan
from tests.gpu.calls import assert_same_bits, each, on_both_paths
from tests.gpu.flash.backward_calls import backward, check_after_forward, check_both_passes, for_backward, run_backward
from tests.gpu.flash.calls import check_each, on_device
from tests.gpu.flash.concurrency import three_inputs_on_one_plan
from tests.gpu.flash.plans import CROSSED_PLAN, check_random_plans
from tests.gpu.flash.schedules import MLA, PREFILL
from tests.gpu.transfers import download
from warpmark_bench.workloads.page_tables import as_arrays

pytestmark = on_both_paths

# Only float32 results show every change in the order of a sum.
each_paged_problem = each(
    "problem",
    {"paged": PREFILL, "paged_float32": PREFILL.but(dtype="float32"), "mla_float32": MLA.but(dtype="float32")},
)


@each_paged_problem
def test_page_sizes(problem):
    sizes = (1, 3, 8, 24, 64, 100, 128, 1000)
    check_each(check_both_passes, [problem.but(page_size=size, shared_pages=100 // size) for size in sizes])


@each_paged_problem
def test_shared_pages_and_rows_in_any_order_with_repeats(problem):
    changes = {
        "shared prefix": {"shared_pages": 4},
        "all pages shared": {"shared_pages": 200},
        "shuffled": {"shuffled_rows": True},
        "repeats": {"lengths": (3, 0, 130, 1), "rows": (15, 2, 300, 9), "shuffled_rows": True, "shared_pages": 1},
        "a sharer with no rows": {"rows": (0, 2, 77, 9), "shared_pages": 6},
    }
    cases = {}
    for causal in (True, False):
        masked = problem.but(causal=causal)
        cases |= {(name, causal): make_inputs(masked.but(**change)) for name, change in changes.items()}
        cases["shared at other positions", causal] = make_paged_inputs(masked, CROSSED_PLAN)
    plan = make_plan(problem)
    cases["tokens that no row sees"] = make_paged_inputs(problem, plan._replace(positions=plan.positions // 3))
    check_each(check_after_forward, cases)


@each_paged_problem
def test_random_plans(problem):
    check_random_plans(check_after_forward, problem, examples=15)


@each_paged_problem
def test_a_workspace_serves_any_equal_plan_and_changes_no_bit(problem):
    """The equal plans are built from tables with padding, which must not be read."""
    all_inputs = [for_backward(inputs) for inputs in three_inputs_on_one_plan(problem.but(shared_pages=4))]
    first = on_device(all_inputs[0])
    workspace = wm.BackwardWorkspace(first["plan"], first["query"])

    def check(case):
        index, padding, options = case
        inputs = all_inputs[index]
        arrays = on_device(inputs | {"plan": as_arrays(inputs["plan"], padding)})
        assert workspace.matches(arrays["plan"], arrays["query"])
        assert_same_bits(download(backward(arrays, workspace=workspace, **options)), run_backward(inputs, **options))

    check_each(check, [(0, 0, {"need": ("query",)}), (1, -1, {}), (2, 2**31 - 1, {"prune": False}), (0, 0, {})])
