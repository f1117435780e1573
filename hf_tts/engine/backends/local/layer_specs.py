"""What each layer of a model keeps between tokens: keys and values, a recurrent state, or nothing."""

import math
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

ATTENTION_LAYER_TYPES = frozenset({"full_attention", "sliding_attention"})
RECURRENT_LAYER_TYPE = "linear_attention"
STATELESS_LAYER_TYPES = frozenset({"mlp", "moe"})
# By the suffix of a recurrent module's class name, its attributes that give the shape of its float32 state.
_STATE_DIMENSIONS = {
    "GatedDeltaNet": ("num_v_heads", "head_k_dim", "head_v_dim"),
    "Mamba2Mixer": ("num_heads", "head_dim", "ssm_state_size"),
}


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def get_layer_types(config: PretrainedConfig) -> list[str]:
    return list(getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers)


def get_kv_source_layers(config: PretrainedConfig) -> dict[int, int]:
    """For each layer that reuses keys and values, as Gemma 4's last layers do, the layer that computes them."""
    layer_types = get_layer_types(config)
    num_sources = len(layer_types) - (getattr(config, "num_kv_shared_layers", None) or 0)
    last_by_type = {layer_type: index for index, layer_type in enumerate(layer_types[:num_sources])}
    return {index: last_by_type.get(layer_types[index], index) for index in range(num_sources, len(layer_types))}


def count_kv_elements(config: PretrainedConfig) -> int:
    """The elements of one token's keys and values in all layers. A layer of an unknown type counts as attention."""
    shared_layers, types_without_kv = get_kv_source_layers(config), {RECURRENT_LAYER_TYPE, *STATELESS_LAYER_TYPES}
    return sum(
        _count_layer_kv_elements(config.per_layer_config[index] if config.is_heterogeneous else config)
        for index, layer_type in enumerate(get_layer_types(config))
        if layer_type not in types_without_kv and index not in shared_layers
    )


def get_recurrent_modules(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__.endswith(tuple(_STATE_DIMENSIONS))]


def get_state_specs(model: PreTrainedModel, input_device: torch.device) -> list[TensorSpec]:
    """One sequence's recurrent state: for each recurrent module, its convolution's last inputs and then its matrix."""
    specs = []
    module: Any
    for module in get_recurrent_modules(model):
        names = next(names for suffix, names in _STATE_DIMENSIONS.items() if type(module).__name__.endswith(suffix))
        weight = module.conv1d.weight
        device = input_device if weight.is_meta else weight.device
        specs.append(TensorSpec((weight.shape[0], weight.shape[2]), weight.dtype, device))
        specs.append(TensorSpec(tuple(getattr(module, name) for name in names), torch.float32, device))
    return specs


def _count_layer_kv_elements(config: Any) -> int:
    num_heads = getattr(config, "num_attention_heads", None) or 1
    if getattr(config, "kv_lora_rank", None):  # latent attention reaches the attention function expanded
        return num_heads * (config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    return 2 * (getattr(config, "num_key_value_heads", None) or num_heads) * head_dim
