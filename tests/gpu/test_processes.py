"""What shows only in a new process: bits that repeat, forking, and how many kernels get built."""

import hashlib
import os
import sys

import cupy as cp
import pytest

from tests.gpu.calls import SCHEDULES, SLICED, both_passes, run
from tests.gpu.processes import in_fork, in_new_process
from tests.gpu.transfers import device_zeros
from tests.recurrent.schedules import by_sizes, preferring
from tests.recurrent_cases import make_inputs
from warpmark.runtime.device import forget_gpus
from warpmark.runtime.launch import loaded_kernel_count

pytestmark = pytest.mark.gpu

# All kernels of both passes, over all the schedules that one pair of widths can take.
MOST_VARIANTS = 16


def result_digests() -> dict[str, str]:
    with preferring(by_sizes):  # here, so that a new process takes the same schedules
        return {
            f"{schedule} {name}": hashlib.sha256(array.tobytes()).hexdigest()
            for schedule, problem in SCHEDULES.items()
            for name, array in run(make_inputs(problem.but(dtype="float32"))).items()
            if array is not None
        }


def digests_from_a_fork() -> dict[str, str]:
    return in_fork(result_digests)


def imports_pytorch() -> bool:
    run(make_inputs(SLICED))
    return "torch" in sys.modules


def variants_for_a_hundred_lengths(schedule: str) -> int:
    for index in range(100):
        length = index + round(4000 ** (index / 99))
        both_passes(device_zeros(SCHEDULES[schedule].but(batch=1 + 7 * index % 40, length=length)))
    cp.cuda.runtime.deviceSynchronize()
    return loaded_kernel_count()


def variants_before_and_after_forcing_the_portable_path() -> list[int]:
    counts = []
    os.environ.pop("WARPMARK_PORTABLE", None)
    for _ in range(2):
        run(make_inputs(SLICED))
        counts.append(loaded_kernel_count())
        os.environ["WARPMARK_PORTABLE"] = "1"
        forget_gpus()
    return counts


@pytest.mark.usefixtures("instruction_path")
def test_fork_of_a_new_process_gives_the_same_bits() -> None:
    """The fork can use the GPU only if importing warpmark in its parent started no CUDA."""
    assert result_digests() == in_new_process(digests_from_a_fork)


def test_calls_on_cupy_arrays_never_import_pytorch() -> None:
    assert not in_new_process(imports_pytorch)


@pytest.mark.usefixtures("instruction_path")
@pytest.mark.parametrize("schedule", ["sliced", "blocked"], ids=["narrow", "wide"])
def test_a_hundred_lengths_and_batch_sizes_need_few_kernels(schedule: str) -> None:
    assert 0 < in_new_process(variants_for_a_hundred_lengths, schedule) <= MOST_VARIANTS


def test_portable_switch_selects_other_kernels_on_hopper() -> None:
    if cp.cuda.Device().compute_capability != "90":
        pytest.skip("only Hopper has two instruction paths")
    native, both = in_new_process(variants_before_and_after_forcing_the_portable_path)
    assert 0 < native < both
