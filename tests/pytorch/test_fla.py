"""With a key and the current token, recurrent attention is flash-linear-attention's `simple_gla`."""

import pytest
import torch

import warpmark.torch as wt
from tests.pytorch.cases import both_passes, error_of


@pytest.mark.gpu
def test_constant_decay_agrees_with_simple_gla(cuda):
    simple_gla = pytest.importorskip("fla.ops.simple_gla").fused_recurrent_simple_gla  # the form that uses no TF32
    decay = torch.tensor([0.5, 0.9, 0.99, 1.0], device=cuda)
    shapes = [(2, 300, 4, 64)] * 3 + [(2, 4, 64, 64)]
    inputs = [torch.randn(shape, device=cuda, requires_grad=True) for shape in shapes]

    def theirs(query, key, value, state, _):
        return simple_gla(
            query, key, value, g_gamma=decay.log(), scale=1.0, initial_state=state, output_final_state=True
        )

    def ours(query, key, value, state, _):
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        ratio = decay[:, None, None]  # of our states to theirs
        context, state = wt.recurrent_attention(
            query, value, ratio * state, decay, key=key, include_current=True, return_state=True
        )
        return context.transpose(1, 2), state / ratio

    pairs = zip(both_passes(ours, inputs, None), both_passes(theirs, inputs, None), strict=True)
    errors = [error_of(our, their.double()) for our, their in pairs]
    print("context, state, and the gradients of the query, key, value and state:", errors)
    # FLA forms the decay from its logarithm, and that rounding compounds over a memory of a hundred tokens.
    assert max(errors) < 1e-5
