"""One decode step of the recurrent module of Qwen3.5 and Qwen3-Next, which updates each state where it is stored.

The module's own step makes several copies of all states, and those of a few rows are as large as the weights.
"""

from typing import Any

import torch
from torch import nn
from torch.nn.functional import silu, softplus

_CLASS_NAMES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet")
_L2_NORM_EPSILON = 1e-6


def supports_in_place_decode(module: Any) -> bool:
    """Whether nothing has wrapped or replaced the code that `decode_gated_delta_net` stands in for."""
    if type(module).__name__ not in _CLASS_NAMES or module.activation != "silu" or type(module.conv1d) is not nn.Conv1d:
        return False
    is_original = type(module).forward.__module__.startswith("transformers.")
    return is_original and not any("forward" in vars(part) for part in (module, module.conv1d))


def decode_gated_delta_net(module: Any, hidden_states: torch.Tensor, conv_rows: Any, matrix_rows: Any) -> torch.Tensor:
    """`hidden_states` is `(rows, 1, hidden_size)`. `conv_rows` and `matrix_rows` are `StateRows`."""
    num_rows = len(hidden_states)
    mixed, gate, b, a = (tensor.reshape(num_rows, -1) for tensor in _project(module, hidden_states))
    conv_state = conv_rows.gather()
    conv_state = torch.cat([conv_state[..., 1:], mixed[..., None].to(conv_state.dtype)], dim=-1)
    conv_rows.scatter(conv_state)
    mixed = silu((conv_state.float() * module.conv1d.weight[:, 0]).sum(-1))

    query_key = mixed[:, : 2 * module.key_dim].view(num_rows, -1, 1, module.head_k_dim)
    query_key = query_key * (query_key.square().sum(-1, keepdim=True) + _L2_NORM_EPSILON).rsqrt()
    query, key = query_key.expand(-1, -1, module.num_v_heads // module.num_k_heads, -1).flatten(1, 2).chunk(2, dim=1)
    value = mixed[:, 2 * module.key_dim :].view(num_rows, -1, module.head_v_dim)
    decay = (-module.A_log.float().exp() * softplus(a.float() + module.dt_bias)).exp()
    with torch.autocast(hidden_states.device.type, enabled=False):
        output = matrix_rows.apply_delta_rule(query * module.head_k_dim**-0.5, key, value, decay, b.sigmoid().float())
    output = module.norm(output.to(gate.dtype).view(-1, module.head_v_dim), gate.reshape(-1, module.head_v_dim))
    return module.out_proj(output.view(num_rows, 1, -1))


def _project(module: Any, hidden_states: torch.Tensor) -> list[torch.Tensor]:
    """The concatenated query, key and value, the output gate, and the inputs of beta and of the decay."""
    if hasattr(module, "in_proj_qkv"):
        projections = module.in_proj_qkv, module.in_proj_z, module.in_proj_b, module.in_proj_a
        return [projection(hidden_states) for projection in projections]
    parts = module.fix_query_key_value_ordering(module.in_proj_qkvz(hidden_states), module.in_proj_ba(hidden_states))
    return [torch.cat([part.flatten(1) for part in parts[:3]], dim=1), *parts[3:]]
