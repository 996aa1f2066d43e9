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
from warpmark_bench.workloads.uneven_peers import PackedBatch, PaddedBatch, additive_mask

SIXTEEN_BIT_BACK_ENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
EFFICIENT_BACK_END = {"PyTorch efficient": SDPBackend.EFFICIENT_ATTENTION}
MASKING_BACK_ENDS = ("cuDNN", *EFFICIENT_BACK_END)
FLASHINFER_WORKSPACE_BYTES = 512 << 20
FLASHINFER_WIDTHS, FLASHINFER_LATENT_WIDTHS = (64, 128, 256), (512,)


@contextmanager
def dense_peers(inputs: Arrays, output: Array, kinds: Collection[str]) -> Iterator[list[Rival]]:
    """`output` is the float64 reference."""
    with running_peers():
        tensors = _tensors(inputs)
        back_ends = _back_ends(tensors) if "torch" in kinds else {}
        back_ends = back_ends | (EFFICIENT_BACK_END if "fallback" in kinds else {})
        if "key_range" in tensors:
            function = functools.partial(attend_masked, _padding_mask(tensors, inputs["causal"]))
            back_ends = {name: back_end for name, back_end in back_ends.items() if name in MASKING_BACK_ENDS}
            yield _back_end_peers("", back_ends, function, (), tensors, output)
        else:
            yield _back_end_peers("", back_ends, attend, (inputs["causal"],), tensors, output)


@contextmanager
def paged_peers(inputs: Arrays, output: Array, kinds: Collection[str]) -> Iterator[list[Rival]]:
    """Every sequence's rows are its last ones."""
    with running_peers():
        tensors, plan, peers = _tensors(inputs), inputs["plan"], []
        is_even = len(set(plan.lengths)) == len(set(np.bincount(plan.sequence_ids))) == 1
        if "torch" in kinds and "key_cache" in tensors and is_even:
            tables = torch.tensor(plan.tables, dtype=torch.int64, device=tensors["query"].device)
            length = int(plan.lengths[0])
            function = (
                functools.partial(gather_and_attend, length=length) if length % plan.page_size else gather_and_attend
            )
            peers += _back_end_peers("gather + ", _back_ends(tensors), function, (tables,), tensors, output)
        if "fallback" in kinds:
            peers += _uneven_peers(tensors, plan, inputs["scale"], output)
        if "flashinfer" in kinds and _suits_flashinfer(tensors):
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
    return attend_masked(mask, back_end, query, key, value, is_causal=causal and rows == length)


def attend_masked(mask: Any, back_end: Any, query: Any, key: Any, value: Any, is_causal: bool = False) -> Any:
    group = query.shape[1] // key.shape[1]
    if group > 1 and back_end == SDPBackend.EFFICIENT_ATTENTION:  # it has no grouped heads
        key, value, group = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), 1
    with sdpa_kernel(back_end):
        return scaled_dot_product_attention(query, key, value, mask, is_causal=is_causal, enable_gqa=group > 1)


def gather_and_attend(
    back_end: Any, tables: Any, query: Any, key_cache: Any, value_cache: Any, length: int | None = None
) -> Any:
    """For sequences of one length, which must be given unless they fill their pages."""
    tokens = [cache[tables].flatten(1, 2) for cache in (key_cache, value_cache)]
    tokens = [query.unflatten(0, (len(tables), -1)), *([own[:, :length] for own in tokens] if length else tokens)]
    return attend(back_end, True, *(tensor.transpose(1, 2) for tensor in tokens)).transpose(1, 2).flatten(0, 1)


def _padding_mask(tensors: dict[str, Any], causal: bool) -> Any:
    """Made beforehand, as a model makes one for all its layers."""
    query, length = tensors["query"], tensors["key"].shape[2]
    keys, (start, end) = torch.arange(length, device=query.device), tensors["key_range"].T[:, :, None, None, None]
    is_seen = (start <= keys) & (keys < end)
    return additive_mask(is_seen & (keys <= keys[-query.shape[2] :, None]) if causal else is_seen, query.dtype)


def _uneven_peers(tensors: dict[str, Any], plan: PlanArguments, scale: float, output: Array) -> list[Rival]:
    arguments, peers = _arguments(tensors), []
    if PaddedBatch.fits(plan, arguments):
        back_ends = {
            name: one for name, one in (_back_ends(tensors) | EFFICIENT_BACK_END).items() if name in MASKING_BACK_ENDS
        }
        peers += _back_end_peers("pad + ", back_ends, PaddedBatch(plan, scale, arguments).attend, (), tensors, output)
    if PackedBatch.suits(arguments):
        function = PackedBatch(plan, scale, arguments[0].device).attend
        packed = torch_rival("pack + FlashAttention-2", function, arguments, tensors.get("grad_output"), lambda: output)
        peers += [packed, deterministic(packed)]
    return peers


def _back_ends(tensors: dict[str, Any]) -> dict[str, Any]:
    return EFFICIENT_BACK_END if tensors["query"].dtype == torch.float32 else SIXTEEN_BIT_BACK_ENDS


def _back_end_peers(
    prefix: str,
    back_ends: dict[str, Any],
    function: Callable[..., Any],
    options: tuple[Any, ...],
    tensors: dict[str, Any],
    output: Array,
) -> list[Rival]:
    """`function` takes a back end, the options and the tensors."""
    arguments, grad_output = _arguments(tensors), tensors.get("grad_output")
    peers = {
        back_end: torch_rival(
            prefix + name, functools.partial(function, back_end, *options), arguments, grad_output, lambda: output
        )
        for name, back_end in back_ends.items()
    }
    flash = peers.get(SDPBackend.FLASH_ATTENTION)  # cuDNN has no repeatable backward pass
    return [*peers.values(), *([deterministic(flash)] if flash else [])]


def _arguments(tensors: dict[str, Any]) -> list[Any]:
    return [tensor for name, tensor in tensors.items() if name not in ("grad_output", "key_range")]


def _tensors(inputs: Arrays) -> dict[str, Any]:
    return {name: to_tensor(array) for name, array in inputs.items() if hasattr(array, "dtype")}


def _suits_flashinfer(tensors: dict[str, Any]) -> bool:
    """It would take minutes to fail to compile for the others."""
    widths = FLASHINFER_LATENT_WIDTHS if "latent_cache" in tensors else FLASHINFER_WIDTHS
    return tensors["query"].dtype != torch.float32 and tensors["query"].shape[2] in widths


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
