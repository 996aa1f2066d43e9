"""What a benchmark case declares. The command line, the asv suite and the tests all read this one declaration."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

from warpmark_bench.arrays import Arrays
from warpmark_bench.errors import ERROR_BOUNDS, Errors, allowed_error, describe_excess, relative_error

Call = Callable[[], object]


@dataclass(frozen=True)
class Cost:
    """The least that a pass must do, which sets its roofline."""

    bytes_moved: int
    tensor_flops: int  # as 16-bit tensor-core work


def tensor_products(dtype: str) -> int:
    """The fewest 16-bit products that give one product of this type's accuracy."""
    return 3 if dtype == "float32" else 1


@dataclass(frozen=True)
class Rival:
    """Another implementation of a workload: its baseline, or a peer."""

    name: str
    calls: Mapping[str, Call]  # by pass; it is no rival in the others
    error: Callable[[], float]  # of its main output, against float64
    capture: Callable[[Call], Call] | None = None  # makes a graph replay of a call; without it, no device time
    is_baseline: bool = False


@dataclass(frozen=True)
class Workload(ABC):
    """One case of a kernel family. Creating it needs no GPU; its methods work on CuPy's current stream."""

    family: str
    name: str
    dtype: str
    in_compact_profile: bool
    layout: str = field(default="contiguous", kw_only=True)  # of the inputs: see `random_array`

    has_device_time: ClassVar[bool] = True  # False for work of the host, which no graph can hold
    allocates_from_cupy: ClassVar[bool] = True  # scratch memory is seen nowhere else
    is_tuned: ClassVar[bool] = False  # whether its first call times kernels, and so needs the GPU to itself

    @property
    @abstractmethod
    def shape(self) -> str:
        """The sizes, for people."""

    @property
    def description(self) -> str:
        return f"{self.dtype} {self.shape}" + f", {self.layout}" * (self.layout != "contiguous")

    @abstractmethod
    def is_implemented(self) -> bool:
        """False if the library under test is too old to have the operation."""

    @abstractmethod
    def inputs(self) -> Arrays:
        """The same values on every call. Changing them breaks the history."""

    @abstractmethod
    def calls(self, inputs: Arrays) -> Mapping[str, Callable[[], Arrays]]:
        """For each pass, the public call, which returns contiguous results named as in `reference`."""

    @abstractmethod
    def reference(self, inputs: Arrays) -> Arrays:
        """Every result in float64. "NAME_magnitude", if present, is the denominator of NAME's relative error."""

    @abstractmethod
    def cost(self, pass_name: str) -> Cost: ...

    def torch_calls(self, inputs: Arrays) -> Mapping[str, Callable[[], Arrays]]:
        """The passes as a PyTorch user calls them, on tensors. Only where PyTorch is installed."""
        return {}

    def compile_candidates(self, inputs: Arrays) -> None:
        """For a tuned case: compiles the kernels that its first call chooses from, and times nothing."""
        raise NotImplementedError

    def untimed_results(self, inputs: Arrays) -> Arrays:
        """Outputs that no pass returns, but whose errors are tracked."""
        return {}

    def differing_bits(self, inputs: Arrays) -> int | None:
        """Between the results of two ways that must agree bit for bit, if the case has such."""
        return None

    def plain_results(self, inputs: Arrays) -> Arrays:
        """Results of the plain formula in the input type, where its error may be near the type's bound."""
        return {}

    def describe_failure(self, errors: Errors, inputs: Arrays, reference: Arrays) -> str | None:
        """Names the results that break the accuracy rule, if any do."""
        bound = ERROR_BOUNDS[self.dtype]
        if describe_excess(errors, bound) is None:
            return None
        allowed = {
            name: allowed_error(self.dtype, relative_error(plain, reference[name]))
            for name, plain in self.plain_results(inputs).items()
        }
        unexcused = {name: error for name, error in errors.items() if not error["relative"] <= allowed.get(name, bound)}
        return describe_excess(unexcused, bound)

    def rivals(self, inputs: Arrays, reference: Arrays, kinds: Collection[str]) -> AbstractContextManager[list[Rival]]:
        """The rivals of the given kinds, all of which are installed, that suit this case."""
        return nullcontext([])

    def seed_figures(self, warmup: int, repetitions: int) -> dict[str, Any] | None:
        """For a seed case, the figures of its own protocol, as they go into the report."""
        return None
