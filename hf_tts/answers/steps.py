"""The first reasoning step of a thought that holds the right answer."""

import re
from collections.abc import Iterator

from hf_tts.answers.boxes import find_boxes
from hf_tts.answers.choices import parse_choice
from hf_tts.answers.equality import are_answers_equal
from hf_tts.answers.prose import MATH
from hf_tts.answers.worker_client import TimeBudget

_NUMBER = re.compile(
    r"(?:(?<![\w)}])-)?(?<![\w.])(?:(?:\d{1,3}(?:,\d{3})++(?!\d)|\d++)(?:\.\d++)?|\.\d++)(?:[eE][-+]?\d{1,3}\b)?(?:/\d++)?"
)
_RELATION = re.compile(r"=|\\approx|\\implies|\\Rightarrow|≈")
_PROSE = re.compile(r"(?<![\\A-Za-z])(?!sqrt|pi\b)[A-Za-z]{2,}|[.,:;?](?=\s(?![-\d\\])|$)|\n")
_BINDS_BEFORE = ("{", "^", "_", "/", "√", "sqrt(")
_BINDS_AFTER = re.compile(r"[}^_/²³!πA-Za-z]|\\(?:sqrt|pi|frac)")
_MARKUP = re.compile(r"\\text\w*\{[^{}]*\}|\\[A-Za-z]+|sqrt|pi")


def split_steps(thought: str) -> list[str]:
    return [step for step in thought.split("\n\n") if step.strip()]


def first_correct_step(thought: str, gold: str) -> int | None:
    """The number, from 1, of the first step in which a whole number or expression equals `gold`.

    The whole thought shares one time budget. Once that is spent, only plain numbers and identical text can match.
    """
    if (choice := parse_choice(gold)) and not choice.value:
        return None  # a letter occurs in any step
    gold = choice.value if choice else gold
    variables, max_length, budget = _get_variables(gold), 2 * len(gold) + 20, TimeBudget()
    seen_values = {""}
    for step_number, step in enumerate(split_steps(thought), start=1):
        if gold.isalpha() and re.search(rf"\b{gold}\b", step):
            return step_number
        for value in _find_values(step):
            if value not in seen_values and len(value) <= max_length and _get_variables(value) <= variables:
                seen_values.add(value)
                if are_answers_equal(value, gold, budget):
                    return step_number
    return None


def _find_values(step: str) -> Iterator[str]:
    """Numbers that are not part of a term, then boxes, then each side of each formula."""
    for match in _NUMBER.finditer(step):
        if not step.endswith(_BINDS_BEFORE, 0, match.start()) and not _BINDS_AFTER.match(step, match.end()):
            yield match[0]
    yield from (box.content for box in find_boxes(step))
    formulas = [match[match.lastindex or 0] for match in MATH.finditer(step)] + _PROSE.split(MATH.sub("\n", step))
    yield from (side.strip(" .,*") for formula in formulas for side in _RELATION.split(formula) if _is_value(side))


def _is_value(text: str) -> bool:
    return bool(re.search(r"[\d\\]", text)) and text.count("(") + text.count("[") == text.count(")") + text.count("]")


def _get_variables(text: str) -> set[str]:
    return set(re.findall(r"[A-Za-z]", _MARKUP.sub("", text)))
