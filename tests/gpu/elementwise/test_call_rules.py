import cupy as cp
import numpy as np
import pytest

import warpmark as wm
from tests.gpu.call_rules import CallRules
from tests.gpu.calls import each, on_both_paths
from tests.gpu.single_arrays import normal

pytestmark = on_both_paths


@each("problem", {"flat": ((300, 72), (300, 72)), "broadcast": ((300, 72), (72,))})
class TestElementwise(CallRules):
    def inputs(self, problem, seed=0):
        return {"x": normal(problem[0], seed=2 * seed), "y": normal(problem[1], seed=2 * seed + 1)}

    def call(self, arrays):
        """A chain, so that a kernel which starts too early reads poison. A graph needs all three results kept."""
        total = wm.add(arrays["x"], arrays["y"])
        activation = wm.gelu(total)
        return {"total": total, "activation": activation, "product": wm.multiply(activation, arrays["x"])}


def zeros(*shape, dtype="float32"):
    return cp.zeros(shape, dtype)


def overlapping(take_operand, take_out):
    array = zeros(9, 9)
    return wm.add(zeros(*take_out(array).shape), take_operand(array), out=take_out(array))


# The error, what its message says, and the call.
MISTAKES = {
    "shapes_do_not_broadcast": (ValueError, r"\(4, 7\)", lambda: wm.add(zeros(4, 8), zeros(4, 7))),
    "mixed_types": (TypeError, r"\by\b.*float16", lambda: wm.multiply(zeros(8), zeros(8, dtype="float16"))),
    "whole_numbers": (TypeError, r"\bx\b.*int32", lambda: wm.relu(zeros(8, dtype="int32"))),
    "float64": (TypeError, r"\bx\b.*float64", lambda: wm.tanh(zeros(8, dtype="float64"))),
    "host_array": (TypeError, r"\by\b.*host", lambda: wm.add(zeros(8), np.zeros(8, "float32"))),
    "missing_operand": (TypeError, r"\by\b", lambda: wm.add(zeros(8), None)),
    "out_too_small": (ValueError, r"out.*\(8,\)", lambda: wm.add(zeros(4, 8), zeros(8), out=zeros(8))),
    "out_of_the_wrong_type": (TypeError, "out.*float16", lambda: wm.gelu(zeros(8), out=zeros(8, dtype="float16"))),
    "out_shifted": (ValueError, "out.*overlaps", lambda: overlapping(lambda x: x[1:], lambda x: x[:-1])),
    "out_transposed": (ValueError, "out.*overlaps", lambda: overlapping(lambda x: x.T, lambda x: x)),
    "out_holds_a_broadcast_row": (ValueError, "out.*overlaps", lambda: overlapping(lambda x: x[:1], lambda x: x)),
}


@each("mistake", MISTAKES)
def test_bad_arguments(mistake):
    error, message, call = mistake
    with pytest.raises(error, match=message):
        call()
