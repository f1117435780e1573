"""Decides which tokens the next forward passes compute: chunked prefill, preemption and the speculative budget."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from hf_tts.engine.backends.local.prefix_cache import PrefixCache
from hf_tts.engine.backends.local.prefix_tree import PrefixTree
from hf_tts.engine.backends.local.sequence import IDLE, Sequence

MAX_DECODE_TOKENS = 16  # a sequence with more uncomputed tokens goes through a prefill pass first
_MAX_EXTRA_DECODE_TOKENS = 384  # in a decode pass, beyond one for each sequence. It bounds the logits' memory
WATERMARK_TOKENS = 256  # kept free for each running prompt to grow by, before another is admitted

# A sequence, the positions `start:end` to compute, and its common prefix with the previous scheduled sequence.
type ScheduledSequence = tuple[Sequence, int, int, int]


@dataclass
class SchedulerConfig:
    max_num_seqs: int  # in a decode pass
    look_ahead_batch_size: int  # speculative sequences fill a decode pass up to this size
    max_num_batched_tokens: int  # in a prefill pass
    get_prefill_chunk_size: Callable[[int], int] | None  # from a sequence's length; None: the runner prefills


class SchedulerOutput(NamedTuple):
    """The decode pass runs first, because a prefill may reuse the slots that it computes."""

    decodes: list[ScheduledSequence]
    prefills: list[ScheduledSequence]
    too_long: list[Sequence]  # for the KV cache, even alone


class Scheduler:
    """Earlier sequences go first. When slots run out, later ones are preempted, and recomputed once there is room."""

    def __init__(self, tree: PrefixTree, prefix_cache: PrefixCache, config: SchedulerConfig) -> None:
        self._tree, self._prefix_cache, self._allocator, self.config = tree, prefix_cache, tree.allocator, config
        self.num_runnable = 0  # sequences that are not speculative, at the last step
        self.num_waiting_tokens = 0  # that still need a prefill
        self._num_extra_tokens = 0

    def can_admit(self, prompt_length: int) -> bool:
        watermark = min(WATERMARK_TOKENS, self._allocator.capacity // 8) * (self._tree.num_running_prompts + 1)
        return self._evict_until_free(self.num_waiting_tokens + prompt_length + watermark)

    def schedule(self, *, has_speculative: bool) -> SchedulerOutput:
        """Allocate the slots of one decode pass and one prefill pass."""
        head, allocate_one = self._tree.head, self._allocator.allocate_one
        speculative = self._select_speculative() if has_speculative else ()
        output, self._num_extra_tokens = SchedulerOutput([], [], []), 0
        waiting: list[Sequence] = []
        decodes, max_num_seqs = output.decodes, self.config.max_num_seqs
        quota, num_unscheduled, common = min(self._allocator.num_free, max_num_seqs), 0, 0

        sequence = head
        while (sequence := sequence.next) is not head:
            if sequence.common_prefix_len < common:
                common = sequence.common_prefix_len
            if sequence.priority and sequence not in speculative:
                continue
            slots = sequence.slots
            start = len(slots)
            end = start + 1
            if (
                sequence.placeholder_index >= 0
                and start == len(sequence.token_ids)
                and quota > 0
                and not sequence.priority
            ):
                slots.append(allocate_one())  # the usual case with overlap
                quota -= 1
            else:
                end = len(sequence.token_ids) + (sequence.placeholder_index >= 0)
                start = self._allocate_decode(sequence, end, output, waiting) if len(decodes) < max_num_seqs else -1
                quota = min(self._allocator.num_free, max_num_seqs - len(decodes) - 1)
                if start < 0:
                    num_unscheduled += 1
                    continue
            # A shared token that is computed again needs a column of its own, and a group has one for each slot.
            decodes.append((sequence, start, end, common if common <= start else 0))
            common = end

        self.num_runnable = len(decodes) + num_unscheduled - len(speculative)
        self.num_waiting_tokens = self._schedule_prefills(waiting, output) if waiting else 0
        return output

    def _select_speculative(self) -> set[Sequence]:
        runnable = [sequence for sequence in self._tree if sequence.priority != IDLE]
        runnable.sort(key=lambda sequence: sequence.priority)
        return {sequence for sequence in runnable[: self.config.look_ahead_batch_size] if sequence.priority}

    def _allocate_decode(self, sequence: Sequence, end: int, output: SchedulerOutput, waiting: list[Sequence]) -> int:
        """The first position that the decode pass computes, or -1 if the sequence has to wait."""
        if len(sequence.token_ids) > self._allocator.capacity:
            output.too_long.append(sequence)
            return -1
        if max(sequence.common_prefix_len, sequence.next.common_prefix_len) > len(sequence.slots):
            self._tree.reuse_shared_slots(sequence)
        count = end - len(sequence.slots)
        if count > MAX_DECODE_TOKENS and self.config.get_prefill_chunk_size:
            if not sequence.priority:
                waiting.append(sequence)
            return -1
        if self.config.get_prefill_chunk_size and self._num_extra_tokens + count - 1 > _MAX_EXTRA_DECODE_TOKENS:
            return -1
        if sequence.priority:
            fits = self._allocator.num_free >= count + self.config.look_ahead_batch_size
        elif count > MAX_DECODE_TOKENS and output.decodes:
            fits = self._evict_until_free(count + self._get_watermark(output))
        else:
            fits = self._preempt_until_free(count, sequence, output)
        if not fits:
            return -1
        sequence.slots += self._allocator.allocate(count)
        self._num_extra_tokens += max(0, count - 1)
        return end - max(1, count)  # logits are not stored, so a computed last token is computed again

    def _schedule_prefills(self, waiting: list[Sequence], output: SchedulerOutput) -> int:
        """Schedule all but the last token of each sequence, in chunks. Returns how many tokens keep waiting."""
        assert self.config.get_prefill_chunk_size
        token_budget, num_waiting_tokens = self.config.max_num_batched_tokens, 0
        for sequence in waiting:
            if token_budget:
                self._tree.reuse_shared_slots(sequence)
            start, length = len(sequence.slots), len(sequence.token_ids)
            if token_budget and length - start > MAX_DECODE_TOKENS:
                if output.decodes or output.prefills:
                    fits = self._evict_until_free(num_waiting_tokens + length - start + self._get_watermark(output))
                else:
                    fits = self._preempt_until_free(length - start, sequence, output)
                count = min(length - 1 - start, token_budget, self.config.get_prefill_chunk_size(length))
                token_budget = token_budget - count if fits else 0
                if fits:
                    sequence.slots += self._allocator.allocate(count)
                    output.prefills.append((sequence, start, start + count, 0))
            num_waiting_tokens += length - len(sequence.slots)
        return num_waiting_tokens

    def _get_watermark(self, output: SchedulerOutput) -> int:
        """Slots to leave for the running sequences, so that recomputed tokens are not preempted again at once."""
        return min(MAX_DECODE_TOKENS * (len(output.decodes) + len(output.prefills)), self._allocator.capacity // 4)

    def _evict_until_free(self, count: int) -> bool:
        while self._allocator.num_free < count:
            if not self._prefix_cache.evict_oldest():
                return False
        return True

    def _preempt_until_free(self, count: int, keep: Sequence, output: SchedulerOutput) -> bool:
        if self._evict_until_free(count):
            return True
        scheduled = {keep, *(sequence for sequence, *_ in output.decodes)}
        for victim in self._iterate_victims():
            if victim.slots and victim not in scheduled:
                self._tree.free_kv_cache(victim)
                if self._allocator.num_free >= count:
                    return True
        return False

    def _iterate_victims(self) -> Iterator[Sequence]:
        """Speculative sequences, then the others from the last to the first."""
        sequences = list(self._tree)[::-1]
        return chain((sequence for sequence in sequences if 0 < sequence.priority < IDLE), sequences)
