"""Loops of append_to_cache and paged_attention, and one PlanBuffer serving plan after plan."""

import cupy as cp
import numpy as np
import pytest

import warpmark as wm
from tests.attention_cases import Dense, Paged, assert_accurate, make_inputs, make_paged_inputs, make_plan
from tests.gpu.calls import assert_same_bits, each, each_dtype, on_both_paths
from tests.gpu.flash.calls import check_each, forward, on_device
from tests.gpu.flash.schedules import DECODE, MLA, MLA_DECODE, PREFILL
from tests.gpu.gate import held_back
from tests.gpu.graphs import captured
from tests.gpu.layouts import poison_array
from tests.gpu.transfers import download, overwrite, upload

pytestmark = on_both_paths

STEPS = 100
LENGTH = 600
PROMPTS = np.array([LENGTH - STEPS, LENGTH - 50, LENGTH - 1])  # so the batch shrinks as sequences finish


def padded(rows, count):
    """With poison in the rows that the plan does not have."""
    return np.concatenate([rows, poison_array((count - len(rows), *rows.shape[1:]), rows.dtype)])


def without_padding(results, count):
    assert not results["output"][count:].astype(np.float32).any(), "rows past the plan's are not zeros"
    assert np.isneginf(results["lse"][count:]).all(), "rows past the plan's have an lse other than -inf"
    return {name: array[:count] for name, array in results.items()}


class Generation:
    """Feeds the tokens of a dense causal problem through a paged cache, and collects each row's results."""

    def __init__(self, dtype):
        problem = Dense(batch=len(PROMPTS), heads=4, key_heads=2, rows=LENGTH, length=LENGTH, dtype=dtype)
        self.dense = make_inputs(problem)
        self.whole = make_plan(Paged(lengths=(LENGTH,) * problem.batch, rows=0))
        slots, rows = (self.whole.page_count, self.whole.page_size, problem.key_heads), self.dense["query"].shape[:3]
        self.caches = {
            name: cp.empty((*slots, self.dense[name].shape[3]), dtype=self.dtype) for name in ("key", "value")
        }
        self.results = {
            "output": poison_array((*rows, problem.value_width), self.dtype),
            "lse": poison_array(rows, np.dtype(np.float32)),
        }
        self.lengths = np.zeros(problem.batch, int)
        plan, tokens = self.grow_to(PROMPTS)
        self.collect(self.step(upload(tokens), plan))

    @property
    def dtype(self):
        return self.dense["query"].dtype

    def grow_to(self, lengths):
        """The plan and the host rows of the tokens that are new."""
        position, lengths = np.arange(LENGTH), np.minimum(lengths, LENGTH)
        self.new = np.nonzero((self.lengths[:, None] <= position) & (position < lengths[:, None]))
        self.lengths = lengths
        plan = wm.PagePlan(*self.whole[:3], lengths, *self.new)
        return plan, {name: self.dense[name].swapaxes(1, 2)[self.new].copy() for name in ("query", "key", "value")}

    def step(self, tokens, plan):
        for name, cache in self.caches.items():
            wm.append_to_cache(cache, tokens[name], plan)
        output, lse = wm.paged_attention(tokens["query"], *self.caches.values(), plan)
        return {"output": output, "lse": lse}

    def collect(self, results):
        for name, array in without_padding(download(results), len(self.new[0])).items():
            self.results[name].swapaxes(1, 2)[self.new] = array

    def assert_matches_dense_attention(self):
        assert_accurate(self.results, self.dense)
        # The prompts' rows could hide an error in the few that were decoded.
        decoded = {name: array[:, :, -STEPS:] for name, array in self.results.items()}
        assert_accurate(decoded, self.dense | {"query": self.dense["query"][:, :, -STEPS:]})


