"""Selects and concatenates rows of a model's own cache, which has left padding."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import DynamicCache

# Their state is `keys`, `values`, `conv_states` and `recurrent_states`, and they store no position of a row.
_MERGEABLE_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionLayer",
}
_KV_NAMES, _STATE_NAMES = ("keys", "values"), ("conv_states", "recurrent_states")


@dataclass(eq=False)
class CacheBatch:
    cache: Any
    mask: torch.Tensor  # (rows, columns): 0 for left padding

    @property
    def is_mergeable(self) -> bool:
        layers = self.cache.layers if type(self.cache) is DynamicCache else [None]
        return all(type(layer).__name__ in _MERGEABLE_LAYERS for layer in layers)

    def select_rows(self, indices: list[int]) -> "CacheBatch":
        """A batch with a copy of these rows. No other row is copied."""
        cache = copy.deepcopy(self.cache, {id(tensor): tensor for _, tensor in _iterate_tensors(self.cache)})
        rows = torch.tensor(indices, device=self.mask.device)
        cache.reorder_cache(rows)
        return CacheBatch(cache, self.mask[rows])

    def get_row_bytes(self) -> tuple[float, float]:
        """What a row needs for each column, at most, and what it needs whatever its length."""
        tensors, num_rows = list(_iterate_tensors(self.cache)), len(self.mask)
        column_bytes = sum(
            tensor.nbytes / tensor.shape[-2] for name, tensor in tensors if name in _KV_NAMES and tensor.numel()
        )
        return column_bytes / num_rows, sum(
            tensor.nbytes for name, tensor in tensors if name not in _KV_NAMES
        ) / num_rows


def merge_batches(batches: list[CacheBatch], width: int) -> CacheBatch:
    """Move all rows into the first of these mergeable batches, with `width` columns. That may remove padding."""
    merged = batches[0]
    for layers in zip(*(batch.cache.layers for batch in batches)):
        first = layers[0]
        for name in _KV_NAMES:
            if torch.is_tensor(tensor := getattr(first, name, None)) and tensor.ndim == 4:
                length = min(width, first.sliding_window - 1) if first.is_sliding else width
                tensors = [vars(layer).pop(name) for layer in layers]
                setattr(first, name, torch.cat([pad(each, (0, 0, length - each.shape[2], 0)) for each in tensors]))
        for name in _STATE_NAMES:
            for index, state in (states := getattr(first, name, {})).items():
                if state is not None:
                    states[index] = torch.cat([getattr(layer, name)[index] for layer in layers])
        if hasattr(first, "cumulative_length"):
            first.cumulative_length = width
        if hasattr(first, "cumulative_length_linear"):
            first.cumulative_length_linear.fill_(width)
    merged.mask = torch.cat([pad(batch.mask, (width - batch.mask.shape[1], 0)) for batch in batches])
    return merged


def _iterate_tensors(value: Any, name: str = "", depth: int = 5) -> Iterator[tuple[str, torch.Tensor]]:
    """The floating-point tensors with a batch dimension in a cache, each with its attribute's name."""
    if torch.is_tensor(value):
        if value.ndim > 1 and value.is_floating_point():
            yield name, value
    elif depth and isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_tensors(item, name, depth - 1)
    elif depth and not isinstance(value, type):
        for attribute, item in getattr(value, "__dict__", {}).items():
            yield from _iterate_tensors(item, attribute, depth - 1)
