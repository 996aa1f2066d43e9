"""How much `warpmark bench` runs, and beside which rivals."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from warpmark_bench.timing import FIRST_REST_SECONDS

# The packages that each kind of rival needs.
RIVAL_KINDS = {
    "baseline": (),
    "torch": ("torch",),
    "fallback": ("torch",),
    "compiled": ("torch",),
    "fla": ("torch", "fla"),
    "flashinfer": ("torch", "flashinfer"),
}


@dataclass(frozen=True)
class Profile:
    warmup: int
    repetitions: int  # of a seed workload, and the least for any other time
    device_samples: int
    call_samples: int
    rival_kinds: tuple[str, ...]
    first_rest_seconds: float = FIRST_REST_SECONDS
    through_torch: bool = False  # whether warpmark's PyTorch interface is timed too


SLOW_TO_COMPILE = ("compiled", "fla", "flashinfer")  # each takes minutes
PROFILES = {
    "compact": Profile(warmup=1, repetitions=3, device_samples=10, call_samples=10, rival_kinds=("baseline", "torch")),
    "full": Profile(
        warmup=2,
        repetitions=5,
        device_samples=20,
        call_samples=30,
        rival_kinds=("baseline", "torch", "fla", "flashinfer"),
    ),
    "sweep": Profile(
        warmup=1,
        repetitions=3,
        device_samples=5,
        call_samples=3,
        rival_kinds=("baseline", "torch", "fallback", "fla", "flashinfer"),
        first_rest_seconds=0.02,
        through_torch=True,
    ),
}


def parse_rival_kinds(text: str) -> tuple[str, ...]:
    kinds = {"none": (), "all": tuple(RIVAL_KINDS)}.get(text, tuple(text.split(",")))
    if not set(kinds) <= set(RIVAL_KINDS):
        raise ValueError(f"expected none, all or a comma-separated list of {', '.join(RIVAL_KINDS)}, not {text!r}")
    return kinds


def missing_packages(kinds: Iterable[str]) -> dict[str, list[str]]:
    """The kinds that cannot run here, with the packages that they lack."""
    missing = {kind: [package for package in RIVAL_KINDS[kind] if not _is_usable(package)] for kind in kinds}
    return {kind: packages for kind, packages in missing.items() if packages}


def _is_usable(package: str) -> bool:
    """A PyTorch for the CPU alone is of no use. Importing it to ask would take seconds."""
    spec = find_spec(package)
    if spec and package == "torch":
        return (Path(str(spec.origin)).parent / "lib" / "libtorch_cuda.so").exists()
    return spec is not None
