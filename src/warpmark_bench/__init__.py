"""Measures and tracks GPU kernels. These two classes are its public API; docs/tracking.md shows their use."""

from warpmark_bench.card import Card
from warpmark_bench.kernel import Kernel

__all__ = ["Card", "Kernel"]
