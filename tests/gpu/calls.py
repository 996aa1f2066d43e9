"""The two public functions, called with dictionaries of arrays, and a small problem for each schedule."""

from typing import Any

import pytest

import warpmark as wm
from tests.gpu.layouts import Layout, fenced, with_layout
from tests.gpu.transfers import Mirror, download, output_buffers, upload
from tests.recurrent_cases import DTYPES, INPUT_OF_GRADIENT, Inputs, Problem, Results, assert_accurate, make_inputs

# Every width is ragged against its tile, yet leaves rows 16-byte aligned. Most tests take their sizes from here,
# so that they share kernel variants: a cold run spends its time compiling. `by_sizes` holds them to their
# schedules.
SLICED = Problem(2, 3, 1, 100, 40, 72)
DIRECT = Problem(2, 2, 1, 100, 40, 72)  # in float32
WHOLE_HEADS = Problem(70, 4, 1, 70, 40, 72)
DEEP = Problem(36, 2, 1, 70, 296, 152)
SEGMENTED = Problem(1, 2, 1, 2100, 40, 72)
BLOCKED = Problem(1, 2, 1, 1100, 136, 72)
SINGLE_BLOCK = Problem(2, 2, 1, 200, 200, 136, has_state=False, has_grad_state=False)
SLICED_BLOCKS = Problem(2, 2, 1, 70, 264, 72)
STEP = Problem(4, 3, 1, 1, 40, 72)
SPLIT_STEP = Problem(2, 2, 1, 1, 4104, 72)

SEQUENCE_SCHEDULES = {
    "direct": DIRECT,
    "sliced": SLICED,
    "whole_heads": WHOLE_HEADS,
    "deep": DEEP,
    "segmented": SEGMENTED,
    "blocked": BLOCKED,
    "sliced_blocks": SLICED_BLOCKS,
}
STEP_SCHEDULES = {"step": STEP, "split_step": SPLIT_STEP}
STATEFUL_SCHEDULES = SEQUENCE_SCHEDULES | STEP_SCHEDULES
SCHEDULES = STATEFUL_SCHEDULES | {"single_block": SINGLE_BLOCK}

FORWARD_RESULTS = ("context", "state")
BACKWARD_RESULTS = tuple(INPUT_OF_GRADIENT)


def each(name: str, cases: dict[str, Any]) -> pytest.MarkDecorator:
    return pytest.mark.parametrize(name, list(cases.values()), ids=list(cases))


each_schedule = each("problem", SCHEDULES)
each_dtype = pytest.mark.parametrize("dtype", list(DTYPES))
on_both_paths = [pytest.mark.gpu, pytest.mark.usefixtures("instruction_path")]


def forward(arrays: Inputs, **options: Any) -> Results:
    """Unless told otherwise, the final state is asked for exactly when the loss depends on it."""
    options.setdefault("return_state", arrays["grad_state"] is not None)
    context, state = wm.recurrent_attention(*_positional(arrays), **_keywords(arrays), **options)
    if options["return_state"]:
        return {"context": context, "state": state}
    assert state is None
    return {"context": context}


def backward(arrays: Inputs, **options: Any) -> Results:
    grads = wm.recurrent_attention_backward(
        arrays["grad_context"], *_positional(arrays), **_keywords(arrays), grad_state=arrays["grad_state"], **options
    )
    return {result: getattr(grads, name) for result, name in INPUT_OF_GRADIENT.items()}


def both_passes(arrays: Inputs, **options: Any) -> Results:
    return forward(arrays, **options) | backward(arrays, **options)


def out_argument(buffers: dict[str, Mirror], names: tuple[str, ...]) -> tuple[Any, ...]:
    return tuple(buffers[name].device if name in buffers else None for name in names)


def both_passes_into(buffers: dict[str, Mirror], arrays: Inputs) -> Results:
    results = forward(arrays, out=out_argument(buffers, FORWARD_RESULTS))
    return results | backward(arrays, out=out_argument(buffers, BACKWARD_RESULTS))


def run(inputs: Inputs, **options: Any) -> Results:
    """Both passes, from host arrays to host arrays."""
    return download(both_passes(upload(inputs), **options))


def check_inputs(inputs: Inputs, **options: Any) -> None:
    assert_accurate(run(inputs, **options), inputs)


def check_problem(problem: Problem, **options: Any) -> None:
    check_inputs(make_inputs(problem), **options)


def check_layouts(problem: Problem, input_layout: Layout = fenced, output_layout: Layout = fenced) -> None:
    """Also catches a read of the poison around an input, and a write to that around an output."""
    inputs = make_inputs(problem)
    buffers = output_buffers(problem, output_layout)
    both_passes_into(buffers, upload(with_layout(inputs, input_layout)))
    assert_accurate({name: buffer.read_inside_poison() for name, buffer in buffers.items()}, inputs)


def assert_same_bits(results: Results, expected: Results) -> None:
    def bits(array: Any) -> bytes | None:
        return None if array is None else array.tobytes()

    differing = [name for name in results | expected if bits(results.get(name)) != bits(expected.get(name))]
    assert not differing, f"different bits in {', '.join(differing)}"


def _positional(arrays: Inputs) -> list[Any]:
    return [arrays[name] for name in ("query", "value", "state", "decay")]


def _keywords(arrays: Inputs) -> dict[str, Any]:
    return {name: arrays[name] for name in ("key", "include_current")}
