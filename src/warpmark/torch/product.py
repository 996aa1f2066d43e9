"""The fused matrix product as an operator. Its gradients are further products, on transposed views."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

import warpmark as wm
from warpmark.product.problem import MOST_STEPS, addend_name, checked_steps
from warpmark.torch.operators import Operator
from warpmark.torch.tensors import autocast, require_tensors, with_contiguous_rows

_ADD = "add"
_aten = torch.ops.aten
_ACTIVATIONS = {"relu": _aten.relu, "gelu": _aten.gelu, "tanh": _aten.tanh}


def matmul(a: Tensor, b: Tensor, *, epilogue: Sequence[str | Tensor] = (), precision: str = "full") -> Tensor:
    """`warpmark.matmul`, differentiable in both operands and in the epilogue's tensors."""
    steps = checked_steps(epilogue, precision)
    addends = {addend_name(at): epilogue[at] for at, step in enumerate(steps) if step is None}
    require_tensors(a=a, b=b, **addends)
    a, b, *tensors = autocast(a, b, *addends.values())
    return _operator(a, b, " ".join([step or _ADD for step in steps]), precision, *tensors)


def _forward(a: Tensor, b: Tensor, steps: str, precision: str, *addends: Tensor) -> Tensor:
    return wm.matmul(a, b, epilogue=_epilogue(steps.split(), addends), precision=precision)


def _fake_forward(a: Tensor, b: Tensor, *_: Any) -> Tensor:
    return a.new_empty((*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[-1:]))


def _epilogue(steps: Sequence[str], addends: Sequence[Tensor]) -> list[Any]:
    remaining = iter(addends)
    return [next(remaining) if step == _ADD else step for step in steps]


def _save(ctx: Any, result: Tensor, a: Tensor, b: Tensor, steps: str, precision: str, *addends: Tensor) -> Any:
    ctx.steps, ctx.precision = steps.split(), precision
    # The result alone gives the slope of a lone relu or tanh at the end.
    tells_slope = [step for step in ctx.steps if step != _ADD] == ctx.steps[-1:] and steps.endswith(("relu", "tanh"))
    return a, b, result if tells_slope else None, *addends


def _gradients(ctx: Any, saved: Sequence[Any], grad: Tensor | None) -> Sequence[Tensor | None]:
    if grad is None:
        return ()
    a, b, result, *addends = saved
    needs_a, needs_b, _, _, *needs_addends = ctx.needs_input_grad
    epilogue, addend_grads = _epilogue(ctx.steps, addends), list[Any]()
    values = _recomputed(a, b, ctx.steps, ctx.precision, addends) if result is None else {len(epilogue): result}
    for at, step in reversed(list(enumerate(epilogue))):
        if isinstance(step, Tensor):
            addend_grads.insert(0, grad.sum_to_size(step.shape) if needs_addends[ctx.steps[:at].count(_ADD)] else None)
        elif step == "relu":
            grad = _aten.threshold_backward(grad, values[at + 1], 0)
        elif step == "tanh":
            grad = _aten.tanh_backward(grad, values[at + 1])
        else:
            grad = _aten.gelu_backward(grad, values[at])
    grad = with_contiguous_rows(grad)
    return (
        _summed_product(grad, b.mT, a.shape, ctx.precision) if needs_a else None,
        _summed_product(a.mT, grad, b.shape, ctx.precision) if needs_b else None,
        *(None, None, *addend_grads),
    )


def _recomputed(a: Tensor, b: Tensor, steps: list[str], precision: str, addends: list[Tensor]) -> dict[int, Tensor]:
    """What enters each step, and leaves the last, as far as the activations' slopes need it."""
    activations = [at for at, step in enumerate(steps) if step != _ADD]
    if not activations:
        return {}
    # The slopes of relu and tanh follow from their results, and gelu's from its argument.
    first, last = (at + (steps[at] != "gelu") for at in (activations[0], activations[-1]))
    values = {first: _operator(a, b, " ".join(steps[:first]), precision, *addends[: steps[:first].count(_ADD)])}
    for at, step in list(enumerate(_epilogue(steps, addends)))[first:last]:
        values[at + 1] = values[at] + step if isinstance(step, Tensor) else _ACTIVATIONS[step](values[at])
    return values


def _summed_product(left: Tensor, right: Tensor, shape: Sequence[int], precision: str) -> Tensor:
    """left @ right, summed over the batch axes along which an operand of this shape was broadcast."""
    rank = max(left.dim(), right.dim())
    left, right = (tensor[(None,) * (rank - tensor.dim())] for tensor in (left, right))
    kept = (1,) * (rank - len(shape)) + tuple(shape[:-2])
    summed = [axis for axis, size in enumerate(kept) if size == 1 and left.shape[axis] != 1]
    (rows, depth), columns = left.shape[-2:], right.shape[-1]
    # Joining those axes to the inner one spares a result for each batch, but may copy the operands.
    if summed and (prod(kept) == 1 or rows * columns > depth * (rows + columns)):
        places = list(range(rank - 2 - len(summed), rank - 2))
        left, right = (tensor.movedim(summed, places).flatten(places[0], -2) for tensor in (left.mT, right))
        return _operator(left.mT, right, "", precision).reshape(shape)
    return _operator(left, right, "", precision).sum_to_size(shape)


# The addends are no list, so that autograd sees each as an argument.
_operator = Operator(
    "matmul(Tensor a, Tensor b, str steps, str precision,"
    f" {', '.join(f'Tensor? addend{index}=None' for index in range(MOST_STEPS))}) -> Tensor",
    _forward,
    _fake_forward,
)
_operator.differentiate(_save, _gradients)
