"""The backward pass reads and writes nothing outside its arrays and its scratch.

These tests are small, and give every array an allocation of its own, to suit
`compute-sanitizer --tool memcheck python -m pytest tests/gpu/flash/test_backward_bounds.py`. They use only kernel
variants that the other backward tests use, so they compile nothing after those.
"""

import pytest

from tests.attention_cases import make_inputs
from tests.gpu.calls import each, on_both_paths
from tests.gpu.flash.backward_calls import assert_right, for_backward, rounded_reference, run_backward
from tests.gpu.flash.schedules import DENSE, MLA, PREFILL, WIDE

pytestmark = [*on_both_paths, pytest.mark.usefixtures("unpooled_memory")]

SHORT_DENSE = {"batch": 1, "rows": 35, "length": 131}
SHORT_PAGED = {"lengths": (131, 0, 21), "rows": (35, 1, 2), "shared_pages": 1}
PROBLEMS = {
    "dense": DENSE.but(key_range=((-5, 999),), **SHORT_DENSE),
    "dense_unaligned": DENSE.but(key_width=37, value_width=61, key_range=((3, 70),), **SHORT_DENSE),
    "dense_queued_float32": DENSE.but(batch=68, rows=1, length=5, dtype="float32"),
    "dense_sliced": WIDE["dense_257_65"].but(**SHORT_DENSE),
    "paged_128": WIDE["paged_128"].but(**SHORT_PAGED),
    "paged_unaligned_float32": PREFILL.but(key_width=37, value_width=61, page_size=3, dtype="float32", **SHORT_PAGED),
    "paged_no_rows": PREFILL.but(rows=0),
    "mla_unaligned": MLA.but(key_width=37, rope_width=3, **SHORT_PAGED),
    "mla_512": WIDE["mla_512_64"].but(heads=2, **SHORT_PAGED),
}


@each("problem", PROBLEMS)
def test_arrays_that_end_with_their_allocation(problem):
    inputs = for_backward(make_inputs(problem), rounded_reference)
    assert_right(run_backward(inputs), inputs)
