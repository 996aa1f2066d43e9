"""Fixed work for the GPU and for the host, by which `warpmark check` tells cards and hosts apart."""

from warpmark_bench import Card

__all__ = ["Card"]
