"""Nothing is read or written outside the arrays.

These tests are small, and give every array an allocation of its own, to suit
`compute-sanitizer --tool memcheck python -m pytest tests/gpu/flash/test_bounds.py`. They use only kernel variants
that the other tests use, so they compile nothing after those.
"""

import pytest

import warpmark as wm
from tests.attention_cases import assert_accurate, make_inputs
from tests.gpu.calls import assert_same_bits, each, on_both_paths
from tests.gpu.flash.appending import APPEND, append, append_inputs, appended
from tests.gpu.flash.calls import check_problem, forward, on_device
from tests.gpu.flash.schedules import DECODE, DENSE, DENSE_128, MLA, MLA_DECODE_512, PREFILL, QUEUED
from tests.gpu.transfers import download
from warpmark_bench.workloads.attention_reference import PlanArguments

pytestmark = [*on_both_paths, pytest.mark.usefixtures("unpooled_memory")]

ODD_WIDTHS = {"key_width": 37, "value_width": 61}
SHORT_DENSE = DENSE.but(batch=1, rows=35, length=131)
SHORT_PREFILL = {"lengths": (131, 0, 5), "rows": (35, 1, 2)}
SHORT_DECODE = DECODE.but(lengths=(1100, 0, 1))
PROBLEMS = {
    "dense": SHORT_DENSE.but(key_range=((-5, 999),)),
    "dense_unaligned_float32": SHORT_DENSE.but(dtype="float32", **ODD_WIDTHS),
    "dense_split": DENSE.but(batch=1, rows=1, length=1100),
    "dense_queued": QUEUED["dense_queued"].but(batch=34, rows=1, length=5),
    "dense_128": DENSE_128.but(batch=1, rows=35, length=67),
    "dense_sliced": SHORT_DENSE.but(key_width=257, value_width=65, length=67),
    "paged": PREFILL.but(**SHORT_PREFILL),
    "paged_unaligned": PREFILL.but(page_size=3, **SHORT_PREFILL, **ODD_WIDTHS),
    "decode_float32": SHORT_DECODE.but(dtype="float32", page_size=1),
    "decode_queued": QUEUED["decode_queued"].but(lengths=tuple(range(35))),
    "mla_unaligned": MLA.but(key_width=37, rope_width=3, **SHORT_PREFILL),
    "mla_decode_512": MLA_DECODE_512.but(lengths=(300, 0, 1)),
}


@each("problem", PROBLEMS)
def test_arrays_that_end_with_their_allocation(problem):
    check_problem(problem)


def test_a_full_plan_buffer():
    inputs = make_inputs(SHORT_DECODE)
    arrays, lengths = on_device(inputs), SHORT_DECODE.lengths
    buffer = wm.PlanBuffer(*inputs["plan"][:2], len(lengths), len(lengths), max(lengths))
    buffer.load(arrays["plan"])
    assert_accurate(download(forward(arrays | {"plan": buffer})), inputs)


@pytest.mark.parametrize("width", [37, 40])
def test_append_to_the_first_and_the_last_slot(width):
    inputs = append_inputs(APPEND.but(key_width=width, lengths=(16,), rows=2))
    pages = len(inputs["cache"])
    inputs["plan"] = PlanArguments(16, pages, [[pages - 1, 0]], [32], [0, 0], [16, 15])
    assert_same_bits(download(append(on_device(inputs))), {"cache": appended(**inputs)})
