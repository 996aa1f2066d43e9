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
        "wm.to_device(x)",
        "wm.to_host(x)",
    ],
)
def test_call_without_a_gpu_says_why(call):
    message = output_of(CALL.format(call), CUDA_VISIBLE_DEVICES="")
    assert message.startswith("no usable GPU: the NVIDIA driver did not start (")
