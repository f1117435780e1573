"""Expands a pass's segments into its attention metadata. The reference implementation of `inputs_triton`."""

from typing import NamedTuple

import numpy as np


class Segment(NamedTuple):
    """One sequence's part of a forward pass. Within a group, segments are in depth-first order."""

    table_row: int
    table_len: int  # the slot table holds the slots of earlier positions, and `new_slots` the others
    new_slots_start: int
    common_prefix_len: int  # with the previous segment, whose columns it attends to; 0 starts a group
    start: int  # its queries are the positions `start:end`
    end: int
    query_start: int
    column_start: int  # its columns are the positions `common_prefix_len:end`


def expand_segments(
    segments: np.ndarray, new_slots: np.ndarray, slot_table: np.ndarray, queries: np.ndarray, columns: np.ndarray
) -> None:
    """Write `new_slots` into `slot_table`, and fill the `queries` and `columns` of an `AttentionMetadata`.

    The last of `segments` is a sentinel, with a `common_prefix_len` of 0 and the number of queries as `query_start`.
    """
    parsed = [Segment(*row) for row in segments.tolist()]
    for index, (row, table_len, new_start, common, start, end, query_start, column_start) in enumerate(parsed[:-1]):
        slots = slot_table[row, :end]
        slots[table_len:] = new_slots[new_start : new_start + end - table_len]
        positions = np.arange(common, end)
        own_columns = columns[:, column_start : column_start + end - common]
        own_columns[0], own_columns[1], own_columns[2] = slots[common:], positions, query_start
        own_queries = queries[:, query_start : query_start + end - start]
        own_queries[:2] = own_columns[:2, start - common :]
        own_queries[2] = positions[start - common :] + (column_start - common)

        shared_end = end  # the following segments attend to the columns before this position
        while shared_end > common:
            following = parsed[index := index + 1]
            if following.common_prefix_len < shared_end:
                own_columns[3, max(0, following.common_prefix_len - common) : shared_end - common] = (
                    following.query_start
                )
                shared_end = following.common_prefix_len
