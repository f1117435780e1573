"""Calls a model on a flat row of tokens, with the engine's attention in place of its own."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

from hf_tts.engine.backends.local.layer_specs import get_kv_source_layers

_ATTENTION_NAME = "hf_tts_tree"

# Takes the attention module, then query, key and value as (tokens, heads, dim), the scale, the window or 0, the softcap
# or 0, and the sinks or None. It writes the key and value to the cache, and returns (tokens, heads, value_dim).
type AttentionFn = Callable[..., torch.Tensor]


def set_tree_attention(model_copy: PreTrainedModel) -> None:
    AttentionInterface.register(_ATTENTION_NAME, _call_tree_attention)
    config = model_copy.config.get_text_config()  # a vision encoder keeps its own attention
    source_layers = get_kv_source_layers(config)
    for module in model_copy.modules():
        if getattr(module, "is_kv_shared_layer", False):  # it stores the source layer's keys again, in the same slots
            vars(module)["layer_idx"] = source_layers.get(vars(module)["layer_idx"], module.layer_idx)
    config._attn_implementation = _ATTENTION_NAME


def run_forward(
    model: PreTrainedModel,
    token_ids: torch.Tensor,
    positions: torch.Tensor,
    attention: AttentionFn,
    logits_to_keep: int | torch.Tensor = 0,
    **extra_inputs: Any,
) -> torch.Tensor:
    """Logits of shape `(rows, vocab_size)`. The model must have had `set_tree_attention`."""
    if (
        isinstance(logits_to_keep, int) and logits_to_keep
    ):  # given a count, Gemma 4 drops queries before its last layers
        logits_to_keep = torch.arange(len(token_ids) - logits_to_keep, len(token_ids), device=token_ids.device)
    inputs = {"input_ids": token_ids[None].long(), "position_ids": positions[None].long()} | extra_inputs
    options = {"use_cache": False, "return_dict": True, "logits_to_keep": logits_to_keep}
    return model(**inputs, **options, tree_attention=attention).logits[0]


def _call_tree_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    tree_attention: AttentionFn,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    # Under autocast, RoPE leaves queries and keys in a wider dtype than values.
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    scale = scaling or query.shape[-1] ** -0.5
    return tree_attention(module, query, key, value, scale, sliding_window or 0, softcap or 0.0, s_aux)[None], None
