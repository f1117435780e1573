"""Attention over a prefix tree of tokens, in PyTorch. `attention_triton` computes the same.

A forward pass has one query for each new token. The queries are divided into groups. A group's columns are the cached
tokens that any of its queries attends to, and are read once for all its queries and all heads that share a KV head.
"""

import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from hf_tts.kernels.attention_bmm import attend_with_bmm, supports_bmm_attention
from hf_tts.kernels.transfer import async_tensor_h2d

# cuDNN is left out: it builds a plan for each new shape, and every decode step has a new shape.
CUDA_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
MAX_EAGER_SCORE_COUNT = 1 << 24  # bounds the float32 scores that `softcap` and `sinks` materialize


class AttentionMetadata(NamedTuple):
    """Which query attends to which cached token. All int32: NumPy arrays for PyTorch, and tensors for Triton.

    A query attends to a column of its group if `query_start <= query index < query_end` and the column's position is
    not after its own. The query's own column is the last of those. A padding query has slot 0 and is in no group. A
    padding group has no queries.
    """

    queries: Any  # (3, queries): slot, position, index in `columns` of the query's own column
    groups: Any  # (groups, 4): first query, query count, first column, column count
    columns: Any  # (4, columns): slot, position, query_start, query_end


class AttentionCosts(NamedTuple):
    """The cost model of a device, in units of one query against one column."""

    column: int  # reading one column
    call: int  # one more SDPA call
    max_columns: int  # the limit for groups that share a call, whose keys and values are gathered together

    @staticmethod
    def for_device(device: torch.device) -> "AttentionCosts":
        if device.type == "cpu":
            return AttentionCosts(column=3, call=2000, max_columns=1 << 12)
        return AttentionCosts(column=32, call=2_000_000, max_columns=1 << 18)


class _Group(NamedTuple):
    query_indices: np.ndarray
    columns: np.ndarray


class _Batch(NamedTuple):
    """Groups that are padded to one shape and share a call."""

    group_count: int
    queries: slice
    slots: torch.Tensor | slice
    mask: Any  # additive, or None if every query attends to every column
    use_bmm: bool


