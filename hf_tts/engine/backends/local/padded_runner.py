"""Runs any model, with a row of its own cache for each sequence. It is the shared KV cache's reference implementation.

Running rows are merged into one left-padded batch where the cache's layers are known. Recurrent state cannot skip a
decode step, so rows that must wait are split off into a batch of their own.
"""

import inspect
import sys
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from hf_tts.engine.backends.local.cpu_linear import CpuLinears
from hf_tts.engine.backends.local.memory import get_cache_bytes
from hf_tts.engine.backends.local.model_runner import ModelOutput
from hf_tts.engine.backends.local.model_spec import get_input_device, get_rope_switch_length, has_length_dependent_rope
from hf_tts.engine.backends.local.padded_cache import CacheBatch, merge_batches
from hf_tts.engine.backends.local.prefix_tree import PrefixTree
from hf_tts.engine.backends.local.scheduler import SchedulerOutput
from hf_tts.engine.backends.local.sequence import Sequence
from hf_tts.engine.backends.local.step_costs import StepCosts

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by model and by version of transformers
_MAX_UNMEASURED_ROWS = 8  # in the first pass, whose cache shows how much memory a row needs
_MAX_PADDED_FRACTION = 0.5  # of a merged batch's columns
_MIN_PADDED_WIDTH = 256  # any padding is accepted in a narrower batch


class _CacheRow(NamedTuple):
    batch: CacheBatch
    row_index: int
    num_computed_tokens: int
    logits: torch.Tensor | None = None  # of its last computed token, while no other token follows that


