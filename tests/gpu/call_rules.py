"""The rules that every function of a few arrays follows: streams, graphs, threads, other libraries and memory.

A subclass named Test... supplies the function and its problems.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import cupy as cp
import pytest

from tests.gpu.allocators import MemoryMeter, failing_after, metered_memory, poisoned
from tests.gpu.calls import assert_same_bits
from tests.gpu.foreign import ForeignArray, as_tensors, download_tensors
from tests.gpu.gate import call_while_inputs_are_pending
from tests.gpu.graphs import captured
from tests.gpu.layouts import POISON
from tests.gpu.transfers import download, map_arrays, overwrite, upload
from warpmark.runtime.device import forget_gpus


class CallRules:
    def inputs(self, problem, seed=0):
        """Contiguous host arrays, by name."""
        raise NotImplementedError

    def call(self, arrays):
        """The results, by name."""
        raise NotImplementedError

    def run(self, inputs):
        return download(self.call(upload(inputs)))

    def test_side_stream_whose_inputs_are_still_being_written(self, problem, stream):
        inputs = self.inputs(problem)
        arrays = upload(inputs)
        results = call_while_inputs_are_pending(lambda: self.call(arrays), arrays, stream)
        assert_same_bits(download(results), self.run(inputs))

    def test_graph_replayed_on_new_data_spares_later_arrays(self, problem, stream):
        arrays, meter = upload(self.inputs(problem)), MemoryMeter()
        with cp.cuda.using_allocator(meter.allocate):
            graph, results = captured(stream, lambda: self.call(arrays))
        with cp.cuda.using_allocator(poisoned(meter.pool.malloc)):
            later_arrays = [cp.empty(size, "uint8") for size in meter.sizes]
        for seed in (1, 2):
            inputs = self.inputs(problem, seed)
            overwrite(arrays, inputs)
            graph.launch()
            assert_same_bits(download(results), self.run(inputs))
        assert all((array.get() == POISON).all() for array in later_arrays)

    def test_calls_from_several_threads(self, problem):
        all_inputs = [self.inputs(problem, seed) for seed in range(4)]
        expected, start = [self.run(inputs) for inputs in all_inputs], threading.Barrier(4)

        def work(inputs):
            with cp.cuda.Stream(non_blocking=True):
                arrays = upload(inputs)
                start.wait(timeout=60)
                return [download(results) for results in [self.call(arrays) for _ in range(5)]]

        forget_gpus()  # The threads also race to make the first call.
        with ThreadPoolExecutor(4) as pool:
            for runs, own in zip(pool.map(work, all_inputs), expected, strict=True):
                for results in runs:
                    assert_same_bits(results, own)

    def test_fifty_runs_beside_a_busy_stream_give_the_same_bits(self, problem, stream):
        inputs, busy_stream, runs = self.inputs(problem), cp.cuda.Stream(non_blocking=True), []
        arrays, expected = upload(inputs), self.run(inputs)
        for _ in range(50):
            with busy_stream:
                for _ in range(4):
                    self.call(arrays)
            runs.append(self.call(arrays))
        busy_stream.synchronize()
        for results in runs:
            assert_same_bits(download(results), expected)

    def test_each_allocation_may_fail_and_the_next_call_works(self, problem):
        inputs = self.inputs(problem)
        arrays, expected = upload(inputs), self.run(inputs)
        with metered_memory() as meter:
            self.call(arrays)
        assert meter.sizes
        for successes in range(len(meter.sizes)):
            with cp.cuda.using_allocator(failing_after(successes)), pytest.raises(cp.cuda.memory.OutOfMemoryError):
                self.call(arrays)
            assert_same_bits(download(self.call(arrays)), expected)

    def test_dlpack_inputs_give_cupy_results(self, problem):
        inputs = self.inputs(problem)
        results = self.call(map_arrays(lambda array: ForeignArray(array, byte_offset=256), upload(inputs)))
        assert {type(array) for array in results.values()} == {cp.ndarray}
        assert_same_bits(download(results), self.run(inputs))

    def test_tensors_give_tensors_on_pytorchs_stream_and_from_its_allocator(self, problem, torch):
        inputs, stream = self.inputs(problem), cp.cuda.Stream(non_blocking=True)
        arrays = upload(inputs)
        tensors = map_arrays(lambda tensor: tensor.requires_grad_(), as_tensors(torch, arrays))
        with metered_memory() as cupy_meter:
            assert {type(tensor) for tensor in self.call(tensors).values()} == {torch.Tensor}
        assert cupy_meter.sizes == []
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            results = call_while_inputs_are_pending(lambda: self.call(tensors), arrays, stream)
        assert_same_bits(download_tensors(results), self.run(inputs))
