"""Models of Transformers give what they give with SDPA, or refuse."""

import copy

import pytest
import torch

import warpmark.torch as wt
from tests.pytorch.cases import WIDTH, error_of
from warpmark_bench.errors import allowed_error

transformers = pytest.importorskip("transformers")

LENGTH, VOCABULARY = 12, 50
SIZES = {"hidden_size": 4 * WIDTH, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
GROUPED = {"num_key_value_heads": 2, "head_dim": WIDTH, "intermediate_size": 32}
NO_DROPOUT = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
OPTIONS = {"gpt2": NO_DROPOUT | {"scale_attn_by_inverse_layer_idx": True}, "llama": GROUPED}
each_model = pytest.mark.parametrize("model_type", OPTIONS)
each_padding = pytest.mark.parametrize("padding", [None, "left", "right"])


def models(model_type, device, builder=transformers.AutoModelForCausalLM, **options):
    """One with warpmark, and its twin with SDPA. Large weights make attention matter."""
    wt.register_with_transformers()
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    options = SIZES | tokens | {"initializer_range": 0.2} | OPTIONS.get(model_type, {}) | options
    config = transformers.AutoConfig.for_model(model_type, **options)
    ours = builder.from_config(config, attn_implementation="warpmark").to(device)
    twin = copy.deepcopy(ours)
    twin.set_attn_implementation("sdpa")
    return ours, twin


def batch(device, padding=None, length=LENGTH):
    tokens = torch.randint(1, VOCABULARY, (3, length), device=device)
    if padding is None:
        return {"input_ids": tokens}
    mask = (torch.arange(length) < torch.tensor([[length], [length // 2], [2]])).long().to(device)
    return {"input_ids": tokens, "attention_mask": mask.flip(1) if padding == "left" else mask}


def logits_and_gradients(model, inputs, **options):
    """On the real tokens. The gradients of all parameters count as one."""
    logits = model(**inputs, **options)[0][inputs.get("attention_mask", inputs["input_ids"]) != 0]
    loss = -logits.double().log_softmax(-1)[:, 1].mean()
    grads = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return logits.detach(), torch.cat([grad.flatten() for grad in grads])


def assert_as_accurate_as_sdpa(ours, twin, inputs, dtype="float32", **options):
    """The accuracy rule, with SDPA as the plain formula."""
    results, plain = (logits_and_gradients(model, inputs, **options) for model in (ours, twin))
    exact = logits_and_gradients(copy.deepcopy(twin).double(), inputs, **options)
    for our, plains, exacts in zip(results, plain, exact, strict=True):
        assert error_of(our, exacts) <= allowed_error(dtype, error_of(plains, exacts))


@each_model
@each_padding
def test_logits_and_gradients(device, model_type, padding):
    assert_as_accurate_as_sdpa(*models(model_type, device), batch(device, padding))


@pytest.mark.gpu
@each_model
@each_padding
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_logits_and_gradients_in_16_bits(cuda, model_type, padding, dtype):
    ours, twin = (model.to(getattr(torch, dtype)) for model in models(model_type, cuda))
    assert_as_accurate_as_sdpa(ours, twin, batch(cuda, padding, 333), dtype)


@each_model
@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_greedy_tokens(device, model_type, padding, cache):
    inputs = batch(device, padding)
    options = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    ours, twins = (model.eval().generate(**inputs, **options) for model in models(model_type, device))
    assert ours.shape == (3, LENGTH + 5) and torch.equal(ours, twins)


@pytest.mark.gpu
def test_greedy_tokens_when_generate_compiles(cuda):
    (ours, twin), inputs = models("llama", cuda), batch(cuda, "left")
    options = {"max_new_tokens": 8, "do_sample": False}
    tokens = ours.eval().generate(**inputs, **options, cache_implementation="static")
    assert torch.equal(tokens, twin.eval().generate(**inputs, **options))


@pytest.mark.parametrize("is_static", [False, True])
@torch.no_grad()
def test_prompt_in_two_pieces(device, is_static):
    (ours, twin), (tokens, mask) = models("llama", device), batch(device, "left").values()
    cache = transformers.StaticCache(ours.config, 20) if is_static else transformers.DynamicCache()
    ours(tokens[:, :7], mask[:, :7], past_key_values=cache)
    logits, is_real = ours(tokens[:, 7:], mask, past_key_values=cache).logits, mask[:, 7:] != 0
    torch.testing.assert_close(logits[is_real], twin(tokens, mask).logits[:, 7:][is_real], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("padding", [None, "right"])
def test_bidirectional_model(device, padding):
    options = {"intermediate_size": 32, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    assert_as_accurate_as_sdpa(*models("bert", device, transformers.AutoModel, **options), batch(device, padding))


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_compiled_model_with_checkpointing(device, padding):
    ours, twin = models("llama", device, num_hidden_layers=1, use_cache=False)
    ours.gradient_checkpointing_enable()
    ours.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert_as_accurate_as_sdpa(ours, twin, batch(device, padding))


def test_window_is_taken_until_it_hides_a_key(device):
    ours, twin = models("mistral", device, **GROUPED, sliding_window=LENGTH)
    assert_as_accurate_as_sdpa(ours, twin, batch(device, "left"))
    with pytest.raises(ValueError, match="a window shorter than the sequence"):
        ours(**batch(device, length=LENGTH + 1))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"attention_mask": torch.tensor([[1, 0, 1, 1]])}, "padding between tokens"),
        ({"position_ids": torch.tensor([[0, 1, 0, 1]]), "use_cache": False}, "packed sequences"),
        ({"attention_mask": torch.ones(1, 1, 4, 4, dtype=torch.bool)}, r"has shape \(1, 1, 4, 4\)"),
        ({"output_attentions": True}, "was given output_attentions"),
    ],
)
def test_what_cannot_be_honoured_is_refused(device, extra, message):
    extra = {name: value.to(device) if torch.is_tensor(value) else value for name, value in extra.items()}
    with pytest.raises(ValueError, match=message):
        models("llama", device)[0](torch.ones(1, 4, dtype=torch.long, device=device), **extra)


def test_compiled_model_stops_at_a_mask_that_it_cannot_honour(emulator):
    ours, _ = models("llama", "cpu", num_hidden_layers=1, use_cache=False)
    with pytest.raises(RuntimeError, match="padding between tokens") as refusal:
        torch.compile(ours, fullgraph=True, backend="eager")(torch.tensor([[1, 2, 3]]), torch.tensor([[1, 0, 1]]))
    assert not set(str(refusal.value)) & set("'\"")  # on a GPU they would end the kernel's string


def test_dropout_is_refused_in_training_alone(device):
    ours, inputs = models("gpt2", device, attn_pdrop=0.1)[0], batch(device)
    with pytest.raises(ValueError, match=r"attention dropout is 0\.1"):
        ours(**inputs)
    assert ours.eval()(**inputs).logits.isfinite().all()


def test_capped_scores_are_refused(device):
    with pytest.raises(ValueError, match="was given softcap"):
        models("gemma2", device, **GROUPED)[0](**batch(device))
