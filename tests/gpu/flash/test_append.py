"""append_to_cache writes its rows' slots and nothing else, or nothing at all."""

import numpy as np
import pytest

import warpmark as wm
from tests.attention_cases import PlanArguments
from tests.gpu.calls import assert_same_bits, each, each_dtype, on_both_paths
from tests.gpu.flash.appending import APPEND, append, append_inputs, appended, check_append
from tests.gpu.flash.calls import check_each, on_device
from tests.gpu.gate import call_while_inputs_are_pending
from tests.gpu.layouts import VIEWS
from tests.gpu.transfers import download, upload

pytestmark = on_both_paths

# Sequences 0 and 1 share page 2, at different positions.
SHARING = PlanArguments(16, 11, [[2, 5], [7, 2], []], [20, 20, 0], [0, 1, 2, 2], [17, 3, 0, 0])
REFUSED = {
    "one_target_twice": ({"sequence_ids": [0, 1, 2, 0], "positions": [17, 3, 0, 17]}, "row"),
    "shared_page": ({"positions": [17, 19, 0, 0]}, "page"),
    "shared_page_past_the_others_length": ({"positions": [9, 3, 0, 0]}, "page"),
}


def inputs_for(plan):
    inputs = append_inputs(APPEND.but(lengths=(9 * 16,), rows=len(plan.positions)))
    assert len(inputs["cache"]) == plan.page_count
    return inputs | {"plan": plan}


@each_dtype
def test_widths_page_sizes_and_row_counts(dtype):
    changes = [{"key_width": width} for width in (1, 5, 8, 40, 129, 1024)]
    changes += [{"page_size": size} for size in (1, 3, 256)]
    changes += [{"rows": 0}, {"heads": 1}, {"lengths": (0,), "rows": 3}, {"lengths": (3000, 9), "rows": (3000, 9)}]
    check_each(check_append, [APPEND.but(dtype=dtype, **change) for change in changes])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_views(dtype):
    check_each(lambda layout: check_append(APPEND.but(dtype=dtype), layout), VIEWS)


def test_every_bit_pattern_is_kept():
    inputs = append_inputs(APPEND.but(heads=1, key_width=1024, lengths=(64,), rows=64))
    inputs["rows"] = np.arange(1 << 16, dtype=np.uint16).view(inputs["rows"].dtype).reshape(inputs["rows"].shape)
    assert_same_bits(download(append(on_device(inputs))), {"cache": appended(**inputs)})


def test_sequences_with_a_shared_page_append_to_their_own():
    inputs = inputs_for(SHARING)
    assert_same_bits(download(append(on_device(inputs))), {"cache": appended(**inputs)})


@pytest.mark.parametrize("is_buffered", [False, True], ids=["plan", "buffer"])
@each("case", REFUSED)
def test_a_refused_append_leaves_the_cache_untouched(case, is_buffered):
    change, message = case
    inputs = inputs_for(SHARING._replace(**change))
    arrays = on_device(inputs)
    if is_buffered:
        buffer = wm.PlanBuffer(SHARING.page_size, SHARING.page_count, 4, 3, 32)
        buffer.load(arrays["plan"])
        arrays["plan"] = buffer
    with pytest.raises(ValueError, match=message):
        append(arrays)
    assert_same_bits({"cache": arrays["cache"].get()}, {"cache": inputs["cache"]})


def test_arrays_that_do_not_fit_are_refused():
    inputs = append_inputs(APPEND)
    arrays, (cache, rows) = on_device(inputs), (inputs["cache"], inputs["rows"])
    misfits = [
        ("rows", rows),
        *(("rows", upload({"": other})[""]) for other in (rows[1:], rows[:, 1:], rows[..., 8:], rows[0])),
        ("rows", upload({"": rows.astype(np.float16)})[""]),
        *(("cache", upload({"": other})[""]) for other in (cache[1:], cache[:, 1:])),
    ]
    for name, misfit in misfits:
        with pytest.raises((TypeError, ValueError), match=name):
            append(arrays | {name: misfit})
    assert_same_bits({"cache": arrays["cache"].get()}, {"cache": cache})


def test_rows_that_lie_in_the_cache_are_refused():
    arrays = on_device(append_inputs(APPEND.but(rows=(5, 0, 1, 0))))
    with pytest.raises(ValueError, match="overlap"):
        append(arrays | {"rows": arrays["cache"][0, :6]})


def test_side_stream_whose_rows_are_still_being_written(stream):
    inputs = append_inputs(APPEND)
    arrays = on_device(inputs)
    later = on_device(inputs)["cache"]
    caches = iter([arrays.pop("cache"), later])  # The warm-up must not leave the answer behind.
    call_while_inputs_are_pending(lambda: append(arrays | {"cache": next(caches)}), arrays, stream)
    assert_same_bits({"cache": later.get()}, {"cache": appended(**inputs)})