class TreeAttention:
    """The attention of one forward pass, for all layers with the same device, window and head counts.

    Args:
        query, keys: Those of any such layer, for their shapes.
        window: The sliding window, or 0.
        exclusive: The cache holds one prompt's tokens and its unused slots are finite, so a dense range of slots may
            be read in place.
    """

    def __init__(
        self, metadata: AttentionMetadata, query: torch.Tensor, keys: torch.Tensor, window: int, exclusive: bool
    ) -> None:
        self._metadata, self._window, self._exclusive = metadata, window, exclusive
        self._device, self._dtype, self._queries_per_kv = query.device, query.dtype, query.shape[1] // len(keys)
        self._head_offsets = torch.arange(len(keys), device=query.device)[:, None] * keys.shape[1]
        self._costs = costs = AttentionCosts.for_device(query.device)
        self._batches: list[_Batch] = []
        order: list[int] = []
        for groups in self._batch_groups():
            query_len = max(len(group.query_indices) for group in groups)
            query_indices = np.stack([np.resize(group.query_indices, query_len) for group in groups])
            kv_len = max(group.columns.shape[1] for group in groups)
            is_large = len(groups) * kv_len * (costs.column + query_len) > 3 * costs.call
            use_bmm = is_large and supports_bmm_attention(query)
            slots, mask = self._build_slots_and_mask(groups, query_indices, kv_len, use_bmm)
            queries = slice(len(order), len(order) + query_indices.size)
            self._batches.append(_Batch(len(groups), queries, slots, mask, use_bmm))
            order += query_indices.ravel().tolist()
        self._order = self._inverse_order = None
        if order != list(range(len(query))):
            inverse_order = np.zeros(len(query), np.int64)  # a padding query gets an arbitrary output
            inverse_order[order] = np.arange(len(order))
            self._order = async_tensor_h2d(np.array(order), self._device)
            self._inverse_order = async_tensor_h2d(inverse_order, self._device)

    def __call__(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scale: float,
        softcap: float = 0.0,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns `(queries, heads, value_dim)`. See `reference.attend_reference` for the arguments."""
        num_heads, num_kv_heads = query.shape[1], len(keys)
        query = query if self._order is None else query.index_select(0, self._order)
        outputs = []
        for group_count, queries, slots, mask, use_bmm in self._batches:
            # The heads that share a KV head become rows, so that no key is repeated.
            rows = query[queries].view(group_count, -1, num_kv_heads, self._queries_per_kv, query.shape[2])
            rows = rows.transpose(1, 2).flatten(2, 3)
            key, value = (
                cache[None, :, slots]
                if isinstance(slots, slice)
                else cache.flatten(0, 1).index_select(0, slots).view(group_count, num_kv_heads, -1, cache.shape[2])
                for cache in (keys, values)
            )
            if softcap or sinks is not None:
                output = _attend_eager(rows, key, value, mask, scale, softcap, sinks)
            elif query.is_cpu and query.dtype == torch.float16:  # SDPA is several times faster in float32
                mask = None if mask is None else mask.float()
                output = scaled_dot_product_attention(
                    rows.float(), key.float(), value.float(), mask, scale=scale
                ).half()
            elif use_bmm:
                output = attend_with_bmm(rows, key, value, mask, scale)
            else:
                with sdpa_kernel(CUDA_SDPA_BACKENDS) if query.is_cuda else nullcontext():
                    output = scaled_dot_product_attention(rows, key, value, mask, scale=scale)
            output = output.unflatten(2, (-1, self._queries_per_kv)).transpose(1, 2)
            outputs.append(output.reshape(-1, num_heads, values.shape[2]))
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return output if self._inverse_order is None else output.index_select(0, self._inverse_order)

    def _batch_groups(self) -> list[list[_Group]]:
        """Groups share a call while their padding costs less than another call."""
        metadata, costs = self._metadata, self._costs
        groups = []
        for first_query, query_count, first_column, kv_len in metadata.groups[metadata.groups[:, 1] > 0].tolist():
            columns = metadata.columns[:, first_column : first_column + kv_len]
            if self._window:
                min_position = metadata.queries[1, first_query : first_query + query_count].min()
                columns = columns[:, columns[1] > min_position - self._window]
            groups.append(_Group(np.arange(first_query, first_query + query_count), columns))
        groups.sort(key=lambda group: (len(group.query_indices), group.columns.shape[1]), reverse=True)

        batches: list[list[_Group]] = []
        query_len = kv_len = unpadded_cost = 0
        for group in groups:
            group_cost = group.columns.shape[1] * (costs.column + len(group.query_indices))
            kv_len, unpadded_cost = max(kv_len, group.columns.shape[1]), unpadded_cost + group_cost
            column_count = kv_len * (len(batches[-1]) + 1) if batches else math.inf
            padding_cost = column_count * (costs.column + query_len) - unpadded_cost
            if column_count <= costs.max_columns and padding_cost <= costs.call:
                batches[-1].append(group)
            else:
                batches.append([group])
                query_len, kv_len, unpadded_cost = len(group.query_indices), group.columns.shape[1], group_cost
        return batches

    def _build_slots_and_mask(
        self, groups: list[_Group], query_indices: np.ndarray, kv_len: int, use_bmm: bool
    ) -> tuple[torch.Tensor | slice, torch.Tensor | None]:
        """A batch's cache slots and additive mask. No query attends to a padding column."""
        first_columns = groups[0].columns
        start, end = int(first_columns[0].min()), int(first_columns[0].max()) + 1
        in_place = self._exclusive and not use_bmm and len(groups) == 1 and end - start <= 1.25 * kv_len
        if in_place:
            kv_len = end - start
        elif use_bmm:  # oneDNN compiles a kernel for each new shape
            kv_len += -kv_len % (1 << max(6, kv_len.bit_length() - 5))
        columns = np.zeros((4, len(groups), kv_len), np.int32)
        if in_place:
            columns[:, 0, first_columns[0] - start] = first_columns
        else:
            for index, group in enumerate(groups):
                columns[0, index] = group.columns[0, 0]
                columns[:, index, : group.columns.shape[1]] = group.columns
        device_columns = async_tensor_h2d(columns, self._device)[:, :, None]
        slots = slice(start, end) if in_place else (device_columns[0] + self._head_offsets).flatten()
        if query_indices.shape[1] == 1 and not use_bmm and all(group.columns.shape[1] == kv_len for group in groups):
            return slots, None
        queries = np.stack([query_indices, self._metadata.queries[1, query_indices]])
        indices, positions = async_tensor_h2d(queries, self._device)[..., None]
        is_visible = _get_visibility(indices, positions, device_columns, self._window)
        mask = torch.zeros_like(is_visible, dtype=self._dtype).masked_fill_(~is_visible, -math.inf)
        return slots, mask.repeat_interleave(self._queries_per_kv, dim=1)[:, None]


def _get_visibility(indices: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor, window: int) -> torch.Tensor:
    """Whether the queries with these `indices` and `positions` attend to `columns`, with broadcasting."""
    _, column_positions, query_start, query_end = columns
    is_visible = (query_start <= indices) & (indices < query_end) & (column_positions <= positions)
    return is_visible & (column_positions > positions - window) if window else is_visible


def _attend_eager(
    rows: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    softcap: float,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """What SDPA lacks: `softcap` and `sinks`. `rows` is `(groups, kv_heads, queries * queries_per_kv, dim)`."""
    group_count, num_kv_heads, row_count, _ = rows.shape
    if sinks is not None:
        sinks = sinks.float().view(num_kv_heads, -1).repeat(1, row_count * num_kv_heads // len(sinks))[..., None]
    keys, outputs = keys.float().mT, []
    block_size = max(1, MAX_EAGER_SCORE_COUNT // (group_count * num_kv_heads * keys.shape[-1]))
    for start in range(0, row_count, block_size):
        block = slice(start, start + block_size)
        scores = rows[:, :, block].float() @ keys * scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        scores = scores if mask is None else scores + mask[:, :, block]
        probs = scores.softmax(-1)
        if sinks is not None:
            probs *= (scores.logsumexp(-1, keepdim=True) - sinks[:, block]).sigmoid()
        outputs.append(probs.to(values.dtype) @ values)
    return torch.cat(outputs, 2)
