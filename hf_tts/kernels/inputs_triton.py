"""`inputs.expand_segments` on a GPU, so that the host's work for a step does not grow with the context."""

import torch
import triton
import triton.language as tl

from hf_tts.kernels.inputs import Segment
from hf_tts.kernels.sampling import SamplerOutput

_BLOCK = 1024
_SEGMENT_SIZE = tl.constexpr(len(Segment._fields))
_OUTPUT_SIZE = tl.constexpr(len(SamplerOutput._fields))


@triton.jit(do_not_specialize=["num_queries", "segments_offset", "new_slots_offset", "table_stride", "column_stride"])
def expand_segments_kernel(
    inputs: tl.tensor,
    sampler_output: tl.tensor,
    slot_table: tl.tensor,
    columns: tl.tensor,
    num_queries: tl.tensor,
    segments_offset: tl.tensor,
    new_slots_offset: tl.tensor,
    table_stride: tl.tensor,
    column_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each segment and block of positions."""
    segment = inputs + segments_offset + tl.program_id(0) * _SEGMENT_SIZE
    table_len, common, start, end = (
        tl.load(segment + 1),
        tl.load(segment + 3),
        tl.load(segment + 4),
        tl.load(segment + 5),
    )
    query_start, block_start = tl.load(segment + 6), tl.program_id(1) * BLOCK
    if (block_start < end) & (block_start + BLOCK > tl.minimum(common, table_len)):
        positions = block_start + tl.arange(0, BLOCK)
        is_new, is_column = (positions >= table_len) & (positions < end), (positions >= common) & (positions < end)
        table_row = slot_table + tl.load(segment).to(tl.int64) * table_stride + positions
        slots = tl.load(inputs + new_slots_offset + tl.load(segment + 2) + positions - table_len, is_new, 0)
        tl.store(table_row, slots, is_new)
        slots += tl.load(table_row, is_column & (positions < table_len), 0)

        query_ends = tl.zeros([BLOCK], tl.int32)
        following, shared_end = segment, end
        while shared_end > tl.maximum(common, block_start):
            following += _SEGMENT_SIZE
            query_ends = tl.where(positions < shared_end, tl.load(following + 6), query_ends)
            shared_end = tl.minimum(shared_end, tl.load(following + 3))
        column_indices = tl.load(segment + 7) + positions - common
        tl.store(columns + column_indices, slots, is_column)
        tl.store(columns + column_stride + column_indices, positions, is_column)
        tl.store(columns + 2 * column_stride + column_indices, query_start, is_column)
        tl.store(columns + 3 * column_stride + column_indices, query_ends, is_column)

        is_query, token_ids = (positions >= start) & (positions < end), inputs + query_start + positions - start
        tl.store(token_ids + num_queries, slots, is_query)
        tl.store(token_ids + 2 * num_queries, positions, is_query)
        tl.store(token_ids + 3 * num_queries, column_indices, is_query)
        placeholders = -1 - tl.load(token_ids, is_query, 0)
        sampled = tl.load(sampler_output + placeholders * _OUTPUT_SIZE, placeholders >= 0, 0.0)
        tl.store(token_ids, tl.maximum(sampled.to(tl.int32), 0), placeholders >= 0)


def expand_segments(
    inputs: torch.Tensor,
    sampler_output: torch.Tensor,
    slot_table: torch.Tensor,
    columns: torch.Tensor,
    *,
    num_queries: int,
    segments_offset: int,
    num_segments: int,
    max_length: int,
) -> None:
    """Also replaces each placeholder among the token ids with the token in `sampler_output`.

    Args:
        inputs: Int32. It starts with `num_queries` token ids and the `(3, num_queries)` queries to fill. At
            `segments_offset` follow the segments, their sentinel and the new slots.
    """
    new_slots_offset = segments_offset + (num_segments + 1) * len(Segment._fields)
    expand_segments_kernel[num_segments, -(-max_length // _BLOCK)](
        *(inputs, sampler_output, slot_table, columns, num_queries, segments_offset, new_slots_offset),
        *(slot_table.stride(0), columns.stride(0)),
        BLOCK=_BLOCK,
    )
