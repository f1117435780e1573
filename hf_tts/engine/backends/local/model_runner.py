"""Runs the forward passes that the scheduler plans, on a KV cache that all sequences share. Plain PyTorch."""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from transformers import PreTrainedModel

from hf_tts.engine.backends.local.cpu_linear import CpuLinears
from hf_tts.engine.backends.local.image_prefill import RopeOffsets, prefill_scheduled_images, run_image_prefill
from hf_tts.engine.backends.local.input_batch import InputBatch, build_input_batch
from hf_tts.engine.backends.local.kv_cache import KVCache
from hf_tts.engine.backends.local.layer_specs import get_state_specs
from hf_tts.engine.backends.local.memory import get_max_num_states
from hf_tts.engine.backends.local.model_forward import run_forward, set_tree_attention
from hf_tts.engine.backends.local.model_spec import get_input_device
from hf_tts.engine.backends.local.prefix_tree import PrefixTree
from hf_tts.engine.backends.local.recurrent_layers import RecurrentLayers
from hf_tts.engine.backends.local.recurrent_state import RecurrentStateManager
from hf_tts.engine.backends.local.scheduler import ScheduledSequence, SchedulerOutput
from hf_tts.engine.backends.local.sequence import Sequence
from hf_tts.engine.backends.local.step_costs import StepCosts, estimate_step_costs
from hf_tts.kernels.attention import AttentionCosts, AttentionMetadata, TreeAttention
from hf_tts.kernels.inputs import Segment, expand_segments
from hf_tts.kernels.transfer import async_tensor_h2d

PREFILL_CHUNK_SIZE = 512


class ModelOutput(NamedTuple):
    logits: torch.Tensor
    sequences: list[Sequence]  # those that have logits. Their logits indices count up from 0, and the drafts' follow
    rows: list[int] | None = None  # the row of `logits` for each logits index, where that is not the index itself


class ModelRunner(Protocol):
    """It can outlive a call, and then keeps what is slow to rebuild, but no KV cache and no reference to the model."""

    description: str  # for the log: how it runs the model, and why in no faster way
    shares_kv: bool
    supports_rollback: bool  # whether a token can be computed before it is accepted, as drafts and overlap do
    uses_triton: bool
    max_num_batched_tokens: int
    max_num_seqs: int  # for which it has memory besides the KV cache
    step_costs: StepCosts

    def attach(self, model_copy: PreTrainedModel) -> None: ...

    def detach(self) -> None: ...

    def release_kv_cache(self) -> None: ...

    def get_prefill_chunk_size(self, length: int) -> int: ...

    def execute_model(
        self, scheduled: SchedulerOutput, tree: PrefixTree, sampler_output: torch.Tensor | None
    ) -> ModelOutput | None:
        """Run the decode pass, if there is one, and then the prefill pass."""


