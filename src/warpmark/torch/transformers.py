"""An attention back end for Hugging Face Transformers.

A model builds its mask once, and hands it to every layer. Ours is a `key_range` in four dimensions, the only form that
Transformers passes on untouched. Its shape says what the host must know: [B, 1 + causal, 1 + the cache's unused slots,
2], where the last is 0 if every key counts.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function, sdpa_mask

from warpmark.torch.softmax import attention

NAME = "warpmark"
# What models pass down to their attention without its having any bearing on it. Anything else that is set is refused.
_BYSTANDERS = frozenset(
    {
        *("position_ids", "cache_position", "token_type_ids", "encoder_hidden_states", "seq_idx"),
        *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep"),
        *("use_cache", "return_dict", "output_hidden_states", "output_router_logits", "deterministic"),
    }
)
# Without quotes, which the compiler would paste unescaped into a kernel's assertion.
_OTHER_BACK_END = "set attn_implementation to sdpa or eager"
_UNFIT_MASK = (
    "warpmark takes causal or full attention over one unbroken range of keys in each sequence, and this mask is"
    " something else: padding between tokens (generate with left padding), packed sequences, a window shorter than"
    f" the sequence, or another pattern. For those, {_OTHER_BACK_END}"
)


def register() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, build_mask)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [B,H,T,D] and returns [B,T,H,Dv], with no attention weights."""
    if dropout:
        raise ValueError(
            f"attention dropout is {dropout}, and warpmark has none; set it to 0 in the model's configuration"
            f" (attn_pdrop, attention_dropout or the like), or {_OTHER_BACK_END}"
        )
    for name, option in options.items():
        if option is not None and option is not False and name not in _BYSTANDERS:
            raise ValueError(f"the model's attention was given {name}, which warpmark cannot honour; {_OTHER_BACK_END}")

    rows, keys, key_range = query.shape[2], key.shape[2], None
    if attention_mask is None:
        causal = rows > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal)
        if (causal and keys != rows) or (sliding_window is not None and keys > sliding_window):
            raise ValueError(f"the model gave no mask to say which of {keys} keys a row sees; {_OTHER_BACK_END}")
    elif attention_mask.dtype == torch.int32 and attention_mask.dim() == 4 and attention_mask.shape[3] in (0, 2):
        causal, unused = attention_mask.shape[1] > 1, attention_mask.shape[2] - 1
        if unused:
            key, value = key[:, :, :-unused], value[:, :, :-unused]
        if attention_mask.shape[3]:
            key_range = attention_mask[:, 0, 0]
    else:
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}, and was made by the caller or the model;"
            f" expected a [batch, tokens] padding mask. Otherwise {_OTHER_BACK_END}"
        )
    output, _ = attention(query, key, value, causal=causal, scale=scaling, key_range=key_range)
    return output.transpose(1, 2).contiguous(), None


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = causal_mask_function,
    attention_mask: Tensor | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Tensor:
    """The mask that `attend` takes, after checking that it says the same as the model's own."""

    def models_mask(rows: int) -> Tensor:
        """[B,rows,S], for the last rows."""
        return sdpa_mask(
            *(batch_size, rows, kv_length, q_offset + (q_length - rows), kv_offset, mask_function, attention_mask),
            allow_is_causal_skip=False,
            use_vmap=use_vmap,
            device=device,
        )[:, 0]

    # Only the builders of bidirectional masks give this hint. Were the guess wrong, the comparison below would fail.
    is_full = mask_function is bidirectional_mask_function or "allow_is_bidirectional_skip" in hints
    causal = q_length > 1 and not is_full
    unused = max(kv_offset + kv_length - int(q_offset) - q_length, 0) if causal else 0
    # With one of the two plain functions, the last row tells all, unless the rows run past the keys.
    ends_with_keys = not isinstance(q_offset, Tensor) and q_offset + q_length + unused == kv_offset + kv_length
    is_plain = mask_function is bidirectional_mask_function or (
        mask_function is causal_mask_function and ends_with_keys
    )

    if is_plain and attention_mask is None:
        key_range = torch.empty(batch_size, 0, dtype=torch.int32, device=device)
    else:
        key_range = _key_range(models_mask(1 if is_plain else q_length), causal, unused)
    return key_range[:, None, None].expand(-1, 2 if causal else 1, 1 + unused, -1)


def _key_range(mask: Tensor, causal: bool, unused: int) -> Tensor:
    """The ranges with which the kernels see just what `mask` [B,rows,S] allows."""
    (_, rows, keys), is_seen = mask.shape, mask.any(1)
    start = is_seen.int().argmax(1, keepdim=True)
    end = start + is_seen.sum(1, keepdim=True)
    key = torch.arange(keys, device=mask.device)
    ours = ((start <= key) & (key < end))[:, None]
    if causal:
        ours = ours & (key <= torch.arange(keys - unused - rows, keys - unused, device=mask.device)[:, None])
    fits = (ours == mask).all()
    if torch.compiler.is_compiling() or (fits.is_cuda and torch.cuda.is_current_stream_capturing()):
        torch._assert_async(fits, _UNFIT_MASK)  # a graph cannot ask the host
    elif not fits:
        raise ValueError(_UNFIT_MASK)
    return torch.cat([start, end], 1).int()
