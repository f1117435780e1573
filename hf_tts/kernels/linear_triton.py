"""Linear layers that read a model's weights in place: a split-K kernel for few rows, and cuBLAS for many."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_tts.kernels.launch_triton import (
    DeviceLimits,
    ceil_div,
    get_device_limits,
    get_pdl_options,
    next_power_of_2,
    wait_for_previous_kernel,
)

MAX_SPLITS = 8
PREFETCH_K = tl.constexpr(512)  # the columns of a weight tile that are prefetched while the previous kernel runs


class LinearConfig(NamedTuple):
    block_m: int  # rows of the input
    block_n: int  # output features
    block_k: int  # input features
    num_stages: int
    num_splits: int
    prefetch: bool


@triton.jit
def _prefetch_to_l2(row_pointers: tl.tensor, k_start: tl.tensor, k_end: tl.tensor) -> None:
    offsets = tl.minimum(k_start + tl.arange(0, PREFETCH_K // 64) * 64, k_end - 1)  # one for each 128-byte line
    addresses = (row_pointers[:, None] + offsets[None, :]).to(tl.int64, bitcast=True)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [addresses], dtype=tl.int32, is_pure=False, pack=1
    )


@triton.jit(do_not_specialize=["num_rows"])
def linear_kernel(
    x: tl.tensor, weight0: tl.tensor, weight1: tl.tensor, weight2: tl.tensor, output: tl.tensor, num_rows: tl.tensor,
    size0: tl.tensor, size1: tl.tensor, size2: tl.tensor, in_features: tl.tensor, k_per_split: tl.tensor,
    GATED: tl.constexpr, PREFETCH: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The product of `x` and up to three weights of `size0`, `size1` and `size2` rows, for one split of K.

    With `GATED`, it writes `silu(x @ weight0.T) * (x @ weight1.T)` instead.
    """
    rows, tile, split = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), tl.program_id(1), tl.program_id(2)
    weight, size, output_offset = weight0, size0, size0 * 0
    if not GATED:
        tiles0, tiles1 = tl.cdiv(size0, BLOCK_N), tl.cdiv(size1, BLOCK_N)
        if tile >= tiles0 + tiles1:
            weight, size, output_offset, tile = weight2, size2, size0 + size1, tile - tiles0 - tiles1
        elif tile >= tiles0:
            weight, size, output_offset, tile = weight1, size1, size0, tile - tiles0
    features = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    row_offsets = tl.minimum(features, size - 1).to(tl.int64) * in_features
    k_start = split * k_per_split
    k_end = tl.minimum(k_start + k_per_split, in_features)
    if PDL:
        if PREFETCH:
            _prefetch_to_l2(weight + row_offsets, k_start, k_end)
            if GATED:
                _prefetch_to_l2(weight1 + row_offsets, k_start, k_end)
        gdc_wait()
        gdc_launch_dependents()

    # The weight is the left operand, so that 16 rows still use Hopper's 64-row matrix instruction.
    accumulator, up = tl.zeros([BLOCK_N, BLOCK_M], tl.float32), tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    row_mask = (rows < num_rows)[None, :]
    for k in range(k_start, k_end, BLOCK_K):
        ks = tl.multiple_of(k, BLOCK_K) + tl.arange(0, BLOCK_K)
        in_range = ks < in_features
        inputs = tl.load(x + rows[None, :] * in_features + ks[:, None], row_mask & in_range[:, None], 0.0)
        offsets = row_offsets[:, None] + ks[None, :]
        accumulator = tl.dot(tl.load(weight + offsets, in_range[None, :], 0.0), inputs, accumulator)
        if GATED:
            up = tl.dot(tl.load(weight1 + offsets, in_range[None, :], 0.0), inputs, up)
    if GATED:
        accumulator = accumulator * tl.sigmoid(accumulator) * up
    output += (split * num_rows + rows[None, :]) * (size0 + size1 + size2) + output_offset + features[:, None]
    tl.store(output, accumulator.to(output.dtype.element_ty), row_mask & (features < size)[:, None])


