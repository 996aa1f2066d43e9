"""The slices of a state that one block of a sweep can carry, and how long a chunk takes with each."""

from functools import cache, lru_cache
from typing import NamedTuple

from warpmark.recurrent.estimates import products_us
from warpmark.recurrent.variants import CHUNK, PANEL, trimmed
from warpmark.runtime.device import SMALL_BYTES, Gpu
from warpmark.runtime.views import divide_up, round_up

_WIDEST = 192

# A chunk's microseconds: fixed, for each of the tensor cores', for each square carried, for each square loaded, for
# a second band, and for the decay's terms.
_CHUNK_COSTS = {
    "bfloat16": (0.42, 0.5, 0.18, 0.01, 0.05, 0.24),
    "float16": (0.56, 0.52, 0.22, 0.01, 0.26, 0.31),
    "float32": (0.9, 0.88, 0.27, 0.16, 0.16, 0.26),
}
_SINGLE_STAGE_SLOWDOWN = 1.12


class Pass(NamedTuple):
    """A sweep contracts over its state's depth, and its output has the state's width."""

    dtype: str
    depth: int
    width: int
    loads_keys: bool
    has_terms: bool = False  # of the decay's gradient
    loads_partner: bool = False


class Slicing(NamedTuple):
    """The part of a pass's state that one block carries."""

    of: Pass
    depth: int
    width: int

    @property
    def depth_slices(self) -> int:
        return divide_up(self.of.depth, self.depth)

    @property
    def width_slices(self) -> int:
        return divide_up(self.of.width, self.width)

    @property
    def blocks(self) -> int:
        return self.depth_slices * self.width_slices

    @property
    def _bands(self) -> int:
        return divide_up(self.width, PANEL)

    @property
    def _carried_registers(self) -> int:
        return self._bands * self.depth // 2 * (1 + self.of.has_terms)

    def _stages(self, gpu: Gpu) -> int:
        """As kernels/sweep_stages.cuh counts them."""
        is_split, depth = self.of.dtype == "float32", round_up(self.depth, PANEL)
        number_bytes = 6 if is_split else 2
        inputs = CHUNK * ((1 + self.of.loads_keys) * depth + (1 + self.of.loads_partner) * self._bands * PANEL)
        staging = 16384 * (1 + is_split) if gpu.is_hopper else 0 if is_split else 8192
        return (gpu.shared_bytes - SMALL_BYTES - staging - number_bytes * depth * self.width) // (number_bytes * inputs)

    def fits(self, gpu: Gpu) -> bool:
        if gpu.is_hopper and self.of.dtype != "float32":
            return self._carried_registers <= 144 and self._stages(gpu) > 1
        registers = 128 * (self._bands == 1) if self.of.has_terms else 80 if gpu.is_hopper else 64
        return self._carried_registers <= registers and self.width <= 128 and self._stages(gpu) > 0

    def can_share(self, gpu: Gpu) -> bool:
        """Whether two blocks fit a multiprocessor, where each fills the other's waits. Only TMA must load for them."""
        return gpu.is_hopper and self.of.dtype != "float32" and self._bands == 1 and self._carried_registers <= 32

    @lru_cache(maxsize=256)  # noqa: B019
    def chunk_us(self, gpu: Gpu) -> float:
        depth, width, carried = self.depth, self.width, self._bands * (1 + self.of.has_terms / 2) * self.depth
        tensor_us = products_us(self.of.dtype, CHUNK * (CHUNK * (depth + width) + depth * width + PANEL * carried))
        loaded = (1 + self.of.loads_keys) * depth + (1 + self.of.loads_partner) * width
        amounts = 1, tensor_us, carried / PANEL, loaded / PANEL, self._bands - 1, self.of.has_terms
        us = sum(cost * amount for cost, amount in zip(_CHUNK_COSTS[self.of.dtype], amounts, strict=True))
        return us if self._stages(gpu) > 1 else us * _SINGLE_STAGE_SLOWDOWN


class Slicings(NamedTuple):
    """From few blocks, which repeat the least work, to many."""

    wide: Slicing
    narrow: Slicing
    square: Slicing


@cache
def slicings(gpu: Gpu, of: Pass) -> Slicings | None:
    """Slices of depth need their outputs summed, so there are as few as fit. Those of width start at whole panels."""
    width = min(PANEL, trimmed(of.width))
    by_depth = [
        Slicing(of, trimmed(divide_up(of.depth, divide_up(of.depth, deepest))), width)
        for deepest in (256, 192, 144, 128, PANEL)
    ]
    narrow = next((slicing for slicing in by_depth if slicing.fits(gpu)), None)
    if narrow is None:
        return None
    wider = (narrow._replace(width=min(widest, trimmed(of.width))) for widest in (_WIDEST, 2 * PANEL, PANEL))
    wide = next(slicing for slicing in wider if slicing.fits(gpu) and (slicing.width < _WIDEST or slicing.blocks == 1))
    return Slicings(wide, narrow, by_depth[-1])
