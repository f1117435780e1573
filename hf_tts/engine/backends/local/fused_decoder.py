"""The forward pass of a dense Llama-style model on fused Triton kernels, which read its weights in place."""

__lazy_modules__ = [  # `get_unsupported_reason` does not need Triton
    "hf_tts.kernels.attention_triton",
    "hf_tts.kernels.launch_triton",
    "hf_tts.kernels.layers_triton",
    "hf_tts.kernels.linear_triton",
]

import sys
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.activations import SiLUActivation

from hf_tts.engine.backends.local.model_copy import has_hub_kernel
from hf_tts.kernels.attention import AttentionMetadata
from hf_tts.kernels.attention_triton import attend
from hf_tts.kernels.launch_triton import get_device_limits
from hf_tts.kernels.layers_triton import add_rms_norm, apply_rope_and_cache
from hf_tts.kernels.linear_triton import apply_gated_linear, apply_linear

CLASS_PREFIXES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3", "smollm3": "SmolLM3"}
STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
DECORATOR_PACKAGES = ("torch.", "transformers.", "kernels.")  # they wrap the functions of an unmodified model
QKV_NAMES = ("q_proj", "k_proj", "v_proj")
# By the last part of a module's name. A string is the suffix of a class of the model's family.
EXPECTED_CLASSES: dict[str, Any] = {
    "": "ForCausalLM",
    "model": "Model",
    "rotary_emb": "RotaryEmbedding",
    "self_attn": "Attention",
    "mlp": "MLP",
    "embed_tokens": (nn.Embedding,),
    "layers": (nn.ModuleList,),
    "act_fn": (SiLUActivation, nn.SiLU),
    **dict.fromkeys(["norm", "input_layernorm", "post_attention_layernorm", "q_norm", "k_norm"], "RMSNorm"),
    **dict.fromkeys([*QKV_NAMES, "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"], (nn.Linear,)),
}


def get_unsupported_reason(model: PreTrainedModel) -> str | None:
    """Why `FusedDecoder` might not compute what the model's own modules do, or None."""
    config = model.config
    if config.model_type not in CLASS_PREFIXES:
        return f"model_type {config.model_type!r} is not one of {', '.join(CLASS_PREFIXES)}"
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return "a global forward hook is registered"
    for name, module in model.named_modules(remove_duplicate=False):
        if reason := _get_module_reason(name.rpartition(".")[2], module, config.model_type):
            return f"{name or 'the model'} {reason}"
    embedding = model.model.embed_tokens.weight
    if embedding.dtype not in (torch.float16, torch.bfloat16):
        return f"dtype {embedding.dtype} is not float16 or bfloat16"
    for name, parameter in model.named_parameters():
        if type(parameter) is not nn.Parameter or not parameter.is_contiguous():
            return f"{name} is not a plain contiguous Parameter"
        if (parameter.dtype, parameter.device) != (embedding.dtype, embedding.device):
            return f"{name} is {parameter.dtype} on {parameter.device}, not {embedding.dtype} on {embedding.device}"
        if name.endswith(".bias") and name.split(".")[-2] not in QKV_NAMES:
            return f"{name} exists, but only the Q, K and V projections may have a bias"
    if any(
        len({getattr(layer.self_attn, name).bias is None for name in QKV_NAMES}) > 1 for layer in _get_layers(model)
    ):
        return "only some of the Q, K and V projections have a bias"
    if (rope_type := model.model.rotary_emb.rope_type) not in STATIC_ROPE_TYPES:
        return f"rope_type {rope_type!r} depends on the sequence length"
    if not getattr(config, "is_causal", True):
        return "config.is_causal is False"
    return None


def _get_module_reason(name: str, module: nn.Module, model_type: str) -> str | None:
    module_class, expected = type(module), "DecoderLayer" if name.isdigit() else EXPECTED_CLASSES.get(name, ())
    if isinstance(expected, str):
        source = f"transformers.models.{model_type}.modeling_{model_type}"
        is_expected = (module_class.__module__, module_class.__name__) == (
            source,
            CLASS_PREFIXES[model_type] + expected,
        )
    else:
        is_expected = module_class in expected
    if not is_expected:
        return f"has the unsupported class {module_class.__module__}.{module_class.__name__}"
    is_replaced = "forward" in vars(module) and not has_hub_kernel(module)
    if is_replaced or (name != "layers" and not _is_defined_with(module_class.forward, module_class)):
        return "has a replaced forward method"
    if name == "self_attn":
        apply_rope = sys.modules[module_class.__module__].apply_rotary_pos_emb
        if not apply_rope.__module__.startswith(DECORATOR_PACKAGES):
            return "calls a replaced apply_rotary_pos_emb"
    # transformers leaves its own hooks after a call with `output_hidden_states`. They are inactive in other calls.
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    if any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks):
        return "has a forward hook"
    return None


