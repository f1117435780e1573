"""Grades an evaluation's replies: in a thread beside generation, or again from a stored run."""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Queue, ShutDown
from typing import Any, Self

from hf_tts.answers import GRADER_VERSION, first_correct_step, grade, require_grader
from hf_tts.evaluation.fingerprint import get_fingerprint
from hf_tts.evaluation.records import Reply
from hf_tts.evaluation.schema import WITHHELD, Grade, StoredProblem, StoredRun, get_grade_id
from hf_tts.evaluation.storage import RunWriter, find_run_directories, read_run
from hf_tts.evaluation.tasks import Problem, grade_problem

Grader = Callable[..., Any]  # takes the answer, the gold answer and any columns by name
_MAX_QUEUED_REPLIES = 1024  # generation waits while this many are ungraded


def check_grader(grader: Grader) -> None:
    if not callable(grader):
        raise ValueError(f"`grader` must be a function of an answer and a gold answer, but is {grader!r}")
    require_grader()


def get_grader_name(grader: Grader) -> str:
    return "the built-in grader" if grader is grade else getattr(grader, "__name__", type(grader).__name__)


def get_grader_fingerprint(grader: Grader) -> str:
    """It includes the built-in grader's version, which RFCS and many users' graders depend on."""
    return f"{get_fingerprint(grader)}-{GRADER_VERSION}"


def bind_columns(grader: Grader, problem: Problem) -> Grader:
    """Pass `grader` the columns that its parameters after the first two name, or all columns for `**kwargs`."""
    try:
        parameters = list(inspect.signature(grader).parameters.values())
    except ValueError:  # a builtin without a signature
        return grader
    kinds = {parameter.kind for parameter in parameters}
    if len(parameters) <= 2 or inspect.Parameter.VAR_POSITIONAL in kinds:
        return grader
    columns = {"question": problem.question} | problem.metadata | problem.columns
    takes_all = inspect.Parameter.VAR_KEYWORD in kinds
    arguments = {
        name: value for name, value in columns.items() if takes_all and name not in (p.name for p in parameters)
    }
    for parameter in parameters[2:]:
        if parameter.kind is not parameter.VAR_KEYWORD and parameter.name in columns:
            arguments[parameter.name] = columns[parameter.name]
        elif parameter.kind is not parameter.VAR_KEYWORD and parameter.default is parameter.empty:
            raise ValueError(
                f"`grader` has the parameter {parameter.name!r}, but the problem {problem.question!r:.60} has only the "
                f"columns {', '.join(columns)}. Rename the parameter, or give it a default"
            )
    if arguments and problem.question == WITHHELD:
        raise ValueError("`grader` takes columns, but a gated task's are not stored. Run the evaluation again with it")
    return partial(grader, **arguments)


def iter_replies(run: StoredRun, *, ungraded_only: bool) -> Iterator[tuple[Reply, StoredProblem]]:
    """Each reply with its problem. A reply comes twice if two tasks hold its question."""
    problems_by_id: dict[str, list[StoredProblem]] = {}
    for problem in run.problems:
        if not problem.removed:
            problems_by_id.setdefault(problem.id, []).append(problem)
    for reply in run.replies.values():
        for problem in problems_by_id.get(reply.problem_id, ()):
            if not ungraded_only or get_grade_id(reply, problem, run.settings.grader_fingerprint) not in run.grades:
                yield reply, problem


class GradingQueue:
    """Grades replies in a daemon thread, and adds the grades to `run` and to its directory.

    Leaving the `with` block waits for the queue, except after an exception: the replies are stored, so a resume
    grades them. A grader's exception is raised by the next `put`, or on leaving the block.
    """

    def __init__(self, grader: Grader, run: StoredRun, writer: RunWriter) -> None:
        self._grader, self._run, self._writer = grader, run, writer
        self._queue: Queue[tuple[Reply, StoredProblem]] = Queue(_MAX_QUEUED_REPLIES)
        self._thread = threading.Thread(target=self._consume_queue, name="hf_tts grader", daemon=True)
        self._error: BaseException | None = None

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._queue.shutdown()
                self._thread.join()
                self._raise_error()
        finally:
            self._queue.shutdown(immediate=True)

    def put(self, items: Iterable[tuple[Reply, StoredProblem]]) -> None:
        with suppress(ShutDown):
            for item in items:
                self._queue.put(item)
        self._raise_error()

    def _raise_error(self) -> None:
        if self._error:
            raise self._error

    def _consume_queue(self) -> None:
        try:
            while True:
                result = self._grade_reply(*self._queue.get())
                self._writer.append(result)
                self._run.grades[result.id] = result
        except ShutDown:
            pass
        except BaseException as error:
            self._error = error
            self._queue.shutdown(immediate=True)

    def _grade_reply(self, reply: Reply, stored_problem: StoredProblem) -> Grade:
        """Only the answer is graded, so a thought that never closed is wrong whatever it holds."""
        problem = stored_problem.to_problem()
        verdict = grade_problem(problem, reply.answer, bind_columns(self._grader, problem))
        steps = (first_correct_step(reply.thinking, gold) for gold in problem.accepted_answers if verdict.correct)
        return Grade(
            id=get_grade_id(reply, stored_problem, self._run.settings.grader_fingerprint),
            correct=verdict.correct,
            timed_out=verdict.timed_out,
            first_correct_step=min(filter(None, steps), default=None),
        )


def regrade(directory: str | Path, grader: Grader = grade) -> None:
    """Grade all replies of a stored run again, without the model. If `grader` raises, the run keeps its verdicts."""
    check_grader(grader)
    grader_settings = {"grader": get_grader_name(grader), "grader_fingerprint": get_grader_fingerprint(grader)}
    for path, _ in find_run_directories(directory):
        with closing(RunWriter(path)) as writer:
            writer.open()
            run = read_run(path)
            run.settings = replace(run.settings, **grader_settings)  # type: ignore[arg-type]
            with GradingQueue(grader, run, writer) as queue:
                queue.put(iter_replies(run, ungraded_only=False))
            writer.write_manifest(run)
