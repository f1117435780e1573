"""A task is a sequence of problems. A problem gives a prompt, and has the answers that a reply is graded against."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple, overload

from hf_tts.answers import Verdict, compare_answer, grade
from hf_tts.checks import check_count
from hf_tts.evaluation.tasks.cells import Message, add_system_message


@dataclass(frozen=True)
class Problem:
    """A question and its gold answer.

    Attributes:
        question: The last user turn, with its context and its choices.
        answer: The gold answer, or the first if several are accepted.
        metadata: The row's other short values, by which a report can be broken down.
        messages: The chat turns before the question, system message included.
        accepted_answers: Every accepted answer, starting with `answer`.
        columns: The row's other columns as JSON-safe values, for graders.
    """

    question: str
    answer: str
    metadata: dict[str, Any] = field(default_factory=dict, compare=False)
    messages: Sequence[Message] = field(default=(), hash=False, kw_only=True)
    accepted_answers: Sequence[str] = field(default=(), kw_only=True)
    columns: dict[str, Any] = field(default_factory=dict, compare=False, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "messages", tuple(self.messages))
        object.__setattr__(self, "accepted_answers", tuple(dict.fromkeys([self.answer, *self.accepted_answers])))


class SkippedRow(NamedTuple):
    """A row that `load_task(skip_bad_rows=True)` left out. `location` is "line 7" or "row 3"."""

    location: str
    reason: str


@dataclass(frozen=True, repr=False)
class Task(Sequence[Problem]):
    """A named sequence of problems. A `gated` task's questions are never written to disk."""

    name: str
    problems: list[Problem]
    gated: bool = False
    skipped_rows: Sequence[SkippedRow] = field(default=(), compare=False)

    def __len__(self) -> int:
        return len(self.problems)

    @overload
    def __getitem__(self, index: int) -> Problem: ...
    @overload
    def __getitem__(self, index: slice) -> Task: ...
    def __getitem__(self, index: int | slice) -> Problem | Task:
        return replace(self, problems=self.problems[index]) if isinstance(index, slice) else self.problems[index]

    def __repr__(self) -> str:
        return f"Task({self.name!r}, {len(self)} problems)"

    def subset(self, limit: int | None, *, shuffle: bool = False, seed: int = 0) -> Task:
        """The first `limit` problems, after shuffling by `seed` if `shuffle` is set."""
        check_count("limit", limit, minimum=1, optional=True)
        problems = random.Random(seed).sample(self.problems, len(self)) if shuffle else self.problems
        return replace(self, problems=problems[:limit])


def build_prompt(problem: Problem, instruction: str = "", system: str | None = None) -> str | list[Message]:
    """The question followed by `instruction`: a string, or chat messages if any turn precedes it.

    `system` becomes the system message. If the problem has its own, that follows it after a blank line.
    """
    question = f"{problem.question}\n\n{instruction}" if instruction else problem.question
    messages = add_system_message(problem.messages, system)
    return [*messages, {"role": "user", "content": question}] if messages else question


def grade_problem(problem: Problem, answer: str | None, grader: Callable[[Any, str], Any] = grade) -> Verdict:
    """Whether `grader(answer, gold)` is true for any accepted answer. An `answer` of None is wrong.

    Raises:
        ValueError: If `grader` returns anything but a boolean, 0, 1, a `Verdict` or the result of `re.search`.
    """
    timed_out = False
    for gold in problem.accepted_answers if answer is not None else ():
        verdict = _convert_to_verdict((compare_answer if grader is grade else grader)(answer, gold))
        if verdict.correct:
            return verdict
        timed_out |= verdict.timed_out
    return Verdict(False, timed_out)


def _convert_to_verdict(result: Any) -> Verdict:
    if isinstance(result, Verdict):
        return result
    if result is None or isinstance(result, re.Match):
        return Verdict(bool(result))
    value = result.item() if getattr(result, "ndim", None) == 0 else result  # a NumPy or torch scalar
    if not isinstance(value, Real) or value not in (0, 1):
        raise ValueError(
            f"`grader` must return True, False, 0 or 1, but returned {result!r:.100}. "
            "Compare a score with a threshold, or convert the result with bool()"
        )
    return Verdict(bool(value))
