"""A call that is refused names the argument at fault and writes nothing."""

import cupy as cp
import numpy as np
import pytest

import warpmark as wm
from tests.gpu.calls import each
from tests.gpu.layouts import fenced, poison_array
from tests.gpu.transfers import Mirror, assert_untouched

pytestmark = pytest.mark.gpu


def zeros(*shape, dtype="float32"):
    return cp.zeros(shape, dtype)


# The error, what its message says, and the arguments that replace those of a right call.
MISTAKES = {
    "depths_differ": (ValueError, r"\bb\b.*\(2, 17, 24\)", lambda: {"b": zeros(2, 17, 24)}),
    "batches_do_not_broadcast": (ValueError, r"\(3, 16, 24\)", lambda: {"b": zeros(3, 16, 24)}),
    "no_axes": (ValueError, r"\ba\b.*\(\)", lambda: {"a": zeros()}),
    "mixed_types": (TypeError, r"\bb\b.*float16", lambda: {"b": zeros(2, 16, 24, dtype="float16")}),
    "float64": (TypeError, "float64", lambda: {"a": zeros(2, 8, 16, dtype="f8"), "b": zeros(2, 16, 24, dtype="f8")}),
    "host_operand": (TypeError, r"\bb\b.*host", lambda: {"b": np.zeros((2, 16, 24), "float32")}),
    "missing_operand": (TypeError, r"\bb\b", lambda: {"b": None}),
    "unknown_step": (ValueError, "(?s)epilogue.*swish.*gelu", lambda: {"epilogue": ["relu", "swish"]}),
    "step_that_is_a_function": (TypeError, "epilogue", lambda: {"epilogue": [cp.tanh]}),
    "step_that_is_none": (TypeError, "epilogue", lambda: {"epilogue": [None]}),
    "bias_of_the_wrong_length": (ValueError, r"epilogue.*\(23,\)", lambda: {"epilogue": ["relu", zeros(23)]}),
    "bias_of_another_type": (TypeError, "epilogue.*float64", lambda: {"epilogue": [zeros(24, dtype="f8")]}),
    "host_bias": (TypeError, "epilogue.*host", lambda: {"epilogue": [np.zeros(24, "float32")]}),
    "unknown_precision": (ValueError, "precision.*high.*tf32", lambda: {"precision": "high"}),
    "out_of_the_wrong_shape": (ValueError, r"out.*\(8, 24\)", lambda: {"out": zeros(8, 24)}),
    "out_of_the_wrong_type": (TypeError, "out.*float16", lambda: {"out": zeros(2, 8, 24, dtype="float16")}),
    "out_that_overlaps_itself": (ValueError, "out", lambda: {"out": cp.broadcast_to(zeros(8, 24), (2, 8, 24))}),
}


@each("mistake", MISTAKES)
def test_bad_arguments(mistake):
    error, message, changes = mistake
    buffer = Mirror(fenced(poison_array((2, 8, 24), np.dtype("float32"))))
    arguments = {"a": zeros(2, 8, 16), "b": zeros(2, 16, 24), "out": buffer.device} | changes()
    with pytest.raises(error, match=message):
        wm.matmul(arguments.pop("a"), arguments.pop("b"), **arguments)
    assert_untouched({"out": buffer})


def test_out_may_not_overlap_an_operand():
    a, b = zeros(201, 264), zeros(264, 264)
    with pytest.raises(ValueError, match=r"out.*overlaps.*\ba\b"):
        wm.matmul(a[:-1], b, out=a[1:])
    with pytest.raises(ValueError, match=r"out.*overlaps.*\bb\b"):
        wm.matmul(a[:-1], b, out=b[:200])


def test_operands_on_two_gpus_are_refused(second_gpu):
    with second_gpu:
        b = zeros(16, 24)
    with pytest.raises(ValueError, match=r"\bb\b.*GPU 1"):
        wm.matmul(zeros(8, 16), b)
