"""Turns a differentiable PyTorch function into a rival. Import this only where PyTorch is installed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import cupy
import torch

import warpmark as wm
from warpmark_bench.arrays import Array, Arrays
from warpmark_bench.errors import relative_error
from warpmark_bench.workload import Call, Rival


@contextmanager
def running_peers() -> Iterator[None]:
    """Makes PyTorch work on CuPy's current stream, where the timers record their events, and then frees its cache."""
    with torch.cuda.stream(torch.cuda.ExternalStream(cupy.cuda.get_current_stream().ptr)):
        yield
    torch.cuda.empty_cache()


def to_tensor(array: Array) -> Any:
    """A copy in PyTorch's own memory, with the same strides."""
    source = torch.from_dlpack(array.astype(cupy.float32, copy=False))
    strides = [stride // array.itemsize for stride in array.strides]
    return source.new_empty_strided(array.shape, strides, dtype=getattr(torch, array.dtype.name)).copy_(source)


def autograd_calls(
    function: Callable[..., Arrays], arrays: Arrays, incoming: Array | None
) -> dict[str, Callable[[], Arrays]]:
    """warpmark's own passes, with every result named. `incoming` is the gradient of `function`'s first result."""
    leaves = [to_tensor(array).requires_grad_() for array in arrays.values()]
    names, grad_output = [f"grad_{name}" for name in arrays], None if incoming is None else to_tensor(incoming)

    def forward() -> Arrays:
        with torch.no_grad():
            return function(*leaves)

    def forward_backward() -> Arrays:
        results = function(*leaves)
        grads = torch.autograd.grad(next(iter(results.values())), leaves, grad_output)
        return results | dict(zip(names, grads, strict=True))

    return {"forward": forward} | ({} if incoming is None else {"forward_backward": forward_backward})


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


class TorchReplay:
    """`timing.Replay` for a call of warpmark on tensors. Its `result` is NaN until the first replay."""

    def __init__(self, call: Callable[[], Arrays]) -> None:
        result: Arrays = {}
        with wm.GraphMemory() as self._memory:
            self._replay = capture(lambda: result.update({name: tensor.detach() for name, tensor in call().items()}))
        self.result = {name: tensor.fill_(torch.nan) for name, tensor in result.items()}

    def __call__(self) -> None:
        self._replay()
