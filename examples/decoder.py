"""A small byte-level transformer, which leaves its attention to the caller."""

from collections.abc import Callable

import torch
from comparison import VOCABULARY
from torch import Tensor, nn
from torch.nn import functional

# Takes a layer's number, its queries [...,H,D] and its new keys and values [...,KH,D]. Returns [...,H,D].
Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]

HEADS, KEY_HEADS, HEAD_SIZE, PAGE_SIZE = 8, 2, 64, 16
WIDTH = HEADS * HEAD_SIZE


class Decoder(nn.Module):
    """Its weights are random, and the same in every instance."""

    def __init__(self, layers: int, max_length: int) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(max_length, WIDTH)
        self.layers = nn.ModuleList(_Layer() for _ in range(layers))
        self.readout = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attention) -> Tensor:
        x = self.tokens(tokens) + self.positions(positions)
        for number, layer in enumerate(self.layers):
            heads = layer.project(x).unflatten(-1, (-1, HEAD_SIZE)).split([HEADS, KEY_HEADS, KEY_HEADS], -2)
            x = x + layer.merge(attend(number, *heads).flatten(-2))
            x = x + layer.mix(x)
        return self.readout(x)


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * HEAD_SIZE))
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mix = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )


def plain_attention(_layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Causal attention within whole sequences, [B,T,H,D]."""
    by_head = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)
