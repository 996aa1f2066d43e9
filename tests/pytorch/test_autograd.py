"""Results and gradients in eager mode."""

import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import warpmark as wm
import warpmark.torch as wt
from tests.pytorch.cases import (
    CASES,
    WIDTH,
    Recorder,
    assert_follows_formula,
    assert_same_bits,
    both_passes,
    each_case,
    plan_of,
)

pytestmark = pytest.mark.usefixtures("stateless_in_blocks")


@each_case
def test_results_and_gradients_follow_the_formula(device, case):
    assert_follows_formula(case, case.inputs(device))


@pytest.mark.parametrize("name", ["recurrent", "dense", "paged", "mla"])
@pytest.mark.parametrize("result", [0, 1])
def test_loss_on_one_result_alone(device, name, result):
    assert_follows_formula(CASES[name], CASES[name].inputs(device), slice(result, result + 1))


@each_case
def test_each_input_alone_gets_its_gradient(device, case):
    inputs = case.inputs(device)
    for wanted in inputs:
        assert_follows_formula(case, [x.detach().requires_grad_(x is wanted) for x in inputs], slice(1))


@each_case
def test_gradient_of_a_sum(device, case):
    inputs = case.inputs(device)
    output = case.ours(*inputs, plan_of())[0]
    expected = torch.autograd.grad(output, inputs, torch.ones_like(output), retain_graph=True)
    assert_same_bits(torch.autograd.grad(output.sum(), inputs), expected)


@each_case
def test_gradients_that_are_only_a_flag(device, case):
    inputs = case.inputs(device)
    output = case.ours(*inputs, plan_of())[0]
    zeros, ones = torch._efficientzerotensor(output.shape, device=device), torch.ones_like(output)
    for flagged, plain in (zeros, 0 * ones), (torch._neg_view(ones), -ones):
        assert_same_bits(*(torch.autograd.grad(output, inputs, x, retain_graph=True) for x in (flagged, plain)))


@each_case
def test_the_dispatcher_changes_no_bit(device, case):
    inputs = case.inputs(device)
    with Recorder() as recorder:
        dispatched = both_passes(case.ours, inputs, plan_of())
    assert len(recorder.calls) >= 2
    assert_same_bits(dispatched, both_passes(case.ours, inputs, plan_of()))


@pytest.mark.filterwarnings("ignore")
def test_tracing_and_mapping_see_the_operator(device):
    def attend(x):
        return wt.attention(x, x, x)[0]

    first, second = batch = torch.randn(2, 1, 1, 5, WIDTH, device=device)
    assert_same_bits([torch.jit.trace(attend, first)(second), torch.vmap(attend)(batch)[1]], [attend(second)] * 2)


def test_gradients_that_are_not_needed_cost_no_launch(emulator):
    case, counts = CASES["bdh"], []
    for needs_query in (True, False):
        query, value = case.inputs("cpu")
        (context,) = case.ours(query.requires_grad_(needs_query), value, None)
        emulator.launches.clear()
        context.sum().backward()
        counts.append(emulator.launches.count("block_scores"))
    assert counts == [2, 0]  # the value's gradient takes the scores that the forward pass kept


@each_case
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_changes_no_bit(device, case, use_reentrant):
    def layer(*arguments):
        return case.ours(*(tensor * 0.5 for tensor in arguments[:-1]), arguments[-1])[0]

    grads = []
    inputs = case.inputs(device)
    for function in layer, lambda *arguments: checkpoint(layer, *arguments, use_reentrant=use_reentrant):
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        function(*leaves, plan_of()).square().sum().backward()
        grads.append([leaf.grad for leaf in leaves])
    assert_same_bits(*grads)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_activations_are_held_no_longer_than_autograd_needs_them(device, is_checkpointed):
    def layer(query, value):
        activation = query * 2
        held.append(weakref.ref(activation.untyped_storage()))
        return wt.recurrent_attention(activation, value)[0]

    held, inputs = [], CASES["bdh"].inputs(device)
    context = checkpoint(layer, *inputs, use_reentrant=False) if is_checkpointed else layer(*inputs)
    assert (held[0]() is None) == is_checkpointed
    context.sum().backward()
    assert not any(reference() for reference in held)


@each_case
def test_saved_tensors_may_be_offloaded_and_the_plan_dropped(device, case):
    def offloaded(*arguments):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return case.ours(*arguments[:-1], plan_of())

    inputs = case.inputs(device)
    assert_same_bits(both_passes(offloaded, inputs, None), both_passes(case.ours, inputs, plan_of()))


