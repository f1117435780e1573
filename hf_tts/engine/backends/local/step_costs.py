"""What a decode step costs on a device, which sets the token budget of look-ahead and drafts.

Costs come from rules fitted to measurements, never from a clock: batch sizes affect rounding, and a seed must give the
same tokens in every run.
"""

from collections.abc import Callable
from typing import NamedTuple

from transformers import PreTrainedModel

from hf_tts.engine.backends.local.cpu_linear import create_step_cost_function, get_memory_bound_batch_size

# On an H100: the time of a step beyond reading the weights, and that of one more row, with the host's work for a draft.
_GPU_BYTES_PER_MS, _GPU_FIXED_MS, _GPU_ROW_MS = 3e9, 0.5, 0.03
_SYNC_FIXED_MS, _SYNC_SEQUENCE_MS = 0.3, 0.04  # the host's work that overlap hides
_EXPERT_ROW_COST = 0.25  # a further row of a mixture of experts reads other experts' weights


class StepCosts(NamedTuple):
    """Times are relative to that of a decode step with one token."""

    memory_bound_batch_size: int  # up to which a step costs little more than that
    get_step_cost: Callable[[int], float] = float  # from the number of tokens
    get_sync_cost: Callable[[int], float] = lambda _: 0.0  # of a step without overlap, from the number of sequences


def estimate_step_costs(model: PreTrainedModel, *, is_cpu: bool) -> StepCosts:
    if is_cpu:
        costs = StepCosts(get_memory_bound_batch_size(model), create_step_cost_function(model))
    else:
        step_ms = _GPU_FIXED_MS + sum(parameter.nbytes for parameter in model.parameters()) / _GPU_BYTES_PER_MS
        costs = StepCosts(
            32,
            lambda num_tokens: 1 + (num_tokens - 1) * _GPU_ROW_MS / step_ms,
            lambda num_sequences: (_SYNC_FIXED_MS + num_sequences * _SYNC_SEQUENCE_MS) / step_ms,
        )
    if not any(
        getattr(model.config.get_text_config(), name, None) for name in ("num_experts_per_tok", "top_k_experts")
    ):
        return costs
    return costs._replace(get_step_cost=lambda count: costs.get_step_cost(count) + (count - 1) * _EXPERT_ROW_COST)
