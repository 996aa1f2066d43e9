"""Recurrent cases through `warpmark.torch` and autograd. They show what that interface adds to a call's time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any, ClassVar, cast

import cupy

from warpmark_bench.arrays import Array, Arrays
from warpmark_bench.timing import synchronize
from warpmark_bench.workloads import recurrent

RESULTS = tuple(name for name in recurrent.RESULTS if name != "state")


@dataclass(frozen=True)
class AutogradCase(recurrent.RecurrentCase):
    has_device_time: ClassVar[bool] = False  # the kernels are those of the recurrent family
    allocates_from_cupy: ClassVar[bool] = False

    def is_implemented(self) -> bool:
        if not find_spec("torch") or not find_spec("warpmark.torch"):
            return False
        import torch

        return bool(torch.cuda.is_available())

    def calls(self, inputs: Arrays) -> Mapping[str, Callable[[], Arrays]]:
        from warpmark_bench.torch_peer import running_peers

        with running_peers():
            calls = self.torch_calls(inputs)
        synchronize()  # the calls run on PyTorch's own stream, as a user's do
        return {name: partial(_results, call) for name, call in calls.items()}

    def untimed_results(self, inputs: Arrays) -> Arrays:
        return {}


class _ArraysOnDemand(Mapping[str, Array]):
    """A tensor becomes a CuPy array only when it is read, which a timed call never does."""

    def __init__(self, tensors: dict[str, Any]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Array:
        return cupy.from_dlpack(self._tensors[name].detach())

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def _results(call: Callable[[], Arrays]) -> Arrays:
    return cast(Arrays, _ArraysOnDemand(call()))


def _through_autograd(case: recurrent.RecurrentCase) -> AutogradCase:
    own = replace(case, family="pytorch", name=f"autograd_{case.name}", in_compact_profile=False, is_seed=False)
    return AutogradCase(**vars(own))


CASES = tuple(_through_autograd(case) for case in recurrent.CASES if case.name in ("seed64", "train", "bdh"))
