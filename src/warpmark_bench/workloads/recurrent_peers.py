"""Recurrent attention as PyTorch users run it today: the quadratic form, and flash-linear-attention (FLA)."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from warpmark_bench.arrays import Array, Arrays, to_float64
from warpmark_bench.torch_peer import compiled, running_peers, to_tensor, torch_rival
from warpmark_bench.workload import Rival

# Past these, a peer is far from the fastest, and trying it costs minutes or all the memory.
MOST_SCORES = 1 << 30
FLA_FUSED_CHUNK_MOST_KEY_WIDTH = 256
FLA_FUSED_RECURRENT_MOST_LENGTH = 128


@contextmanager
def peers(inputs: Arrays, context: Array, kinds: Collection[str]) -> Iterator[list[Rival]]:
    """`context` is the float64 reference."""
    with running_peers():
        tensors = {name: to_tensor(array) for name, array in inputs.items()}
        quadratic = _quadratic_peers(tensors, context, kinds)
        if "fla" not in kinds:
            yield quadratic
            return
        from warpmark_bench.triton_tuning import tuning_afresh

        fla = _fla_peers(inputs, tensors, context)
        with tuning_afresh():
            yield quadratic + fla


def quadratic_form(query: Any, value: Any, state: Any, decay: Any) -> Any:
    """All T × T scores at once. Takes both of the state and the decay, or neither."""
    scores = query @ query.transpose(-1, -2)
    if decay is None:
        return torch.tril(scores, -1) @ value
    rate = torch.log(decay)[:, None, None]
    step = torch.arange(query.shape[2], device=query.device)[:, None]
    within = torch.tril(torch.exp(rate * torch.relu(step - step.T)), -1).to(query.dtype)
    from_state = torch.exp(rate * step).to(query.dtype)
    return (within * scores) @ value + from_state * (query @ state.to(query.dtype))


def _quadratic_peers(tensors: dict[str, Any], context: Array, kinds: Collection[str]) -> list[Rival]:
    batch, heads, length, _ = tensors["query"].shape
    if batch * heads * length**2 > MOST_SCORES:
        return []
    forms: dict[str, Callable[..., Any]] = {"PyTorch": quadratic_form} if "torch" in kinds else {}
    if "compiled" in kinds:
        forms["torch.compile"] = compiled(quadratic_form)
    arguments = [tensors.get(name) for name in ("query", "value", "state", "decay")]
    return [
        torch_rival(name, form, arguments, tensors["grad_context"], lambda: context) for name, form in forms.items()
    ]


def _fla_peers(inputs: Arrays, tensors: dict[str, Any], context: Array) -> list[Rival]:
    """FLA gets its own layout and a value for each head at no cost, and finds no gradient for the decay."""
    from fla.ops.simple_gla import chunk_simple_gla, fused_chunk_simple_gla, fused_recurrent_simple_gla

    _, heads, length, key_width = tensors["query"].shape
    query, value, grad_context = (
        tensors[name].expand(-1, heads, -1, -1).transpose(1, 2).contiguous()
        for name in ("query", "value", "grad_context")
    )
    # FLA decays the state before it adds a token, not after.
    state = tensors["state"] / tensors["decay"][:, None, None] if "state" in tensors else None
    log_decay = tensors["decay"].log() if "decay" in tensors else None

    def attend(operation: Any, query: Any, value: Any, state: Any) -> Any:
        return operation(query, query, value, g_gamma=log_decay, scale=1.0, initial_state=state)[0]

    def expected() -> Array:
        """FLA's tokens also see themselves."""
        own_score = (to_float64(inputs["query"]) ** 2).sum(3, keepdims=True)
        return (context + own_score * to_float64(inputs["value"])).swapaxes(1, 2)

    operations = {"FLA chunk": chunk_simple_gla}
    if key_width <= FLA_FUSED_CHUNK_MOST_KEY_WIDTH:
        operations["FLA fused_chunk"] = fused_chunk_simple_gla
    if length <= FLA_FUSED_RECURRENT_MOST_LENGTH:
        operations["FLA fused_recurrent"] = fused_recurrent_simple_gla
    return [
        torch_rival(name, partial(attend, operation), (query, value, state), grad_context, expected)
        for name, operation in operations.items()
    ]