class SharedKVModelRunner:
    shares_kv, uses_triton, max_num_seqs = True, False, sys.maxsize

    def __init__(self, model: PreTrainedModel, description: str, max_packed_bytes: int | None = 0) -> None:
        self.description, self._device = description, get_input_device(model)
        self._is_cpu = self._device.type == "cpu"
        # On a GPU each pass has a large fixed cost in Python, so prompts go in fewer, with larger masks.
        self.max_num_batched_tokens, self._max_mask_size = (2048, 0) if self._is_cpu else (8192, 1 << 23)
        self._costs, self._max_decode_group_size = AttentionCosts.for_device(self._device), PREFILL_CHUNK_SIZE
        self.step_costs = estimate_step_costs(model, is_cpu=self._is_cpu and not self.uses_triton)
        growth = (1.0625, 32) if self._is_cpu else (1.5, 8192)
        self.kv_cache = KVCache(model.config.get_text_config().num_hidden_layers, *growth)
        self._cpu_linears = CpuLinears(max_packed_bytes)
        self._model: Any = None
        self._has_one_prompt = False
        self._slot_table = torch.empty(0, 0, dtype=torch.int32)  # a row of slots for each running sequence
        self._recurrent: RecurrentStateManager | None = None
        if state_specs := get_state_specs(model, self._device):
            layers = RecurrentLayers(state_specs, use_triton=self.uses_triton)
            self._recurrent = RecurrentStateManager(layers, self.max_num_batched_tokens)
        self.supports_rollback = not self._recurrent
        self._rope_offsets = RopeOffsets(self._device) if hasattr(model.base_model, "get_rope_index") else None

    def attach(self, model_copy: PreTrainedModel) -> None:
        self._model = model_copy
        set_tree_attention(model_copy)
        if self._is_cpu:
            self._cpu_linears.apply(model_copy)
        if self._rope_offsets:
            self._rope_offsets.attach(model_copy)
        if self._recurrent:
            self._recurrent.layers.attach(model_copy)
            self._recurrent.max_num_states = get_max_num_states(model_copy)
            self.max_num_seqs = max(1, self._recurrent.max_num_states // 2)  # a step may copy each one's state

    def detach(self) -> None:
        self._model = None
        self.release_kv_cache()

    def release_kv_cache(self) -> None:
        self.kv_cache.release()
        self._slot_table = self._slot_table.new_empty(0, 0)
        if self._recurrent:
            self._recurrent.release()

    def get_prefill_chunk_size(self, length: int) -> int:
        return max(PREFILL_CHUNK_SIZE, self._max_mask_size // length)

    def execute_model(
        self, scheduled: SchedulerOutput, tree: PrefixTree, sampler_output: torch.Tensor | None
    ) -> ModelOutput | None:
        self.kv_cache.reserve(tree.allocator.num_slots, tree.allocator.capacity + 1)
        self._has_one_prompt = tree.num_running_prompts == 1
        decode, prefill = partial(self._execute_decode, tree, sampler_output), partial(self._execute_prefill, tree)
        if recurrent := self._recurrent:
            recurrent.prepare_step(scheduled, tree)
            recurrent.run_prefills(scheduled, tree, prefill, self.get_prefill_chunk_size)
            return ModelOutput(*recurrent.run_decode(scheduled.decodes, tree, decode)) if scheduled.decodes else None
        if tree.has_images:
            scheduled = prefill_scheduled_images(scheduled, self._run_image_prefill)
        output = decode(scheduled.decodes) if scheduled.decodes else None
        if scheduled.prefills:
            prefill(scheduled.prefills)
        return output

    def _execute_decode(
        self, tree: PrefixTree, sampler_output: torch.Tensor | None, decodes: list[ScheduledSequence]
    ) -> ModelOutput:
        batch = build_input_batch(decodes, tree.table_rows, self._costs, self._max_decode_group_size)
        self._reserve_slot_table(tree.table_rows.num_slots, batch.max_length)
        with self._apply_rope_offsets(tree, decodes):
            logits, rows = self._run_decode(batch, sampler_output)
        return ModelOutput(logits, [sequence for sequence, _, _, _ in decodes], rows)

    def _execute_prefill(self, tree: PrefixTree, prefills: list[ScheduledSequence]) -> None:
        sequence, start, _, _ = prefills[0]
        if sequence.images and not start:  # a hybrid's image prefill, which is alone in its pass
            self._run_image_prefill(sequence)
            return
        batch = build_input_batch(prefills, tree.table_rows, self._costs, 0)
        self._reserve_slot_table(tree.table_rows.num_slots, batch.max_length)
        with self._apply_rope_offsets(tree, prefills):
            self._run_prefill(batch)

    def _run_image_prefill(self, sequence: Sequence) -> None:
        run_image_prefill(self._model, sequence, self.kv_cache, self._device)

    def _apply_rope_offsets(self, tree: PrefixTree, chunks: list[ScheduledSequence]) -> AbstractContextManager[None]:
        return self._rope_offsets.apply(chunks) if self._rope_offsets and tree.has_images else nullcontext()

    def _reserve_slot_table(self, num_rows: int, length: int) -> None:
        table = self._slot_table
        if num_rows > table.shape[0] or length > table.shape[1]:
            shape = (1 << (max(sizes) - 1).bit_length() for sizes in zip(table.shape, (num_rows, length), (16, 1024)))
            self._slot_table = table.new_empty(*shape)
            self._slot_table[: table.shape[0], : table.shape[1]] = table

    def _run_decode(
        self, batch: InputBatch, sampler_output: torch.Tensor | None
    ) -> tuple[torch.Tensor, list[int] | None]:
        token_ids = async_tensor_h2d(np.array(batch.token_ids, np.int64), self._device)
        if sampler_output is not None:
            sampled_ids = sampler_output[:, 0].to(self._device, torch.long).clamp(min=0)
            token_ids = torch.where(token_ids < 0, sampled_ids[(-1 - token_ids).clamp(min=0)], token_ids)
        return self._run_modules(batch, token_ids, get_logits_indices(batch, self._device)), None

    def _run_prefill(self, batch: InputBatch) -> None:
        self._run_modules(batch, async_tensor_h2d(np.array(batch.token_ids, np.int64), self._device), 1)

    def _run_modules(self, batch: InputBatch, token_ids: torch.Tensor, logits_to_keep: Any) -> torch.Tensor:
        queries, columns = np.empty((3, len(token_ids)), np.int32), np.empty((4, batch.num_columns), np.int32)
        segments = np.asarray(batch.segments).reshape(-1, len(Segment._fields))
        expand_segments(segments, np.asarray(batch.new_slots), self._slot_table.numpy(), queries, columns)
        metadata = AttentionMetadata(queries, np.asarray(batch.groups).reshape(-1, 4), columns)
        attention = TorchAttention(self.kv_cache, metadata, exclusive=self._has_one_prompt)
        positions = async_tensor_h2d(queries[1], self._device)
        return run_forward(
            self._model, token_ids, positions, attention, 0 if logits_to_keep is None else logits_to_keep
        )


def get_logits_indices(batch: InputBatch, device: torch.device) -> torch.Tensor | None:
    """The queries whose logits the sampler needs, or None if that is all of them in order."""
    if batch.logits_indices == list(range(len(batch.token_ids))):
        return None
    return async_tensor_h2d(np.array(batch.logits_indices), device)


class TorchAttention:
    """One pass's `AttentionFn`. Layers with the same device, window and shapes share a plan."""

    def __init__(self, kv_cache: KVCache, metadata: AttentionMetadata, *, exclusive: bool) -> None:
        self._kv_cache, self._metadata, self._exclusive = kv_cache, metadata, exclusive
        self._plans: dict[tuple[object, ...], tuple[torch.Tensor, TreeAttention]] = {}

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
        keys, values = self._kv_cache.get_layer(module.layer_idx, key, value)
        if (plan_key := (query.device, window, query.shape, key.shape)) not in self._plans:
            slots = async_tensor_h2d(self._metadata.queries[0], query.device).long()
            self._plans[plan_key] = slots, TreeAttention(self._metadata, query, keys, window, self._exclusive)
        slots, attention = self._plans[plan_key]
        self._kv_cache.store(module.layer_idx, slots, key, value)
        return attention(query, keys, values, scale, softcap, sinks)
