"""The shipped kernels and what they use of a multiprocessor. None of this needs a GPU."""

from collections.abc import Collection
from dataclasses import dataclass

from warpmark.elementwise import samples as elementwise_samples
from warpmark.flash import samples as flash_samples
from warpmark.product import samples as product_samples
from warpmark.recurrent import samples as recurrent_samples
from warpmark.runtime.compiler import Kernel, compile_kernels
from warpmark.runtime.device import Gpu
from warpmark.runtime.views import FLOAT_TYPES

ARCHITECTURES = ("sm_80", "sm_89", "sm_90a", "sm_100", "sm_120")
_H100_MULTIPROCESSORS = 132


@dataclass(frozen=True)
class KernelResources:
    family: str
    name: str
    dtype: str
    variant: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    tensor_instruction: str
    compile_seconds: float


def sample_kernels(gpu: Gpu) -> list[tuple[str, Kernel]]:
    """The variants that typical problems of each input type reach."""
    reached = (
        (dtype, launch.kernel)
        for family in (recurrent_samples, flash_samples, product_samples, elementwise_samples)
        for dtype in FLOAT_TYPES
        for plan in family.sample_plans(gpu, dtype)
        for launch in plan.launches
    )
    return list(dict.fromkeys(reached))


def kernel_resources(arch: str = "sm_90a", names: Collection[str] | None = None) -> list[KernelResources]:
    """Compiles the sample variants, or those of the kernels in `names`."""
    if arch not in ARCHITECTURES:
        raise ValueError(f"arch is {arch!r}; expected one of {', '.join(ARCHITECTURES)}")
    gpu = Gpu(arch, _H100_MULTIPROCESSORS)
    kernels = [(dtype, kernel) for dtype, kernel in sample_kernels(gpu) if names is None or kernel.name in names]
    binaries = compile_kernels((kernel for _, kernel in kernels), gpu)
    instruction = "wgmma" if gpu.is_hopper else "mma.sync"
    return [
        KernelResources(
            family=kernel.family,
            name=kernel.name,
            dtype=dtype,
            variant=" ".join(f"{name[1:]}={int(value)}" for name, value in kernel.config if isinstance(value, int)),
            registers=binaries[kernel].registers,
            spill_bytes=binaries[kernel].spill_bytes,
            shared_bytes=kernel.shared_bytes,
            tensor_instruction=instruction if kernel.uses_tensor_cores else "none",
            compile_seconds=binaries[kernel].compile_seconds,
        )
        for dtype, kernel in kernels
    ]
