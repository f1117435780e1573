"""Decodes a completion while its step ends are probed, and rolls it back to the probe at which it should exit."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from hf_tts.engine.frontend.answer_probe import decode_probe
from hf_tts.engine.frontend.branch import Branch
from hf_tts.engine.frontend.decoding_sequence import DecodingSequence
from hf_tts.engine.frontend.stop_conditions import StopCondition, merge_token_sets
from hf_tts.engine.frontend.tasks import Waiter
from hf_tts.thinking.records import Completion, Probe


async def answer_with_probes(
    branch: Branch, probe_interval: int, should_exit: Callable[[list[Probe]], Awaitable[bool]]
) -> Completion:
    """Think and answer, with a probe at the first step end at least `probe_interval` tokens after the previous one.

    Once `should_exit(probes)` is true, the thought ends at the last probe. During a probe the branch keeps decoding in
    the unused token budget. Its tokens depend on its RNG key alone, so this changes no result.
    """
    sequence, waiter = branch.sequence, Waiter()
    recorder = _CheckpointRecorder(sequence, probe_interval, waiter.notify)
    probes: list[Probe] = []
    sequence.free_speculative_children()
    sequence.on_stop = waiter.notify
    sequence.start_decoding(recorder)
    while sequence.stop_condition or recorder.checkpoints:
        if not recorder.checkpoints:
            await waiter.wait()
            continue
        checkpoint, length = recorder.checkpoints.popleft(), len(sequence.token_ids)
        sequence.set_priority(1)
        probe, probe_sequence = await decode_probe(checkpoint)
        sequence.set_priority(0)
        sequence.run.stats.accept_speculative_tokens(len(sequence.token_ids) - length)
        probes.append(probe)
        if await should_exit(probes):
            for unused in (sequence, *recorder.checkpoints):
                unused.free()
            sequence.run.stats.accept_speculative_tokens(probe.position - len(sequence.token_ids))
            completion = await _answer_from_probe(checkpoint, probe_sequence)
            return replace(completion, probes=probes, stop_reason="confident")
        checkpoint.free()
        probe_sequence.free()
    return replace(await branch.answer(), probes=probes)


async def _answer_from_probe(checkpoint: DecodingSequence, probe_sequence: DecodingSequence) -> Completion:
    """A box would violate the grammar of `answer_processors`, so with those the answer is decoded again."""
    if checkpoint.prompt.params.answer_processors:
        probe_sequence.free()
        return await Branch(checkpoint).answer()
    checkpoint.free()
    return await Branch(probe_sequence).answer()


class _CheckpointRecorder(StopCondition):
    """Forks the sequence at each position to probe. It is never met, so the decode requests are not interrupted."""

    def __init__(self, sequence: DecodingSequence, interval: int, on_checkpoint: Callable[[], None]) -> None:
        self.checkpoints: deque[DecodingSequence] = deque()
        self._vocabulary = sequence.prompt.delimiters.vocabulary
        self.report_token_ids = merge_token_sets(*(self._vocabulary.get_tokens_completing(b"\n\n", n) for n in (0, 1)))
        self._interval, self._on_checkpoint = interval, on_checkpoint
        self._min_thinking_tokens = sequence.num_thinking_tokens + interval

    def is_met(self, sequence: DecodingSequence, skipped_ids: Sequence[int]) -> bool:
        if sequence.is_thinking and sequence.num_thinking_tokens >= self._min_thinking_tokens:
            previous_byte = self._vocabulary.join(sequence.token_ids[-2:-1])[-1:]
            if b"\n\n" in previous_byte + self._vocabulary[sequence.token_ids[-1]]:
                self._min_thinking_tokens = sequence.num_thinking_tokens + self._interval
                self.checkpoints.append(checkpoint := sequence.fork(0))
                checkpoint.priority = 0  # so that no later token is streamed until its probe is decided
                self._on_checkpoint()
        return False
