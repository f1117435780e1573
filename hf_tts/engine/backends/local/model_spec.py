"""What the engine needs to know about a model: whether a shared KV cache is exact for it, and its length limit."""

from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from transformers import PreTrainedModel

from hf_tts.engine.backends.local import layer_specs

# Each is tested against the literal references. Its layers mix tokens only through the attention interface, and pass
# their window to it.
SUPPORTED_MODEL_TYPES = frozenset(
    {"gemma3_text", "glm4", "glm4_moe", "gpt2", "gpt_neox", "granite", "llama", "mistral", "mixtral", "olmo2", "olmo3"}
    | {"phi3", "qwen2", "qwen3", "qwen3_moe", "seed_oss", "smollm3"}
    | {"gemma2", "gemma4_text", "glm4_moe_lite", "gpt_oss", "ministral3"}
    | {"nemotron_h", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"}  # these have recurrent layers as well
    | {"gemma4", "mistral3", "qwen3_5", "qwen3_5_moe"}  # these contain one of the others, and a vision encoder
)
_KNOWN_LAYER_TYPES = {
    *layer_specs.ATTENTION_LAYER_TYPES,
    *layer_specs.STATELESS_LAYER_TYPES,
    layer_specs.RECURRENT_LAYER_TYPE,
}
_FIXED_ROPE_TYPES = {"default", "linear", "llama3", "proportional", "yarn"}
_DEFAULT_MAX_MODEL_LEN = 32768


def unwrap_model(model: Any) -> PreTrainedModel:
    """The transformers model inside any DDP, `torch.compile` or PEFT wrapper. Its adapters stay in place."""
    if isinstance(model, torch.nn.Module):
        model = extract_model_from_parallel(model, keep_torch_compile=False)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError("`model` uses prompt learning, whose virtual tokens the engine cannot add")
        model = model.get_base_model()
    if not hasattr(model, "generate"):
        raise ValueError(f"`model` must be a causal language model, but is a {type(model).__name__}")
    if model.config.is_encoder_decoder:
        raise ValueError("`model` is an encoder-decoder model, but only decoder-only models are supported")
    return model


def get_unsupported_reason(model: PreTrainedModel) -> str | None:
    """Why the shared KV cache might not be exact for this model, or None if it is."""
    config = model.config.get_text_config()
    if untested := {model.config.model_type, config.model_type} - SUPPORTED_MODEL_TYPES:
        return f"model_type {min(untested)} is not tested with the shared KV cache"
    layer_types = layer_specs.get_layer_types(config)
    if unknown := set(layer_types) - _KNOWN_LAYER_TYPES:
        return f"it has a layer of the unknown type {min(unknown)}"
    if layer_types.count(layer_specs.RECURRENT_LAYER_TYPE) != len(layer_specs.get_recurrent_modules(model)):
        return "it has a recurrent layer of an unknown class"
    if config.model_type == "nemotron_h" and config.use_bias:
        return "padding would change the state of its recurrent layers, whose projections have a bias"
    if not all(type(part).forward.__module__.startswith("transformers.") for part in (model, model.base_model)):
        return "its forward() is not transformers' own"
    if has_length_dependent_rope(model):
        return "its RoPE depends on the longest sequence in a forward pass"
    if getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"):
        return "its attention is not causal"
    return None


def get_input_device(model: PreTrainedModel) -> torch.device:
    """Where the embedding layer runs. Offloaded weights are on the meta device, and accelerate's hook knows where."""
    embeddings = model.get_input_embeddings()
    if (device := getattr(getattr(embeddings, "_hf_hook", None), "execution_device", None)) is not None:
        return torch.device(device)
    devices = (parameter.device for module in (embeddings, model) for parameter in module.parameters())
    return next((device for device in devices if device.type != "meta"), torch.device("cpu"))


def has_length_dependent_rope(model: PreTrainedModel) -> bool:
    return any(rope.get("rope_type", "default") not in _FIXED_ROPE_TYPES for rope in _get_rope_parameters(model))


def get_rope_switch_length(model: PreTrainedModel) -> int | None:
    """The length past which LongRoPE changes every position's encoding."""
    longropes = (rope for rope in _get_rope_parameters(model) if rope.get("rope_type") == "longrope")
    return next((rope["original_max_position_embeddings"] for rope in longropes), None)


def get_max_model_len(model: PreTrainedModel) -> int:
    stated = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _DEFAULT_MAX_MODEL_LEN
    yarns = (rope for rope in _get_rope_parameters(model) if rope.get("rope_type") == "yarn")
    return max([stated, *(int((r.get("factor") or 1) * r["original_max_position_embeddings"]) for r in yarns)])


def _get_rope_parameters(model: PreTrainedModel) -> list[dict[str, Any]]:
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return [by_layer_type for by_layer_type in rope.values() if isinstance(by_layer_type, dict)] or [rope]
