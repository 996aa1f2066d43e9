"""Appending to a paged cache, as an operator that copies and one that writes in place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import warpmark as wm
from warpmark.flash.tickets import redeem
from warpmark.torch.operators import Operator
from warpmark.torch.plans import PAGED_TAGS, ticket_of
from warpmark.torch.tensors import autocast, require_tensors


def append_to_cache(cache: Tensor, rows: Tensor, plan: wm.PagePlan | wm.PlanBuffer) -> Tensor:
    """`warpmark.append_to_cache`, which returns the updated cache, differentiable in the cache and the rows.

    The result is a copy, since an earlier call's backward pass may need the old cache. Under `torch.no_grad()` or
    `torch.inference_mode()`, a cache that needs no gradient is instead updated in place.
    """
    require_tensors(cache=cache, rows=rows)
    (rows,) = autocast(rows, cache=cache)
    ticket = ticket_of(plan, cache, rows)
    if torch.is_grad_enabled() or cache.requires_grad:
        return _copying(cache, rows, ticket)
    _in_place(cache, rows, ticket)
    return cache


def _write(cache: Tensor, rows: Tensor, ticket: Tensor) -> None:
    wm.append_to_cache(cache, rows, redeem(ticket))
    torch.autograd.graph.increment_version(cache)


def _write_to_copy(cache: Tensor, rows: Tensor, ticket: Tensor) -> Tensor:
    updated = cache.clone(memory_format=torch.contiguous_format)
    _write(updated, rows, ticket)
    return updated


def _save(ctx: Any, _: Tensor, cache: Tensor, rows: Tensor, ticket: Tensor) -> Sequence[Tensor]:
    ctx.row_count, ctx.ticket = rows.shape[0], ticket
    return ()


def _gradients(ctx: Any, _saved: Sequence[Tensor], grad: Tensor | None) -> Sequence[Tensor | None]:
    if grad is None:
        return ()
    # Appending the bits of the rows' numbers finds their slots on the device, from the plan that is already there.
    numbers = torch.arange(1, ctx.row_count + 1, dtype=torch.int32, device=grad.device).view(torch.float32)
    nobody = numbers.new_zeros(*grad.shape[:2], 1, 1)
    writers = _copying(nobody, numbers[:, None, None], ctx.ticket).view(torch.int32)
    needs_cache, needs_rows, _ = ctx.needs_input_grad
    return (
        grad.masked_fill(writers != 0, 0) if needs_cache else None,
        _written_slots(grad.flatten(0, 1), writers.flatten().long(), ctx.row_count) if needs_rows else None,
    )


def _written_slots(slots: Tensor, writers: Tensor, row_count: int) -> Tensor:
    """Each row's slot, or zeros if it was skipped. `writers` has each slot's row, from 1, or else 0."""
    if not len(slots):
        return slots.new_zeros(row_count, *slots.shape[1:])
    places = writers.new_full((row_count + 1,), -1)
    places = places.scatter(0, writers, torch.arange(len(slots), device=slots.device))[1:]
    return slots[places].masked_fill(places[:, None, None] < 0, 0)


_in_place = Operator(
    "append_to_cache_(Tensor(a!) cache, Tensor rows, Tensor plan) -> ()", _write, lambda *_: None, PAGED_TAGS
)
_copying = Operator(
    "append_to_cache(Tensor cache, Tensor rows, Tensor plan) -> Tensor",
    _write_to_copy,
    lambda cache, *_: cache.new_empty(cache.shape),
    PAGED_TAGS,
)
_copying.differentiate(_save, _gradients)
