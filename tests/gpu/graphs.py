"""CUDA graphs of CuPy calls."""

from collections.abc import Callable

import cupy as cp


def captured(stream: cp.cuda.Stream, call: Callable[[], dict]) -> tuple[cp.cuda.Graph, dict]:
    call()  # The warm-up.
    stream.begin_capture()
    try:
        results = call()
    finally:
        graph = stream.end_capture()
    return graph, results
