"""The stages of a curation that run a model. A row that a model fails on is dropped in a stage of its own."""

from collections.abc import Sequence
from typing import Any

from hf_tts.evaluation import Problem
from hf_tts.evaluation.runner import INSTRUCTION
from hf_tts.evaluation.sources import Row
from hf_tts.evaluation.tasks import build_prompt
from hf_tts.training.curation.cache import ResponseCache, RowFunction
from hf_tts.training.curation.judging import Judge, Labeller, get_gold_answers, judge_by_answer
from hf_tts.training.curation.responders import CompletionFn, Reply, RowError
from hf_tts.training.curation.results import Curation
from hf_tts.training.curation.rows import get_column, get_prompt_text
from hf_tts.training.traces import get_trace_issue
from hf_tts.training.traces.loading import TRUNCATED

_NO_THINKING = "has a reply with no thinking delimiters, which the teacher's server may have stripped"


def distill_traces(curation: Curation, teacher: CompletionFn | None, cache: ResponseCache) -> None:
    """Ask `teacher` for each missing or unusable trace, and drop the rows that still have none."""
    rows = [row for row in curation.rows if get_trace_issue(row)] if teacher else []
    if teacher:
        for row, output in _run_model(cache, "teacher", teacher, rows, list(map(get_prompt_text, rows))):
            reply = Reply(*output)
            issue = TRUNCATED if not reply.whole else "" if reply.thinking else _NO_THINKING
            row |= {"thinking": reply.thinking, "attempt": reply.answer, "trace_issue": issue}
        _drop_failed_rows(curation)
    reply_count = sum("model_error" not in row for row in rows)
    curation.drop_rows("distil", get_trace_issue, f"{reply_count:,} from the teacher")


def drop_solved_rows(
    curation: Curation, weak_models: Sequence[CompletionFn], judge: Judge, cache: ResponseCache
) -> None:
    """Drop the rows that are marked as solved, or that a weak model solves. An unfinished attempt is not a solution."""
    rows = curation.get_rows_missing("solved") if weak_models else []
    is_skipped = not weak_models and not any(get_column(curation.rows, "solved"))
    reference_issues = {row["row"]: issue for row in rows if (issue := _get_reference_issue(row, judge))}
    if reference_issues:
        curation.drop_rows("reference", lambda row: reference_issues.get(row["row"]), "cannot be judged")
    reasons = {row["row"]: "is marked as solved" for row in curation.rows if row["is_solved"]}
    truncated_count = 0
    for model_number, model in enumerate(weak_models, start=1):
        rows = [row for row in rows if row["row"] not in reasons and row["row"] not in reference_issues]
        prompts = [str(build_prompt(Problem(get_prompt_text(row), ""), INSTRUCTION)) for row in rows]
        outputs = _run_model(cache, f"weak model {model_number}", model, rows, prompts)
        replies = [(row, Reply(*output)) for row, output in outputs]
        truncated_count += sum(not reply.whole for _, reply in replies)
        for row in _get_solved_rows([(row, reply.text) for row, reply in replies if reply.text], judge, cache):
            row.pop("model_error", None)  # an earlier weak model's failure no longer matters
            reasons[row["row"]] = f"is solved by weak model {model_number}"
    _drop_failed_rows(curation)
    note = f"{truncated_count:,} attempts were cut short" if truncated_count else None
    curation.drop_rows(
        "difficulty", lambda row: reasons.get(row["row"]), "skipped: no weak models" if is_skipped else note
    )


def label_domains(curation: Curation, labeller: Labeller, cache: ResponseCache) -> None:
    rows = curation.get_rows_missing("domain")
    for row, domain in _run_model(cache, "labeller", labeller, rows, list(map(get_prompt_text, rows))):
        row["domain"] = domain
    _drop_failed_rows(curation)


def _get_reference_issue(row: Row, judge: Judge) -> str | None:
    if not row["solution"]:
        return "has no solution"
    column = "final_answer" if row["final_answer"] else "solution"
    if judge is judge_by_answer and not get_gold_answers(row[column], column):
        return "has a solution with no final answer, which only a model judge can compare"
    return None


def _get_solved_rows(attempts: list[tuple[Row, str]], judge: Judge, cache: ResponseCache) -> list[Row]:
    rows, texts = [row for row, _ in attempts], [text for _, text in attempts]
    questions = list(map(get_prompt_text, rows))
    if judge is judge_by_answer:  # not cached, so that a corrected grader takes effect
        verdicts = judge(questions, texts, [row["final_answer"] or row["solution"] for row in rows])
        return [row for row, is_correct in zip(rows, verdicts) if is_correct]
    outputs = _run_model(cache, "judge", judge, rows, questions, texts, get_column(rows, "solution"))
    return [row for row, is_correct in outputs if is_correct]


def _run_model(
    cache: ResponseCache, stage: str, function: RowFunction, rows: list[Row], *columns: list[str]
) -> list[tuple[Row, Any]]:
    """Each row with its output. A row that failed is omitted, and gets a `model_error`."""
    results = []
    for row, output in zip(rows, cache.compute_outputs(stage, function, *columns)):
        if isinstance(output, RowError):
            row["model_error"] = f"has no result from the {stage}: {output.message}"
        else:
            results.append((row, output))
    return results


def _drop_failed_rows(curation: Curation) -> None:
    if any("model_error" in row for row in curation.rows):
        curation.drop_rows("failed", lambda row: row.get("model_error"), "retried on resume")
