"""The fused decoder against transformers' forward pass in float32, and the models that it must not accept."""

import copy
import functools
import math

import pytest
import torch
from transformers.models.llama import modeling_llama

from hf_tts.engine.backends.local.fused_decoder import FusedDecoder, get_unsupported_reason
from tests import tiny
from tests.kernel_inputs import DEVICE, HALF_DTYPES, build_descriptor, build_metadata, get_relative_error, to_device

FAMILIES = ["llama", "qwen2_window", "qwen3", "smollm3", "mistral"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}


@torch.no_grad()
def build_models(name, tokenizer, dtype, **overrides):
    """A model in `dtype`, and one with the same weights in float32."""
    pytest.importorskip("triton")
    reference = tiny.model(name, tokenizer, **overrides)
    for parameter in reference.parameters():  # biases and norm weights are initialized to constants
        parameter.copy_((parameter + 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)).to(dtype))
    model = copy.deepcopy(reference.to(DEVICE))
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model, reference


def allocate_caches(model, num_slots):
    config = model.config
    shape = config.num_hidden_layers, 2, config.num_key_value_heads, num_slots, config.head_dim
    caches = torch.full(shape, math.nan, dtype=model.dtype, device=DEVICE)
    return caches, torch.stack([build_descriptor(*layer) for layer in caches])


def build_step(model, token_ids, start, end, padding):
    """The inputs for tokens `start` to `end` of one sequence, and a buffer for their logits."""
    metadata = to_device(build_metadata([[(list(range(1, end + 1)), end - start)]], padding))
    step_ids = torch.nn.functional.pad(token_ids[start:end], (0, padding)).int()
    return step_ids, metadata, torch.empty(len(step_ids), model.config.vocab_size, dtype=model.dtype, device=DEVICE)


@torch.no_grad()
def assert_as_accurate_as_transformers(model, reference, prefill_length, step_sizes, pdl=False):
    assert get_unsupported_reason(model) is None
    token_ids = torch.randint(model.config.vocab_size, (prefill_length + sum(step_sizes),)).to(DEVICE)
    decoder, (_caches, descriptors) = FusedDecoder(model, pdl=pdl), allocate_caches(model, len(token_ids) + 1)
    decoder(*build_step(model, token_ids, 0, prefill_length, 0)[:2], prefill_length, descriptors, None)
    outputs, start = [], prefill_length
    for size in step_sizes:
        step_ids, metadata, logits = build_step(model, token_ids, start, start + size, padding=1)
        decoder(step_ids, metadata, size, descriptors, logits)
        outputs.append(logits[:size])
        start += size
    expected, baseline = (each(token_ids[None]).logits[0, prefill_length:] for each in (reference, model))
    assert get_relative_error(torch.cat(outputs), expected) <= 1.5 * get_relative_error(baseline, expected)


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_are_as_accurate_as_transformers(tokenizer, name, dtype):
    overrides = {"rope_parameters": YARN} if name == "qwen3" else {}
    models = build_models(name, tokenizer, dtype, initializer_range=0.15, **overrides)
    assert_as_accurate_as_transformers(*models, 3, [9])


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_are_as_accurate_as_transformers_for_every_tile_size(tokenizer, name, dtype):
    sizes = {"hidden_size": 768, "intermediate_size": 2080, "num_attention_heads": 6, "head_dim": 128}
    models = build_models(name, tokenizer, dtype, **sizes, vocab_size=1000, initializer_range=0.04)
    assert_as_accurate_as_transformers(*models, 700, [1, 15, 31, 63, 127, 255, 511], pdl=True)


@pytest.mark.cuda
def test_a_graph_replays_exactly_with_a_reallocated_cache(tokenizer):
    sizes = {"hidden_size": 1536, "intermediate_size": 4096, "num_attention_heads": 12, "head_dim": 128}
    model, _ = build_models("qwen2", tokenizer, torch.bfloat16, **sizes, num_hidden_layers=6, initializer_range=0.03)
    decoder, token_ids = FusedDecoder(model, pdl=True), torch.randint(len(tokenizer), (1014,), device=DEVICE)
    caches, descriptors = allocate_caches(model, 1015)
    decoder(*build_step(model, token_ids, 0, 1000, 0)[:2], 1000, descriptors, None)
    step_ids, metadata, logits = build_step(model, token_ids, 1000, 1014, padding=2)
    decoder(step_ids, metadata, 16, descriptors, logits)
    expected, graph = logits[:14].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        decoder(step_ids, metadata, 16, descriptors, logits)
    for num_slots in range(1100, 1300):
        new_caches, new_descriptors = allocate_caches(model, num_slots)
        new_caches[:, :, :, :1001] = caches[:, :, :, :1001]
        descriptors.copy_(new_descriptors)
        logits.zero_()
        graph.replay()
        assert torch.equal(logits[:14], expected)


@pytest.mark.parametrize(
    ("name", "overrides", "dtype", "reason"),
    [
        ("gemma2", {}, torch.float16, "model_type 'gemma2'"),
        ("llama", {}, torch.float32, "dtype torch.float32"),
        ("llama", {"hidden_act": "gelu"}, torch.float16, "act_fn has the unsupported class"),
        ("llama", {"mlp_bias": True}, torch.float16, "gate_proj.bias"),
        ("llama", {"attention_bias": True}, torch.float16, "o_proj.bias"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, torch.float16, "rope_type 'dynamic'"),
    ],
)
def test_unsupported_configurations_have_a_reason(tokenizer, name, overrides, dtype, reason):
    assert reason in get_unsupported_reason(tiny.model(name, tokenizer, **overrides).to(dtype))


class LinearSubclass(torch.nn.Linear):
    pass


def wrap_function(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


MODIFICATIONS = {
    "has a forward hook": lambda mlp, patch: mlp.register_forward_pre_hook(lambda *args: None),
    "up_proj has a replaced forward": lambda mlp, patch: patch(mlp.up_proj, "forward", mlp.up_proj.forward),
    "mlp has a replaced forward": lambda mlp, patch: patch(type(mlp), "forward", wrap_function(type(mlp).forward)),
    "apply_rotary_pos_emb": lambda mlp, patch: patch(modeling_llama, "apply_rotary_pos_emb", lambda *args: args),
    "LinearSubclass": lambda mlp, patch: patch(mlp, "up_proj", LinearSubclass(32, 48, bias=False).half()),
    "is torch.float32": lambda mlp, patch: mlp.float(),
    "contiguous": lambda mlp, patch: patch(mlp.up_proj.weight, "data", mlp.down_proj.weight.data.T),
}


@pytest.mark.parametrize("reason", MODIFICATIONS)
def test_modified_models_have_a_reason(tokenizer, reason, monkeypatch):
    model = tiny.model("llama", tokenizer).half()
    model(torch.tensor([[1]]), output_hidden_states=True)  # leaves transformers' own hooks, which are harmless
    assert get_unsupported_reason(model) is None
    MODIFICATIONS[reason](model.model.layers[1].mlp, monkeypatch.setattr)
    assert reason in get_unsupported_reason(model)
