"""Registers operators with PyTorch. `torch.library.custom_op` would do, at several times the cost for each call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

Call = Callable[..., Any]

_library = torch.library.Library("warpmark", "DEF")
_PLAIN_TYPES = frozenset({torch.Tensor, torch.nn.Parameter, type(None), bool, int, float, str, tuple})


class Operator:
    """An operator in `torch.ops.warpmark`. A call goes past the dispatcher unless something may be watching there.

    `fake` takes the same arguments as `run`, the first a tensor, and only allocates the results.
    """

    def __init__(self, schema: str, run: Call, fake: Call, tags: Sequence[torch.Tag] = ()) -> None:
        self._name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, *tags))
        # For every device, so that a host tensor gets the kernel library's own error.
        _library.impl(self._name, torch.compiler.disable(run), "CompositeExplicitAutograd")
        torch.library.register_fake(f"warpmark::{self._name}", fake, lib=_library)
        self._dispatched, self._direct = getattr(torch.ops.warpmark, self._name).default, run

    def __call__(self, *arguments: Any) -> Any:
        if (
            torch.compiler.is_compiling()
            or not _PLAIN_TYPES.issuperset(map(type, arguments))
            or arguments[0].is_meta
            or torch._C._len_torch_dispatch_stack()
            or torch._C._len_torch_function_stack()
            or torch._C._are_functorch_transforms_active()
            or torch._C._is_tracing()
        ):
            return self._dispatched(*arguments)
        return self._direct(*arguments)

    def differentiate(self, save: Call, gradients: Call) -> None:
        """Gives the operator its backward pass.

        `save(ctx, results, *arguments)` returns the tensors to keep. `gradients(ctx, kept, *gradients of the results)`
        returns those of the leading arguments. It gets None for a result that the loss does not depend on.
        """

        def below_autograd(*arguments: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return self._dispatched(*arguments)

        kernel = _with_autograd(self._name, below_autograd, save, gradients)
        _library.impl(self._name, torch.compiler.disable(kernel), "Autograd")
        self._direct = _with_autograd(self._name, self._direct, save, gradients)


def _with_autograd(name: str, run: Call, save: Call, gradients: Call) -> Call:
    def forward(ctx: Any, *arguments: Any) -> Any:
        results = run(*arguments)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*save(ctx, results, *arguments))
        return results

    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        # Some of PyTorch's gradients are a flag for a sign or for zeros, which only the dispatcher would honour.
        incoming = [x.clone() if x is not None and (x.is_neg() or x._is_zerotensor()) else x for x in given]
        kept = ctx.saved_tensors
        if torch.is_grad_enabled():  # the caller asked for create_graph
            grads = _FirstDerivative.apply(name, lambda: tuple(gradients(ctx, kept, *incoming)), *kept, *incoming)
        else:
            grads = gradients(ctx, kept, *incoming)
        return *grads, *[None] * (len(ctx.needs_input_grad) - len(grads))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"Warpmark{name.title().replace('_', '')}", (torch.autograd.Function,), methods)

    def call(*arguments: Any) -> Any:
        # In forward mode the function refuses a tangent, which `run` would drop.
        is_recorded = torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)
        return (function.apply if is_recorded or forward_ad._current_level >= 0 else run)(*arguments)

    return call


class _FirstDerivative(torch.autograd.Function):  # type: ignore[misc]
    """Gradients that depend on their sources, so that differentiating them fails instead of giving zeros."""

    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], Any], *sources: Any) -> Any:
        ctx.operator_name = name
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(f"warpmark.torch.{ctx.operator_name} has no second derivative")
