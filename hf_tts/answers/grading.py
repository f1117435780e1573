"""Grades a reply against a gold answer, in bounded time and from any thread."""

from dataclasses import dataclass

from hf_tts.answers.boxes import get_answer_parts, last_box
from hf_tts.answers.choices import Choice, extract_choice, parse_choice
from hf_tts.answers.equality import MAX_ANSWER_LENGTH, are_answers_equal
from hf_tts.answers.extraction import extract_answer
from hf_tts.answers.structure import LIST, SET, parse_answer
from hf_tts.answers.worker_client import TimeBudget

GRADER_VERSION = 2  # incremented whenever a verdict may change


@dataclass(frozen=True)
class Verdict:
    """The result of grading. If `timed_out`, a comparison exceeded its time or memory limit, and `correct` is False."""

    correct: bool
    timed_out: bool = False

    def __bool__(self) -> bool:
        return self.correct


def grade(answer: str | None, gold: str) -> bool:
    r"""Whether a reply's final answer is `gold`. Pass the answer only, never the thought.

    Exact values compare exactly, and decimals within a relative 1e-5. A gold letter makes it multiple choice. A
    comparison that takes over five seconds counts as unequal, which `compare_answer` reports.

    Example:
        >>> grade(r"So it is $\boxed{0.5}$.", r"\frac{1}{2}")
        True
    """
    return compare_answer(answer, gold).correct


def compare_answer(answer: str | None, gold: str) -> Verdict:
    """As `grade`, and also whether a comparison timed out."""
    gold, budget = str(gold).strip(), TimeBudget()
    if answer is None or not gold:
        return Verdict(False)
    if answer.strip() == gold:
        return Verdict(True)
    choice = parse_choice(gold)
    is_correct = _is_choice_correct(answer, choice, budget) if choice else _is_value_correct(answer, gold, budget)
    if not is_correct and choice and len(gold) == 1 and gold.islower():  # a variable, if it is not a choice
        is_correct = _is_value_correct(answer, gold, budget)
    return Verdict(is_correct, budget.timed_out and not is_correct)


def _is_choice_correct(answer: str, gold: Choice, budget: TimeBudget) -> bool:
    """For the gold answer `D. 144`, the letter, the value or both are right."""
    letter = extract_choice(answer)
    if not gold.value:
        return letter == gold.letter
    boxed = parse_choice(last_box(answer) or "")
    if letter is None or (boxed and boxed.value):
        return letter in (None, gold.letter) and _is_value_correct(answer, gold.value, budget)
    return letter == gold.letter


def _is_value_correct(answer: str, gold: str, budget: TimeBudget) -> bool:
    if (predicted := extract_answer(answer)) is None:
        return False
    if (choice := parse_choice(predicted)) and choice.value:
        predicted = choice.value
    if are_answers_equal(predicted, gold, budget):
        return True
    if len(parts := get_answer_parts(answer)) < 2 or len(gold) > MAX_ANSWER_LENGTH:
        return False
    if parse_answer(gold).kind in (LIST, SET):
        return are_answers_equal(", ".join(parts), gold, budget)
    return all(are_answers_equal(part, gold, budget) for part in set(parts))  # one value in several forms
