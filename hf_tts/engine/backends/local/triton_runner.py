"""The CUDA runner: Triton kernels, with each decode pass padded to a bucket and replayed from a CUDA graph.

Slots, positions and lengths are tensor contents, so one graph serves every context length.
"""

from array import array
from bisect import bisect_left
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_tts.engine.backends.local.compiled_layers import compile_layers
from hf_tts.engine.backends.local.cuda_graphs import CUDAGraphRunner
from hf_tts.engine.backends.local.experts import replace_synchronizing_experts
from hf_tts.engine.backends.local.fused_decoder import FusedDecoder
from hf_tts.engine.backends.local.input_batch import InputBatch
from hf_tts.engine.backends.local.kv_cache import KVCache, LayerSpec
from hf_tts.engine.backends.local.model_forward import run_forward
from hf_tts.engine.backends.local.model_runner import SharedKVModelRunner, get_logits_indices
from hf_tts.kernels.attention import AttentionCosts, AttentionMetadata
from hf_tts.kernels.attention_triton import attend, store_kv
from hf_tts.kernels.inputs import Segment
from hf_tts.kernels.inputs_triton import expand_segments
from hf_tts.kernels.transfer import async_tensor_h2d

BATCH_SIZE_BUCKETS = (8, 16, 32, 64, 96, 128, 192, 256, 384, 512)
GROUP_SIZE_BUCKETS = (2, 8, 16, 32)
_LOGITS_BUFFER_ROWS = (32, 128, 512)  # buckets share a buffer, so the logits' memory does not grow with their number
_MIN_BUFFER_SIZE = 1 << 20  # of the static inputs and columns. Growing one discards the graphs


class PassShape(NamedTuple):
    num_queries: int
    num_groups: int
    max_group_size: int


