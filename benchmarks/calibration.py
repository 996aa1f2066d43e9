"""A fixed copy, product and run of launches, by which `warpmark check` tells cards and hosts apart."""

from warpmark_bench import Card

__all__ = ["Card"]
