"""Names the variants of this family's kernels."""

from warpmark.runtime.compiler import Kernel
from warpmark.runtime.device import Gpu

CHUNK = 64  # tokens that one step of a scan takes
PARTS = {"bfloat16": 1, "float16": 2, "float32": 3}  # bfloat16 numbers to an operand: FullRange in tiles/format.cuh


def tensor_kernel(gpu: Gpu, name: str, **config: str | int) -> Kernel:
    """Three warpgroups and all of the shared memory, which the kernel fills with as many stages as fit."""
    return Kernel("recurrent", name, 384, gpu.shared_bytes, tuple(config.items()), uses_tensor_cores=True)


def plain_kernel(name: str, threads: int, shared_bytes: int, **config: str | int) -> Kernel:
    """These are bound by memory, and need many threads to keep enough loads in flight."""
    return Kernel("recurrent", name, threads, shared_bytes, tuple(config.items()), resident_blocks=768 // threads)


def widest_accumulator(gpu: Gpu, dtype: str) -> int:
    """Split operands need a second accumulator, and only Hopper can give a warpgroup more registers."""
    return 256 if gpu.is_hopper and PARTS[dtype] == 1 else 128
