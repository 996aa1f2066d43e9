"""What the matmul, elementwise and transfer cases share: a function of a few arrays that other libraries have too."""

import importlib
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import cupy
import numpy as np

import warpmark as wm
from warpmark_bench.arrays import TYPES, Array, Arrays, on_device, random_array, to_float64
from warpmark_bench.errors import relative_error
from warpmark_bench.workload import Call, Rival, Workload
from warpmark_bench.workloads import back_ends

Function = Callable[..., Array]

_BACK_END_OF_KIND = {"baseline": "CuPy", "torch": "PyTorch", "compiled": "torch.compile"}
_CUPY_ACTIVATIONS: dict[str, Function] = {
    "relu": lambda x: cupy.maximum(x, 0),
    "gelu": cupy.ElementwiseKernel("T x", "T y", "y = x * normcdf(x)", "gelu"),
}


def function_named(library: str, name: str) -> Function:
    """`library` is a module's name."""
    if library == "cupy" and name in _CUPY_ACTIVATIONS:
        return _CUPY_ACTIVATIONS[name]
    module = "torch.nn.functional" if (library, name) == ("torch", "gelu") else library
    function: Function = getattr(importlib.import_module(module), name)
    return function


@dataclass(frozen=True, kw_only=True)
class ArrayFunctionCase(Workload):
    operation: str
    shapes: tuple[tuple[int, ...], ...]  # of the arguments
    laid_out: tuple[str, ...] = ("a",)  # the arguments that have the layout
    is_uniform: bool = False
    calls_per_sample: int = 0  # in the backend comparison, if the case is part of it

    @property
    def shape(self) -> str:
        return " and ".join(str(list(shape)) for shape in self.shapes) + ", uniform" * self.is_uniform

    @property
    def description(self) -> str:
        layout = f", {' and '.join(self.laid_out)} {self.layout}" * (self.layout != "contiguous")
        return f"{self.dtype} {self.operation} of {self.shape}{layout}"

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(zip("abc", self.shapes, strict=False))

    def layout_of(self, name: str) -> str:
        return self.layout if name in self.laid_out else "contiguous"

    @abstractmethod
    def function(self, library: str) -> Function:
        """In "warpmark", "cupy", "torch" or "numpy"."""

    def arguments(self, library: str, inputs: Arrays) -> list[Array]:
        arrays = [inputs[name] for name in "abc"[: len(self.shapes)]]
        if library == "torch":
            from warpmark_bench.torch_peer import to_tensor

            return [to_tensor(array) for array in arrays]
        return [array.get() if library == "numpy" else array for array in arrays]

    def is_implemented(self) -> bool:
        return hasattr(wm, self.operation)

    def inputs(self) -> Arrays:
        random, shapes = cupy.random.RandomState(0), self.input_shapes
        draw = random.random_sample if self.is_uniform else random.standard_normal
        arrays = (
            random_array(draw, shape, TYPES[self.dtype], self.layout_of(name), -1) for name, shape in shapes.items()
        )
        return dict(zip(shapes, arrays, strict=True))

    def calls(self, inputs: Arrays) -> Mapping[str, Callable[[], Arrays]]:
        call = self.call("warpmark", inputs)
        return {"forward": lambda: {"result": call()}}

    def torch_calls(self, inputs: Arrays) -> Mapping[str, Callable[[], Arrays]]:
        call = partial(self.function("warpmark"), *self.arguments("torch", inputs))
        return {"forward": lambda: {"result": call()}}

    def call(self, library: str, inputs: Arrays) -> Call:
        return partial(self.function(library), *self.arguments(library, inputs))

    def reference(self, inputs: Arrays) -> Arrays:
        return {"result": self.function("cupy")(*map(to_float64, self.arguments("cupy", inputs)))}

    def nbytes(self, *shapes: tuple[int, ...]) -> int:
        item_bytes: int = np.dtype(TYPES[self.dtype]).itemsize
        return item_bytes * sum(prod(shape) for shape in shapes)

    def rivals(self, inputs: Arrays, reference: Arrays, kinds: Collection[str]) -> AbstractContextManager[list[Rival]]:
        names = [name for kind, name in _BACK_END_OF_KIND.items() if kind in kinds and self.suits(name)]
        return self.back_ends(inputs, reference, names)

    def suits(self, back_end: str) -> bool:
        """CuPy widens 16-bit types, and one plain operation leaves nothing to compile."""
        return back_end == "PyTorch" or (back_end == "CuPy" and self.dtype == "float32")

    @contextmanager
    def back_ends(self, inputs: Arrays, reference: Arrays, names: Collection[str]) -> Iterator[list[Rival]]:
        with ExitStack() as stack:
            if {"PyTorch", "torch.compile"} & set(names):
                from warpmark_bench.torch_peer import running_peers  # imports PyTorch

                stack.enter_context(running_peers())
            yield [self._rival(name, inputs, reference) for name in names]

    def seed_figures(self, warmup: int, repetitions: int) -> dict[str, Any] | None:
        return back_ends.figures(self, warmup, repetitions) if self.calls_per_sample else None

    def _rival(self, name: str, inputs: Arrays, reference: Arrays) -> Rival:
        capture: Callable[[Call], Call]
        if name in ("CuPy", "NumPy"):
            # CuPy refuses to capture cuBLAS. The flush before each sample hides its few launches anyway.
            call, capture = self.call(name.lower(), inputs), lambda call: call
        else:
            from warpmark_bench import torch_peer

            function = self.function("torch") if name == "PyTorch" else torch_peer.compiled(self.function("torch"))
            call, capture = partial(function, *self.arguments("torch", inputs)), torch_peer.capture
        return Rival(
            name,
            calls={"forward": call},
            error=lambda: relative_error(on_device(call()), reference["result"]),
            capture=capture if self.has_device_time else None,
            is_baseline=name == "CuPy",
        )
