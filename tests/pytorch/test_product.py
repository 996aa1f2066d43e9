"""The gradients of the fused product, over broadcasts and epilogues."""

import pytest
import torch

import warpmark.torch as wt
from tests.pytorch.cases import Case, Recorder, assert_follows_formula, product_formula


def product_case(shapes, steps=()):
    """A step that is a shape adds a tensor of that shape."""

    def with_epilogue(function):
        def call(a, b, *others):
            addends = iter(others)
            return (function(a, b, epilogue=[step if isinstance(step, str) else next(addends) for step in steps]),)

        return call

    shapes = [*shapes, *(step for step in steps if not isinstance(step, str))]
    return Case(lambda _: shapes, with_epilogue(wt.matmul), with_epilogue(product_formula))


@pytest.mark.parametrize(
    "shapes",
    [
        [(8, 16), (16, 24)],
        [(2, 3, 8, 16), (16, 24)],
        [(8, 16), (1, 3, 16, 24)],
        [(2, 1, 8, 16), (3, 16, 24)],
        [(2, 1, 8, 40), (3, 40, 48)],  # b's gradient joins a batch axis to the inner one, and keeps the other
        [(0, 8, 16), (16, 24)],
        [(2, 8, 0), (0, 24)],
    ],
    ids=str,
)
def test_broadcast_operands(device, shapes):
    case = product_case(shapes)
    assert_follows_formula(case, case.inputs(device))


@pytest.mark.parametrize(
    ("steps", "products"),
    [
        ([(24,), "relu"], 3),
        (["tanh"], 3),
        ([(8, 1), ()], 3),
        (["gelu"], 4),
        (["relu", (8, 24)], 4),
        ([(24,), "gelu", "tanh", (8, 1), "relu", (1, 1)], 4),
    ],
    ids=str,
)
def test_epilogues(device, steps, products):
    case = product_case([(8, 16), (16, 24)], steps)
    with Recorder() as recorder:
        assert_follows_formula(case, case.inputs(device))
    assert len(recorder.calls) == products


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"epilogue": "relu"}, TypeError, "epilogue is a str"),
        ({"epilogue": ["add"]}, ValueError, r"epilogue\[0\] is 'add'"),
        ({"epilogue": ["relu", 1.0]}, TypeError, r"epilogue\[1\] is a float"),
        ({"precision": "half"}, ValueError, "precision is 'half'"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        wt.matmul(torch.ones(2, 2), torch.ones(2, 2), **options)
