"""Registers operators with PyTorch. `torch.library.custom_op` would do, at several times the cost for each call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

Operator = Callable[..., Any]

_library = torch.library.Library("warpmark", "DEF")


def define(schema: str, run: Operator, fake: Operator, tags: Sequence[torch.Tag] = ()) -> Any:
    """Returns the new operator. `fake` takes the same arguments as `run`, and only allocates the results."""
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, *tags))
    # For every device, so that a host tensor gets the kernel library's own error.
    _library.impl(name, torch.compiler.disable(run), "CompositeExplicitAutograd")
    torch.library.register_fake(f"warpmark::{name}", fake, lib=_library)
    return getattr(torch.ops.warpmark, name).default


def differentiate(operator: Any, save: Callable[..., Sequence[Any]], gradients: Callable[..., Sequence[Any]]) -> None:
    """Gives an operator its backward pass.

    `save(ctx, results, *arguments)` returns the tensors to keep. `gradients(ctx, kept, *gradients of the results)`
    returns those of the leading arguments. It gets None for a result that the loss does not depend on.
    """
    name = operator.name().partition("::")[2]

    def below_autograd(*arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    def forward(ctx: Any, *arguments: Any) -> Any:
        results = below_autograd(*arguments)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*save(ctx, results, *arguments))
        return results

    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        kept = ctx.saved_tensors
        if torch.is_grad_enabled():  # the caller asked for create_graph
            grads = _FirstDerivative.apply(name, lambda: tuple(gradients(ctx, kept, *incoming)), *kept, *incoming)
        else:
            grads = gradients(ctx, kept, *incoming)
        return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"Warpmark{name.title().replace('_', '')}", (torch.autograd.Function,), methods)

    def dispatch(*arguments: Any) -> Any:
        # In forward mode the function refuses a tangent, which the bare operator would drop.
        is_recorded = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
        return (function.apply if is_recorded or forward_ad._current_level >= 0 else below_autograd)(*arguments)

    _library.impl(name, torch.compiler.disable(dispatch), "Autograd")


class _FirstDerivative(torch.autograd.Function):  # type: ignore[misc]
    """Gradients that depend on their sources, so that differentiating them fails instead of giving zeros."""

    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], Any], *sources: Any) -> Any:
        ctx.operator_name = name
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(f"warpmark.torch.{ctx.operator_name} has no second derivative")