@each_case
def test_second_derivative_is_refused(device, case):
    inputs = case.inputs(device)
    loss = case.ours(*inputs, plan_of())[0].square().sum()
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    grads = torch.autograd.grad(loss, inputs, create_graph=True)
    assert_same_bits(grads, expected)
    with pytest.raises(RuntimeError, match=r"warpmark\.torch\.\w+ has no second derivative"):
        torch.autograd.grad(grads[0].sum() + inputs[0].sum(), inputs[0])


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_forward_mode_is_refused(device):
    query = torch.randn(1, 1, 5, WIDTH, device=device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        wt.attention(forward_ad.make_dual(query, query), query, query)


@pytest.mark.parametrize("name", ["recurrent", "dense", "matmul"])
def test_autocast_casts_all_but_the_state_and_the_decay(device, name):
    case = CASES[name]
    inputs = case.inputs(device)
    with torch.autocast(device, torch.bfloat16):
        results = both_passes(case.ours, inputs, None)

    def cast_by_hand(*arguments):
        return case.ours(*(x if at in case.uncast else x.bfloat16() for at, x in enumerate(arguments[:-1])), None)

    assert [result.dtype for result in results[:3]] == [torch.bfloat16, torch.float32, torch.float32]
    assert_same_bits(results, both_passes(cast_by_hand, inputs, None))


@pytest.mark.parametrize(("cache_type", "row_type"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
@torch.no_grad()
def test_autocast_gives_queries_and_rows_the_type_of_their_cache(device, cache_type, row_type):
    query, cache, _ = CASES["paged"].inputs(device)
    query, cache = query.to(row_type), cache.detach().to(cache_type)
    with torch.autocast(device, torch.bfloat16):
        assert wt.append_to_cache(cache, query[:, :2], plan_of()) is cache
        results = wt.paged_attention(query, cache, cache, plan_of())
    assert_same_bits(results, wt.paged_attention(query.to(cache_type), cache, cache, plan_of()))


def test_transposed_heads_come_back_transposed(device):
    for name in "dense", "retnet":
        inputs = CASES[name].inputs(device)
        output = CASES[name].ours(*inputs, None)[0]
        assert output.transpose(1, 2).is_contiguous()
        assert all(grad.is_contiguous() for grad in torch.autograd.grad(output.sum(), inputs))


def test_append_copies_while_gradients_are_recorded_and_else_writes_in_place(device):
    cache, rows = (tensor.detach() for tensor in CASES["append"].inputs(device))
    before = cache.clone()
    copied = wt.append_to_cache(cache, rows, plan_of())
    with torch.no_grad():
        parameter = cache.detach().requires_grad_()
        assert_same_bits(wt.append_to_cache(parameter, rows, plan_of()), copied)
        assert_same_bits(cache, before)
        assert wt.append_to_cache(cache, rows, plan_of()) is cache
    assert_same_bits(cache, copied)


def test_writing_over_a_cache_that_a_backward_pass_needs_is_noticed(device):
    query, cache, _ = CASES["paged"].inputs(device)
    output, _ = wt.paged_attention(query, cache.requires_grad_(False), cache, plan_of())
    with torch.no_grad():
        wt.append_to_cache(cache, query[:, :2], plan_of())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize(("pages", "sequence_ids"), [(0, [0, 0]), (2, [])])
def test_gradients_of_appending_nothing(device, pages, sequence_ids):
    cache, rows = (torch.ones(*shape, 2, WIDTH, device=device) for shape in ((pages, 4), (len(sequence_ids),)))
    plan = wm.PagePlan(4, pages, [[]], [0], sequence_ids, sequence_ids)
    wt.append_to_cache(cache.requires_grad_(), rows.requires_grad_(), plan).sum().backward()
    assert_same_bits([cache.grad, rows.grad], [torch.ones_like(cache), torch.zeros_like(rows)])


def test_plan_buffer_serves_inference_and_refuses_training(device):
    inputs, buffer = CASES["paged"].inputs(device), wm.PlanBuffer(4, 7, 5, 3, 16)
    buffer.load(plan_of())
    with pytest.raises(TypeError, match="PlanBuffer, which has no backward pass"):
        wt.paged_attention(*inputs, buffer)
    with torch.inference_mode():
        torch.testing.assert_close(wt.paged_attention(*inputs, buffer), wt.paged_attention(*inputs, plan_of()))


def test_a_dropped_plan_frees_its_index_without_the_collector(device):
    plan = plan_of()
    gc.disable()
    try:
        both_passes(CASES["paged"].ours, CASES["paged"].inputs(device), plan)
        tables = weakref.ref(plan.tables)
        del plan
        assert tables() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: wt.attention(x, None, x), TypeError, "key is a NoneType; expected a PyTorch CUDA tensor"),
        (lambda x: wt.attention(x, x, x, scale=x.sum()), TypeError, "scale is a Tensor"),
        (lambda x: wt.attention(x, x.half(), x), TypeError, "key has type float16; expected float32"),
        (lambda x: wt.attention(x, x, x.sum()), ValueError, r"value has shape \(\)"),
        (lambda x: wt.recurrent_attention(x, x, decay=0.9), TypeError, "decay is a float"),
        (lambda x: wt.recurrent_attention(x[0], x), ValueError, r"query has shape \(2, 5, 16\)"),
        (lambda x: wt.recurrent_attention(x.double(), x), TypeError, "query has type float64"),
        (lambda x: wt.paged_attention(x[0], x, x, [0]), TypeError, "plan is a list"),
        (lambda x: wt.paged_mla(x[0], x[0], x, x, plan_of(), scale=None), TypeError, "scale is None"),
        (lambda x: wt.append_to_cache(x, x[0], plan_of()), ValueError, "cache has 1 pages of 2 tokens"),
    ],
)
def test_bad_arguments_are_named(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.zeros(1, 2, 5, WIDTH, device=device, requires_grad=True))


@each_case
def test_host_tensors_are_refused(case):
    with pytest.raises((TypeError, wm.NoDeviceError), match=r"is a host array|no usable GPU"):
        case.ours(*case.inputs("cpu"), plan_of())


@each_case
def test_meta_tensors_give_shapes_without_a_gpu(case):
    results = both_passes(case.ours, case.inputs("meta"), plan_of())
    expected = both_passes(case.formula, case.inputs("cpu"), plan_of())
    assert [result.shape for result in results] == [result.shape for result in expected]