@triton.jit(do_not_specialize=["num_rows"])
def silu_mul_kernel(
    gate: tl.tensor, up: tl.tensor, num_rows: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    """`gate = silu(gate) * up`, in place."""
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < num_rows.to(tl.int64) * SIZE
    wait_for_previous_kernel(PDL)
    x, y = tl.load(gate + offsets, mask, 0.0).to(tl.float32), tl.load(up + offsets, mask, 0.0).to(tl.float32)
    tl.store(gate + offsets, (x * tl.sigmoid(x) * y).to(gate.dtype.element_ty), mask)


@lru_cache(maxsize=1024)
def select_linear_config(
    limits: DeviceLimits, num_rows: int, out_features: int, in_features: int, gated: bool
) -> LinearConfig | None:
    """A launch configuration that fits the device, tuned on an H100, or None where cuBLAS is faster."""
    if num_rows > 128:
        return None
    block_m, block_n = max(16, next_power_of_2(num_rows)), 64
    is_down_projection = in_features > 2 * out_features
    block_k = 64 if gated or block_m > 64 else 128
    num_stages = 6 if is_down_projection else 4
    while num_stages * block_k * 2 * (block_m + block_n * (1 + gated)) > limits.shared_memory:
        block_k, num_stages = (64, num_stages) if block_k > 64 else (64, num_stages - 1)
    num_splits = int(limits.num_sms / ceil_div(out_features, block_n) + 0.3)  # about one program for each SM
    num_splits = 1 if gated else max(1, min(MAX_SPLITS, num_splits))
    return LinearConfig(block_m, block_n, block_k, num_stages, num_splits, not is_down_projection)


def _launch_linear(
    x: torch.Tensor, weights: Sequence[torch.Tensor], config: LinearConfig, gated: bool, pdl: bool
) -> torch.Tensor:
    num_rows, in_features = x.shape
    sizes = [weight.shape[0] for weight in weights[: 1 if gated else 3]]
    k_per_split = ceil_div(in_features, config.num_splits * config.block_k) * config.block_k
    num_splits = ceil_div(in_features, k_per_split)
    output = x.new_empty(num_splits, num_rows, sum(sizes), dtype=x.dtype if gated else torch.float32)
    num_tiles = sum(ceil_div(size, config.block_n) for size in sizes)
    linear_kernel[ceil_div(num_rows, config.block_m), num_tiles, num_splits](
        x, *[*weights, weights[0], weights[0]][:3], output, num_rows, *[*sizes, 0, 0][:3], in_features, k_per_split,
        GATED=gated, PREFETCH=config.prefetch, BLOCK_M=config.block_m, BLOCK_N=config.block_n, BLOCK_K=config.block_k,
        num_warps=8 if config.block_m * config.block_n >= 128 * 128 else 4, num_stages=config.num_stages,
        **get_pdl_options(pdl),
    )  # fmt: skip
    return output


def apply_linear(
    x: torch.Tensor, weights: Sequence[torch.Tensor], *, force_cublas: bool = False, pdl: bool = False
) -> torch.Tensor:
    """Partial sums `(splits, rows, out_features)` of `x @ torch.cat(weights).T`, which the next kernel adds up.

    `x` and the one to three `weights` are contiguous, in float16 or bfloat16.
    """
    (num_rows, in_features), sizes = x.shape, [weight.shape[0] for weight in weights]
    config = select_linear_config(get_device_limits(x.device), num_rows, sum(sizes), in_features, False)
    if config and not force_cublas:
        return _launch_linear(x, weights, config, False, pdl)
    output = x.new_empty(num_rows, sum(sizes))
    for weight, columns in zip(weights, output.split_with_sizes(sizes, 1)):
        torch.mm(x, weight.T, out=columns)
    return output[None]


def apply_gated_linear(
    x: torch.Tensor,
    gate_weight: torch.Tensor,
    up_weight: torch.Tensor,
    *,
    force_cublas: bool = False,
    pdl: bool = False,
) -> torch.Tensor:
    """`silu(x @ gate_weight.T) * (x @ up_weight.T)`."""
    num_rows, (size, in_features) = x.shape[0], gate_weight.shape
    config = select_linear_config(get_device_limits(x.device), num_rows, size, in_features, True)
    if config and not force_cublas:
        return _launch_linear(x, [gate_weight, up_weight], config, True, pdl)[0]
    gate, up = (torch.mm(x, weight.T, out=x.new_empty(num_rows, size)) for weight in (gate_weight, up_weight))
    silu_mul_kernel[(ceil_div(num_rows * size, 2048),)](gate, up, num_rows, size, 2048, **get_pdl_options(pdl))
    return gate
