"""The kernels as differentiable PyTorch operators, which `torch.compile` can trace."""

from warpmark.torch.cache import append_to_cache
from warpmark.torch.product import matmul
from warpmark.torch.recurrent import recurrent_attention
from warpmark.torch.softmax import attention, paged_attention, paged_mla

__all__ = [
    "append_to_cache",
    "attention",
    "matmul",
    "paged_attention",
    "paged_mla",
    "recurrent_attention",
    "register_with_transformers",
]


def register_with_transformers() -> None:
    """Makes `attn_implementation="warpmark"` available to the models of Hugging Face Transformers."""
    from warpmark.torch.transformers import register  # Transformers is optional, and slow to import

    register()
