"""When a method wants control back. A condition names the tokens that can meet it, so other tokens cost no Python."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from hf_tts.engine.backend import NO_TOKENS
from hf_tts.thinking.vocabulary import Vocabulary


class StopCondition:
    """This base class is never met, so decoding goes on to the end of the completion.

    `is_met` is called after a token in either set, after `max_tokens` tokens, and when the budget rule intervenes.
    """

    max_tokens = sys.maxsize
    stop_token_ids = NO_TOKENS  # likely to meet it
    report_token_ids: frozenset[int] | None = NO_TOKENS  # may meet it; None is every token

    def is_met(self, sequence: Any, skipped_ids: Sequence[int]) -> bool:
        """`skipped_ids` came between the previous call and the sequence's last token."""
        return False


class Callback(StopCondition):
    report_token_ids = None

    def __init__(self, function: Callable[[], bool]) -> None:
        self._function = function

    def is_met(self, sequence: Any, skipped_ids: Sequence[int]) -> bool:
        return self._function()


class EndOfThinking(StopCondition):
    """Met when the thought closes, or has at least `min_tokens` tokens."""

    def __init__(self, num_tokens: int, min_tokens: int | None) -> None:
        self._min_tokens = min_tokens or sys.maxsize
        self.max_tokens = max(1, self._min_tokens - num_tokens)

    def is_met(self, sequence: Any, skipped_ids: Sequence[int]) -> bool:
        self.max_tokens = self._min_tokens - sequence.num_thinking_tokens
        return not sequence.is_thinking or self.max_tokens <= 0


class StepBoundaryDetector(StopCondition):
    """Met at a blank line that follows some text, at the end of the thought, or after `max_tokens`."""

    def __init__(self, vocabulary: Vocabulary, max_tokens: int) -> None:
        self._vocabulary, self.max_tokens = vocabulary, max_tokens
        self.stop_token_ids = vocabulary.get_tokens_completing(b"\n\n", 0)
        self.report_token_ids = vocabulary.get_tokens_completing(b"\n\n", 1)
        self._last_byte = b""  # empty until the step has some text

    def is_met(self, sequence: Any, skipped_ids: Sequence[int]) -> bool:
        self.max_tokens -= len(skipped_ids) + 1
        vocabulary = self._vocabulary
        if skipped_ids:  # they hold no blank line, so all that matters is their last byte, and whether they hold text
            last_piece = vocabulary[skipped_ids[-1]]
            self._last_byte = self._append_text(last_piece if last_piece.strip() else vocabulary.join(skipped_ids))[-1:]
        text = self._append_text(vocabulary[sequence.token_ids[-1]])
        self._last_byte = text[-1:]
        return b"\n\n" in text or self.max_tokens <= 0 or not sequence.is_thinking

    def _append_text(self, piece: bytes) -> bytes:
        return self._last_byte + piece if self._last_byte else piece.lstrip()


@lru_cache(maxsize=256)
def merge_token_sets(first: frozenset[int], second: frozenset[int]) -> frozenset[int]:
    return first | second
