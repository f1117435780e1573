"""The local backend's step: schedule, execute the model, sample, and update the sequences from the output."""

import logging
from array import array
from collections import Counter
from collections.abc import Sequence as SequenceOf
from itertools import count
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_tts.engine.backend import BackendCapabilities, DecodeRequest, ImageInputs, StepOutput
from hf_tts.engine.backends.local.drafter import Drafter
from hf_tts.engine.backends.local.memory import get_max_kv_tokens
from hf_tts.engine.backends.local.model_copy import get_weights_fingerprint
from hf_tts.engine.backends.local.model_runner import ModelOutput
from hf_tts.engine.backends.local.model_spec import get_max_model_len
from hf_tts.engine.backends.local.model_worker import ModelWorker
from hf_tts.engine.backends.local.output_processor import OutputProcessor
from hf_tts.engine.backends.local.prefix_cache import PrefixCache
from hf_tts.engine.backends.local.prefix_tree import PrefixTree
from hf_tts.engine.backends.local.runner_selection import is_triton_error
from hf_tts.engine.backends.local.sampler import DraftSample, Sampler
from hf_tts.engine.backends.local.scheduler import Scheduler, SchedulerConfig
from hf_tts.engine.backends.local.sequence import Decode, DraftNode, SequenceRef
from hf_tts.engine.options import EngineOptions
from hf_tts.kernels.sampling import SamplerOutput

logger = logging.getLogger("hf_tts.engine")

_CPU_MAX_NUM_SEQS, _GPU_MAX_NUM_SEQS = 128, 512
_MAX_DRAFT_BATCH_SIZE = 64
_MIN_BATCHED_TOKENS = 64  # running out of memory halves the prefill size, down to this


