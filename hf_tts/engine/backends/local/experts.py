"""Mixture-of-experts layers with no host synchronization, so that they run in CUDA graphs.

transformers' `grouped_mm` has none in bf16 on Hopper and Blackwell data center GPUs. Elsewhere it reads the group sizes
on the host, and `batched_mm` copies an expert's weights for every token.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from hf_tts.kernels.experts_triton import apply_grouped_linear

_NATIVE_COMPUTE_CAPABILITIES = (9, 10)


def replace_synchronizing_experts(model_copy: nn.Module) -> None:
    for module in model_copy.modules():
        if _is_plain_experts(module) and not _has_native_grouped_mm(module):
            vars(module)["forward"] = partial(_run_experts, module)


def _is_plain_experts(module: Any) -> bool:
    """Whether transformers' experts interface describes the module, and nothing has quantized or wrapped it."""
    if not hasattr(module, "has_gate") or not type(module).__module__.startswith("transformers.models."):
        return False
    if "forward" in vars(module) or getattr(module, "has_post_expert_norm", False):
        return False
    return all(
        type(weight) is nn.Parameter and weight.is_cuda and weight.itemsize > 1 for weight in module.parameters()
    )


def _has_native_grouped_mm(module: Any) -> bool:
    weight = module.down_proj
    is_native = torch.cuda.get_device_capability(weight.device)[0] in _NATIVE_COMPUTE_CAPABILITIES
    return is_native and weight.dtype == torch.bfloat16 and module.config._experts_implementation == "grouped_mm"


def _run_experts(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    expert_ids, order = top_k_index.flatten().sort()
    offsets = torch.searchsorted(expert_ids, torch.arange(len(module.down_proj) + 1, device=expert_ids.device))

    def project(name: str, inputs: torch.Tensor) -> torch.Tensor:
        weights = getattr(module, name)
        with torch.cuda.device_of(weights):
            inputs = inputs.to(weights.dtype).contiguous()
            output = apply_grouped_linear(inputs, weights if module.is_transposed else weights.mT, offsets)
        return output + getattr(module, f"{name}_bias")[expert_ids] if module.has_bias else output

    rows = hidden_states[order // top_k_index.shape[1]]
    rows = (
        module._apply_gate(project("gate_up_proj", rows))
        if module.has_gate
        else module.act_fn(project("up_proj", rows))
    )
    rows = project("down_proj", rows)
    rows = torch.empty_like(rows).index_copy_(0, order, rows).view(*top_k_index.shape, -1)
    return (rows.float() * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
