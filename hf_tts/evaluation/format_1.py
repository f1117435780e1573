"""Reads a stored run of format 1, which hf_tts 0.1 wrote, into the schema of format 2."""

from typing import Any

from hf_tts.evaluation.records import Reply
from hf_tts.evaluation.schema import (
    WITHHELD,
    Grade,
    MethodSettings,
    RunSettings,
    StoredProblem,
    get_grade_id,
    get_problem_ids,
    validate,
)
from hf_tts.evaluation.tasks import Problem

_GRADER_FINGERPRINT = "format 1"


def convert_settings(settings: dict[str, Any]) -> RunSettings:
    generation = settings["generation"]
    values = ", ".join(f"{name}={generation[name]}" for name in ("temperature", "top_k", "top_p", "min_p"))
    sampling = values if generation["do_sample"] else f"greedy, or {values} in a method that samples"
    methods = [
        {"curve_label": method["family"], "token_range": method["target"], "samples": settings["samples"]}
        | {"label": method["label"], "sampling": f"{sampling}, unless a label sets them"}
        for method in settings["methods"]
    ]
    return RunSettings(
        model=settings["model"],
        seed=settings["seed"],
        methods=[validate(MethodSettings, method) for method in methods],
        grader=f"{settings['grader']} of hf_tts {settings['versions']['hf_tts']}",
        grader_fingerprint=_GRADER_FINGERPRINT,
        generation={},
        description=f"max_answer_tokens={generation['max_answer_tokens'] or 'up to 1024'}, box_on_cut=False",
        versions=settings["versions"],
        format_1=settings,
    )


def convert_problems(rows: list[dict[str, Any]], settings: dict[str, Any]) -> list[StoredProblem]:
    """A gated problem has a provisional id until a resume supplies its question."""
    ids = get_problem_ids(Problem(row["question"], row["answer"]) for row in rows)
    problems = []
    for index, (row, problem_id) in enumerate(zip(rows, ids)):
        gated = row["question"] == WITHHELD
        fields = {"id": f"{settings['problems']}-{index}" if gated else problem_id, "task": settings["task"]}
        problems.append(validate(StoredProblem, row | fields | {"gated": gated, "format_1_index": index}))
    return problems


def convert_record(row: dict[str, Any], problem: StoredProblem) -> tuple[Reply, Grade]:
    reply = validate(Reply, row | {"problem_id": problem.id})
    return reply, validate(Grade, row | {"id": get_grade_id(reply, problem, _GRADER_FINGERPRINT)})
