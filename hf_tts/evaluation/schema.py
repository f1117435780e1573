"""Format 2 of a stored run. Its lines of replies and of failures are `Reply` and `Failure`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar

from hf_tts.checks import import_optional
from hf_tts.evaluation.digest import compute_digest
from hf_tts.evaluation.records import Failure, Reply, SampleKey
from hf_tts.evaluation.tasks import Problem

FORMAT_VERSION = 2
WITHHELD = "[this task is gated, so its questions are not stored]"


@dataclass(frozen=True, kw_only=True)
class MethodSettings:
    """A method of a run.

    Attributes:
        curve_cost: The column of the report that is the x axis of its curve.
        sampling: The sampling settings that it used, as text.
        sweep: Methods with equal values generate together, and share tokens.
        requested: Whether the latest call asked for it.
    """

    label: str
    curve_label: str
    curve_cost: str = "thinking_tokens"
    token_range: tuple[int, int | None]
    samples: int
    sampling: str
    sweep: str | None = None
    fingerprint: str | None = None
    requested: bool = True


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """`settings.json`.

    Attributes:
        generation: All that the replies depend on, except the methods and the problems. A resume must match it.
        description: The part of `generation` that a report states.
        format_1: The settings of a run of format 1 that has not been resumed since.
    """

    format_version: int = FORMAT_VERSION
    model: str
    seed: int
    methods: list[MethodSettings]
    grader: str
    grader_fingerprint: str
    generation: dict[str, Any]
    description: str
    versions: dict[str, str]
    format_1: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class StoredProblem:
    """A line of `problems.jsonl`.

    Attributes:
        prompts: The rendered prompt under each `Method.instruction`.
        gold_digest: The digest of all that a grader can read of the problem.
        requested: Whether the latest call asked for it.
        removed: Whether its task no longer holds it. Its replies are kept, and left out of reports.
        format_1_index: The index by which records of format 1 refer to it.
    """

    id: str
    task: str
    question: str
    answer: str
    metadata: dict[str, Any]
    messages: list[dict[str, Any]] = field(default_factory=list)
    accepted_answers: list[str] = field(default_factory=list)
    columns: dict[str, Any] = field(default_factory=dict)
    prompts: dict[str, str] = field(default_factory=dict)
    gold_digest: str = ""
    gated: bool = False
    requested: bool = True
    removed: bool = False
    format_1_index: int | None = None

    __pydantic_config__: ClassVar = {"coerce_numbers_to_str": True}  # a `Problem` can be given a number as its answer

    def to_problem(self) -> Problem:
        options: dict[str, Any] = {name: getattr(self, name) for name in ("messages", "accepted_answers", "columns")}
        return Problem(self.question, self.answer, self.metadata, **options)


@dataclass(frozen=True, kw_only=True)
class Grade:
    """A line of `grades-N.jsonl`. Its `id` covers the reply, the gold answer and the grader, so it is never stale."""

    id: str
    correct: bool
    timed_out: bool = False
    first_correct_step: int | None = None


@dataclass(repr=False)
class StoredRun:
    """The contents of a run's directory."""

    settings: RunSettings
    problems: list[StoredProblem]
    replies: dict[SampleKey, Reply] = field(default_factory=dict)
    grades: dict[str, Grade] = field(default_factory=dict)
    failures: dict[SampleKey, Failure] = field(default_factory=dict)

    def add_outcomes(self, other: StoredRun) -> None:
        self.replies |= other.replies
        self.grades |= other.grades
        self.failures |= other.failures


def get_problem_ids(problems: Iterable[Problem]) -> list[str]:
    """An id is the digest of the prompt, and the occurrence index: how many earlier problems have that prompt."""
    counts: Counter[str] = Counter()
    ids = []
    for problem in problems:
        digest = compute_digest([problem.messages, problem.question])
        ids.append(f"{digest}-{counts[digest]}")
        counts[digest] += 1
    return ids


def get_occurrence_index(problem_id: str) -> int:
    return int(problem_id.rpartition("-")[2])


def get_grade_id(reply: Reply, problem: StoredProblem, grader_fingerprint: str) -> str:
    return compute_digest([reply.key, reply.thinking, reply.answer, problem.gold_digest, grader_fingerprint])


def validate[Value](cls: type[Value], data: Any) -> Value:
    """An instance of the dataclass `cls` from JSON data. Raises ValueError for a missing or invalid field."""
    return _get_type_adapter(cls).validate_python(data)  # type: ignore[arg-type]


@cache
def _get_type_adapter(cls: type) -> Any:
    return import_optional("pydantic", "eval").TypeAdapter(cls)
