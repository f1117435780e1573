"""Connects a `SequenceState` to the backend: it submits decode windows, and processes their outputs."""

from collections.abc import Callable
from typing import Self

from hf_tts.engine.backend import DecodeHorizon, DecodeRequest, Distribution, SamplingParams, SequenceOutput
from hf_tts.engine.frontend.run_context import RunContext
from hf_tts.engine.frontend.sequence_state import SequenceState
from hf_tts.engine.frontend.stop_conditions import StopCondition, merge_token_sets
from hf_tts.engine.frontend.tasks import Future
from hf_tts.engine.logits_processors import copy_processors
from hf_tts.engine.rng import get_child_key
from hf_tts.thinking.phases import Phase


class DecodingSequence(SequenceState):
    """The backend's sequence holds the prompt and the first `_num_synced` tokens. The others are sent when needed."""

    def __init__(self, run: RunContext, sequence_id: int, rng_key: int) -> None:
        super().__init__(run)
        self.sequence_id, self.rng_key, self.num_forks = sequence_id, rng_key, 0
        self.is_alive = True
        self.sampling_options = self.prompt.params.sampling_params  # used once the sequence samples
        self.sampling_params = self.sampling_options if self.prompt.params.do_sample else SamplingParams()
        self.stop_condition: StopCondition | None = None  # set while a method waits for it to decode
        self.on_stop: Callable[[], None] = _do_nothing
        self.distribution: Distribution | None = None
        self.num_tracked_logprobs = 0  # above 0, every output updates `distribution`
        self.priority = 0  # above 0 while it is speculative
        self.speculative_children: list[Self] = []
        self.speculative_max_tokens = 0
        self.details: dict[str, int | float | str] = {}
        self.node_index: int | None = None  # of the last search tree node on its path
        self.num_recorded_tokens = 0
        self._backend = run.engine.backend
        self._request: DecodeRequest | None = None
        self._num_synced = self._num_counted = self._num_top_logprobs = 0
        self._processors, self._has_answer_processors = copy_processors(self.prompt.processors), False
        run.sequences[self] = None

    def fork(self, fork_index: int) -> Self:
        self._check_alive()
        self.count_tokens()
        child = self.copy()
        child.sequence_id = self._backend.fork_sequence(self.sequence_id, len(self.prompt.token_ids) + self._num_synced)
        child.rng_key, child.num_forks, child.speculative_children = get_child_key(self.rng_key, fork_index), 0, []
        child.stop_condition, child.on_stop, child._request = None, _do_nothing, None
        if self._processors:
            child._processors = copy_processors(self._processors)
        self.run.sequences[child] = None
        return child

    def start_decoding(self, stop_condition: StopCondition, *, num_top_logprobs: int = 0) -> None:
        """Decode until the condition is met or the completion ends, and then call `on_stop`."""
        self._check_alive()
        if self.stop_condition:
            raise ValueError("this branch is already being extended. Fork it to extend it concurrently")
        self.apply_forced_tokens(None)
        if not self.finish_reason:
            self.stop_condition, self._num_top_logprobs = stop_condition, num_top_logprobs
            if not self.priority:
                self.run.stats.update_num_decoding(1)
            self._submit_decode()

    async def decode(self, stop_condition: StopCondition) -> None:
        """`start_decoding`, and wait until it stops."""
        stopped = Future()
        self.start_decoding(stop_condition)
        if self.stop_condition:
            self.on_stop = stopped.resolve
            try:
                await stopped
            finally:
                if not stopped.is_done:  # the task was cancelled
                    self.stop_decoding()

    def check_num_top_logprobs(self, count: int) -> None:
        if count > (limit := self._backend.capabilities.max_top_logprobs):
            raise ValueError(f"the method needs the top {count} tokens, but the backend's max_top_logprobs is {limit}")

    def stop_decoding(self) -> None:
        self._abort_decode()
        if self.stop_condition:
            self.stop_condition = None
            if not self.priority:
                self.run.stats.update_num_decoding(-1)
            self.on_stop()

    def restart_decoding(self) -> None:
        """Call after a change to the tokens or the settings, which a running decode request would not see."""
        if self._request:
            self._abort_decode()
            self._continue_decoding(should_stop=False)

    def set_priority(self, priority: int) -> None:
        if priority != self.priority:
            self.count_tokens()
            if self.stop_condition:
                self.run.stats.update_num_decoding(bool(self.priority) - bool(priority))
            self.priority = priority
            self.update_decode()

    def update_decode(self) -> None:
        """Send the current priority and the tokens to report to a running decode request."""
        if self._request:
            self._request = self._request._replace(priority=self.priority, report_token_ids=self._get_report_ids())
            self._backend.update_decode(self._request)

    def process_output(self, output: SequenceOutput) -> None:
        if output.is_finished:
            self._request = None
            del self.run.engine.decoding[self.sequence_id]
        if output.error:
            raise output.error
        self.distribution, skipped_ids, length = output.distribution, output.token_ids, len(self.token_ids)
        self._num_synced += len(output.token_ids)
        self.run.stats.num_sampled_positions += len(output.token_ids) + bool(output.stop_argmax)
        self.run.stats.num_accepted_drafts += output.num_accepted_drafts
        is_last_kept = True
        if output.stop_argmax:
            self.skip_sampled_tokens(skipped_ids, output.logprobs)
            self.override_argmax(*output.stop_argmax)
        elif output.token_ids:
            if skipped_ids := skipped_ids[:-1]:
                self.skip_sampled_tokens(skipped_ids, output.logprobs[:-1])
            is_last_kept = self.append_sampled_token(output.token_ids[-1], output.logprobs[-1])
        if not is_last_kept:
            self._num_synced -= 1
            self._truncate_backend_sequence()

        assert self.stop_condition
        if len(self.token_ids) == length + len(skipped_ids) and output.stop_argmax:  # an empty Wait adds no token
            should_stop = bool(skipped_ids) and self.stop_condition.is_met(self, skipped_ids[:-1])
        else:
            should_stop = not self.stop_condition.max_tokens or self.stop_condition.is_met(self, skipped_ids)
        if should_stop or self.finish_reason or len(self.token_ids) > self._num_synced:
            self._abort_decode()
        self._continue_decoding(should_stop=should_stop)

    def free(self) -> None:
        """Free its tokens in the backend. It can still be read."""
        if self.speculative_children:
            self.free_speculative_children()
        if self.is_alive:
            self.is_alive = False
            self.count_tokens()
            if self._request:
                self._request = None
                del self.run.engine.decoding[self.sequence_id]
            self.run.stats.speculative_tokens += self._backend.free_sequence(self.sequence_id)
            del self.run.sequences[self]
            self.stop_decoding()

    def free_speculative_children(self) -> None:
        while self.speculative_children:
            self.speculative_children.pop().free()

    def count_tokens(self) -> None:
        """Add the tokens since the last call to the request's statistics."""
        count, self._num_counted = len(self.token_ids) - self._num_counted, len(self.token_ids)
        if self.priority:
            self.run.stats.speculative_tokens += count
        else:
            self.run.stats.generated_tokens += count

    def _continue_decoding(self, *, should_stop: bool) -> None:
        if should_stop or self.finish_reason:
            self.stop_decoding()
        elif self.stop_condition and not self._request:
            self._submit_decode()

    def _submit_decode(self) -> None:
        condition, window = self.stop_condition, self.get_decode_window()
        assert condition
        if self._num_synced < len(self.token_ids):
            self._backend.append_tokens(self.sequence_id, self.token_ids[self._num_synced :])
            self._num_synced = len(self.token_ids)
        is_answer = self.phase is Phase.ANSWER and not self.is_probe
        if self.prompt.params.answer_processors and is_answer and not self._has_answer_processors:
            self._processors += copy_processors(tuple(self.prompt.params.answer_processors))
            self._has_answer_processors = True
        self._request = DecodeRequest(
            self.sequence_id,
            self.sampling_params,
            self.rng_key,
            len(self.token_ids),
            min(window.max_tokens, condition.max_tokens),
            window.banned_token_ids,
            merge_token_sets(window.stop_token_ids, condition.stop_token_ids),
            window.stop_argmax_ids,
            self._get_report_ids(),
            self._processors,
            max(self._num_top_logprobs, self.num_tracked_logprobs),
            self.priority,
            DecodeHorizon(
                min(self.get_max_phase_tokens(), condition.max_tokens),
                merge_token_sets(self.prompt.delimiters.eos_token_ids, condition.stop_token_ids),
            ),
        )
        self.run.engine.decoding[self.sequence_id] = self
        self._backend.submit_decode(self._request)

    def _get_report_ids(self) -> frozenset[int] | None:
        assert self.stop_condition
        return None if self.run.is_streaming or self.checks_every_token else self.stop_condition.report_token_ids

    def _abort_decode(self) -> None:
        if self._request:
            self._truncate_backend_sequence()

    def _truncate_backend_sequence(self) -> None:
        """Replace the backend's sequence by a fork of the synced tokens, which also aborts its decode request."""
        old_id, self._request = self.sequence_id, None
        self.run.engine.decoding.pop(old_id, None)
        self.sequence_id = self._backend.fork_sequence(old_id, len(self.prompt.token_ids) + self._num_synced)
        self._backend.free_sequence(old_id)

    def _check_alive(self) -> None:
        if not self.is_alive:
            raise ValueError("this branch was dropped or has answered, so it cannot be forked or extended")


def _do_nothing() -> None:
    pass
