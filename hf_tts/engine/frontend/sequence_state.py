"""One completion's tokens and budget state. It applies the budget rule, and knows nothing of the backend."""

import math
import time
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

from hf_tts.answers import is_box_closed
from hf_tts.engine.frontend.run_context import RunContext
from hf_tts.engine.prompt_state import NO_BUDGET
from hf_tts.thinking.budget import Budget, DecodeWindow, ForcedTokens
from hf_tts.thinking.parsing import split_completion
from hf_tts.thinking.phases import Phase
from hf_tts.thinking.records import Completion


class SequenceState:
    """After every public method, all tokens that the rule requires have been appended."""

    def __init__(self, run: RunContext) -> None:
        self.run, self.prompt = run, run.prompt
        self.token_ids, self.logprobs, self.is_forced = array("i"), array("d"), bytearray()
        self.budget_state = self.prompt.initial_state
        self.logprob_sum, self.num_sampled_tokens = 0.0, 0  # of the thought: Φ is their ratio
        self.last_logprob = -math.inf
        self.is_probe = False  # its answer ends with its box, and `answer_processors` do not apply
        self.finish_reason: Literal["stop", "length"] | None = None
        self.set_budget(NO_BUDGET, allow_sampled_eos=True)

    @property
    def phase(self) -> Phase:
        return self.budget_state.parser_state.phase

    @property
    def is_thinking(self) -> bool:
        return self.budget_state.parser_state.phase <= Phase.THINKING and not self.finish_reason

    @property
    def num_thinking_tokens(self) -> int:
        return self.budget_state.parser_state.num_tokens if self.phase is Phase.THINKING else 0

    @property
    def prefix_hash(self) -> int:
        """Equal for sequences of one prompt that hold the same tokens."""
        if self._hashed_length < len(self.token_ids):
            new_ids, (crc, adler) = self.token_ids[self._hashed_length :], self._checksums
            self._checksums = zlib.crc32(new_ids, crc), zlib.adler32(new_ids, adler)
            self._hashed_length = len(self.token_ids)
        return self._checksums[0] << 32 | self._checksums[1]

    _hashed_length, _checksums = 0, (0, 1)

    @property
    def checks_every_token(self) -> bool:
        """Whether any token can end the thought or the completion, whatever the decode window says."""
        if self.prompt.params.criteria:
            return True
        if self.phase is Phase.ANSWER:
            return bool(self.limits.answer.stop_strings) or self._ends_at_box
        return self.rule.budget.max_thinking_seconds is not None

    def copy(self) -> Self:
        duplicate = object.__new__(type(self))
        duplicate.__dict__ = self.__dict__.copy()
        duplicate.token_ids, duplicate.logprobs = self.token_ids[:], self.logprobs[:]
        duplicate.is_forced = self.is_forced[:]
        return duplicate

    def set_budget(self, budget: Budget, *, allow_sampled_eos: bool) -> None:
        max_kv_tokens = self.run.engine.backend.capabilities.max_kv_tokens
        self.limits = self.prompt.get_limits(budget, allow_sampled_eos, max_kv_tokens)
        self.rule, self._start_time = self.limits.rule, time.monotonic()

    def get_decode_window(self) -> DecodeWindow:
        """The rule's window, shortened to the length limits."""
        window, max_tokens = self.rule.get_decode_window(self.budget_state), self.get_max_phase_tokens()
        return window if window.max_tokens <= max_tokens else DecodeWindow(max_tokens, *window[1:])

    def get_max_phase_tokens(self) -> int:
        """The most tokens that the thought or the answer can still get."""
        max_tokens = self.limits.max_tokens - len(self.token_ids)
        if self.phase is Phase.THINKING:
            return int(min(max_tokens, max(1, self.rule.max_thinking_tokens - self.num_thinking_tokens)))
        if self.limits.answer.max_tokens is not None and self.phase is Phase.ANSWER:
            max_tokens = min(max_tokens, self.limits.answer.max_tokens - self.budget_state.parser_state.num_tokens)
        return max_tokens

    def skip_sampled_tokens(self, token_ids: Sequence[int], logprobs: Sequence[float]) -> None:
        """Append tokens from inside a decode window, where the rule has nothing to do."""
        if self.phase is Phase.THINKING:
            for logprob in logprobs:  # not `sum`, whose compensation would make Φ depend on how tokens arrive
                self.logprob_sum += logprob
            self.num_sampled_tokens += len(token_ids)
        self.budget_state = self.rule.skip_tokens(self.budget_state, token_ids)
        self.token_ids.extend(token_ids)
        self.logprobs.extend(logprobs)
        self.is_forced += bytes(len(token_ids))

    def append_sampled_token(self, token_id: int, logprob: float) -> bool:
        """An EOS in the thought counts in Φ, but the end delimiter replaces it, and the result is False."""
        self.last_logprob = logprob
        if self.phase is Phase.THINKING:
            self.logprob_sum += logprob
            self.num_sampled_tokens += 1
            if token_id in self.prompt.delimiters.eos_token_ids:
                self.apply_forced_tokens(self.rule.close_tokens)
                return False
        self._append(token_id, logprob, is_forced=False)
        self.apply_forced_tokens(None)
        return True

    def override_argmax(self, token_id: int, logprob: float) -> None:
        """Apply the rule's response to a token of the window's `stop_argmax_ids`."""
        forced = self.rule.get_argmax_override(self.budget_state, token_id)
        if forced is self.rule.close_tokens and token_id in self.prompt.delimiters.eos_token_ids:
            self.append_sampled_token(token_id, logprob)
        else:
            assert forced, "the decode window stopped at an argmax that the rule does not override"
            self.apply_forced_tokens(forced)

    def apply_forced_tokens(self, forced: ForcedTokens | None) -> None:
        """Append `forced`, and then whatever the rule requires."""
        while not self.finish_reason and (forced := forced or self._get_required_tokens()):
            self.budget_state = self.budget_state.begin(forced)
            while self.budget_state.pending_forced_ids and not self.finish_reason:
                self._append(self.budget_state.pending_forced_ids[0], 0.0, is_forced=True)
            forced = None

    def build_completion(self) -> Completion:
        prefix, state = self.prompt.assistant_prefix, self.budget_state
        parsed = split_completion(self.prompt.delimiters, prefix + self.token_ids.tolist(), len(prefix))
        return replace(
            parsed,
            logprobs=self.logprobs.tolist(),
            forced=list(map(bool, self.is_forced)),
            num_waits=state.num_waits,
            phi=self.logprob_sum / self.num_sampled_tokens if self.num_sampled_tokens else None,
            stop_reason=parsed.stop_reason or state.cut or "stop",
            finished=self.finish_reason == "stop" and parsed.answer is not None,
        )

    @property
    def _ends_at_box(self) -> bool:
        return self.is_probe or (self.prompt.settings.box_on_cut and self.budget_state.cut is not None)

    def _get_required_tokens(self) -> ForcedTokens | None:
        state = self.budget_state
        forced = self.rule.get_required_tokens(state, time.monotonic() - self._start_time)
        if forced or not self.prompt.params.answer_processors or self.phase is not Phase.ANSWER:
            return forced
        # A grammar would ban the line breaks that the model was trained to write after its thought.
        count = state.parser_state.uncounted_newlines
        return ForcedTokens(self.prompt.delimiters.end_ids[-count:]) if count else None

    def _append(self, token_id: int, logprob: float, *, is_forced: bool) -> None:
        self.budget_state = self.rule.advance(self.budget_state, token_id)
        self.token_ids.append(token_id)
        self.logprobs.append(logprob)
        self.is_forced.append(is_forced)

        parser_state = self.budget_state.parser_state
        if parser_state.phase is Phase.DONE or (parser_state.phase is Phase.ANSWER and self._is_answer_complete()):
            self.finish_reason = "stop"
        elif self.prompt.params.criteria:
            self.finish_reason = self.prompt.params.check_criteria(self.prompt.token_ids + self.token_ids)
        if len(self.token_ids) >= self.limits.max_tokens or self.limits.answer.is_full(parser_state):
            self.finish_reason = self.finish_reason or "length"

    def _is_answer_complete(self) -> bool:
        """Whether the last token completed a stop string, or the box that ends a cut answer."""
        vocabulary, parser_state = self.prompt.delimiters.vocabulary, self.budget_state.parser_state
        size = self.limits.answer.get_window_size(parser_state)
        if size and self.limits.answer.contains_stop_string(vocabulary.join(self.token_ids[-size:])):
            return True
        may_close_box = self._ends_at_box and parser_state.num_tokens > 0 and b"}" in vocabulary[self.token_ids[-1]]
        return may_close_box and is_box_closed(vocabulary.decode(self.token_ids[-parser_state.num_tokens :]))
