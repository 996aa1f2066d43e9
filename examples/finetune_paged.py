"""Trains on continuations of one long prefix, which a paged cache holds once and plain PyTorch repeats for each."""

from collections.abc import Callable
from typing import Annotated

import comparison
import numpy as np
import torch
import typer
from comparison import Count, Run, TextFile
from decoder import PAGE_SIZE, Decoder, plain_attention
from torch import Tensor
from torch.nn import functional

import warpmark as wm
import warpmark.torch as wt


class SharedPrefix:
    """Attention over rows that are the prefix, once, and then each continuation."""

    def __init__(self, prefix: int, batch: int, length: int, device: torch.device) -> None:
        shared_pages, own_pages = prefix // PAGE_SIZE, -(-length // PAGE_SIZE)
        self.prefix, self.page_count = prefix, shared_pages + batch * own_pages
        shared, own = np.split(np.arange(self.page_count), [shared_pages])
        tables = np.hstack([np.tile(shared, (batch, 1)), own.reshape(batch, own_pages)])
        sequence_ids = np.concatenate([np.zeros(prefix, int), np.repeat(np.arange(batch), length)])
        positions = np.concatenate([np.arange(prefix), np.tile(prefix + np.arange(length), batch)])

        def plan(sequences: int, rows: slice) -> wm.PagePlan:
            lengths = [prefix + length] * sequences
            return wm.PagePlan(
                PAGE_SIZE, self.page_count, tables[:sequences], lengths, sequence_ids[rows], positions[rows]
            )

        # No row may be appended to a page that several sequences use, so the prefix goes in while it has one user.
        self.prefix_plan, self.continuation_plan = plan(1, slice(prefix)), plan(batch, slice(prefix, None))
        self.plan, self.positions = plan(batch, slice(None)), torch.tensor(positions, device=device)

    def attend(self, _layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return wt.paged_attention(query, self.cached(key), self.cached(value), self.plan)[0]

    def cached(self, rows: Tensor) -> Tensor:
        """Gradients pass through the cache to the rows. The prefix's are the sum over all continuations."""
        cache = rows.new_empty(self.page_count, PAGE_SIZE, *rows.shape[1:])
        cache = wt.append_to_cache(cache, rows[: self.prefix], self.prefix_plan)
        return wt.append_to_cache(cache, rows[self.prefix :], self.continuation_plan)


def main(
    text: TextFile,
    steps: Count = 100,
    batch: Annotated[int, typer.Option(min=1, help="Continuations in a step.")] = 32,
    prefix: Annotated[int, typer.Option(min=0, help=f"The text's first bytes. A multiple of {PAGE_SIZE}.")] = 2048,
    length: Annotated[int, typer.Option(min=1, help="Of each continuation, an excerpt of the text.")] = 128,
    layers: Count = 4,
) -> dict[str, Run]:
    """Train every weight of a small transformer on continuations of a shared prefix, with and without a paged cache."""
    if prefix % PAGE_SIZE:
        raise typer.BadParameter(f"--prefix is {prefix}, but only whole pages of {PAGE_SIZE} tokens can be shared")
    tokens, device = comparison.read_tokens(text, max(prefix, length + 1)), comparison.gpu()
    start, paged = tokens[:prefix].long().to(device), SharedPrefix(prefix, batch, length, device)

    def plain_logits(model: Decoder, continuations: Tensor) -> Tensor:
        sequences = torch.cat([start.expand(batch, -1), continuations], 1)
        return model(sequences, paged.positions[: prefix + length], plain_attention)[:, prefix:].flatten(0, 1)

    def paged_logits(model: Decoder, continuations: Tensor) -> Tensor:
        return model(torch.cat([start, continuations.flatten()]), paged.positions, paged.attend)[prefix:]

    def train(name: str, logits: Callable[[Decoder, Tensor], Tensor]) -> Run:
        model = Decoder(layers, prefix + length).to(device)

        def loss_at(step: int) -> Tensor:
            sample = comparison.excerpts(tokens, batch, length + 1, seed=step).to(device)
            return functional.cross_entropy(logits(model, sample[:, :-1]), sample[:, 1:].flatten())

        return comparison.train(name, model, loss_at, steps)

    runs = {name: train(name, logits) for name, logits in (("PyTorch", plain_logits), ("warpmark", paged_logits))}
    comparison.print_table(runs, comparison.losses)
    return runs


if __name__ == "__main__":
    typer.run(main)
