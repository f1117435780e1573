"""Attention as two batched matrix products, for the CPUs on which that is faster than PyTorch's SDPA.

Without AMX, SDPA converts bfloat16 to float32, whereas `bmm` uses the CPU's bfloat16 instructions.
"""

import torch

MAX_SCORE_COUNT = 1 << 20  # per block; the allocator would return larger blocks to the system after every layer
MIN_BLOCK_ROWS = 64  # query rows that share one read of the keys
MAX_PRECISE_SCORE = 16  # up to this, rounding a score to bfloat16 loses about as much as rounding its query and key


def cpu_supports_bf16_matmul() -> bool:
    onednn = torch.backends.mkldnn
    return bool(torch.cpu.get_capabilities().get("avx512_bf16") and onednn.is_available() and onednn.enabled)


def supports_bmm_attention(query: torch.Tensor) -> bool:
    is_cpu_bf16 = query.is_cpu and query.dtype == torch.bfloat16
    return is_cpu_bf16 and cpu_supports_bf16_matmul() and not torch.cpu.get_capabilities().get("amx_bf16")


def attend_with_bmm(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, scale: float
) -> torch.Tensor:
    """`scaled_dot_product_attention`, with an additive `mask` of shape `(groups, 1, rows, columns)`."""
    if query.shape[1] * mask.numel() <= MAX_SCORE_COUNT:
        return _attend_block(query, keys, values, mask, scale)
    block_rows, heads = max(MIN_BLOCK_ROWS, MAX_SCORE_COUNT // mask[:, :, 0].numel()), []
    for head_query, key, value in zip(query.split(1, 1), keys.split(1, 1), values.split(1, 1)):
        blocks = zip(head_query.split(block_rows, 2), mask.split(block_rows, 2))
        heads.append(torch.cat([_attend_block(rows, key, value, rows_mask, scale) for rows, rows_mask in blocks], 2))
    return torch.cat(heads, 1)


def _attend_block(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, scale: float
) -> torch.Tensor:
    rows, keys = query.flatten(0, 1), keys.flatten(0, 1).mT
    mask = mask.expand(-1, query.shape[1], -1, -1).flatten(0, 1)
    scores = torch.baddbmm(mask, rows, keys, alpha=scale)
    row_max = scores.amax(-1, keepdim=True)
    if row_max.abs().max() > MAX_PRECISE_SCORE:  # baddbmm subtracts row_max in float32, before it rounds
        scores = torch.baddbmm(mask - row_max, rows, keys, alpha=scale)
    return torch.bmm(scores.softmax(-1), values.flatten(0, 1)).unflatten(0, query.shape[:2])
