"""Decodes after prompts of many lengths, from a paged cache and from plain PyTorch's padded one."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import comparison
import numpy as np
import torch
import typer
from comparison import VOCABULARY, Count, Run
from decoder import HEAD_SIZE, KEY_HEADS, PAGE_SIZE, Decoder, plain_attention
from torch import Tensor
from torch.nn import functional

import warpmark as wm
import warpmark.torch as wt

DTYPE = torch.float16


class PagedCache:
    """Each sequence has just the pages that it will fill. `final_lengths` say how many tokens that is."""

    def __init__(self, layers: int, final_lengths: np.ndarray, device: torch.device) -> None:
        pages, batch = -(-final_lengths // PAGE_SIZE), len(final_lengths)
        tables = (pages.cumsum() - pages)[:, None] + np.arange(pages.max())
        self.new_plan = partial(wm.PagePlan, PAGE_SIZE, pages.sum(), tables)
        self.buffer = wm.PlanBuffer(PAGE_SIZE, pages.sum(), batch, batch, final_lengths.max())
        self.caches = torch.empty(layers, 2, pages.sum(), PAGE_SIZE, KEY_HEADS, HEAD_SIZE, dtype=DTYPE, device=device)

    def prefill(self, model: Decoder, prompts: list[Tensor]) -> None:
        """All the prompts at once, with no padding."""
        lengths = [len(prompt) for prompt in prompts]
        positions = torch.cat([torch.arange(length) for length in lengths])
        plan = self.new_plan(lengths, np.repeat(np.arange(len(lengths)), lengths), positions.numpy())
        model(torch.cat(prompts), positions.to(self.caches.device), partial(self.attend, plan=plan))

    def start_step(self, positions: np.ndarray) -> None:
        """The buffer stays where it is, so one captured graph serves every step."""
        self.buffer.load(self.new_plan(positions + 1, np.arange(len(positions)), positions))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, plan: wm.PagePlan | None = None) -> Tensor:
        keys, values = self.caches[layer]
        keys = wt.append_to_cache(keys, key, plan or self.buffer)
        values = wt.append_to_cache(values, value, plan or self.buffer)
        return wt.paged_attention(query, keys, values, plan or self.buffer)[0]


class PaddedCache:
    """Every sequence has room for the longest, and a mask hides the rest."""

    def __init__(self, layers: int, final_lengths: np.ndarray, device: torch.device) -> None:
        batch, length = len(final_lengths), PAGE_SIZE * -(-final_lengths.max() // PAGE_SIZE)
        self.caches = torch.zeros(layers, 2, batch, KEY_HEADS, length, HEAD_SIZE, dtype=DTYPE, device=device)
        self.sequences, self.slots = torch.arange(batch, device=device), torch.arange(length, device=device)
        self.positions = torch.zeros_like(self.sequences)
        self.mask = self.caches.new_full((batch, 1, 1, length), -torch.inf)

    def prefill(self, model: Decoder, prompts: list[Tensor]) -> None:
        def attend(sequence: int, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            self.caches[layer, :, sequence, :, : key.shape[1]] = torch.cat([key, value]).transpose(1, 2)
            return plain_attention(layer, query, key, value)

        for sequence, prompt in enumerate(prompts):
            model(prompt[None], self.slots[: len(prompt)], partial(attend, sequence))

    def start_step(self, positions: np.ndarray) -> None:
        self.positions.copy_(torch.from_numpy(positions), non_blocking=True)
        self.mask.masked_fill_(self.slots <= self.positions[:, None, None, None], 0)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self.caches[layer]
        keys[self.sequences, :, self.positions], values[self.sequences, :, self.positions] = key, value
        # The heads of a group count as rows, so that they read their keys together.
        groups = query.unflatten(1, (KEY_HEADS, -1))
        return functional.scaled_dot_product_attention(groups, keys, values, self.mask).flatten(1, 2)


def captured(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A CUDA graph of a call that can be repeated without harm."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return lambda: graph.replay() or result


@torch.no_grad()
def main(
    steps: Annotated[int, typer.Option(min=1, help="New tokens for each sequence.")] = 200,
    batch: Count = 64,
    longest: Annotated[int, typer.Option(min=1, help="The prompts have random lengths up to this.")] = 8192,
    layers: Count = 12,
    graph: Annotated[bool, typer.Option(help="Replay each step as a CUDA graph.")] = True,
) -> dict[str, Run]:
    """Decode greedily with a small transformer of random weights, from a paged cache and from a padded one."""
    device, lengths = comparison.gpu(), np.random.default_rng(0).integers(1, longest + 1, batch)
    model = Decoder(layers, longest + steps).to(device, DTYPE)
    for layer in model.layers:
        layer.project[1].weight *= 2  # or attention would be a near-even mean, on which no token depends
    prompts = [torch.randint(VOCABULARY, (length,), device=device) for length in lengths]
    first_tokens = torch.randint(VOCABULARY, (batch,), device=device)

    def decode(name: str, cache: PagedCache | PaddedCache, given: Tensor | None = None) -> Run:
        """It goes on from its own tokens, or from those given, so that one near tie does not part two runs for good."""
        cache.prefill(model, prompts)
        cache.start_step(lengths)
        tokens, positions = first_tokens.clone(), torch.tensor(lengths, device=device)

        def choose() -> Tensor:
            return model(tokens, positions, cache.attend).argmax(-1)

        replay = captured(choose) if graph else choose

        def step(index: int) -> Tensor:
            chosen = replay()
            tokens.copy_(chosen if given is None else given[index])
            positions.add_(1)
            if index + 1 < steps:
                cache.start_step(lengths + index + 1)  # the host's part of it runs while the GPU is still busy
            return chosen

        return comparison.run(name, step, steps)

    ours = decode("warpmark", PagedCache(layers, lengths + steps, device))
    plain = decode("PyTorch", PaddedCache(layers, lengths + steps, device), ours.results.to(device))
    runs = {"PyTorch": plain, "warpmark": ours}
    comparison.print_table(
        runs,
        lambda run: {
            "tokens a second": f"{batch / run.step_seconds:,.0f}",
            "same token as PyTorch": f"{(run.results == plain.results).float().mean():.1%}",
        },
    )
    return runs


if __name__ == "__main__":
    typer.run(main)
