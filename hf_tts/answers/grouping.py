"""Groups replies by their final answer, for a vote. Only answers whose values are close are compared."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import lru_cache

from hf_tts.answers.choices import parse_choice
from hf_tts.answers.equality import MAX_ANSWER_LENGTH, are_answers_equal, get_text_key, is_text
from hf_tts.answers.extraction import extract_answer
from hf_tts.answers.numbers import RELATIVE_TOLERANCE
from hf_tts.answers.structure import SCALAR, Node, parse_answer
from hf_tts.answers.units import PERCENT
from hf_tts.answers.worker_client import TimeBudget

_BUCKET_WIDTH = 4 * RELATIVE_TOLERANCE  # in the logarithm of a value, so equal values are at most one bucket apart


def group_answers(replies: Sequence[str | None]) -> list[list[int]]:
    """The indices of the replies that give each distinct answer. Replies that give none are left out."""
    groups: dict[str, list[int]] = {}
    representatives: dict[str, str] = {}
    buckets: defaultdict[Hashable, list[str]] = defaultdict(list)
    for index, reply in enumerate(replies):
        if not reply or not (answer := extract_answer(reply)):
            continue
        if (choice := parse_choice(answer)) and (choice.value or not answer.islower()):
            answer = choice.letter
        if answer not in representatives:
            keys, budget = _get_bucket_keys(answer), TimeBudget()
            candidates = (other for key in keys for neighbor in _get_neighbors(key) for other in buckets[neighbor])
            representatives[answer] = next(
                (other for other in candidates if are_answers_equal(answer, other, budget)), answer
            )
            if representatives[answer] == answer:
                for key in keys:
                    buckets[key].append(answer)
        groups.setdefault(representatives[answer], []).append(index)
    return list(groups.values())


def _get_neighbors(key: int | str) -> list[int | str]:
    return [key, key - 1, key + 1] if isinstance(key, int) else [key]


@lru_cache(maxsize=4096)
def _get_bucket_keys(answer: str) -> list[int | str]:
    """A bucket index for an answer that has a value, else its text. A percentage has two values."""
    if len(answer) > MAX_ANSWER_LENGTH:
        return [answer]
    node = parse_answer(answer)
    magnitude = _get_magnitude(node, TimeBudget())
    if not magnitude or not math.isfinite(magnitude):
        return ["zero" if magnitude == 0 else get_text_key(node.latex or node.source)]
    scales = (1, 100) if PERCENT in node.units else (1,)
    return [round((math.log(magnitude) - math.log(scale)) / _BUCKET_WIDTH) for scale in scales]


def _get_magnitude(node: Node, budget: TimeBudget) -> float | None:
    """The sum of the absolute values of the scalars, which does not depend on their order."""
    if node.kind != SCALAR:
        return sum(_get_magnitude(item, budget) or 0 for item in node.items)
    value = None if is_text(node.latex) else budget.evaluate(node.latex)
    return None if value is None else abs(value)
