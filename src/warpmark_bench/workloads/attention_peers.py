"""Softmax attention as PyTorch users run it today: the back ends of scaled_dot_product_attention, and FlashInfer."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from warpmark_bench.arrays import Array, Arrays
from warpmark_bench.torch_peer import deterministic, running_peers, to_tensor, torch_rival
from warpmark_bench.workload import Rival
from warpmark_bench.workloads.attention_reference import PlanArguments

SIXTEEN_BIT_BACK_ENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
FLOAT32_BACK_ENDS = {"PyTorch efficient": SDPBackend.EFFICIENT_ATTENTION}
FLASHINFER_WORKSPACE_BYTES = 512 << 20


@contextmanager
def dense_peers(inputs: Arrays, output: Array) -> Iterator[list[Rival]]:
    """`output` is the float64 reference."""
    with running_peers():
        yield _back_end_peers(
            "", lambda back_end: functools.partial(attend, back_end, inputs["causal"]), _tensors(inputs), output
        )


@contextmanager
def paged_peers(inputs: Arrays, output: Array, kinds: Collection[str]) -> Iterator[list[Rival]]:
    """Every sequence's rows are its last ones, and all have as many."""
    with running_peers():
        tensors, plan, peers = _tensors(inputs), inputs["plan"], []
        if "torch" in kinds and "key_cache" in tensors and len(set(plan.lengths)) == 1:
            tables = torch.tensor(plan.tables, dtype=torch.int64, device=tensors["query"].device)
            peers += _back_end_peers(
                "gather + ", lambda back_end: functools.partial(gather_and_attend, back_end, tables), tensors, output
            )
        if "flashinfer" in kinds:
            # Planned in the first call, which is not timed, and in which a failure costs only this peer.
            planned = functools.cache(lambda: _plan_flashinfer(tensors, plan, inputs["scale"]))
            peers.append(torch_rival("FlashInfer", lambda: planned()(), [], None, lambda: output))
        yield peers


def attend(back_end: Any, causal: bool, query: Any, key: Any, value: Any) -> Any:
    """The last row sees every key, as in warpmark. `is_causal` alone would align the first ones."""
    rows, length = query.shape[2], key.shape[2]
    mask = None
    if causal and 1 < rows < length:
        from torch.nn.attention.bias import causal_lower_right  # takes seconds, since it imports PyTorch's compiler

        mask = causal_lower_right(rows, length)
    with sdpa_kernel(back_end):
        return scaled_dot_product_attention(
            query, key, value, mask, is_causal=causal and rows == length, enable_gqa=query.shape[1] != key.shape[1]
        )


def gather_and_attend(back_end: Any, tables: Any, query: Any, key_cache: Any, value_cache: Any) -> Any:
    """For sequences of one length that fill their pages."""
    tokens = (
        query.unflatten(0, (len(tables), -1)),
        *(cache[tables].flatten(1, 2) for cache in (key_cache, value_cache)),
    )
    return attend(back_end, True, *(tensor.transpose(1, 2) for tensor in tokens)).transpose(1, 2).flatten(0, 1)


def _back_end_peers(
    prefix: str, function_on: Callable[[Any], Callable[..., Any]], tensors: dict[str, Any], output: Array
) -> list[Rival]:
    arguments = [tensor for name, tensor in tensors.items() if name != "grad_output"]
    back_ends = FLOAT32_BACK_ENDS if arguments[0].dtype == torch.float32 else SIXTEEN_BIT_BACK_ENDS
    peers = {
        back_end: torch_rival(
            prefix + name, function_on(back_end), arguments, tensors.get("grad_output"), lambda: output
        )
        for name, back_end in back_ends.items()
    }
    flash = peers.get(SDPBackend.FLASH_ATTENTION)  # cuDNN has no repeatable backward pass
    return [*peers.values(), *([deterministic(flash)] if flash else [])]


def _tensors(inputs: Arrays) -> dict[str, Any]:
    return {name: to_tensor(array) for name, array in inputs.items() if hasattr(array, "dtype")}


def _plan_flashinfer(tensors: dict[str, Any], plan: PlanArguments, scale: float) -> Callable[[], Any]:
    import flashinfer  # type: ignore[import-not-found, import-untyped, unused-ignore]

    query = tensors["query"]
    rows, heads, width = query.shape

    def indices(values: Any) -> Any:
        return torch.tensor(values, dtype=torch.int32, device=query.device)

    tables, (earlier_pages, last_slots) = np.asarray(plan.tables), divmod(np.asarray(plan.lengths) - 1, plan.page_size)
    row_starts = indices(np.cumsum([0, *np.bincount(plan.sequence_ids)]))
    page_starts = indices(np.cumsum([0, *(earlier_pages + 1)]))
    pages = indices(tables[np.arange(tables.shape[1]) <= earlier_pages[:, None]])
    workspace = torch.zeros(FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8, device=query.device)
    options = {"page_size": plan.page_size, "sm_scale": scale, "q_data_type": query.dtype, "kv_data_type": query.dtype}

    if "latent_cache" in tensors:
        query_rope, latent, rope = tensors["query_rope"], tensors["latent_cache"], tensors["rope_cache"]
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace)
        sizes = heads, width, rope.shape[3]
        wrapper.plan(row_starts, page_starts, pages, indices(plan.lengths), *sizes, causal=True, **options)
        return functools.partial(wrapper.run, query, query_rope, latent.squeeze(2), rope.squeeze(2))

    caches = tensors["key_cache"], tensors["value_cache"]
    layout = page_starts, pages, indices(last_slots + 1), heads, caches[0].shape[2], width
    if rows == len(plan.lengths):
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True, backend="fa2")
        wrapper.plan(*layout, **options)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace)
        wrapper.plan(row_starts, *layout, causal=True, **options)
    return functools.partial(wrapper.run, query, caches)