class PaddedModelRunner:
    shares_kv = supports_rollback = uses_triton = False
    max_num_seqs = sys.maxsize

    def __init__(self, model: PreTrainedModel, description: str, max_packed_bytes: int | None = 0) -> None:
        self.description, self._device = description, get_input_device(model)
        self.max_num_batched_tokens, self.step_costs = 16384, StepCosts(memory_bound_batch_size=0)
        self._parameter_names = set(inspect.signature(type(model).forward).parameters)
        self._cache_name = _CACHE_NAMES[0]
        self._can_pad = not has_length_dependent_rope(model)
        self._rope_switch_length = get_rope_switch_length(model) or -1
        self._cpu_linears = CpuLinears(max_packed_bytes)
        self._model: Any = None
        self._max_bytes = 0.0
        self._row_bytes: tuple[float, float] | None = None  # as in `CacheBatch.get_row_bytes`

    def attach(self, model_copy: PreTrainedModel) -> None:
        self._model, self._max_bytes = model_copy, get_cache_bytes(model_copy) / 2  # selecting rows copies them
        self._cpu_linears.apply(model_copy)

    def detach(self) -> None:
        self._model = None

    def release_kv_cache(self) -> None:
        """A cache is freed with the last sequence that refers to it."""

    def get_prefill_chunk_size(self, length: int) -> int:
        return length

    def execute_model(
        self, scheduled: SchedulerOutput, tree: PrefixTree, sampler_output: torch.Tensor | None
    ) -> ModelOutput | None:
        """Prefill the sequences that have no cache row, and advance each other one by a token."""
        running = self._fit_to_memory([sequence for sequence, _, _, _ in scheduled.decodes], tree)
        uncached, cached, ready = [], [], []
        for sequence in running:
            row, length = sequence.runner_state, len(sequence.token_ids)
            if row and row.num_computed_tokens == length and row.logits is not None:
                ready.append(sequence)
            elif (
                not row
                or row.num_computed_tokens == length
                or row.num_computed_tokens <= self._rope_switch_length < length
            ):
                sequence.runner_state = None
                uncached.append(sequence)
            else:
                cached.append(sequence)
        for sequences in self._build_batches(cached, tree):
            token_ids = [[sequence.token_ids[sequence.runner_state.num_computed_tokens]] for sequence in sequences]
            self._run_forward(sequences[0].runner_state.batch, sequences, token_ids)
        for sequences in self._group_for_prefill(uncached):
            self._run_prefill(sequences)
        ready += [each for each in cached + uncached if each.runner_state.num_computed_tokens == len(each.token_ids)]
        return ModelOutput(torch.stack([sequence.runner_state.logits for sequence in ready]), ready) if ready else None

    def _fit_to_memory(self, scheduled: list[Sequence], tree: PrefixTree) -> list[Sequence]:
        """The sequences that can run. The scheduler counts tokens, and this also counts padding and recurrent state."""
        if not self._row_bytes:
            return scheduled[:_MAX_UNMEASURED_ROWS]
        (column_bytes, fixed_bytes), free_bytes, dropped = self._row_bytes, self._max_bytes, set()
        for index, sequence in enumerate(dict.fromkeys([*scheduled, *(each for each in tree if each.runner_state)])):
            width = max(len(sequence.token_ids) / (1 - _MAX_PADDED_FRACTION), _MIN_PADDED_WIDTH)
            free_bytes -= fixed_bytes + column_bytes * width
            if index and free_bytes < 0:
                sequence.runner_state = None
                dropped.add(sequence)
        return [sequence for sequence in scheduled if sequence not in dropped]

    def _build_batches(self, running: list[Sequence], tree: PrefixTree) -> list[list[Sequence]]:
        """Give each running sequence its own row, in a batch with no idle rows. Returns each batch's sequences."""
        by_batch: dict[CacheBatch, list[Sequence]] = {}
        for sequence in tree:
            if row := sequence.runner_state:
                by_batch.setdefault(row.batch, []).append(sequence)
        is_running, groups = set(running).__contains__, []
        while by_batch:
            batch, sequences = by_batch.popitem()
            if active := sorted(filter(is_running, sequences), key=lambda sequence: sequence.runner_state.row_index):
                groups.append(active)
                indices = [sequence.runner_state.row_index for sequence in active]
                if len(active) < len(sequences) or indices != list(range(len(batch.mask))):
                    _move_rows(active, batch.select_rows(indices))
            waiting = [sequence for sequence in sequences if not is_running(sequence)]
            used_indices = sorted({sequence.runner_state.row_index for sequence in waiting})
            if waiting and (active or len(used_indices) < len(batch.mask)):
                _move_rows(waiting, batch.select_rows(used_indices), used_indices)
        return self._merge_groups(groups) if self._can_pad else groups

    @staticmethod
    def _merge_groups(groups: list[list[Sequence]]) -> list[list[Sequence]]:
        """Merge batches, widest first, while their padding stays within `_MAX_PADDED_FRACTION`."""

        def get_lengths(sequences: list[Sequence]) -> list[int]:
            return [sequence.runner_state.num_computed_tokens for sequence in sequences]

        merged: list[list[Sequence]] = []
        for group in sorted(groups, key=lambda group: -max(get_lengths(group))):
            if merged and group[0].runner_state.batch.is_mergeable:
                lengths = get_lengths(merged[-1] + group)
                width = max(lengths)
                if width <= _MIN_PADDED_WIDTH or sum(lengths) >= (1 - _MAX_PADDED_FRACTION) * width * len(lengths):
                    merged[-1] += group
                    continue
            merged.append(group)
        for group in merged:
            batches, width = (
                list(dict.fromkeys(sequence.runner_state.batch for sequence in group)),
                max(get_lengths(group)),
            )
            if len(batches) > 1 or (width < batches[0].mask.shape[1] and batches[0].is_mergeable):
                _move_rows(group, merge_batches(batches, width))
        return merged

    def _group_for_prefill(self, sequences: list[Sequence]) -> list[list[Sequence]]:
        """Groups of similar lengths, or of one length where padding would change the RoPE."""
        groups: list[list[Sequence]] = []
        for sequence in sorted(sequences, key=lambda sequence: -len(sequence.token_ids)):
            width = len(groups[-1][0].token_ids) if groups else 0
            is_similar = width <= max(_MIN_PADDED_WIDTH, len(sequence.token_ids) / (1 - _MAX_PADDED_FRACTION))
            can_join = width and ((self._can_pad and is_similar) or width == len(sequence.token_ids))
            if can_join and width * (len(groups[-1]) + 1) <= self.max_num_batched_tokens:
                groups[-1].append(sequence)
            else:
                groups.append([sequence])
        return groups

    def _run_prefill(self, sequences: list[Sequence]) -> None:
        batch = CacheBatch(None, torch.zeros(len(sequences), 0, dtype=torch.long, device=self._device))
        for index, sequence in enumerate(sequences):
            sequence.runner_state = _CacheRow(batch, index, 0)
        self._run_forward(batch, sequences, [sequence.token_ids.tolist() for sequence in sequences])

    def _run_forward(self, batch: CacheBatch, sequences: list[Sequence], token_ids: list[list[int]]) -> None:
        width = max(map(len, token_ids))
        ids = torch.tensor([[-1] * (width - len(row)) + row for row in token_ids], device=self._device)
        batch.mask = torch.cat([batch.mask, (ids >= 0).long()], dim=1)
        inputs = {"input_ids": ids.clamp(min=0), "attention_mask": batch.mask, "use_cache": True, "return_dict": True}
        if batch.cache is not None:
            inputs[self._cache_name] = batch.cache
        if "position_ids" in self._parameter_names:
            inputs["position_ids"] = (batch.mask.cumsum(1)[:, -width:] - 1).clamp(min=0)
        if "logits_to_keep" in self._parameter_names:
            inputs["logits_to_keep"] = 1
        output = self._model(**inputs)
        if (name := next((name for name in _CACHE_NAMES if name in output), None)) is None:
            raise ValueError(f"`model`, a {type(self._model).__name__}, returns no cache for the engine to use")
        batch.cache, self._cache_name = output[name], name
        self._row_bytes = self._row_bytes or batch.get_row_bytes()
        for index, (sequence, row, logits) in enumerate(zip(sequences, token_ids, output.logits[:, -1])):
            sequence.runner_state = _CacheRow(
                batch, index, sequence.runner_state.num_computed_tokens + len(row), logits
            )


def _move_rows(sequences: list[Sequence], batch: CacheBatch, old_indices: list[int] | None = None) -> None:
    """`batch` has a row for each sequence in order, or else for each of `old_indices`."""
    new_indices = {old: new for new, old in enumerate(old_indices or ())}
    for index, sequence in enumerate(sequences):
        row = sequence.runner_state
        is_needed = row.logits is not None and row.num_computed_tokens == len(sequence.token_ids)
        logits = row.logits.clone() if is_needed else None  # a view would keep the whole pass's logits
        sequence.runner_state = _CacheRow(batch, new_indices.get(row.row_index, index), row.num_computed_tokens, logits)
