"""Repetition detection for `stop_loops`."""

from collections.abc import Sequence
from typing import NamedTuple

CHECK_INTERVAL = 128
_RECENT_TOKENS = 384
_HISTORY_TOKENS = 2048
_NGRAM_SIZE = 24
_MIN_REPEATED_FRACTION = 0.95


class History(NamedTuple):
    """The last tokens of a thinking span. `older` changes once per `CHECK_INTERVAL` tokens, so states share it."""

    older: tuple[int, ...] = ()
    newer: tuple[int, ...] = ()

    def extend(self, token_ids: Sequence[int]) -> "History":
        newer = (*self.newer, *token_ids)
        if num_moved := len(newer) - len(newer) % CHECK_INTERVAL:
            return History((self.older + newer[:num_moved])[-_HISTORY_TOKENS:], newer[num_moved:])
        return History(self.older, newer)


def is_looping(history: History) -> bool:
    """Whether nearly every 24-gram of the last 384 tokens also occurs earlier in the last 2,048.

    Valid reasoning restates formulas and whole paragraphs, so a shorter or looser match does not count.
    """
    token_ids = (history.older + history.newer)[: -_HISTORY_TOKENS - 1 : -1]
    if len(token_ids) < _RECENT_TOKENS + _NGRAM_SIZE:
        return False
    ngrams = list(zip(*(token_ids[offset:] for offset in range(_NGRAM_SIZE))))
    max_age = {ngram: age for age, ngram in enumerate(ngrams)}
    num_repeated = sum(max_age[ngram] > age for age, ngram in enumerate(ngrams[:_RECENT_TOKENS]))
    return num_repeated >= _MIN_REPEATED_FRACTION * _RECENT_TOKENS
