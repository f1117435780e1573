"""Inputs that the kernel tests share."""

import importlib
import random

import numpy as np
import pytest
import torch

from hf_tts.kernels.attention import AttentionMetadata

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def import_triton_module(name):
    pytest.importorskip("triton")
    return importlib.import_module(f"hf_tts.{name}")


def build_metadata(groups, padding=0):
    """Each group is a list of `(slots, query_count)`: a sequence's cache slots, of which the last are queries.

    Sequences with a common prefix are adjacent. `padding` is the number of padding queries, and of padding groups.
    """
    queries, group_rows, columns = [], [], {}
    for group_index, sequences in enumerate(groups):
        first_query, first_column = len(queries), len(columns)
        for slots, query_count in sequences:
            for position, slot in enumerate(slots):
                column = columns.setdefault((group_index, slot), [slot, position, len(queries), 0, len(columns)])
                column[3] = len(queries) + query_count
            own_columns = [columns[group_index, slot] for slot in slots[-query_count:]]
            queries += [(slot, position, index) for slot, position, _, _, index in own_columns]
        group_rows.append((first_query, len(queries) - first_query, first_column, len(columns) - first_column))
    tables = (
        np.array(queries + [(0, 0, 0)] * padding).T,
        np.array(group_rows + [(0, 0, 0, 0)] * padding),
        np.array(list(columns.values())).T[:4],
    )
    return AttentionMetadata(*(np.ascontiguousarray(table, np.int32) for table in tables))


def build_random_trees(seed, num_slots, prompt_lengths=(150, 9), sequence_count=6):
    """One group for each prompt, with shuffled slots, in the form that `build_metadata` takes."""
    generator, groups = random.Random(seed), []
    free_slots = iter(generator.sample(range(1, num_slots), num_slots - 1))
    for prompt_length in prompt_lengths:
        prefix, sequences = [next(free_slots) for _ in range(prompt_length)], []
        for _ in range(sequence_count):
            slots = prefix + [next(free_slots) for _ in range(generator.randint(3, 30))]
            sequences.append((slots, generator.randint(1, 3)))
            prefix = slots[: generator.randint(prompt_length, len(slots))]
        groups.append(sequences)
    return groups


def to_device(metadata):
    return AttentionMetadata(*(torch.from_numpy(table).to(DEVICE) for table in metadata))


def build_descriptor(keys, values):
    return torch.tensor([keys.data_ptr(), values.data_ptr(), keys.shape[1]], device=DEVICE)


def get_relative_error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


# The interpreter's bfloat16 `tl.dot` is wrong.
HALF_DTYPES = [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.cuda)]
