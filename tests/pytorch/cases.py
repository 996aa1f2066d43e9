"""A small call of each function, beside its formula in plain PyTorch."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import warpmark as wm
import warpmark.torch as wt
from warpmark_bench.errors import allowed_error

WIDTH = 16  # one for all, since each width is another kernel to build


class Case(NamedTuple):
    """Both functions take the inputs of `shapes(size)` and then the plan of that size, and return tensors."""

    shapes: Callable
    ours: Callable
    formula: Callable
    uncast: tuple[int, ...] = ()  # the inputs that are always float32

    def inputs(self, device, size=5, dtype=torch.float32):
        tensors = [torch.randn(shape, device=device) / 2 for shape in self.shapes(size)]
        tensors = [tensor if at in self.uncast else tensor.to(dtype) for at, tensor in enumerate(tensors)]
        return [tensor.requires_grad_() for tensor in tensors]


def plan_of(size=5):
    """Two sequences that share their first page, and a row of an empty one."""
    rows = [(0, 4 + row) for row in range(size - 2)] + [(1, 5), (2, 0)]
    return wm.PagePlan(4, 7, [[2, 0, 5, 6], [2, 3], []], [size + 2, 6, 0], *zip(*rows, strict=True))


def recurrent_formula(query, value, state=None, decay=None, key=None, include_current=False):
    key = query if key is None else key
    state = 0 * key[:, :, 0, :, None] * value[:, :, 0, None] if state is None else state
    contexts = []
    for token in range(query.shape[2]):
        updated = state + key[:, :, token, :, None] * value[:, :, token, None]
        contexts.append(query[:, :, token, None] @ (updated if include_current else state))
        state = updated if decay is None else decay[:, None, None] * updated
    return torch.cat(contexts, 2), state


def softmax_formula(query, key, value, is_seen, scale):
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    is_blind = ~is_seen.any(-1, keepdim=True)
    scores = (scale * query @ key.mT).masked_fill(~is_seen & ~is_blind, -torch.inf)
    output, lse = scores.softmax(-1) @ value, scores.logsumexp(-1, keepdim=True)
    return output.masked_fill(is_blind, 0), lse.masked_fill(is_blind, -torch.inf)[..., 0]


def paged_formula(query, key_cache, value_cache, plan, scale):
    tokens = torch.arange(plan.lengths.max())
    pages = torch.tensor(plan.tables[plan.sequence_ids]).clamp(min=0)[:, tokens // plan.page_size]
    key, value = (cache[pages, tokens % plan.page_size].transpose(1, 2) for cache in (key_cache, value_cache))
    ends = torch.tensor(plan.lengths[plan.sequence_ids].clip(max=plan.positions + 1))
    is_seen = (tokens < ends[:, None, None, None]).to(query.device)
    output, lse = softmax_formula(query[:, :, None], key, value, is_seen, scale)
    return output[:, :, 0], lse[:, :, 0]


def append_formula(cache, rows, plan):
    cache = cache.clone()
    for row, sequence, position in zip(rows, plan.sequence_ids, plan.positions, strict=True):
        if plan.lengths[sequence]:
            cache[plan.tables[sequence, position // plan.page_size], position % plan.page_size] = row
    return (cache,)


def product_formula(a, b, epilogue):
    result = a @ b
    for step in epilogue:
        result = getattr(torch.nn.functional, step)(result) if isinstance(step, str) else result + step
    return result


def _by_head(*tensors):
    return [tensor.transpose(1, 2) for tensor in tensors]


def _padded(query, key, value, _):
    key_range = torch.arange(2, dtype=torch.int32, device=query.device)[:, None].expand(2, 2) * 3
    key_range = key_range + torch.arange(2, dtype=torch.int32, device=query.device) * 6  # [[0, 6], [3, 9]]
    return wt.attention(*_by_head(query, key, value), causal=True, scale=0.3, key_range=key_range)


def _padded_formula(query, key, value, _):
    rows, keys = torch.arange(query.shape[1])[:, None], torch.arange(key.shape[1])
    starts = torch.tensor([0, 3]).view(2, 1, 1, 1)
    is_seen = (keys <= rows + len(keys) - len(rows)) & (starts <= keys) & (keys < starts + 6)
    return softmax_formula(*_by_head(query, key, value), is_seen.to(query.device), 0.3)


def _retnet(query, value, key, _):
    query, value, key = _by_head(query, value, key)
    return wt.recurrent_attention(query, value, key=key, include_current=True)[:1]


def _retnet_formula(query, value, key, _):
    return recurrent_formula(*_by_head(query, value), key=key.transpose(1, 2), include_current=True)[:1]


def _mla_formula(query, query_rope, latents, ropes, plan):
    return paged_formula(torch.cat([query, query_rope], -1), torch.cat([latents, ropes], -1), latents, plan, 0.2)


CASES = {
    "recurrent": Case(
        lambda size: [(2, 2, size, WIDTH), (2, 1, size, WIDTH), (2, 2, WIDTH, WIDTH), (2,)],
        lambda *inputs: wt.recurrent_attention(*inputs[:-1], return_state=True),
        lambda *inputs: recurrent_formula(*inputs[:-1]),
        uncast=(2, 3),
    ),
    "retnet": Case(lambda size: [(2, size, 2, WIDTH)] * 3, _retnet, _retnet_formula),
    # Wide enough that the forward pass keeps its scores.
    "bdh": Case(
        lambda size: [(2, 2, size, 136), (2, 1, size, WIDTH)],
        lambda query, value, _: wt.recurrent_attention(query, value)[:1],
        lambda query, value, _: recurrent_formula(query, value)[:1],
    ),
    "dense": Case(lambda size: [(2, size, 4, WIDTH), *[(2, size + 2, 2, WIDTH)] * 2], _padded, _padded_formula),
    "paged": Case(
        lambda size: [(size, 4, WIDTH), *[(7, 4, 2, WIDTH)] * 2],
        wt.paged_attention,
        lambda *arguments: paged_formula(*arguments, WIDTH**-0.5),
    ),
    "mla": Case(
        lambda size: [(size, 2, WIDTH), (size, 2, 8), (7, 4, 1, WIDTH), (7, 4, 1, 8)],
        lambda *arguments: wt.paged_mla(*arguments, scale=0.2),
        _mla_formula,
    ),
    "append": Case(
        lambda size: [(7, 4, 2, WIDTH), (size, 2, WIDTH)],
        lambda *arguments: (wt.append_to_cache(*arguments),),
        append_formula,
    ),
    "matmul": Case(
        lambda size: [(2, size, WIDTH), (WIDTH, 24), (24,)],
        lambda a, b, bias, _: (wt.matmul(a, b, epilogue=["relu", bias, "gelu"]),),
        lambda a, b, bias, _: (product_formula(a, b, ["relu", bias, "gelu"]),),
    ),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def weights_like(result):
    """Values that every type holds exactly."""
    steps = torch.arange(result.numel(), device=result.device)
    return ((steps * 37 % 101 - 50) / 64).view(result.shape).to(result.dtype)


def both_passes(function, inputs, plan, through=slice(None)):
    """The results, and then the gradients of a loss on some of them."""
    results = function(*inputs, plan)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    weights = [weights_like(result) for result in results[through]]
    grads = torch.autograd.grad(results[through], leaves, weights, materialize_grads=True)
    return [tensor.detach().clone() for tensor in (*results, *grads)]


def in_float64(tensors):
    return [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in tensors]


def assert_same_bits(tensors, others):
    torch.testing.assert_close(tensors, others, rtol=0, atol=0)


def error_of(tensor, exact):
    """The relative error. Infinities must be equal, and so must all of a result that is zero."""
    difference = torch.where(tensor == exact, 0, tensor.double() - exact)
    return float(difference.norm() / exact.nan_to_num(neginf=0).norm().clamp(min=1e-300))


def assert_follows_formula(case, inputs, through=slice(None)):
    ours = both_passes(case.ours, inputs, plan_of(), through)
    plain = both_passes(case.formula, inputs, plan_of(), through)
    exact = both_passes(case.formula, in_float64(inputs), plan_of(), through)
    for our, plains, exacts in zip(ours, plain, exact, strict=True):
        assert (our.shape, our.dtype) == (plains.shape, plains.dtype)
        assert error_of(our, exacts) <= allowed_error("float32", error_of(plains, exacts))


class Recorder(TorchDispatchMode):
    """Lists the calls of warpmark's operators, each with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "warpmark":
            self.calls.append((operator, arguments))
        return operator(*arguments, **options or {})
