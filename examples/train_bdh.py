"""Trains a small BDH-style language model on a text's bytes, with plain PyTorch's attention and with warpmark's."""

from collections.abc import Callable
from typing import Annotated

import comparison
import torch
import typer
from comparison import VOCABULARY, Count, Run, TextFile
from torch import Tensor, nn
from torch.nn import functional

import warpmark.torch as wt

Attention = Callable[[Tensor, Tensor], Tensor]


def plain_attention(query: Tensor, value: Tensor) -> Tensor:
    return (query @ query.mT).tril(-1) @ value


def warpmark_attention(query: Tensor, value: Tensor) -> Tensor:
    return wt.recurrent_attention(query, value)[0]


class Bdh(nn.Module):
    """Each head lifts the tokens to many sparse neurons, which serve as query and key. All layers share the weights."""

    def __init__(self, attend: Attention, layers: int, heads: int, neurons: int, width: int, length: int) -> None:
        super().__init__()
        self.attend, self.layers = attend, layers
        self.embedding, self.readout = _weights(VOCABULARY, width), _weights(width, VOCABULARY)
        self.encoder, self.context_encoder = _weights(heads, width, neurons), _weights(heads, width, neurons)
        self.decoder = _weights(heads, neurons, width)
        angles = torch.arange(length)[:, None] * 65536 ** -torch.linspace(0, 1, neurons // 2)
        self.cos, self.sin = nn.Buffer(angles.cos().bfloat16()), nn.Buffer(angles.sin().bfloat16())

    def forward(self, tokens: Tensor, layer: Callable[["Bdh", Tensor], Tensor]) -> Tensor:
        """`layer` is the method below, compiled or not. Compiling the whole loop would take several times as long."""
        # A product, since PyTorch sums the gradient of a lookup in no fixed order.
        x = _normalized(functional.one_hot(tokens, VOCABULARY).float() @ self.embedding)[:, None]
        for _ in range(self.layers):
            x = layer(self, x)
        return x[:, 0] @ self.readout

    def layer(self, x: Tensor) -> Tensor:
        """`x` is [B,1,T,E], and the value of every head."""
        neurons = (x @ self.encoder).relu()
        first, second = neurons.chunk(2, -1)
        query = torch.cat([first * self.cos - second * self.sin, second * self.cos + first * self.sin], -1)
        gates = (_normalized(self.attend(query, x)) @ self.context_encoder).relu()
        return _normalized(x + _normalized(((neurons * gates) @ self.decoder).sum(1, keepdim=True)))


def _weights(*shape: int) -> nn.Parameter:
    return nn.Parameter(0.02 * torch.randn(shape))


def _normalized(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:])


def main(
    text: TextFile,
    steps: Count = 200,
    batch: Count = 32,
    length: Annotated[int, typer.Option(min=1, help="Tokens in a sequence, T.")] = 512,
    layers: Count = 4,
    heads: Count = 4,
    neurons: Annotated[int, typer.Option(min=2, max=65536, help="For each head, L. An even number.")] = 1024,
    width: Annotated[int, typer.Option(min=1, max=1024, help="Of the embedding, E.")] = 128,
    compiled: Annotated[bool, typer.Option("--compile", help="Also train both under torch.compile.")] = False,
) -> dict[str, Run]:
    """Train a BDH-style model on a text's bytes, with plain PyTorch's attention and with warpmark's."""
    if neurons % 2:
        raise typer.BadParameter(f"--neurons is {neurons}, but the rotary embedding takes them in pairs")
    tokens, device = comparison.read_tokens(text, length + 1), comparison.gpu()

    def train(name: str, attend: Attention, is_compiled: bool) -> Run:
        torch.manual_seed(0)
        model = Bdh(attend, layers, heads, neurons, width, length).to(device)
        layer = torch.compile(Bdh.layer, fullgraph=True) if is_compiled else Bdh.layer

        def loss_at(step: int) -> Tensor:
            sample = comparison.excerpts(tokens, batch, length + 1, seed=step).to(device)
            return functional.cross_entropy(model(sample[:, :-1], layer).flatten(0, 1), sample[:, 1:].flatten())

        return comparison.train(name, model, loss_at, steps)

    variants = {"PyTorch": (plain_attention, False), "warpmark": (warpmark_attention, False)}
    if compiled:
        variants |= {f"{name}, compiled": (attend, True) for name, (attend, _) in variants.items()}
    runs = {name: train(name, *variant) for name, variant in variants.items()}
    comparison.print_table(runs, comparison.losses)
    return runs


if __name__ == "__main__":
    typer.run(main)
