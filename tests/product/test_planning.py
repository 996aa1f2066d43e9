"""Arguments and schedules of the product, for any GPU at any size."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warpmark.product.choice import choose_schedules
from warpmark.product.planning import plan_product
from warpmark.product.problem import MOST_STEPS, check_product, checked_steps, four_dimensional
from warpmark.runtime.autotune import plans_of
from warpmark.runtime.device import Gpu
from warpmark.runtime.params import PackedParams
from warpmark.runtime.plan import SCRATCH, SCRATCH_ALLOWANCE_BYTES
from warpmark.runtime.views import View

H100 = Gpu("sm_90a", 132)
sizes = st.integers(0, 17).flatmap(lambda bits: st.integers(1, 1 << bits))


def views_of(dtype="bfloat16", **shapes):
    shapes = {name.replace("addend", "epilogue[0]"): shape for name, shape in shapes.items()}
    return {name: View.contiguous(name, dtype, shape) for name, shape in shapes.items()}


def kernels(planned):
    return [launch.kernel for launch in plans_of(planned)[0].launches]


def test_rows_that_begin_inside_cache_lines_are_shared_by_a_pair_of_blocks():
    planned = plan_product(H100, views_of("float16", a=(3488, 2328), b=(2328, 2512)), (), "full")
    assert 2 in [plan.launches[0].kernel.cluster_blocks for plan in plans_of(planned)]


@pytest.mark.parametrize(
    ("epilogue", "precision", "error", "message"),
    [
        (["relu", "silu"], "full", ValueError, r"epilogue\[1\] is 'silu'; expected 'relu', 'gelu', 'tanh' or an array"),
        ("relu", "full", TypeError, "epilogue is a str; expected a list"),
        (["relu"] * (MOST_STEPS + 1), "full", ValueError, "17 steps; expected at most 16"),
        ((), "high", ValueError, "precision is 'high'; expected 'full' or 'tf32'"),
    ],
)
def test_bad_options(epilogue, precision, error, message):
    with pytest.raises(error, match=message):
        checked_steps(epilogue, precision)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"a": (4,), "b": (4, 5)}, r"a has shape \(4,\); expected \[...,M,K\]"),
        ({"a": (3, 4), "b": (5, 6)}, r"b has shape \(5, 6\); .* K = 4"),
        ({"a": (2, 3, 4), "b": (3, 4, 5)}, r"b has shape \(3, 4, 5\); .* broadcasts with a's, \(2,\)"),
        ({"a": (3, 4), "b": (4, 5), "addend": (2, 3, 5)}, r"epilogue\[0\] has shape \(2, 3, 5\); .* \(3, 5\)"),
        ({"a": (3, 4), "b": (4, 5), "out": (5, 3)}, r"out has shape \(5, 3\)"),
        ({"a": (1, 1 << 31), "b": (1 << 31, 1)}, "no dimension may exceed"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        plan_product(H100, views_of(**shapes), [None] if "addend" in shapes else [], "full")


def test_a_batch_that_shares_its_weights_is_one_tall_matrix():
    (part,) = four_dimensional(check_product(views_of(a=(8, 64, 1, 512), b=(512, 256), addend=(256,)), [None], "full"))
    assert (part.matrices, part.sizes) == (1, (512, 256, 512))


@pytest.mark.parametrize("b", [(65536, 65536, 1, 1), (1, 1)])
def test_a_batch_too_long_for_one_axis_keeps_two(b):
    views = views_of(a=(65536, 65536, 1, 1), b=b)
    (part,) = four_dimensional(check_product(views, [], "full"))
    assert sorted(part.out.shape) == [1, 1, 65536, 65536]
    for launch in plans_of(plan_product(H100, views, [], "full"))[0].launches:
        PackedParams(launch.params, has_tma=True)  # every count fits its field


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_kind_of_product_gets_its_schedule(dtype):
    def names(rows, columns, depth):
        planned = plan_product(H100, views_of(dtype, a=(rows, depth), b=(depth, columns)), [], "full")
        return [kernel.name for kernel in kernels(planned)]

    in_place, packed = ("split_product", "packed_product") if dtype == "float32" else ("native_product",) * 2
    assert names(65536, 256, 256) == [in_place]
    assert names(4095, 4097, 4099) == ["pack", packed]
    assert names(64, 64, 1 << 20) == [in_place, "sum_pieces"]
    assert names(9, 8191, 16383) == ["light_product", "sum_pieces"]
    assert names(1, 1, 1 << 20) == ["direct_product", "sum_pieces"]
    assert names(8, 8, 8) == names(4096, 4096, 0) == ["direct_product"]
    assert names(0, 8, 8) == []


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from([H100, Gpu("sm_86", 84)]), st.sampled_from(["float32", "float16"]), sizes, sizes, sizes, sizes)
def test_candidates_sum_in_one_order_within_the_scratch_bound(gpu, dtype, batch, rows, columns, depth):
    views = views_of(dtype, a=(batch % 9 + 1, rows, depth), b=(batch % 9 + 1, depth, columns))
    (part,) = four_dimensional(check_product(views, [], "full"))
    schedules = choose_schedules(gpu, part)
    assert len({(type(schedule), schedule.piece_slabs) for schedule in schedules}) == 1
    assert len(schedules) == 1 or dtype != "float32" or len({tiles.columns for tiles in schedules}) == 1
    for plan in plans_of(plan_product(gpu, views, [], "full")):
        arguments = part.a.nbytes + part.b.nbytes + part.out.nbytes
        assert plan.sizes[SCRATCH] <= arguments + SCRATCH_ALLOWANCE_BYTES


def test_an_operand_that_the_batch_repeats_is_packed_once():
    views = views_of(a=(4, 1, 2047, 2047), b=(8, 2047, 2047))
    assert plans_of(plan_product(H100, views, [], "full"))[0].sizes[SCRATCH] == (4 + 8) * 2047 * 2048 * 2


def test_new_lengths_soon_stop_compiling():
    plans = [plan_product(H100, views_of(a=(rows, 1024), b=(1024, 4096)), [], "full") for rows in range(1, 9000, 89)]
    assert len({kernel for plan in plans for kernel in kernels(plan)}) <= 8
