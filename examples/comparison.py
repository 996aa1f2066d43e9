"""What the examples share: reading a text, timing steps under a progress bar, and the table of results."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import Annotated, NamedTuple

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table

import warpmark as wm

TextFile = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="Any text. Its bytes are the tokens.")]
Count = Annotated[int, typer.Option(min=1)]
VOCABULARY = 256


class Run(NamedTuple):
    results: torch.Tensor  # of each step, on the host
    step_seconds: float  # the median
    peak_bytes: int


def gpu() -> torch.device:
    try:
        wm.require_device()
    except wm.NoDeviceError as error:
        raise SystemExit(str(error)) from None
    if not torch.cuda.is_available():
        raise SystemExit(f"PyTorch {torch.__version__} cannot use the GPU; install a build with CUDA")
    return torch.device("cuda")


def read_tokens(path: Path, at_least: int) -> torch.Tensor:
    text = bytearray(path.read_bytes())
    if len(text) < at_least:
        raise typer.BadParameter(f"{path} has {len(text):,} bytes, and these sizes need at least {at_least:,}")
    return torch.frombuffer(text, dtype=torch.uint8)


def excerpts(tokens: torch.Tensor, count: int, length: int, seed: int) -> torch.Tensor:
    starts = torch.randint(len(tokens) - length + 1, (count, 1), generator=torch.Generator().manual_seed(seed))
    return tokens[starts + torch.arange(length)].long()


def run(name: str, step: Callable[[int], torch.Tensor], steps: int) -> Run:
    """Times each step until its result is on the host."""
    results, seconds = [], []
    torch.cuda.reset_peak_memory_stats()
    for index in track(range(steps), name, console=Console(stderr=True)):
        start = time.perf_counter()
        results.append(step(index).detach().to("cpu", copy=True))
        seconds.append(time.perf_counter() - start)
    return Run(torch.stack(results), median(seconds), torch.cuda.max_memory_allocated())


def train(name: str, model: torch.nn.Module, loss_at: Callable[[int], torch.Tensor], steps: int) -> Run:
    """AdamW, with the forward pass in bfloat16."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    device = next(model.parameters()).device

    def step(index: int) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            loss = loss_at(index)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return run(name, step, steps)


def print_table(runs: Mapping[str, Run], details: Callable[[Run], Mapping[str, str]]) -> None:
    """A column for each run. Speed is relative to the first."""
    first = next(iter(runs.values()))
    columns = [
        {
            "median step": f"{1e3 * run.step_seconds:.2f} ms",
            "speed": f"{first.step_seconds / run.step_seconds:.2f}×",
            "peak memory": f"{run.peak_bytes / 2**30:.2f} GiB",
            **details(run),
        }
        for run in runs.values()
    ]
    table = Table("", *runs)
    for row in columns[0]:
        table.add_row(row, *(column[row] for column in columns))
    Console().print(table)


def losses(run: Run) -> dict[str, str]:
    steps = torch.linspace(0, len(run.results) - 1, 5).round().long().tolist()
    return {f"loss at step {step + 1}": f"{run.results[step]:.4f}" for step in steps}