def _is_defined_with(function: Any, module_class: type) -> bool:
    """Whether `function` comes from the file of `module_class`, and its decorators from `DECORATOR_PACKAGES`."""
    while True:
        source = getattr(function, "__globals__", {}).get("__name__", "")
        if not hasattr(function, "__wrapped__"):
            return source == module_class.__module__
        if not source.startswith(DECORATOR_PACKAGES):
            return False
        function = function.__wrapped__


def _get_layers(model: PreTrainedModel) -> list[Any]:
    return list(model.model.layers)[: model.config.num_hidden_layers]


class FusedDecoder:
    """Eight or nine launches for each layer of a model for which `get_unsupported_reason` returns None.

    Args:
        pdl: Use programmatic dependent launch where the device supports it.
    """

    def __init__(self, model: PreTrainedModel, *, pdl: bool = False) -> None:
        self._model = model
        self._pdl = pdl and get_device_limits(model.device).supports_pdl

    @torch.no_grad()
    def __call__(
        self,
        token_ids: torch.Tensor,
        metadata: AttentionMetadata,
        max_group_size: int,
        cache_descriptors: torch.Tensor,
        logits: torch.Tensor | None,
    ) -> None:
        """Run one forward pass and write its keys and values to the cache, with no device synchronization.

        Args:
            token_ids: Int32, `(tokens,)`. Those of padding queries must be in the vocabulary too.
            max_group_size: An upper bound on the number of queries in a group of `metadata`.
            cache_descriptors: Int64, `(layers, 3)`. See `attention_triton`.
            logits: The output, `(tokens, vocab_size)` in the model's dtype, or None to only fill the cache.
        """
        decoder, layers, pdl = self._model.model, _get_layers(self._model), self._pdl
        # A prefill has any number of rows, for which the Triton product would compile more variants.
        linear_options = {"force_cublas": logits is None, "pdl": pdl}
        # These are ordinary launches, so the inputs are complete before any dependent launch reads them.
        residual = decoder.embed_tokens(token_ids)
        slots, positions = metadata.queries[0], metadata.queries[1:2]
        cos, sin = (table[0].contiguous() for table in decoder.rotary_emb(residual, positions))
        partials = None
        for index, (layer, cache_descriptor) in enumerate(zip(layers, cache_descriptors.unbind(), strict=True)):
            attention, mlp = layer.self_attn, layer.mlp
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            num_kv_heads = projections[1].weight.shape[0] // attention.head_dim
            hidden = self._add_and_normalize(partials, residual, layer.input_layernorm)
            partials = apply_linear(hidden, [projection.weight for projection in projections], **linear_options)
            query = apply_rope_and_cache(
                partials,
                cos,
                sin,
                slots,
                cache_descriptor,
                num_kv_heads=num_kv_heads,
                biases=[projection.bias for projection in projections],
                use_rope=getattr(attention, "use_rope", True),
                pdl=pdl,
                **_get_qk_norm_options(attention),
            )
            if logits is None and index == len(layers) - 1:
                return
            hidden = attend(
                query,
                cache_descriptor,
                metadata,
                max_group_size,
                num_kv_heads=num_kv_heads,
                scale=attention.scaling,
                window=_get_window(attention),
                output=query,
                pdl=pdl,
            )
            partials = apply_linear(hidden.flatten(1), [attention.o_proj.weight], **linear_options)
            hidden = self._add_and_normalize(partials, residual, layer.post_attention_layernorm)
            hidden = apply_gated_linear(hidden, mlp.gate_proj.weight, mlp.up_proj.weight, **linear_options)
            partials = apply_linear(hidden, [mlp.down_proj.weight], **linear_options)
        torch.mm(self._add_and_normalize(partials, residual, decoder.norm), self._model.lm_head.weight.T, out=logits)

    def _add_and_normalize(self, partials: torch.Tensor | None, residual: torch.Tensor, norm: Any) -> torch.Tensor:
        return add_rms_norm(partials, residual, norm.weight, norm.variance_epsilon, pdl=self._pdl)


def _get_qk_norm_options(attention: Any) -> dict[str, Any]:
    if "q_norm" not in attention._modules:
        return {}
    return {
        "norm_weights": (attention.q_norm.weight, attention.k_norm.weight),
        "eps": attention.q_norm.variance_epsilon,
    }


def _get_window(attention: Any) -> int:
    source = attention.config if attention.config.model_type == "mistral" else attention
    return vars(source).get("sliding_window") or 0
