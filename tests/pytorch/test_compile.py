"""The operators' registrations, and compiled graphs, which must give the eager results."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

import warpmark as wm
import warpmark.torch as wt
from tests.pytorch.cases import CASES, Recorder, assert_same_bits, both_passes, each_case, error_of, plan_of
from warpmark_bench.errors import allowed_error

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning:torch"),
    pytest.mark.usefixtures("stateless_in_blocks"),
]


@pytest.fixture
def backend(device):
    """Inductor would need the C++ compiler for each graph on the host, which is slow."""
    return CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")


def assert_like_eager(case, compiled, eager, dtype="float32"):
    """Bit for bit, except for the gradients of an epilogue, whose slopes and sums the compiler writes anew."""
    exact = 1 if case is CASES["matmul"] else len(eager)
    assert_same_bits(compiled[:exact], eager[:exact])
    for grad, eager_grad in zip(compiled[exact:], eager[exact:], strict=True):
        assert error_of(grad, eager_grad.double()) <= 2 * allowed_error(dtype)  # each may be off by the bound


@each_case
def test_opcheck(device, case):
    inputs, plan = case.inputs(device), plan_of()
    with Recorder() as recorder:
        both_passes(case.ours, inputs, plan)
        with torch.no_grad():
            case.ours(*(tensor.detach() for tensor in inputs), plan)
    assert len(recorder.calls) >= 3
    for operator, arguments in dict(reversed(recorder.calls)).items():
        is_differentiable = not operator.name().endswith(("_backward", "_"))
        torch.library.opcheck(
            operator,
            tree_map_only(
                torch.Tensor,
                lambda x, wanted=is_differentiable: x.detach().requires_grad_(wanted and x.is_floating_point()),
                arguments,
            ),
        )


@each_case
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_gives_the_eager_results(device, backend, case, dynamic):
    compiled = torch.compile(case.ours, fullgraph=True, dynamic=dynamic, backend=backend)
    for size in (5, 9, 11) if dynamic else (5,):
        inputs = case.inputs(device, size)
        assert_like_eager(case, *(both_passes(function, inputs, plan_of(size)) for function in (compiled, case.ours)))
    assert backend.frame_count == 1


def test_compiled_backward_pass_takes_the_kept_scores(emulator):
    case = CASES["bdh"]
    both_passes(torch.compile(case.ours, fullgraph=True, backend="aot_eager"), case.inputs("cpu"), None)
    assert emulator.launches.count("block_scores") == 3  # the scores once, and two for the query's gradient


@pytest.mark.parametrize("name", ["recurrent", "dense", "matmul"])
def test_compiled_with_autocast_and_checkpointing(device, backend, name):
    def layer(*arguments):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(CASES[name].ours, *arguments, use_reentrant=False)

    inputs, compiled = CASES[name].inputs(device), torch.compile(layer, fullgraph=True, backend=backend)
    assert_like_eager(CASES[name], both_passes(compiled, inputs, None), both_passes(layer, inputs, None), "bfloat16")


def serve(query, rows, cache, plan):
    cache = wt.append_to_cache(cache, rows, plan)
    return wt.paged_attention(query, cache, cache, plan)[:1]


def step(length):
    """A plan of two rows, with tables that grow."""
    return wm.PagePlan(4, 7, [[3, 1, 4], [5, 2, 6]], [length, length // 2], [0, 1], [length - 1, length // 2 - 1])


def serving_inputs(device):
    query, cache, _ = CASES["paged"].inputs(device, 2)
    return [query, query.detach()[:, :2].clone().requires_grad_(), cache]


def assert_trains_like_eager(compiled, device):
    for length in range(2, 13, 2):
        inputs = serving_inputs(device)
        # The plan is gone before the backward pass starts.
        results = both_passes(lambda *arguments: compiled(*arguments[:-1], step(arguments[-1])), inputs, length)
        assert_same_bits(results, both_passes(serve, inputs, step(length)))


def assert_decodes_like_eager(compiled, device, buffer=None):
    query, rows, cache = (tensor.detach() for tensor in serving_inputs(device))
    expected_cache, address = cache.clone(), cache.data_ptr()
    for length in range(2, 13):
        if buffer:
            buffer.load(step(length))
        arguments, plan = (query * length, rows * length), buffer or step(length)
        assert_same_bits(compiled(*arguments, cache, plan), serve(*arguments, expected_cache, plan))
    assert_same_bits(cache, expected_cache)
    assert cache.data_ptr() == address


def test_a_new_plan_does_not_recompile_training(device, backend):
    assert_trains_like_eager(torch.compile(serve, fullgraph=True, backend=backend), device)
    assert backend.frame_count == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("has_buffer", [False, True])
def test_a_new_plan_does_not_recompile_decoding(device, backend, mode, has_buffer):
    buffer = wm.PlanBuffer(4, 7, 2, 2, 12) if has_buffer else None
    with mode():
        assert_decodes_like_eager(torch.compile(serve, fullgraph=True, backend=backend), device, buffer)
    assert backend.frame_count == 1


def test_a_plan_built_inside_a_compiled_function_breaks_the_graph_and_works(device, backend):
    compiled = torch.compile(lambda *arguments: serve(*arguments[:-1], step(arguments[-1])), backend=backend)
    for length in 4, 10:
        inputs = serving_inputs(device)
        assert_same_bits(both_passes(compiled, inputs, length), both_passes(serve, inputs, step(length)))


@pytest.mark.gpu
@each_case
def test_cuda_graphs_of_torch_compile(cuda, case):
    compiled = torch.compile(case.ours, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # a warm-up, a recording and two replays
        inputs = case.inputs(cuda)
        torch.compiler.cudagraph_mark_step_begin()
        assert_like_eager(case, both_passes(compiled, inputs, plan_of()), both_passes(case.ours, inputs, plan_of()))


@pytest.mark.gpu
def test_cuda_graphs_of_torch_compile_follow_each_new_plan(cuda):
    compiled = torch.compile(
        lambda query, *others: serve(query * 2 / 2, *others), fullgraph=True, mode="reduce-overhead"
    )
    assert_trains_like_eager(compiled, cuda)
    with torch.no_grad():
        assert_decodes_like_eager(compiled, cuda)


@pytest.mark.gpu
@each_case
def test_both_passes_in_a_captured_graph(cuda, case):
    inputs, plan, graph = case.inputs(cuda), plan_of(), torch.cuda.CUDAGraph()
    both_passes(case.ours, case.inputs(cuda), plan)
    with torch.cuda.graph(graph):
        results = both_passes(case.ours, inputs, plan)
    fresh = case.inputs(cuda)
    for tensor, values in zip(inputs, fresh, strict=True):
        tensor.detach().copy_(values)
    graph.replay()
    assert_same_bits(results, both_passes(case.ours, fresh, plan))
