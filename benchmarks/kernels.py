"""What NVRTC reports for the Hopper kernels. Needs no GPU.

asv runs this file before the later-named families, which then find their kernels in the disk cache.
"""

from importlib import import_module
from importlib.util import find_spec

KERNELS = {
    "recurrent": [
        "sweep_forward",
        "sweep_backward",
        "state_scan",
        "segment_carry",
        "block_scores",
        "block_mix",
        "block_carry_term",
        "direct_forward",
        "step",
        "finish",
    ],
    "flash": [
        "attend",
        "latent_attend",
        "merge",
        "reset_queue",
        "append",
        "gradient",
        "latent_gradient",
        "kept_gradient",
        "prepare_gradients",
    ],
    "product": [
        "native_product",
        "split_product",
        "direct_product",
        "sum_pieces",
        "pack",
        "packed_product",
        "light_product",
    ],
    "elementwise": ["map", "map_squares"],
}
FIELDS = ("registers", "spill_bytes", "shared_bytes")


def setup_cache():
    """Each field's worst value among a kernel's variants, which may come and go between commits."""
    worst = {}
    if find_spec("warpmark.catalog"):
        for kernel in import_module("warpmark.catalog").kernel_resources("sm_90a"):
            values = worst.setdefault((f"{kernel.family}.{kernel.name}", kernel.dtype), dict.fromkeys(FIELDS, 0))
            values.update({field: max(values[field], getattr(kernel, field)) for field in FIELDS})
    return worst


class Resources:
    version = "1"
    params = (
        [f"{family}.{name}" for family, names in KERNELS.items() for name in names],
        ["float32", "float16", "bfloat16"],
    )
    param_names = ("kernel", "dtype")
    unit = "bytes"

    def setup(self, worst, kernel, dtype):
        if (kernel, dtype) not in worst:
            raise NotImplementedError(f"this commit has no {kernel} for {dtype}")

    def track_registers(self, worst, kernel, dtype):
        return worst[kernel, dtype]["registers"]

    track_registers.unit = "registers"

    def track_spills(self, worst, kernel, dtype):
        return worst[kernel, dtype]["spill_bytes"]

    def track_shared_memory(self, worst, kernel, dtype):
        return worst[kernel, dtype]["shared_bytes"]
