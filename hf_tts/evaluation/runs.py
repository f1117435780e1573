"""From a stored run's replies and grades to the records of each of its tasks."""

from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np

from hf_tts.evaluation.compression import decode_token_ids
from hf_tts.evaluation.records import Failure, Record, Reply
from hf_tts.evaluation.schema import MethodSettings, RunSettings, StoredProblem, StoredRun, get_grade_id
from hf_tts.evaluation.storage import find_run_directories, read_run, withhold_question


@dataclass(frozen=True, kw_only=True, repr=False)
class Run:
    """One task of one evaluation. Its records are ordered by method, problem and sample.

    Attributes:
        name: The directory, or the task names if nothing is stored.
        step: The training step, for a Trainer's evaluation.
    """

    name: str
    task: str
    step: int | None
    settings: RunSettings
    methods: list[MethodSettings]
    problems: list[StoredProblem]
    records: list[Record]
    failures: list[Failure]

    @property
    def missing(self) -> int:
        """The number of samples without a record, failed ones included."""
        return sum(method.samples for method in self.methods) * len(self.problems) - len(self.records)


def load_runs(directory: str | Path) -> list[Run]:
    found = find_run_directories(directory)
    return [run for path, step in found for run in build_runs(read_run(path), str(path), step)]


def build_runs(stored: StoredRun, name: str, step: int | None = None, *, requested_only: bool = False) -> list[Run]:
    """What the latest call requested and, unless `requested_only`, also what earlier calls computed."""
    replies: dict[tuple[str, str], dict[int, Reply]] = defaultdict(dict)
    for reply in stored.replies.values():
        replies[reply.method, reply.problem_id][reply.sample] = reply
    answered_ids = set() if requested_only else {problem_id for _, problem_id in replies}
    tasks: dict[str, list[StoredProblem]] = defaultdict(list)
    for problem in stored.problems:
        if problem.requested or (problem.id in answered_ids and not problem.removed):
            tasks[problem.task].append(withhold_question(problem))

    runs = []
    for task, problems in tasks.items():
        methods = []
        for method in stored.settings.methods:
            samples = [replies.get((method.label, problem.id), {}) for problem in problems]
            if not requested_only and any(samples):
                complete_count = min(next(index for index in count() if index not in each) for each in samples)
                methods.append(replace(method, samples=max(method.samples, complete_count)))
            elif method.requested and any(problem.requested for problem in problems):
                methods.append(method)
        run = Run(
            name=name,
            task=task,
            step=step,
            settings=stored.settings,
            methods=methods,
            problems=problems,
            records=[],
            failures=_select_failures(stored, methods, problems),
        )
        for method in methods:
            run.records.extend(_build_records(stored, run, method, replies))
        runs.append(run)
    return runs


def _build_records(
    stored: StoredRun, run: Run, method: MethodSettings, replies: dict[tuple[str, str], dict[int, Reply]]
) -> list[Record]:
    earlier_methods = [other for other in run.methods[: run.methods.index(method)] if other.sweep == method.sweep]
    records = []
    for index, problem in enumerate(run.problems):
        for sample, reply in sorted(replies.get((method.label, problem.id), {}).items()):
            grade = stored.grades.get(get_grade_id(reply, problem, stored.settings.grader_fingerprint))
            if grade is None or sample >= method.samples:
                continue
            earlier_replies = [stored.replies.get((other.label, problem.id, sample)) for other in earlier_methods]
            records.append(
                Record(
                    **vars(replace(reply, shared_tokens=_count_shared_tokens(reply, earlier_replies))),
                    problem=index,
                    correct=grade.correct,
                    timed_out=grade.timed_out,
                    first_correct_step=grade.first_correct_step,
                    gold=problem.answer,
                    question=problem.question,
                    task=run.task,
                    model=stored.settings.model,
                    run=run.name,
                )
            )
    return records


def _count_shared_tokens(reply: Reply, others: list[Reply | None]) -> int:
    """The longest prefix in common with any of `others`, whichever of them finished first."""
    if reply.encoded_token_ids is None:  # format 1 stored the count
        return reply.shared_tokens
    token_ids, lengths = decode_token_ids(reply.encoded_token_ids), [0]
    for other_ids in (
        decode_token_ids(other.encoded_token_ids) for other in others if other and other.encoded_token_ids
    ):
        differs = token_ids[: len(other_ids)] != other_ids[: len(token_ids)]
        lengths.append(int(np.append(differs, True).argmax()))
    return max(lengths)


def _select_failures(stored: StoredRun, methods: list[MethodSettings], problems: list[StoredProblem]) -> list[Failure]:
    """The failures of these methods and problems that no retry has replaced with a reply."""
    sample_counts = {method.label: method.samples for method in methods}
    indices = {problem.id: index for index, problem in enumerate(problems)}
    failures = [
        replace(failure, task=problems[0].task, problem=indices[failure.problem_id])
        for key, failure in stored.failures.items()
        if key not in stored.replies and failure.problem_id in indices
        if failure.sample < sample_counts.get(failure.method, 0)
    ]
    return sorted(failures, key=lambda failure: (failure.problem, failure.method, failure.sample))
