"""Describes a forward pass by a few integers for each sequence, whatever the length of its context.

`hf_tts.kernels.inputs` expands this description into the attention metadata, on the model's device.
"""

import struct
from array import array
from typing import NamedTuple

from hf_tts.engine.backends.local.scheduler import ScheduledSequence
from hf_tts.engine.backends.local.sequence import DraftNode
from hf_tts.engine.backends.local.slot_allocator import SlotAllocator
from hf_tts.kernels.attention import AttentionCosts
from hf_tts.kernels.inputs import Segment


class InputBatch(NamedTuple):
    token_ids: array  # one for each query; `-1 - i` stands for row i of the unread sampler output
    groups: array  # four integers each, as in `AttentionMetadata`
    segments: array  # one `kernels.inputs.Segment` for each sequence and each draft token, then a sentinel
    new_slots: array  # those that the slot table does not hold yet
    logits_indices: list[int]  # each sequence's last query, then each draft's, in depth-first order
    num_columns: int
    max_group_size: int
    max_length: int


def build_input_batch(
    scheduled: list[ScheduledSequence], table_rows: SlotAllocator, costs: AttentionCosts, max_group_size: int
) -> InputBatch:
    """Adjacent sequences of one prompt form a group, which reads their common prefix once, where that costs less."""
    new_slots = array("i")
    token_ids: list[int] = []
    groups: list[int] = []
    segments: list[int] = []
    logits_indices: list[int] = []
    draft_indices: list[int] = []
    num_queries = num_columns = first_query = first_column = 0
    column_cost, call_cost, prompt_id = costs.column, costs.call, -1

    for sequence, start, end, common in scheduled:
        count, query_len = end - start, num_queries - first_query
        if not (
            common
            and sequence.prompt_id == prompt_id
            and query_len + count + (sequence.num_drafts if sequence.drafts else 0) <= max_group_size
            and (num_columns - first_column - common) * count + (end - common) * query_len
            <= common * column_cost + call_cost
        ):
            groups += (first_query, query_len, first_column, num_columns - first_column)
            first_query, first_column, prompt_id, common = num_queries, num_columns, sequence.prompt_id, 0

        table_len, sequence.table_len = sequence.table_len, end
        if table_len == start and count == 1 and sequence.placeholder_index >= 0:  # the usual case with overlap
            segments += (sequence.table_row, start, len(new_slots), common, start, end, num_queries, num_columns)
            new_slots.append(sequence.slots[start])
            token_ids.append(-1 - sequence.placeholder_index)
        else:
            sequence.table_row, table_len = sequence.table_row or table_rows.allocate_one(), min(table_len, start)
            segments += (sequence.table_row, table_len, len(new_slots), common, start, end, num_queries, num_columns)
            new_slots += sequence.slots[table_len:end]
            token_ids += sequence.token_ids[start:end]
            if end > len(sequence.token_ids):
                token_ids.append(-1 - sequence.placeholder_index)
        num_queries += count
        num_columns += end - common
        logits_indices.append(num_queries - 1)

        if sequence.drafts:
            for token_id, slot, position in _flatten_drafts(sequence.drafts, end, []):
                segments += (0, position, len(new_slots), position, position, position + 1, num_queries, num_columns)
                token_ids.append(token_id)
                new_slots.append(slot)
                draft_indices.append(num_queries)
                num_queries, num_columns = num_queries + 1, num_columns + 1

    groups = [*groups[4:], first_query, num_queries - first_query, first_column, num_columns - first_column]
    segments += (0, 0, 0, 0, 0, 0, num_queries, num_columns)
    max_length = max(segments[Segment._fields.index("end") :: len(Segment._fields)])
    arrays = _to_array(token_ids), _to_array(groups), _to_array(segments), new_slots
    return InputBatch(*arrays, logits_indices + draft_indices, num_columns, max(groups[1::4]), max_length)


def _flatten_drafts(
    drafts: dict[int, DraftNode], position: int, flattened: list[tuple[int, int, int]]
) -> list[tuple[int, int, int]]:
    """Append each draft's token id, slot and position, in depth-first order."""
    for token_id, (slot, _, children) in drafts.items():
        flattened.append((token_id, slot, position))
        if children:
            _flatten_drafts(children, position + 1, flattened)
    return flattened


def _to_array(values: list[int]) -> array:
    return array("i", struct.pack(f"{len(values)}i", *values))  # twice as fast as from the list
