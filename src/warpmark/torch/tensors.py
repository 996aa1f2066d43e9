"""What the operators share in handling tensors: checks, autocast and the layout of results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def require_tensors(optional: Sequence[str] = (), /, **arguments: object) -> None:
    for name, argument in arguments.items():
        if not isinstance(argument, Tensor) and (argument is not None or name not in optional):
            raise TypeError(f"{name} is a {type(argument).__name__}; expected a PyTorch CUDA tensor")


def autocast(*tensors: Any, cache: Tensor | None = None) -> Sequence[Any]:
    """Under autocast, the tensors in its type, or in that of the cache that they meet, which is never cast."""
    if not torch._C._is_any_autocast_enabled() or not torch.is_autocast_enabled(device := tensors[0].device.type):
        return tensors
    dtype = torch.get_autocast_dtype(device) if cache is None else cache.dtype
    return [tensor.to(dtype) if _is_eligible(tensor) else tensor for tensor in tensors]


def _is_eligible(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64


def token_major_buffer(rows: Tensor, columns: Tensor) -> Tensor | None:
    """A result with one tensor's rows and another's columns, if those rows are [B,T,H] transposed to [B,H,T].

    It has the same order, so merging its heads again is free. Otherwise the kernel library allocates, which is quicker.
    """
    if rows.dim() != 4 or rows.stride(1) >= rows.stride(2) or columns.dim() != 4:
        return None
    (batch, heads, tokens, _), width = rows.shape, columns.shape[3]
    if heads < 2 or tokens < 2:
        return None
    return rows.new_empty_strided((batch, heads, tokens, width), (tokens * heads * width, width, heads * width, 1))


def fake_result(rows: Tensor, columns: Tensor) -> Tensor:
    """The layout that a result gets, with `token_major_buffer` as its `out`."""
    buffer = token_major_buffer(rows, columns)
    return rows.new_empty((*rows.shape[:-1], *columns.shape[-1:])) if buffer is None else buffer


def gradient_buffers(inputs: Sequence[Tensor | None], need: Sequence[bool]) -> list[Tensor | None]:
    return [token_major_buffer(x, x) if is_needed else None for x, is_needed in zip(inputs, need, strict=True)]


def fake_gradients(inputs: Sequence[Tensor | None], need: Sequence[bool]) -> tuple[Tensor | None, ...]:
    return tuple(fake_result(x, x) if is_needed else None for x, is_needed in zip(inputs, need, strict=True))


def with_contiguous_rows(gradient: Tensor) -> Tensor:
    """The gradient of a sum has no strides. Copying it is far quicker than the kernels' reading by elements."""
    return gradient if gradient.stride(-1) == 1 else gradient.contiguous()
