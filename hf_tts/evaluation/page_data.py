"""Arranges a report's records by problem, for the HTML page."""

from hf_tts.answers import extract_answer
from hf_tts.evaluation.records import Failure, Record
from hf_tts.evaluation.schema import StoredProblem
from hf_tts.evaluation.series import Series
from hf_tts.views.page import PageProblem, PageReply, compress_macro
from hf_tts.views.traces import build_result_view, build_text_trace

_MAX_FINAL_ANSWER_LENGTH = 80


def build_page_problems(all_series: list[Series], method_names: list[str]) -> list[PageProblem]:
    """Problems with the same question and gold answer are one entry, whichever run or task they are in."""
    problems: dict[tuple[str, str], PageProblem] = {}
    replies: dict[tuple[str, str], dict[tuple[int, int], PageReply]] = {}
    for series in all_series:
        run, method_index = series.run, method_names.index(series.name)
        keys = [(problem.id, problem.answer) for problem in run.problems]
        for index, (key, problem) in enumerate(zip(keys, run.problems)):
            if key not in problems:
                problems[key], replies[key] = _build_problem(problem, index), {}
            if run.task not in problems[key]["tasks"]:
                problems[key]["tasks"].append(run.task)
        failures = [failure for failure in run.failures if failure.method == series.method.label]
        outcomes: list[Record | Failure] = [*series.records, *failures]
        for outcome in outcomes:
            replies[keys[outcome.problem or 0]][method_index, outcome.sample] = _build_reply(outcome, method_index)
    for key, problem_entry in problems.items():
        problem_entry["replies"] = [reply for _, reply in sorted(replies[key].items())]
    return list(problems.values())


def _build_problem(problem: StoredProblem, index: int) -> PageProblem:
    metadata = " · ".join(f"{name}: {value}" for name, value in problem.metadata.items())
    return PageProblem(
        number=index + 1, tasks=[], question=problem.question, gold=problem.answer, metadata=metadata, replies=[]
    )


def _build_reply(outcome: Record | Failure, method_index: int) -> PageReply:
    if isinstance(outcome, Failure):
        outcomes, final_answer, body = ["failed"], "", compress_macro("render_failure", outcome.error)
    else:
        flags = {
            "right" if outcome.correct else "wrong": True,
            "cut": outcome.stop_reason in ("budget", "loop"),
            "early exit": outcome.stop_reason == "confident",
            "unfinished": not outcome.finished,
            "grading timed out": outcome.timed_out,
        }
        outcomes = [name for name, is_set in flags.items() if is_set]
        final_answer = (extract_answer(outcome.answer or "") or "")[:_MAX_FINAL_ANSWER_LENGTH]
        if result := outcome.result:
            body = compress_macro("render_result", build_result_view(result), False)
        else:
            body = compress_macro("render_text_reply", build_text_trace(outcome, outcome.forced))
    return PageReply(
        method=method_index, sample=outcome.sample, outcomes=outcomes, final_answer=final_answer, body=body
    )
