"""Importing, and calling with no GPU in sight, each in a new process."""

import os
import subprocess
import sys

import pytest

STARTED_LIBRARIES = """
import sys, warpmark, warpmark.catalog
print(sorted({"torch", "cupy"} & set(sys.modules)), "libcuda.so" in open("/proc/self/maps").read())
"""
CALL = """
import numpy, warpmark as wm
x = numpy.zeros((1, 1, 4, 8), "float32")
try:
    {}
except wm.NoDeviceError as error:
    print(error)
"""


def output_of(program, **environment):
    return subprocess.check_output([sys.executable, "-c", program], env=os.environ | environment, text=True).strip()


def test_import_loads_no_array_library_and_no_driver():
    assert output_of(STARTED_LIBRARIES) == "[] False"


@pytest.mark.parametrize(
    "call",
    [
        "wm.require_device()",
        "wm.recurrent_attention(x, x)",
        "wm.recurrent_attention_backward(x, x, x)",
        "wm.matmul(x, x.mT)",
        "wm.gelu(x)",
        "wm.to_device(x)",
        "wm.to_host(x)",
    ],
)
def test_call_without_a_gpu_says_why(call):
    message = output_of(CALL.format(call), CUDA_VISIBLE_DEVICES="")
    assert message.startswith("no usable GPU: the NVIDIA driver did not start (")


WHILE_IMPORTING = """
import sys, threading, time
from warpmark.runtime.arrays import imported_torch
threading.Thread(target=__import__, args=["torch"]).start()
while "torch" not in sys.modules:
    time.sleep(0.001)
print(imported_torch().is_whole)
"""


def test_a_call_waits_for_the_thread_that_is_importing_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("import time\ntime.sleep(0.2)\nis_whole = True\n")
    assert output_of(WHILE_IMPORTING, PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path])) == "True"
