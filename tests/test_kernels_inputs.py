"""The Triton kernel that expands segments, against its reference implementation."""

import numpy as np
import pytest
import torch

from hf_tts.kernels import inputs

inputs_triton = pytest.importorskip("hf_tts.kernels.inputs_triton", exc_type=ModuleNotFoundError)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.cuda] if DEVICE == "cuda" else []


def build_segments(rng, num_sequences, max_length):
    """Random sequences in depth-first order, some followed by a tree of drafts. Also returns the new slot count."""
    segments, num_new_slots, num_queries, num_columns, end = [], 0, 0, 0, 0

    def add_segment(table_row, table_len, common, start, end):
        nonlocal num_new_slots, num_queries, num_columns
        segments.append(
            inputs.Segment(table_row, table_len, num_new_slots, common, start, end, num_queries, num_columns)
        )
        num_new_slots += end - table_len
        num_queries += end - start
        num_columns += end - common

    for table_row in range(1, num_sequences + 1):
        common = rng.choice([0, end, rng.integers(end + 1)])
        start = rng.integers(common, max(common + 1, max_length))
        end = start + rng.choice([1, 1, 3, 40])
        add_segment(table_row, rng.choice([0, start, rng.integers(start + 1)]), common, start, end)
        depth = -1
        for _ in range(rng.integers(4)):
            depth = rng.integers(depth + 2)
            add_segment(0, *[end + depth] * 3, end + depth + 1)
    return np.array([*segments, (0, 0, 0, 0, 0, 0, num_queries, num_columns)], np.int32), num_new_slots


@pytest.mark.parametrize("seed", range(6))
def test_expand_segments_equals_the_reference(seed):
    rng = np.random.default_rng(seed)
    segments, num_new_slots = build_segments(rng, 6, 2500 if seed else 10)
    sentinel, max_length = inputs.Segment(*segments[-1].tolist()), int(inputs.Segment(*segments.T).end.max())
    num_queries = sentinel.query_start + 5
    slot_table, new_slots = (rng.integers(1, 10**6, shape, np.int32) for shape in ((7, max_length), num_new_slots))
    token_ids = np.pad(rng.integers(-3, 3, sentinel.query_start, np.int32), (0, 5))
    sampler_output = torch.tensor([[151000, -1, 5, -1], [-1, -1, 6, -1], [17, -1, 7, -1]], dtype=torch.float64)
    queries, columns = np.zeros((3, num_queries), np.int32), np.full((4, sentinel.column_start + 3), -1, np.int32)

    packed = np.concatenate([token_ids, queries.ravel(), np.full(4, 9, np.int32), segments.ravel(), new_slots])
    packed, actual_table, actual_columns = (torch.tensor(each, device=DEVICE) for each in (packed, slot_table, columns))
    sizes = {"segments_offset": 4 * num_queries + 4, "num_segments": len(segments) - 1, "max_length": max_length}
    inputs_triton.expand_segments(
        packed, sampler_output.to(DEVICE), actual_table, actual_columns, num_queries=num_queries, **sizes
    )

    inputs.expand_segments(segments, new_slots, slot_table, queries, columns)
    expected_ids = [{-1: 151000, -2: 0, -3: 17}.get(token_id, token_id) for token_id in token_ids.tolist()]
    assert packed[: 4 * num_queries].tolist() == expected_ids + queries.ravel().tolist()
    assert np.array_equal(actual_columns.cpu(), columns)
    assert np.array_equal(actual_table[1:].cpu(), slot_table[1:])  # row 0 is the drafts' scratch row
