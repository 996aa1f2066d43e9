"""Every kernel in the catalog compiles for every supported GPU. NVRTC needs none."""

import pytest

from warpmark.catalog import ARCHITECTURES, kernel_resources, sample_kernels
from warpmark.runtime.compiler import SOURCE_ROOT, compile_kernels
from warpmark.runtime.device import Gpu

H100 = Gpu("sm_90a", 132)


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90a", "sm_100", "sm_120"])
def test_every_kernel_compiles(arch):
    kernels = kernel_resources(arch)
    assert kernels and all(0 < kernel.registers <= 255 for kernel in kernels)
    assert max(kernel.shared_bytes for kernel in kernels) <= (227 if arch == "sm_90a" else 99) * 1024
    assert {kernel.tensor_instruction for kernel in kernels} == {"wgmma" if arch == "sm_90a" else "mma.sync", "none"}


def test_hopper_kernels_neither_spill_nor_serialise_their_products():
    binaries = compile_kernels((kernel for _, kernel in sample_kernels(H100)), H100)
    assert [kernel for kernel, binary in binaries.items() if binary.spill_bytes] == []
    assert [kernel for kernel, binary in binaries.items() if "Potential Performance Loss" in binary.log] == []


def test_samples_reach_every_kernel_of_their_families():
    sampled = {(kernel.family, kernel.name) for _, kernel in sample_kernels(H100)}
    written = {
        (family, header.stem)
        for family, _ in sampled
        for header in (SOURCE_ROOT / family / "kernels").glob("*.cuh")
        if "void run(const Params& p)" in header.read_text()
    }
    assert written == sampled


def test_names_select_kernels():
    assert {kernel.name for kernel in kernel_resources("sm_90a", names={"step"})} == {"step"}


def test_unknown_architecture():
    with pytest.raises(ValueError, match=f"'sm_75'.*{ARCHITECTURES[0]}"):
        kernel_resources("sm_75")