class TritonModelRunner(SharedKVModelRunner):
    """`use_fused_decoder` and `use_graphs` select the tier. `runner_selection` sets them."""

    uses_triton = True

    def __init__(self, model: PreTrainedModel, *, compile: bool) -> None:
        super().__init__(model, "")
        self.use_fused_decoder = self.use_graphs = False
        self.graph_runner, self._compile = CUDAGraphRunner(), compile
        # The kernel tiles a group's queries, and each tile reads the group's columns, so groups pay off only nearby.
        self._costs, self._max_decode_group_size = AttentionCosts(4, 1024, 0), GROUP_SIZE_BUCKETS[-1]
        self._slot_table = self._create_buffer(0, 0)
        self._static_inputs, self._static_columns = self._create_buffer(0), self._create_buffer(4, 0)
        self._no_sampler_output = torch.zeros(1, 4, dtype=torch.float64, device=self._device)
        self._logits_buffers: dict[int, torch.Tensor] = {}
        self._logits_like = torch.empty(0, model.get_output_embeddings().weight.shape[0], dtype=model.dtype)
        self._fused_decoder: FusedDecoder | None = None

    def attach(self, model_copy: PreTrainedModel) -> None:
        super().attach(model_copy)
        replace_synchronizing_experts(model_copy)
        self.graph_runner.num_failures = 0
        self._fused_decoder = FusedDecoder(model_copy) if self.use_fused_decoder else None
        if self._compile and self.use_graphs and not self.use_fused_decoder and not self._recurrent:
            compile_layers(model_copy)

    def detach(self) -> None:
        super().detach()
        self._fused_decoder = None

    def get_prefill_chunk_size(self, length: int) -> int:
        return self.max_num_batched_tokens

    def configure(self, layer_specs: dict[int, LayerSpec], logits: torch.Tensor) -> None:
        """Take the shapes and dtypes that a pass through the model's own modules produced."""
        self.kv_cache.add_layers(layer_specs)
        self._logits_like = torch.empty(0, logits.shape[1], dtype=logits.dtype)

    def run_pass(
        self, token_ids: torch.Tensor, metadata: AttentionMetadata, max_group_size: int, logits: torch.Tensor | None
    ) -> None:
        """Fill the KV cache, and write every query's row of `logits` unless that is None."""
        if self._fused_decoder:
            self._fused_decoder(token_ids, metadata, max_group_size, self.kv_cache.descriptors[self._device], logits)
            return
        attention = _TritonAttention(self.kv_cache, metadata, max_group_size)
        output = run_forward(self._model, token_ids, metadata.queries[1], attention, int(logits is None))
        if logits is not None:
            logits.copy_(output)

    def _run_decode(
        self, batch: InputBatch, sampler_output: torch.Tensor | None
    ) -> tuple[torch.Tensor, list[int] | None]:
        if self.use_graphs and len(batch.token_ids) <= BATCH_SIZE_BUCKETS[-1]:
            return self._replay_graph(batch, sampler_output), batch.logits_indices
        token_ids, metadata = self._prepare_eager_inputs(batch, sampler_output)
        if self._fused_decoder:
            logits = self._create_logits(len(token_ids))
            self.run_pass(token_ids, metadata, batch.max_group_size, logits)
            return logits, batch.logits_indices
        attention, indices = (
            _TritonAttention(self.kv_cache, metadata, batch.max_group_size),
            get_logits_indices(batch, self._device),
        )
        return run_forward(
            self._model, token_ids, metadata.queries[1], attention, 0 if indices is None else indices
        ), None

    def _run_prefill(self, batch: InputBatch) -> None:
        with torch.compiler.set_stance("force_eager") if self._compile else nullcontext():
            self.run_pass(*self._prepare_eager_inputs(batch, None), batch.max_group_size, None)

    def _replay_graph(self, batch: InputBatch, sampler_output: torch.Tensor | None) -> torch.Tensor:
        num_queries = _round_up(len(batch.token_ids), BATCH_SIZE_BUCKETS)
        num_groups = min(num_queries, 1 << (len(batch.groups) // 4 - 1).bit_length())
        shape = PassShape(num_queries, num_groups, _round_up(batch.max_group_size, GROUP_SIZE_BUCKETS))
        host_inputs = _pack_inputs(batch, shape)
        if len(host_inputs) > len(self._static_inputs) or batch.num_columns > self._static_columns.shape[1]:
            self.graph_runner.graphs.clear()
            size = max(_MIN_BUFFER_SIZE, 1 << (2 * max(len(host_inputs), batch.num_columns)).bit_length())
            self._static_inputs, self._static_columns = self._create_buffer(size), self._create_buffer(4, size)
        if (rows := _round_up(num_queries, _LOGITS_BUFFER_ROWS)) not in self._logits_buffers:
            self._logits_buffers[rows] = self._create_logits(rows)
        logits = self._logits_buffers[rows]

        self._static_inputs[: len(host_inputs)].copy_(torch.from_numpy(host_inputs).pin_memory(), non_blocking=True)
        self._expand_inputs(batch, shape, self._static_inputs, self._static_columns, sampler_output)
        self.graph_runner.run(shape, partial(self._run_static_pass, shape, logits))
        return logits

    def _run_static_pass(self, shape: PassShape, logits: torch.Tensor) -> None:
        inputs = _unpack_inputs(self._static_inputs, self._static_columns, shape)
        self.run_pass(*inputs, shape.max_group_size, logits[: shape.num_queries])

    def _prepare_eager_inputs(
        self, batch: InputBatch, sampler_output: torch.Tensor | None
    ) -> tuple[torch.Tensor, AttentionMetadata]:
        shape = PassShape(len(batch.token_ids), len(batch.groups) // 4, batch.max_group_size)
        inputs = async_tensor_h2d(_pack_inputs(batch, shape), self._device)
        columns = self._create_buffer(4, batch.num_columns + -batch.num_columns % 16)
        self._expand_inputs(batch, shape, inputs, columns, sampler_output)
        return _unpack_inputs(inputs, columns, shape)

    def _expand_inputs(
        self,
        batch: InputBatch,
        shape: PassShape,
        inputs: torch.Tensor,
        columns: torch.Tensor,
        sampler_output: torch.Tensor | None,
    ) -> None:
        expand_segments(
            inputs,
            self._no_sampler_output if sampler_output is None else sampler_output.to(self._device),
            self._slot_table,
            columns,
            num_queries=shape.num_queries,
            segments_offset=4 * (shape.num_queries + shape.num_groups),
            num_segments=len(batch.segments) // len(Segment._fields) - 1,
            max_length=batch.max_length,
        )

    def _create_buffer(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.int32, device=self._device)

    def _create_logits(self, num_rows: int) -> torch.Tensor:
        return self._logits_like.new_empty(num_rows, self._logits_like.shape[1], device=self._device)


def _round_up(size: int, buckets: tuple[int, ...]) -> int:
    return buckets[bisect_left(buckets, size)]


def _pack_inputs(batch: InputBatch, shape: PassShape) -> np.ndarray:
    """Everything that a pass copies to the device: token ids, room for the queries, groups, segments and new slots."""
    inputs = array("i", bytes(16 * (shape.num_queries + shape.num_groups)))
    inputs[: len(batch.token_ids)] = batch.token_ids
    inputs[4 * shape.num_queries : 4 * shape.num_queries + len(batch.groups)] = batch.groups
    inputs += batch.segments
    inputs += batch.new_slots
    return np.frombuffer(inputs, np.int32)


def _unpack_inputs(
    inputs: torch.Tensor, columns: torch.Tensor, shape: PassShape
) -> tuple[torch.Tensor, AttentionMetadata]:
    count, groups_end = shape.num_queries, 4 * (shape.num_queries + shape.num_groups)
    queries, groups = inputs[count : 4 * count].view(3, count), inputs[4 * count : groups_end].view(-1, 4)
    return inputs[:count], AttentionMetadata(queries, groups, columns)


class _TritonAttention:
    """One pass's `AttentionFn`."""

    def __init__(self, kv_cache: KVCache, metadata: AttentionMetadata, max_group_size: int) -> None:
        self._kv_cache, self._max_group_size = kv_cache, max_group_size
        self._metadata_by_device = {metadata.queries.device: metadata}

    def __call__(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        window: int,
        softcap: float,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        if (device := query.device) not in self._metadata_by_device:
            metadata = next(iter(self._metadata_by_device.values()))
            self._metadata_by_device[device] = AttentionMetadata(*(tensor.to(device) for tensor in metadata))
        self._kv_cache.get_layer(module.layer_idx, key, value)
        metadata, descriptor = self._metadata_by_device[device], self._kv_cache.descriptors[device][module.layer_idx]
        options = {"scale": scale, "window": window, "softcap": softcap, "sinks": sinks, "value_dim": value.shape[2]}
        with torch.cuda.device_of(query):
            store_kv(key, value, descriptor, metadata.queries[0])
            return attend(query, descriptor, metadata, self._max_group_size, num_kv_heads=key.shape[1], **options)  # type: ignore[arg-type]