class LocalBackend:
    """Implements `Backend` for a model in this process.

    Args:
        max_cached_prompts: How many finished prompts keep their KV cache. Above 0 the backend is long-lived, and
            checks whether the model has changed each time that it leaves the idle state.
    """

    _model_output: ModelOutput | None
    _drafts: list[tuple[DraftNode, int, int]]  # of that pass
    _has_unused_logits: bool

    def __init__(
        self, model: PreTrainedModel, options: EngineOptions, worker: ModelWorker, max_cached_prompts: int = 0
    ) -> None:
        self._model, self._options, self._worker = model, options, worker
        self._max_cached_prompts = max_cached_prompts
        self._vocab_size = model.get_input_embeddings().weight.shape[0]
        self._ids = count()
        self._refs: dict[int, SequenceRef] = {}
        self._num_refs_by_prompt: Counter[int] = Counter()
        self._new_rng_keys: set[int] = set()  # of requests submitted since the last step, each of which needs a row
        self._weights_fingerprint = max_cached_prompts and get_weights_fingerprint(model)
        worker.attach(model, options)
        self._reset()

    def has_capacity(self, prompt_length: int) -> bool:
        if not self._refs:
            return True
        num_rows = len(self._new_rng_keys) + (self._scheduler.num_runnable if self._processor.num_decodes else 0)
        return num_rows < self._scheduler.config.max_num_seqs and self._scheduler.can_admit(prompt_length)

    def create_sequence(self, token_ids: SequenceOf[int], images: ImageInputs | None = None) -> int:
        self._check_token_ids(token_ids)
        if self._max_cached_prompts and not self._refs:
            self._reset_if_model_changed()
        self._scheduler.num_waiting_tokens += len(token_ids)
        sequence = self._prefix_cache.add_prompt(array("i", token_ids), next(self._ids), images)
        return self._register(SequenceRef(next(self._ids), sequence, []))

    def fork_sequence(self, sequence_id: int, length: int) -> int:
        source = self._refs[sequence_id]
        if (num_pending := length - len(source.sequence.token_ids)) < 0:
            return self._register(SequenceRef(next(self._ids), self.tree.fork_sequence(source.sequence, length), []))
        ref = SequenceRef(next(self._ids), source.sequence, [])
        if num_pending:
            self.tree.add_pending_tokens(ref, source.pending_token_ids[:num_pending])
        return self._register(ref)

    def append_tokens(self, sequence_id: int, token_ids: SequenceOf[int]) -> None:
        self._check_token_ids(token_ids)
        self.tree.add_pending_tokens(self._refs[sequence_id], list(token_ids))

    def free_sequence(self, sequence_id: int) -> int:
        ref = self._refs.pop(sequence_id)
        num_unreported = len(self._processor.remove_decode(ref).logprobs) if ref.decode else 0
        self.tree.remove_ref(ref)
        self._num_refs_by_prompt[prompt_id := ref.sequence.prompt_id] -= 1
        if not self._num_refs_by_prompt[prompt_id]:
            del self._num_refs_by_prompt[prompt_id]
            self._prefix_cache.finish_prompt(prompt_id)
        return num_unreported

    def submit_decode(self, request: DecodeRequest) -> None:
        self._processor.add_decode(self._refs[request.sequence_id], Decode(request, self._sampler.pack_params(request)))
        if not request.priority:
            self._new_rng_keys.add(request.rng_key)

    def update_decode(self, request: DecodeRequest) -> None:
        self._processor.update_decode(self._refs[request.sequence_id], request)

    def step(self, timeout: float | None) -> StepOutput:
        """Sample one token for each sequence that has logits. If none has, run a forward pass first.

        With overlap, the next forward pass starts from the sampled tokens while they are still on the device. The
        frontend then handles this step's outputs while that pass runs, and the next step samples from its logits.
        """
        self.tree.commit_pending_tokens()
        self._new_rng_keys.clear()
        num_forward_passes = 0
        with self._worker.enter_context():
            if not (refs := self._get_refs_with_logits()):
                self._execute_model(None)
                refs = self._get_refs_with_logits()
            if refs:
                num_forward_passes, self._has_unused_logits = int(self._has_unused_logits), False
                self._sample_and_update(refs, is_first_use=bool(num_forward_passes))
        outputs, self._processor.outputs = self._processor.outputs, []
        unused_token_budget = self._scheduler.config.look_ahead_batch_size - self._scheduler.num_runnable
        return StepOutput(outputs, num_forward_passes, max(0, unused_token_budget))

    def close(self) -> None:
        self._refs.clear()
        self._model_output = None
        for sequence in self.tree:
            sequence.runner_state = None
        self._worker.detach()

    def _get_refs_with_logits(self) -> list[SequenceRef]:
        sequences = self.tree.sequences_with_logits
        return [ref for sequence in sequences if sequence.logits_index >= 0 for ref in sequence.refs if ref.decode]

    def _execute_model(self, sampler_output: torch.Tensor | None) -> None:
        self.tree.discard_logits()
        scheduled = self._scheduler.schedule(has_speculative=self._processor.num_speculative > 0)
        for ref in [ref for sequence in scheduled.too_long for ref in sequence.refs if ref.decode]:
            message = f"a sequence of {len(ref.sequence.token_ids)} tokens does not fit in the free memory"
            self._processor.finish_decode(ref, error=MemoryError(message))
        if self._drafter:
            self._drafts = self._drafter.add_drafts(scheduled.decodes, is_overlapped=sampler_output is not None)
        try:
            output = self._worker.runner.execute_model(scheduled, self.tree, sampler_output)
        except Exception as error:
            self.tree.sequences_with_logits = [sequence for sequence, _, _, _ in scheduled.decodes]  # for their drafts
            num_slots = self.tree.allocator.num_slots
            self._free_all_kv_cache()
            self._recover(error, num_slots)
            return
        if output:
            for index, sequence in enumerate(output.sequences):
                sequence.logits_index = index
            self._model_output, self._has_unused_logits = output, True
            self.tree.sequences_with_logits = output.sequences[:]

    def _sample_and_update(self, refs: list[SequenceRef], *, is_first_use: bool) -> None:
        assert self._model_output
        sequences, has_extras = self._model_output.sequences, self._processor.num_with_extras > 0
        drafts: list[DraftSample] = []
        if self._drafts:
            for ref in refs:
                ref.decode.num_accepted_drafts += ref.sequence.logits_index >= len(sequences)  # type: ignore[union-attr]
            if is_first_use and self._sampler.samples_all_drafts and not has_extras:
                decodes = [sequence.refs[0].decode if len(sequence.refs) == 1 else None for sequence in sequences]
                drafts = [(node.logits_index, d, depth) for node, owner, depth in self._drafts if (d := decodes[owner])]
        sampled = self._sampler.sample(self._model_output, refs, drafts, has_extras=has_extras)

        is_drafting = self._drafts or (self._drafter and self._drafter.is_active)
        if self._overlap and not is_drafting and not sampled.distributions:
            for index in range(len(refs) - 1, -1, -1):  # a sequence's first reference leads
                refs[index].sequence.placeholder_index = index
            self._execute_model(sampled.on_device)
        output = sampled.get_output()
        self._processor.update_from_output(refs, output, sampled)

        columns: tuple[Any, ...] = output
        rows = {logits_index: len(refs) + index for index, (logits_index, _, _) in enumerate(drafts)}
        for ref in refs if rows else ():
            while ref.decode and (row := rows.pop(ref.sequence.logits_index, None)):
                ref.decode.num_accepted_drafts += 1
                self._processor.process_event(ref, SamplerOutput(*(column[row] for column in columns)), sampled)
        # PyTorch attention multiplies masked slots by 0, which would spread a NaN from a freed slot.
        if self._processor.has_nan:
            self._free_all_kv_cache()

    def _register(self, ref: SequenceRef) -> int:
        self._refs[ref.sequence_id] = ref
        self._num_refs_by_prompt[ref.sequence.prompt_id] += 1
        return ref.sequence_id

    def _check_token_ids(self, token_ids: SequenceOf[int]) -> None:
        for token_id in (min(token_ids), max(token_ids)):
            if not 0 <= token_id < self._vocab_size:
                raise ValueError(f"token id {token_id} is outside the model's vocabulary of {self._vocab_size} tokens")

    def _recover(self, error: Exception, num_slots: int) -> None:
        """Retry a failed pass with less memory or without Triton. Any other error ends all requests."""
        config, allocator = self._scheduler.config, self.tree.allocator
        if isinstance(error, torch.OutOfMemoryError) and config.max_num_batched_tokens > _MIN_BATCHED_TOKENS:
            longest = max(len(sequence.token_ids) for sequence in self.tree)
            allocator.capacity = min(allocator.capacity, max(2 * longest, num_slots * 3 // 4))
            config.max_num_batched_tokens //= 2
            logger.warning("Out of memory. Continuing with max_kv_tokens=%d.", allocator.capacity)
        elif is_triton_error(error) and self._worker.runner.uses_triton:
            self._worker.disable_triton(self._model, self._options, error)
            config.get_prefill_chunk_size = self._worker.runner.get_prefill_chunk_size
        else:
            self._free_all_kv_cache()  # the pass's slots hold no keys or values, and a cached prompt would reuse them
            raise error

    def _free_all_kv_cache(self) -> None:
        self._processor.has_nan = False
        self.tree.discard_logits()
        for sequence in self.tree:
            self.tree.free_kv_cache(sequence)
        self.tree.allocator.reset()
        self._worker.runner.release_kv_cache()

    def _reset_if_model_changed(self) -> None:
        previous, self._weights_fingerprint = self._weights_fingerprint, get_weights_fingerprint(self._model)
        if self._worker.attach(self._model, self._options) or previous != self._weights_fingerprint:
            self._reset()

    def _reset(self) -> None:
        """Start with an empty cache."""
        runner, options = self._worker.runner, self._options
        runner.release_kv_cache()
        capacity = options.max_kv_tokens or get_max_kv_tokens(self._model)
        self.capabilities = BackendCapabilities(
            capacity, max_top_logprobs=self._vocab_size, supports_images=runner.shares_kv
        )
        self.tree = PrefixTree(capacity, shares_kv=runner.shares_kv)
        self._prefix_cache = PrefixCache(self.tree, self._max_cached_prompts)

        is_cpu = self._worker.device.type == "cpu" and not runner.uses_triton
        max_num_seqs = options.max_rows or (_CPU_MAX_NUM_SEQS if is_cpu else _GPU_MAX_NUM_SEQS)
        max_num_seqs = min(max_num_seqs, runner.max_num_seqs)
        look_ahead_batch_size = {None: runner.step_costs.memory_bound_batch_size, True: max_num_seqs, False: 0}[
            options.look_ahead
        ]
        config = SchedulerConfig(
            max_num_seqs=max_num_seqs,
            look_ahead_batch_size=min(look_ahead_batch_size, max_num_seqs),
            max_num_batched_tokens=runner.max_num_batched_tokens,
            get_prefill_chunk_size=runner.get_prefill_chunk_size if runner.shares_kv else None,
        )
        self._scheduler = Scheduler(self.tree, self._prefix_cache, config)
        self._sampler, self._processor = Sampler(use_triton=runner.uses_triton), OutputProcessor(self.tree)
        overlap = runner.uses_triton if options.overlap is None else options.overlap
        self._overlap, self._drafter = overlap and runner.supports_rollback, self._create_drafter(overlaps=overlap)
        self._model_output, self._drafts, self._has_unused_logits = None, [], False

    def _create_drafter(self, *, overlaps: bool) -> Drafter | None:
        runner, max_num_seqs = self._worker.runner, self._scheduler.config.max_num_seqs
        if not runner.supports_rollback or self._options.speculative_decoding is False:
            return None
        max_model_len = get_max_model_len(self._model)
        if self._options.speculative_decoding:  # as if rows were free
            return Drafter(self.tree, max_num_seqs, lambda _: 1.0, max_model_len)
        token_budget = min(max_num_seqs, _MAX_DRAFT_BATCH_SIZE)
        costs = runner.step_costs
        return Drafter(
            self.tree, token_budget, costs.get_step_cost, max_model_len, costs.get_sync_cost if overlaps else None
        )
