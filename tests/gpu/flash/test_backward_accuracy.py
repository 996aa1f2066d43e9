"""The gradients of every schedule, type, mask and head ratio against the float64 reference."""

import cupy as cp
import pytest

import warpmark as wm
from tests.attention_cases import Dense, Paged, differentiable, make_inputs, operation_of
from tests.gpu.calls import each, each_dtype, on_both_paths
from tests.gpu.flash.backward_calls import (
    assert_right,
    check_backward,
    check_backward_alone,
    check_both_passes,
    for_backward,
)
from tests.gpu.flash.calls import check_each, on_device
from tests.gpu.flash.schedules import DENSE, MLA, MLA_512, PREFILL, QUEUED, WIDE, each_operation, with_key_ranges
from tests.gpu.transfers import download

pytestmark = on_both_paths

# One row's gradient then sums more tiles of keys than any GPU has multiprocessors.
LONG = 19000
PAGED_SCHEDULES = {
    "few_tiles": PREFILL,
    "square": Paged(lengths=(450, 300), rows=(450, 300)),
    "many_rows": Paged(lengths=(70,), rows=1100),
    "many_keys": Paged(lengths=(LONG, 3), rows=(5, 2)),
    "queued": QUEUED["paged_queued"].but(heads=4, lengths=tuple(range(10, 150)), rows=3),
    "shared_prefix": Paged(lengths=tuple(range(270, 302)), rows=9, shared_pages=16),
}
SCHEDULES = {
    "dense": {
        "few_tiles": DENSE,
        "square": Dense(rows=520, length=520),
        "many_rows": Dense(rows=1100, length=70),
        "many_keys": Dense(rows=5, length=LONG),
        "queued": QUEUED["dense_queued"].but(batch=35),
    },
    "paged": PAGED_SCHEDULES,
    "mla": {name: problem.but(rope_width=8) for name, problem in PAGED_SCHEDULES.items()},
}
# (heads, key heads). A ratio of 65 or 200 spreads one row over several tiles.
HEAD_COUNTS = [(1, 1), (3, 3), (6, 2), (7, 1), (65, 1), (400, 2)]


@each_dtype
@each("schedules", SCHEDULES)
def test_every_schedule_causal_or_not(schedules, dtype):
    def check(case):
        name, causal = case
        inputs = make_inputs(schedules[name].but(dtype=dtype, causal=causal))
        check_backward(for_backward(inputs, with_lse=not causal))

    check_each(check, [(name, causal) for name in schedules for causal in (True, False)])


# Wide heads keep the scores' gradient or stash their sums, and these sizes share their tiles too.
WIDE_SCHEDULES = {
    "kept_192": WIDE["dense_192_128"].but(heads=4, rows=1500, length=1501, key_range=((100, 1400), (0, 333))),
    "kept_sliced": WIDE["dense_257_65"].but(batch=1, rows=5, length=4000, causal=False),
    "kept_mla": MLA_512.but(lengths=(900, 0, 333), rows=(70, 2, 9), shared_pages=3, shuffled_rows=True),
    "stashed_many_keys": WIDE["dense_256_float32"].but(batch=1, rows=5, length=3000),
    "stashed_many_rows": WIDE["dense_256_float32"].but(batch=1, rows=900, length=70, causal=False),
}


@each("problem", WIDE_SCHEDULES)
def test_wide_schedules(problem):
    check_both_passes(problem)


@each_operation
def test_defaults_and_the_order_of_arguments(problem):
    inputs = for_backward(make_inputs(problem.but(causal=problem is not DENSE)), with_lse=False)
    arrays = on_device(inputs)
    names = ["grad_output", *differentiable(inputs), "output", "lse", *([] if problem is DENSE else ["plan"])]
    options = {"scale": inputs["scale"]} if problem is MLA else {}
    grads = getattr(wm, f"{operation_of(inputs)}_backward")(*(arrays[name] for name in names), **options)
    assert {type(grad) for grad in grads} == {cp.ndarray}
    assert_right(download(dict(zip(differentiable(inputs), grads, strict=True))), inputs)


@each_operation
def test_head_ratios(problem):
    sizes = {"batch": 1, "rows": 11, "length": 140} if problem is DENSE else {"lengths": (140, 0, 9), "rows": (8, 1, 3)}
    check_each(
        check_backward_alone,
        [problem.but(heads=heads, key_heads=key_heads, **sizes) for heads, key_heads in HEAD_COUNTS],
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_key_ranges_with_nan_outside_them(dtype):
    check_each(check_both_passes, with_key_ranges(Dense(rows=150, length=410, dtype=dtype)))


@each_dtype
def test_causal_with_more_queries_than_keys(dtype):
    sizes = [(150, 149), (400, 70), (300, 1), (20, 7)]
    check_each(check_both_passes, [DENSE.but(dtype=dtype, rows=rows, length=length) for rows, length in sizes])
