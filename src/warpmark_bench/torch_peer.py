"""Turns a differentiable PyTorch function into a rival. Import this only where PyTorch is installed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import cupy
import torch

from warpmark_bench.arrays import Array
from warpmark_bench.errors import relative_error
from warpmark_bench.workload import Call, Rival


@contextmanager
def running_peers() -> Iterator[None]:
    """Makes PyTorch work on CuPy's current stream, where the timers record their events, and then frees its cache."""
    with torch.cuda.stream(torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr)):
        yield
    torch.cuda.empty_cache()


def to_tensor(array: Array) -> Any:
    """A copy in PyTorch's own memory."""
    return torch.from_dlpack(array.astype(cupy.float32, copy=False)).to(getattr(torch, array.dtype.name), copy=True)


def torch_rival(
    name: str,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    grad_output: Any,
    expected: Callable[[], Array],
) -> Rival:
    """The backward pass, given a `grad_output`, finds the gradient of every argument that is not None."""
    arguments = [None if tensor is None else tensor.detach().requires_grad_() for tensor in arguments]
    leaves = [tensor for tensor in arguments if tensor is not None]

    def forward() -> Any:
        with torch.no_grad():
            return function(*arguments)

    def forward_backward() -> Any:
        return torch.autograd.grad(function(*arguments), leaves, grad_output)

    return Rival(
        name,
        calls={"forward": forward} | ({} if grad_output is None else {"forward_backward": forward_backward}),
        error=lambda: relative_error(cupy.from_dlpack(forward().float()), expected()),
        capture=capture,
    )


def deterministic(rival: Rival) -> Rival:
    """Its `forward_backward` alone, with PyTorch asked for repeatable bits."""

    def forward_backward() -> object:
        # Filling new tensors is a debugging aid that comes with the mode, and would be charged to the peer.
        settings: Any = torch.utils.deterministic
        before = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
        torch.set_deterministic_debug_mode("error")  # use_deterministic_algorithms would import the compiler too
        settings.fill_uninitialized_memory = False
        try:
            return rival.calls["forward_backward"]()
        finally:
            torch.set_deterministic_debug_mode(before[0])
            settings.fill_uninitialized_memory = before[1]

    calls = {"forward_backward": forward_backward} if "forward_backward" in rival.calls else {}
    return replace(rival, name=f"{rival.name} deterministic", calls=calls)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # or later cases would run into the limit on recompiles
    result: Callable[..., Any] = torch.compile(function, dynamic=False)
    return result


def with_tf32(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            return function(*arguments)
        finally:
            torch.set_float32_matmul_precision(before)

    return call


def capture(call: Call) -> Call:
    call()  # a compiled or autotuned function settles only on its second call
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        call()
    replay: Call = graph.replay
    return replay
