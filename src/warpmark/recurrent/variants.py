"""Names the variants of this family's kernels."""

from warpmark.runtime.compiler import Kernel, template_config
from warpmark.runtime.device import Gpu
from warpmark.runtime.views import round_up

CHUNK = 64  # tokens that one step of a scan takes
PANEL = 64  # columns of a tile that lie together in shared memory
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each block


def tensor_kernel(gpu: Gpu, name: str, resident: int = 1, computing: int = 2, /, **config: str | int) -> Kernel:
    """The Crew of kernels/crew.cuh, and an equal share of the shared memory, which it fills with stages."""
    threads = 128 * (1 + computing + (gpu.is_hopper and config["element"] == "float32"))
    shared_bytes = (gpu.shared_bytes + _RESERVED_BYTES) // resident - _RESERVED_BYTES
    fields = template_config(**config, resident_blocks=resident)
    return Kernel("recurrent", name, threads, shared_bytes, fields, uses_tensor_cores=True, resident_blocks=resident)


def blocks_sharing(gpu: Gpu, shared_bytes: int) -> int:
    """How many such blocks a multiprocessor's shared memory holds."""
    return (gpu.shared_bytes + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)


def banded_kernel(gpu: Gpu, name: str, bands: int, /, **config: str | int) -> Kernel:
    """A warpgroup computes each band of 64 rows."""
    return tensor_kernel(gpu, name, resident_blocks(gpu, bands), bands, **config, bands=bands)


def resident_blocks(gpu: Gpu, bands: int) -> int:
    return 2 if bands == 1 and gpu.is_hopper else 1


def plain_kernel(name: str, threads: int, shared_bytes: int, /, **config: str | int) -> Kernel:
    """These are bound by memory, and need many threads to keep enough loads in flight."""
    return Kernel("recurrent", name, threads, shared_bytes, template_config(**config), resident_blocks=768 // threads)


def trimmed(columns: int) -> int:
    """The narrowest product that covers so many columns."""
    return round_up(columns, 16 if columns <= 160 else 32)


def widest_accumulator(gpu: Gpu, dtype: str) -> int:
    """Split operands need a second accumulator, and only Hopper can give a warpgroup more registers."""
    return 256 if gpu.is_hopper and dtype != "float32" else 128
