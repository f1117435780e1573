"""Proposes trees of draft tokens from counts of what followed the same context before. It needs no second model."""

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

ORDERS = (0, 1, 2, 3, 5, 10)  # the context lengths that are counted
# Fitted with `python -m benchmarks.drafts --tuning` on real reasoning traces. A context's counts get the weight
# total / (total + discount * distinct followers), and shorter contexts get the rest.
DISCOUNTS = (0.5, 2.5, 3.0, 3.0, 3.0, 3.0)
MAX_FOLLOWERS = 12  # kept for each context
MAX_CONTEXTS = 1 << 19  # the table restarts beyond this, which bounds its memory
_MIN_WEIGHT = 0.1  # shorter contexts are skipped once less than this weight remains
_SUFFIXES = [slice(ORDERS[-1] - order, None) for order in ORDERS]
_SUFFIXES_LONGEST_FIRST = _SUFFIXES[::-1]


class Draft(NamedTuple):
    parent: int  # an index into the list of drafts, or `-1 - i` for the i-th sequence itself
    token_id: int
    probability: float  # that it is accepted


class _Followers:
    """The most frequent tokens after one context."""

    __slots__ = ("counts", "num_distinct", "total")

    def __init__(self, token_id: int) -> None:
        self.counts, self.total, self.num_distinct = {token_id: 1}, 1, 1

    def add(self, token_id: int) -> bool:
        """Returns whether the token was already counted."""
        counts = self.counts
        self.total += 1
        if token_id in counts:
            counts[token_id] += 1
            return True
        self.num_distinct += 1
        if len(counts) == MAX_FOLLOWERS:  # the oldest of the rarest makes room
            del counts[min(counts, key=counts.__getitem__)]
        counts[token_id] = 1
        return False


class NgramProposer:
    """One table serves all sequences, so a branch also drafts from its siblings and from other prompts' completions."""

    def __init__(self) -> None:
        # By the hash of a context. Most occur once, and hold just their follower's id. A collision costs only a draft.
        self._table: dict[int, int | _Followers] = {}

    def learn(self, token_ids: Sequence[int], start: int, end: int) -> None:
        """Count the tokens at the indices `start:end`."""
        if len(self._table) > MAX_CONTEXTS:
            self._table = {}
        table, context = self._table, _get_context(token_ids, start)
        for token_id in token_ids[start:end]:
            for suffix in _SUFFIXES_LONGEST_FIRST:
                if (followers := table.get(key := hash(context[suffix]))) is None:
                    table[key] = token_id
                    continue
                if isinstance(followers, int):
                    followers = table[key] = _Followers(followers)
                if followers.add(token_id):
                    break  # shorter contexts count only what longer ones did not predict, as in PPM
            context = (*context[1:], token_id)

    def propose(
        self,
        sequences: Sequence[Sequence[int]],
        limits: list[int],
        get_min_probability: Callable[[int, float], float],
    ) -> list[Draft]:
        """Grow a tree after each sequence, most probable draft first.

        Args:
            limits: The most drafts for each sequence. It is counted down in place.
            get_min_probability: Takes the number of drafts so far and the sum of their probabilities, and returns
                the probability that makes one more worth its row.
        """
        drafts: list[Draft] = []
        frontier: list[tuple[float, int, int, int, tuple[int, ...]]] = []
        expected_tokens, min_probability = 0.0, get_min_probability(0, 0.0)

        def add_children(probability: float, parent: int, owner: int, context: tuple[int, ...]) -> None:
            for token_id, conditional in self._predict(context).items():
                if probability * conditional >= min_probability:
                    heapq.heappush(frontier, (-probability * conditional, parent, token_id, owner, context))

        for index, token_ids in enumerate(sequences):
            add_children(1.0, -1 - index, index, _get_context(token_ids, len(token_ids)))
        while frontier and -frontier[0][0] >= min_probability:
            negated, parent, token_id, owner, context = heapq.heappop(frontier)
            if limits[owner] > 0:
                limits[owner] -= 1
                drafts.append(Draft(parent, token_id, -negated))
                expected_tokens -= negated
                min_probability = get_min_probability(len(drafts), expected_tokens)
                if limits[owner] and -negated > min_probability:
                    add_children(-negated, len(drafts) - 1, owner, (*context[1:], token_id))
        return drafts

    def _predict(self, context: tuple[int, ...]) -> dict[int, float]:
        """Witten-Bell interpolation, from the longest context that has occurred."""
        matches = []
        for suffix in _SUFFIXES:
            if (followers := self._table.get(hash(context[suffix]))) is None:
                break
            matches.append(followers)
        probabilities: dict[int, float] = {}
        weight = 1.0
        while matches and weight > _MIN_WEIGHT:
            followers = matches.pop()
            if isinstance(followers, int):
                scale = weight / (1 + DISCOUNTS[len(matches)])
                probabilities[followers], weight = probabilities.get(followers, 0.0) + scale, weight - scale
                continue
            scale = weight / (followers.total + DISCOUNTS[len(matches)] * followers.num_distinct)
            for token_id, count in followers.counts.items():
                probabilities[token_id] = probabilities.get(token_id, 0.0) + scale * count
            weight -= scale * followers.total
        return probabilities


def _get_context(token_ids: Sequence[int], end: int) -> tuple[int, ...]:
    """The longest counted context before index `end`, padded on the left."""
    return (-1,) * (ORDERS[-1] - end) + tuple(token_ids[max(0, end - ORDERS[-1]) : end])
