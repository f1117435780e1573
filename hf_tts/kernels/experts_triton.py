"""A grouped matrix product whose group sizes stay on the device, so that a CUDA graph can record it."""

import torch
import triton
import triton.language as tl

from hf_tts.kernels.launch_triton import ceil_div

_BLOCK_N, _BLOCK_K = 64, 64


def apply_grouped_linear(x: torch.Tensor, weights: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Rows `offsets[e]:offsets[e + 1]` of the contiguous `x`, times `weights[e]` of shape `(in, out)`, for each `e`."""
    num_experts, in_features, out_features = weights.shape
    output, block_m = x.new_empty(len(x), out_features), 16 if len(x) <= 16 * num_experts else 64
    sizes = in_features, out_features, block_m, _BLOCK_N, _BLOCK_K
    grid = ceil_div(out_features, _BLOCK_N), num_experts
    grouped_linear_kernel[grid](x, weights, offsets, output, *weights.stride(), *sizes, num_stages=2)
    return output


@triton.jit
def grouped_linear_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    offsets: tl.tensor,
    output: tl.tensor,
    EXPERT_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    N_STRIDE: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """An expert with no rows reads no weights."""
    expert = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    while start < end:
        rows = start + tl.arange(0, BLOCK_M)[:, None]
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for first in range(0, K, BLOCK_K):
            inner = first + tl.arange(0, BLOCK_K)
            inputs = tl.load(x + rows * K + inner[None, :], (rows < end) & (inner[None, :] < K), 0.0)
            addresses = weights + expert * EXPERT_STRIDE + inner[:, None] * K_STRIDE + columns * N_STRIDE
            weight = tl.load(addresses, (inner[:, None] < K) & (columns < N), 0.0)
            total = tl.dot(inputs, weight, total, input_precision="ieee")
        tl.store(output + rows * N + columns, total.to(output.dtype.element_ty), (rows < end) & (columns < N))
        start += BLOCK_M
