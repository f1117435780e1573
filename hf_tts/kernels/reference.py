"""Short, slow definitions of what the kernels compute. Tests compare each fast implementation with these."""

import math
from collections.abc import Sequence

import torch
from torch.nn.functional import rms_norm, silu
from transformers.models.llama.modeling_llama import rotate_half

from hf_tts.kernels.attention import AttentionMetadata


def attend_reference(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    metadata: AttentionMetadata,
    scale: float,
    window: int = 0,
    softcap: float = 0.0,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Masked attention in float64, one group at a time.

    Args:
        query: `(queries, heads, dim)`.
        keys: `(kv_heads, slots, dim)`.
        values: `(kv_heads, slots, value_dim)`.
        window: If not 0, a query attends only to the last `window` positions, including its own.
        softcap: If not 0, each score becomes `softcap * tanh(score / softcap)`.
        sinks: For each head, one more score in the softmax, whose value is zero.

    Returns:
        `(queries, heads, value_dim)`, with zeros for padding queries.
    """
    queries, groups, columns = (torch.as_tensor(table, device=query.device) for table in metadata)
    num_heads = query.shape[1]
    output = query.new_zeros(len(query), num_heads, values.shape[2], dtype=torch.float64)
    sinks = query.new_full([num_heads], -math.inf) if sinks is None else sinks
    for first_query, query_count, first_column, column_count in groups.tolist():
        indices = torch.arange(first_query, first_query + query_count, device=query.device)
        slots, positions, query_start, query_end = columns[:, first_column : first_column + column_count]
        distance = queries[1, indices, None] - positions
        is_visible = (query_start <= indices[:, None]) & (indices[:, None] < query_end)
        is_visible &= (distance >= 0) & (distance < (window or math.inf))
        key, value = (
            cache[:, slots].double().repeat_interleave(num_heads // len(cache), 0) for cache in (keys, values)
        )
        scores = query[indices].double().transpose(0, 1) @ key.mT * scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores = torch.cat([scores.where(is_visible, -math.inf), sinks[:, None, None].expand(-1, query_count, 1)], -1)
        output[indices] = (scores.softmax(-1)[..., :-1] @ value).transpose(0, 1)
    return output


def add_rms_norm_reference(
    partials: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The new residual and its RMS norm, in float64."""
    hidden = residual.double() + partials.double().sum(0)
    return hidden, rms_norm(hidden, weight.shape, weight.double(), eps)


def apply_linear_reference(x: torch.Tensor, weights: Sequence[torch.Tensor]) -> torch.Tensor:
    return x.double() @ torch.cat(list(weights)).double().T


def apply_gated_linear_reference(x: torch.Tensor, gate_weight: torch.Tensor, up_weight: torch.Tensor) -> torch.Tensor:
    return silu(apply_linear_reference(x, [gate_weight])) * apply_linear_reference(x, [up_weight])


def apply_rope_reference(
    partials: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    num_kv_heads: int,
    biases: Sequence[torch.Tensor] = (),
    norm_weights: Sequence[torch.Tensor] = (),
    eps: float = 0.0,
    use_rope: bool = True,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The query, key and value of `layers_triton.apply_rope_and_cache`, each `(rows, heads, dim)` in float64."""
    dim = cos.shape[1]
    heads = (partials.double().sum(0) + (torch.cat(list(biases)) if biases else 0)).unflatten(1, (-1, dim))
    query, key, value = heads.tensor_split([-2 * num_kv_heads, -num_kv_heads], 1)
    if norm_weights:
        query, key = (rms_norm(x, [dim], weight.double(), eps) for x, weight in zip((query, key), norm_weights))
    if use_rope:
        query, key = (x * cos[:, None] + rotate_half(x) * sin[:, None] for x in (query, key))
    return query, key, value
