"""Merges a call's request into a stored run, or raises ValueError if their replies must not be mixed."""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from hf_tts.evaluation.schema import WITHHELD, MethodSettings, StoredProblem, StoredRun


class SettingsMismatchError(ValueError):
    """A directory holds replies that another model or other settings produced."""


def merge_runs(stored: StoredRun, request: StoredRun, directory: Path) -> StoredRun:
    """`request` with the outcomes, the prompts, and the other methods and problems of `stored`.

    `request.problems` are whole tasks, in which `requested` marks the problems within the call's limit.
    """
    check_same_settings(stored.settings.generation, request.settings.generation, directory)
    merged = StoredRun(
        replace(request.settings, methods=_merge_methods(stored, request.settings.methods, directory)),
        _merge_problems(stored.problems, request.problems, directory),
    )
    merged.add_outcomes(stored)
    return merged


def check_same_settings(stored: dict[str, Any], current: dict[str, Any], directory: Path) -> None:
    current = json.loads(json.dumps(current))
    for name in stored | current:
        old, new = stored.get(name), current.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            check_same_settings(old, new, directory)
        elif old != new:
            raise SettingsMismatchError(
                f"{directory} holds a run with different settings: `{name}` was {old!r:.300} and is now {new!r:.300}. "
                "Restore it, or use another directory"
            )


def _merge_methods(stored: StoredRun, requested: list[MethodSettings], directory: Path) -> list[MethodSettings]:
    labels_with_replies = {label for label, _, _ in stored.replies}
    old = {m.label: replace(m, requested=False) for m in stored.settings.methods if m.label in labels_with_replies}
    new = {method.label: method for method in requested}
    for label in old.keys() & new.keys():
        if old[label].fingerprint not in (None, new[label].fingerprint):  # format 1 has no fingerprints
            raise SettingsMismatchError(
                f"{directory} holds a run with different settings: the code or a field of the method {label} has "
                "changed. Give the method a new `name`, or use another directory"
            )
    return _merge_in_order(old, new)


def _merge_problems(
    stored: list[StoredProblem], requested: list[StoredProblem], directory: Path
) -> list[StoredProblem]:
    stored_by_id = {problem.id: problem for problem in stored}
    old_tasks = _group_by_task([replace(problem, requested=False) for problem in stored])
    new_tasks = _group_by_task(requested)
    for name, problems in new_tasks.items():
        ids = {problem.id for problem in problems}
        old_problems = list(old_tasks.get(name, ()))
        if old_problems and ids.isdisjoint(problem.id for problem in old_problems):
            raise SettingsMismatchError(
                f"{directory} holds a run with different settings: `problems` of the task {name!r} have all changed. "
                "Give the new task another name, or use another directory"
            )
        for old_name in sorted(old_tasks.keys() - new_tasks.keys()):
            if ids.issuperset(problem.id for problem in old_tasks[old_name] if not problem.removed):
                old_problems += old_tasks.pop(old_name)  # the task was renamed
        old_by_id = {problem.id: problem for problem in old_problems}
        new_tasks[name] = [
            _copy_stored_fields(problem, stored_by_id.get(problem.id))
            for problem in problems
            if problem.requested or problem.id in old_by_id
        ] + [replace(problem, task=name, removed=True) for problem in old_by_id.values() if problem.id not in ids]
    return [problem for problems in _merge_in_order(old_tasks, new_tasks) for problem in problems]


def _copy_stored_fields(problem: StoredProblem, stored: StoredProblem | None) -> StoredProblem:
    """Stored prompts are kept: a chat template can write today's date, so a new rendering can differ."""
    if stored is None:
        return problem
    prompts = {instruction: text.replace(WITHHELD, problem.question) for instruction, text in stored.prompts.items()}
    return replace(problem, prompts=problem.prompts | prompts, format_1_index=stored.format_1_index)


def _group_by_task(problems: list[StoredProblem]) -> dict[str, list[StoredProblem]]:
    tasks = defaultdict(list)
    for problem in problems:
        tasks[problem.task].append(problem)
    return dict(tasks)


def _merge_in_order[Value](old: dict[str, Value], new: dict[str, Value]) -> list[Value]:
    """A request for all stored keys sets their order, as in a fresh run. Otherwise new keys come last."""
    return list((new if new.keys() >= old.keys() else old | new).values())
