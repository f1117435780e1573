"""The kernels between a decoder layer's matrix products. Each first adds up the partial sums of `apply_linear`."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from hf_tts.kernels.launch_triton import (
    ceil_div,
    get_pdl_options,
    load_cache_descriptor,
    next_power_of_2,
    wait_for_previous_kernel,
)

HEADS_PER_PROGRAM = tl.constexpr(4)


@triton.jit
def _sum_splits(pointers: tl.tensor, split_stride: tl.tensor, mask: tl.tensor, NUM_SPLITS: tl.constexpr) -> tl.tensor:
    total = tl.load(pointers, mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, NUM_SPLITS):
        total += tl.load(pointers + split * split_stride, mask, 0.0).to(tl.float32)
    return total


@triton.jit
def add_rms_norm_kernel(
    partials: tl.tensor, residual: tl.tensor, weight: tl.tensor, output: tl.tensor, eps: tl.tensor,
    SIZE: tl.constexpr, NUM_SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    mask, offsets = columns < SIZE, tl.program_id(0) * SIZE + columns
    scale = tl.load(weight + columns, mask, 0.0).to(tl.float32)
    wait_for_previous_kernel(PDL)
    hidden = tl.load(residual + offsets, mask, 0.0).to(tl.float32)
    if NUM_SPLITS > 0:
        hidden += _sum_splits(partials + offsets, tl.num_programs(0) * SIZE, mask, NUM_SPLITS)
        tl.store(residual + offsets, hidden.to(residual.dtype.element_ty), mask)
    normalized = hidden * tl.rsqrt(tl.sum(hidden * hidden) / SIZE + eps) * scale
    tl.store(output + offsets, normalized.to(output.dtype.element_ty), mask)


def add_rms_norm(
    partials: torch.Tensor | None, residual: torch.Tensor, weight: torch.Tensor, eps: float, *, pdl: bool = False
) -> torch.Tensor:
    """Add `partials.sum(0)` to `residual`, `(rows, size)`, in place, and return the RMS norm of the result."""
    output, (num_rows, size) = torch.empty_like(residual), residual.shape
    block = next_power_of_2(size)
    add_rms_norm_kernel[(num_rows,)](
        residual if partials is None else partials, residual, weight, output, float(eps),
        SIZE=size, NUM_SPLITS=0 if partials is None else partials.shape[0], BLOCK=block,
        num_warps=min(16, ceil_div(block, 256)), **get_pdl_options(pdl),
    )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["slots", "cache_descriptor", "use_rope"])
def rope_and_cache_kernel(
    partials: tl.tensor, q_bias: tl.tensor, k_bias: tl.tensor, v_bias: tl.tensor, q_norm: tl.tensor, k_norm: tl.tensor,
    cos: tl.tensor, sin: tl.tensor, slots: tl.tensor, cache_descriptor: tl.tensor, query: tl.tensor,
    eps: tl.tensor, use_rope: tl.tensor,
    NUM_HEADS: tl.constexpr, NUM_KV_HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_HALF: tl.constexpr,
    NUM_SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a few heads of one row, numbered through Q, K and V. `low` and `high` are a head's halves."""
    TOTAL_HEADS: tl.constexpr = NUM_HEADS + 2 * NUM_KV_HEADS
    HALF: tl.constexpr = DIM // 2
    row, dims = tl.program_id(0), tl.arange(0, BLOCK_HALF)[None, :]
    heads = tl.program_id(1) * HEADS_PER_PROGRAM + tl.arange(0, HEADS_PER_PROGRAM)[:, None]
    mask = (heads < TOTAL_HEADS) & (dims < HALF)
    is_query, is_value = heads < NUM_HEADS, heads >= NUM_HEADS + NUM_KV_HEADS
    local_heads = tl.where(is_query, heads, (heads - NUM_HEADS) % NUM_KV_HEADS)
    keys, values, num_slots = load_cache_descriptor(cache_descriptor, query.dtype.element_ty)
    cache_rows = tl.where(is_value, values, keys) + (local_heads * num_slots + tl.load(slots + row)) * DIM
    destination = tl.where(is_query, query + (row * NUM_HEADS + heads) * DIM, cache_rows) + dims
    low, high = tl.zeros(mask.shape, tl.float32), tl.zeros(mask.shape, tl.float32)
    if q_bias is not None:
        bias = tl.where(is_query, q_bias, tl.where(is_value, v_bias, k_bias)) + local_heads * DIM + dims
        low, high = tl.load(bias, mask, 0.0).to(tl.float32), tl.load(bias + HALF, mask, 0.0).to(tl.float32)
    if q_norm is not None:
        norm = tl.where(is_query, q_norm, k_norm) + dims
        low_scale, high_scale = tl.load(norm, mask, 0.0), tl.load(norm + HALF, mask, 0.0)
    wait_for_previous_kernel(PDL)

    source, split_stride = partials + (row * TOTAL_HEADS + heads) * DIM + dims, tl.num_programs(0) * TOTAL_HEADS * DIM
    low += _sum_splits(source, split_stride, mask, NUM_SPLITS)
    high += _sum_splits(source + HALF, split_stride, mask, NUM_SPLITS)
    rope_mask = (heads < use_rope * (NUM_HEADS + NUM_KV_HEADS)) & (dims < HALF)
    rope_offsets = tl.broadcast_to(row * DIM + dims, mask.shape)
    cosine = tl.load(cos + rope_offsets, rope_mask, 1.0).to(tl.float32)
    sine = tl.load(sin + rope_offsets, rope_mask, 0.0).to(tl.float32)
    if q_norm is not None:
        rstd = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / DIM + eps)
        low, high = tl.where(is_value, low, low * rstd * low_scale), tl.where(is_value, high, high * rstd * high_scale)
    tl.store(destination, (low * cosine - high * sine).to(query.dtype.element_ty), mask)
    tl.store(destination + HALF, (high * cosine + low * sine).to(query.dtype.element_ty), mask)


def apply_rope_and_cache(
    partials: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    slots: torch.Tensor,
    cache_descriptor: torch.Tensor,
    *,
    num_kv_heads: int,
    biases: Sequence[torch.Tensor | None] = (None, None, None),
    norm_weights: Sequence[torch.Tensor | None] = (None, None),
    eps: float = 0.0,
    use_rope: bool = True,
    pdl: bool = False,
) -> torch.Tensor:
    """Add biases, normalize and rotate. Writes keys and values to the cache, and returns `(rows, heads, dim)` queries.

    Args:
        partials: `(splits, rows, (heads + 2 * kv_heads) * dim)`, the Q, K and V projections.
        cos, sin: `(rows, dim)`, contiguous, in the cache's dtype.
        biases: Those of Q, K and V: all or none.
        norm_weights: The weights of the per-head RMS norms of Q and K: both or none.
    """
    (num_splits, num_rows, width), dim = partials.shape, cos.shape[1]
    num_heads = width // dim - 2 * num_kv_heads
    query = cos.new_empty(num_rows, num_heads, dim)
    rope_and_cache_kernel[num_rows, ceil_div(width // dim, HEADS_PER_PROGRAM.value)](
        partials, *biases, *norm_weights, cos, sin, slots, cache_descriptor, query, float(eps), int(use_rope),
        NUM_HEADS=num_heads, NUM_KV_HEADS=num_kv_heads, DIM=dim, BLOCK_HALF=next_power_of_2(dim // 2),
        NUM_SPLITS=num_splits, num_warps=1, **get_pdl_options(pdl),
    )  # fmt: skip
    return query
