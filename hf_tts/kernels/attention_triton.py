"""Split-KV attention over a prefix tree of tokens, for `AttentionMetadata` held in tensors. See `attention`.

A lane is one head of one query. A program takes a tile of one group's lanes that share a KV head, and one split of the
group's columns, and a second kernel merges the splits. Lengths are data, so one CUDA graph serves every context length.

A `cache_descriptor` is an int64 tensor `(keys.data_ptr(), values.data_ptr(), num_slots)`, where `keys` and `values` are
contiguous, of shape `(kv_heads, num_slots, dim)`, and have the dtype of the query. Unused slots are never read.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hf_tts.kernels.attention import AttentionMetadata
from hf_tts.kernels.launch_triton import (
    DeviceLimits,
    ceil_div,
    get_device_limits,
    get_pdl_options,
    load_cache_descriptor,
    next_power_of_2,
    wait_for_previous_kernel,
)

MAX_DECODE_GROUP_SIZE = 32  # larger groups are compute-bound, and get larger tiles
MAX_SPLITS = 32
MIN_SCORE = tl.constexpr(-1e30)  # finite, so that a tile with no visible column produces no NaN
LOG2_E = tl.constexpr(1.4426950408889634)


class AttentionConfig(NamedTuple):
    block_m: int  # lanes
    block_n: int  # columns
    num_warps: int
    num_stages: int
    num_splits: int


@triton.jit
def _find_window_start(positions: tl.tensor, start: tl.tensor, end: tl.tensor, min_position: tl.tensor) -> tl.tensor:
    """The first column in `[start, end)` whose position is at least `min_position`, or `end`."""
    first = end
    while start < first:
        indices = start + tl.arange(0, 4096)
        position = tl.load(positions + indices, indices < end, 0)
        first, start = tl.min(tl.where(position >= min_position, tl.minimum(indices, end), end)), start + 4096
    return first


@triton.jit(
    do_not_specialize=[
        *("cache_descriptor", "queries", "groups", "columns", "sinks"),
        *("query_stride", "column_stride", "num_tiles"),
    ]
)
def attention_kernel(
    query: tl.tensor, cache_descriptor: tl.tensor, queries: tl.tensor, groups: tl.tensor, columns: tl.tensor,
    sinks: tl.tensor, partials: tl.tensor, output: tl.tensor,
    query_stride: tl.tensor, column_stride: tl.tensor, num_tiles: tl.tensor, scale: tl.tensor,
    WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, NUM_KV_HEADS: tl.constexpr, QUERIES_PER_KV: tl.constexpr,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """With several splits, a row of `partials` gets a lane's output for one split, then its base-2 log-sum-exp."""
    kv_head, tile = tl.program_id(0) % NUM_KV_HEADS, tl.program_id(0) // NUM_KV_HEADS
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    group = groups + tile // num_tiles * 4
    first_lane = (num_tiles - 1 - tile % num_tiles) * BLOCK_M  # in a prefill, the longest tiles start first
    lane_count = tl.load(group + 1) * QUERIES_PER_KV
    if first_lane >= tl.maximum(lane_count, 1):  # tile 0 stays, so that this kernel never ends before its predecessor
        return
    lanes = first_lane + tl.arange(0, BLOCK_M)
    is_active = lanes < lane_count
    rows = tl.load(group) + lanes // QUERIES_PER_KV
    heads = kv_head * QUERIES_PER_KV + lanes % QUERIES_PER_KV
    lane_indices = rows.to(tl.int64) * (NUM_KV_HEADS * QUERIES_PER_KV) + heads
    query_positions = tl.load(queries + query_stride + rows, is_active, 1 << 30)
    start, end = tl.load(group + 2), tl.max(tl.load(queries + 2 * query_stride + rows, is_active, -1)) + 1
    if WINDOW > 0:
        start = _find_window_start(columns + column_stride, start, end, tl.min(query_positions) - WINDOW + 1)
    split_size = tl.cdiv(tl.maximum(end - start, 0), num_splits * BLOCK_N) * BLOCK_N
    start += split * split_size
    end = tl.minimum(start + split_size, end)
    keys, values, num_slots = load_cache_descriptor(cache_descriptor, query.dtype.element_ty)
    keys += kv_head * num_slots * DIM
    values += kv_head * num_slots * VALUE_DIM
    wait_for_previous_kernel(PDL)

    dims, value_dims = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_V)[None, :]
    q = tl.load(query + lane_indices[:, None] * DIM + dims, is_active[:, None] & (dims < DIM), 0.0)
    row_max, row_sum = tl.full([BLOCK_M], MIN_SCORE, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:
        row_max = tl.maximum(row_max, tl.where(split == 0, tl.load(sinks + heads).to(tl.float32) * LOG2_E, MIN_SCORE))
        row_sum += tl.where(split == 0, 1.0, 0.0)
    accumulator = tl.zeros([BLOCK_M, BLOCK_V], tl.float32)
    for block_start in range(start, end, BLOCK_N):
        indices = block_start + tl.arange(0, BLOCK_N)
        in_range = indices < end
        slots = tl.load(columns + indices, in_range, 0).to(tl.int64)[:, None]
        positions = tl.load(columns + column_stride + indices, in_range, 0)[None, :]
        query_start = tl.load(columns + 2 * column_stride + indices, in_range, 0)[None, :]
        query_end = tl.load(columns + 3 * column_stride + indices, in_range, 0)[None, :]
        k = tl.load(keys + slots * DIM + dims, in_range[:, None] & (dims < DIM), 0.0)
        v = tl.load(values + slots * VALUE_DIM + value_dims, in_range[:, None] & (value_dims < VALUE_DIM), 0.0)

        is_visible = (query_start <= rows[:, None]) & (rows[:, None] < query_end)
        is_visible &= positions <= query_positions[:, None]
        if WINDOW > 0:
            is_visible &= positions > query_positions[:, None] - WINDOW
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if SOFTCAP > 0:  # tanh(x) = 2 sigmoid(2x) - 1
            scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP * LOG2_E)
        else:
            scores *= scale * LOG2_E
        scores = tl.where(is_visible, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, correction = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * correction + tl.sum(probs, 1)
        accumulator = tl.dot(probs.to(v.dtype), v, accumulator * correction[:, None], input_precision="ieee")

    row_sum = tl.maximum(row_sum, 1e-30)
    accumulator *= (1 / row_sum)[:, None]
    mask = is_active[:, None] & (value_dims < VALUE_DIM)
    if num_splits == 1:
        tl.store(output + lane_indices[:, None] * VALUE_DIM + value_dims, accumulator.to(q.dtype), mask)
    else:
        partial_rows = partials + (lane_indices * num_splits + split) * (BLOCK_V + 8)
        tl.store(partial_rows[:, None] + value_dims, accumulator, mask)
        tl.store(partial_rows + BLOCK_V, row_max + tl.log2(row_sum), is_active)


@triton.jit(do_not_specialize=["slots", "num_splits"])
def merge_splits_kernel(
    partials: tl.tensor, slots: tl.tensor, output: tl.tensor, num_splits: tl.tensor,
    VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_SPLITS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each query and head. A padding query has no splits, and gets zeros."""
    lane = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    splits, dims = tl.arange(0, BLOCK_SPLITS)[:, None], tl.arange(0, BLOCK_V)[None, :]
    is_active = splits < tl.where(tl.load(slots + tl.program_id(0)) > 0, num_splits, 0)
    wait_for_previous_kernel(PDL)
    partial_rows = partials + (lane * num_splits + splits) * (BLOCK_V + 8)
    lse = tl.load(partial_rows + BLOCK_V, is_active, MIN_SCORE)
    outputs = tl.load(partial_rows + dims, is_active & (dims < VALUE_DIM), 0.0)
    weights = tl.exp2(lse - tl.max(lse))
    merged = tl.sum(outputs * weights, 0, keep_dims=True) / tl.sum(weights)
    tl.store(output + lane * VALUE_DIM + dims, merged.to(output.dtype.element_ty), dims < VALUE_DIM)


@lru_cache(maxsize=1024)
def select_attention_config(
    limits: DeviceLimits,
    block_dim: int,
    itemsize: int,
    lane_count: int,
    max_lanes: int,
    num_groups: int,
    is_prefill: bool,
) -> AttentionConfig:
    """A launch configuration that fits the device.

    Args:
        block_dim: The padded head size of keys or values, whichever is larger.
        lane_count: The lanes of all groups and KV heads.
        max_lanes: The most lanes that one group has for one KV head.
        num_groups: The number of groups times the number of KV heads.
    """
    tile_row_bytes = block_dim * itemsize
    if itemsize == 4:  # exact float32 products use no tensor cores, and hold their operands in registers
        block_m, block_n, num_stages = 16, 16, 3
    elif is_prefill:
        block_m, block_n, num_stages = 128, 64, 5
    else:
        block_m, block_n, num_stages = (16, 64, 5) if max_lanes <= 16 else (32, 128, 5)
    block_m = max(16, min(block_m, (32 << 10) // tile_row_bytes))  # the accumulator must fit in registers
    block_n = max(16, min(block_n, (32 << 10) // tile_row_bytes))

    def estimate_shared_memory() -> int:
        # Half of the stages load slot indices. Hopper's asynchronous products, from 64 lanes, take one more buffer.
        buffer_count = max(1, num_stages // 2 + (block_m >= 64))
        return (block_m + 2 * block_n * buffer_count) * tile_row_bytes + 4 * block_m * block_n + (8 << 10)

    while estimate_shared_memory() > limits.shared_memory and (block_m, block_n, num_stages) != (16, 16, 1):
        if block_n > 32:
            block_n //= 2
        elif num_stages > 1:
            num_stages -= 2
        elif block_m > 16:
            block_m //= 2
        else:
            block_n = 16
    tile_count = num_groups * ceil_div(min(max_lanes, ceil_div(lane_count, num_groups)), block_m)
    num_splits = max(1, min(MAX_SPLITS, limits.num_sms // tile_count))
    return AttentionConfig(block_m, block_n, 8 if block_m == 128 else 4, num_stages, num_splits)


def attend(
    query: torch.Tensor,
    cache_descriptor: torch.Tensor,
    metadata: AttentionMetadata,
    max_group_size: int,
    *,
    num_kv_heads: int,
    scale: float,
    window: int = 0,
    softcap: float = 0.0,
    sinks: torch.Tensor | None = None,
    value_dim: int | None = None,
    output: torch.Tensor | None = None,
    pdl: bool = False,
) -> torch.Tensor:
    """Returns `(queries, heads, value_dim)`. See `reference.attend_reference` for the other arguments.

    Args:
        max_group_size: An upper bound on the number of queries in a group.
        output: A contiguous tensor for the result, which may be `query`. Its padding rows are zeroed or unchanged.
        pdl: Use programmatic dependent launch. See `launch_triton` for its conditions.
    """
    queries, groups, columns = metadata
    num_queries, num_heads, dim = query.shape
    value_dim, queries_per_kv = value_dim or dim, num_heads // num_kv_heads
    block_d, block_v = max(16, next_power_of_2(dim)), max(16, next_power_of_2(value_dim))
    max_group_size, num_groups = min(max_group_size, num_queries), groups.shape[0] * num_kv_heads
    config = select_attention_config(
        get_device_limits(query.device),
        max(block_d, block_v),
        query.itemsize,
        num_queries * num_heads,
        max_group_size * queries_per_kv,
        num_groups,
        max_group_size > MAX_DECODE_GROUP_SIZE,
    )
    num_tiles, num_splits = ceil_div(max_group_size * queries_per_kv, config.block_m), config.num_splits
    if output is None:
        output = (query.new_empty if num_splits > 1 else query.new_zeros)(num_queries, num_heads, value_dim)
    partial_count = num_queries * num_heads * num_splits if num_splits > 1 else 1
    partials = query.new_empty(partial_count, block_v + 8, dtype=torch.float32)
    attention_kernel[num_groups * num_tiles, num_splits](
        query.contiguous(), cache_descriptor, queries, groups.contiguous(), columns, sinks, partials, output,
        queries.stride(0), columns.stride(0), num_tiles, float(scale),
        WINDOW=window, SOFTCAP=float(softcap), NUM_KV_HEADS=num_kv_heads, QUERIES_PER_KV=queries_per_kv,
        DIM=dim, VALUE_DIM=value_dim, BLOCK_D=block_d, BLOCK_V=block_v, BLOCK_M=config.block_m, BLOCK_N=config.block_n,
        num_warps=config.num_warps, num_stages=config.num_stages, **get_pdl_options(pdl),
    )  # fmt: skip
    if num_splits > 1:
        block_splits, num_warps = (8, 1) if num_splits <= 8 else (MAX_SPLITS, 4)
        merge_splits_kernel[num_queries, num_heads](
            partials, queries, output, num_splits,
            VALUE_DIM=value_dim, BLOCK_V=block_v, BLOCK_SPLITS=block_splits, num_warps=num_warps,
            **get_pdl_options(pdl),
        )  # fmt: skip
    return output


@triton.jit
def _copy_head(source: tl.tensor, strides: tl.tuple, destination: tl.tensor, DIM: tl.constexpr) -> None:
    source += tl.program_id(0).to(tl.int64) * strides[0] + tl.program_id(1).to(tl.int64) * strides[1]
    for start in tl.static_range(0, DIM, 128):
        dims = start + tl.arange(0, 128)
        tl.store(destination + dims, tl.load(source + dims * strides[2], dims < DIM), dims < DIM)


@triton.jit(do_not_specialize=["cache_descriptor", "slots"])
def store_kv_kernel(
    key: tl.tensor, value: tl.tensor, cache_descriptor: tl.tensor, slots: tl.tensor,
    key_strides: tl.tuple, value_strides: tl.tuple, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
) -> None:  # fmt: skip
    keys, values, num_slots = load_cache_descriptor(cache_descriptor, value.dtype.element_ty)
    cache_row = tl.program_id(1) * num_slots + tl.load(slots + tl.program_id(0))
    _copy_head(key, key_strides, keys + cache_row * DIM, DIM)
    _copy_head(value, value_strides, values + cache_row * VALUE_DIM, VALUE_DIM)


def store_kv(key: torch.Tensor, value: torch.Tensor, cache_descriptor: torch.Tensor, slots: torch.Tensor) -> None:
    """Write `key` and `value`, each `(tokens, kv_heads, dim)` with any strides, to a cache of `value`'s dtype."""
    store_kv_kernel[key.shape[:2]](
        key, value, cache_descriptor, slots.contiguous(), key.stride(), value.stride(),
        DIM=key.shape[2], VALUE_DIM=value.shape[2], num_warps=1,
    )  # fmt: skip
