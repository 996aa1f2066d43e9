"""A call's launches and scratch memory, worked out from layouts alone."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from warpmark.runtime.compiler import Kernel
from warpmark.runtime.device import Gpu
from warpmark.runtime.params import Struct, all_have_boxes
from warpmark.runtime.views import View, round_up

SCRATCH = "scratch"
SAVED = "saved"  # what a forward call leaves for its backward call
SCRATCH_ALLOWANCE_BYTES = 512 << 20  # beyond the size of the inputs and outputs
_ALIGNMENT_BYTES = 256


class Launch(NamedTuple):
    kernel: Kernel
    blocks: int
    params: Struct


class Plan:
    """Every buffer but SAVED that is named in `sizes` lives for the call only."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.launches: list[Launch] = []
        self.results: list[View | None] = []
        self.sizes: Counter[str] = Counter()
        self._used: Counter[str] = Counter()

    def launch(self, kernel: Kernel, blocks: int, *params: object) -> None:
        """`params` are the fields of the kernel's Params, in order."""
        if blocks >= 1 << 31:
            raise ValueError(f"the problem needs {blocks:,} thread blocks, and a launch has fewer than 2**31")
        if blocks:
            self.launches.append(Launch(kernel._replace(all_aligned=all_have_boxes(params)), blocks, params))

    def reserve(self, buffer: str, nbytes: int) -> int:
        """Returns the offset of the next `nbytes` of a buffer."""
        offset = self._used[buffer]
        self._used[buffer] += nbytes
        self.sizes[buffer] = max(self.sizes[buffer], self._used[buffer])
        return offset

    def allocate(self, dtype: str, shape: tuple[int, ...], buffer: str = SCRATCH) -> View:
        """Columns are padded to whole vectors of any type."""
        view = View.contiguous(buffer, dtype, (*shape[:-1], round_up(shape[-1], 8)))
        return view._replace(offset_bytes=self.reserve(buffer, round_up(view.nbytes, _ALIGNMENT_BYTES)))

    @contextmanager
    def reusing_scratch(self) -> Iterator[None]:
        """Scratch allocated inside is free again afterwards."""
        used = self._used[SCRATCH]
        yield
        self._used[SCRATCH] = used

    @contextmanager
    def already_run(self, is_saved: bool = True) -> Iterator[None]:
        """Lays out what an earlier call saved: launches planned inside are dropped."""
        count = len(self.launches)
        yield
        if is_saved:
            del self.launches[count:]

    def call_buffers(self) -> tuple[dict[str, int], int]:
        """Places the buffers that live for the call in one allocation. Returns their offsets and its size."""
        offsets, total = {}, 0
        for buffer, size in self.sizes.items():
            if buffer != SAVED:
                offsets[buffer] = total
                total += round_up(size, _ALIGNMENT_BYTES)
        return offsets, total