@each_dtype
def test_decode_loop_matches_dense_causal_attention(dtype):
    generation = Generation(dtype)
    for step in range(1, STEPS + 1):
        plan, tokens = generation.grow_to(PROMPTS + step)
        generation.collect(generation.step(upload(tokens), plan))
    generation.assert_matches_dense_attention()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_hundred_growing_steps_through_one_captured_graph(dtype, stream):
    generation, batch = Generation(dtype), len(PROMPTS)
    buffer = wm.PlanBuffer(*generation.whole[:2], batch, batch, LENGTH)
    for step in range(1, STEPS + 1):
        plan, tokens = generation.grow_to(PROMPTS + step)
        tokens = {name: padded(rows, batch) for name, rows in tokens.items()}
        buffer.load(plan)
        if step == 1:
            fixed = upload(tokens)
            graph, results = captured(stream, lambda fixed=fixed: generation.step(fixed, buffer))
        overwrite(fixed, tokens)
        graph.launch()
        generation.collect(results)
    generation.assert_matches_dense_attention()


class BufferedCall:
    """A forward call at fixed addresses, whose buffer takes any of `BATCHES`."""

    PAGE_COUNT = 400
    BATCHES = (
        {"lengths": (40, 3), "rows": 1},
        {"lengths": (3000,), "rows": 8},
        {"lengths": (), "rows": ()},
        {"lengths": (700, 0, 1, 2100, 16, 17, 129, 300), "rows": 1, "shuffled_rows": True},
        {"lengths": (5, 900), "rows": (1, 7), "shared_pages": 1},
    )

    def __init__(self, problem):
        # A buffer that may hold many rows of one sequence takes the tiles of a prefill.
        self.problem, self.max_rows = problem, 8 if problem.rows == 1 else 300
        self.buffer = wm.PlanBuffer(problem.page_size, self.PAGE_COUNT, self.max_rows, 8, 3000)
        self.arrays = upload(self.padded(self.inputs(self.BATCHES[0]))) | {"plan": self.buffer}

    def inputs(self, batch):
        plan = make_plan(self.problem.but(**batch))._replace(page_count=self.PAGE_COUNT)
        return make_paged_inputs(self.problem, plan)

    def padded(self, inputs):
        return inputs | {name: padded(inputs[name], self.max_rows) for name in inputs if name.startswith("query")}

    def load(self, batch):
        inputs = self.inputs(batch)
        overwrite(self.arrays, self.padded(inputs))
        self.buffer.load(wm.PagePlan(*inputs["plan"]))
        return inputs

    def assert_accurate(self, results, inputs):
        assert_accurate(without_padding(download(results), len(inputs["query"])), inputs)


@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
@each("problem", {"paged": PREFILL, "decode": DECODE, "mla": MLA, "mla_decode": MLA_DECODE})
def test_one_graph_serves_very_different_plans(problem, causal, stream):
    call = BufferedCall(problem.but(causal=causal))
    call.load(call.BATCHES[0])
    graph, results = captured(stream, lambda: forward(call.arrays))

    def check(batch):
        inputs = call.load(batch)
        graph.launch()
        call.assert_accurate(results, inputs)

    own_batch = {"lengths": problem.lengths, "rows": problem.rows}
    check_each(check, [*call.BATCHES, own_batch, call.BATCHES[0]])


def test_loads_queue_behind_the_streams_work_and_the_host_does_not_wait(stream):
    call = BufferedCall(DECODE)
    steps = [call.inputs(batch) for batch in call.BATCHES]
    uploaded = [on_device(call.padded(inputs)) for inputs in steps]

    def run_steps():
        results = []
        for arrays in uploaded:
            call.buffer.load(arrays["plan"])
            results.append(forward(arrays | {"plan": call.buffer}))
        return results

    run_steps()  # The warm-up.
    stream.synchronize()
    with held_back(stream):
        results = run_steps()
    check_each(lambda index: call.assert_accurate(results[index], steps[index]), range(len(steps)))


def test_a_plan_that_does_not_fit_leaves_the_loaded_one():
    call = BufferedCall(DECODE)
    call.load(call.BATCHES[1])
    expected = download(forward(call.arrays))
    too_large = [{"lengths": (3001,), "rows": 1}, {"lengths": (40,), "rows": 9}, {"lengths": (1,) * 9, "rows": 0}]
    fitting = call.inputs(call.BATCHES[0])["plan"]
    misfits = [call.inputs(batch)["plan"] for batch in too_large]
    for plan in (*misfits, fitting._replace(page_size=32), fitting._replace(page_count=call.PAGE_COUNT + 1)):
        with pytest.raises(ValueError, match="expected"):
            call.buffer.load(wm.PagePlan(*plan))
    assert_same_bits(download(forward(call.arrays)), expected)
