"""The time of a workload's first call in a new process, which includes compiling or loading its kernels."""

import os
import pickle
import subprocess
import sys
import tempfile

from warpmark_bench.timing import wall_time
from warpmark_bench.workload import Workload

CACHE_STATES = ("empty", "on_disk")


def first_call_seconds(workload: Workload, pass_name: str) -> dict[str, float]:
    """By state of the kernel cache: the second process finds what the first one compiled."""
    with tempfile.TemporaryDirectory() as cache:
        # The driver has a compile cache of its own.
        environment = os.environ | {"WARPMARK_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        command, task = [sys.executable, "-m", __name__], pickle.dumps((workload, pass_name))
        return {
            state: float(subprocess.check_output(command, input=task, env=environment, stderr=subprocess.PIPE))
            for state in CACHE_STATES
        }


def _time_first_call() -> None:
    workload, pass_name = pickle.load(sys.stdin.buffer)
    print(wall_time(workload.calls(workload.inputs())[pass_name]))


if __name__ == "__main__":
    _time_first_call()
