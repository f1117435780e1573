"""From one method's records to its row of a report."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import Any

from hf_tts.evaluation.metrics import compute_accuracy_interval, compute_gain_interval, pass_at_k, token_efficiency
from hf_tts.evaluation.records import Record

MEAN_TASK = "mean"
_LENGTH_FIELDS = ("thinking_tokens", "answer_tokens", "response_tokens", "generated_tokens")


def summarize(tasks: list[list[Record]], baselines: list[list[Record]]) -> dict[str, Any]:
    """The mean over tasks, each with the same weight whatever its size. Shares are in percent.

    Args:
        tasks: For each task, the records of the problems that the method has finished.
        baselines: For each task, another method's records for the paired difference, or none.
    """

    def compute_mean(get_value: Callable[[Record], float | None]) -> float | None:
        return _mean_or_none(_mean_or_none(map(get_value, records)) for records in tasks)

    verdicts = [_group_verdicts(records) for records in tasks]
    k = min(len(each) for task in verdicts for each in task.values())
    scores = [[100 * fmean(each) for each in task.values()] for task in verdicts]
    accuracy, (low, high) = fmean(map(fmean, scores)), compute_accuracy_interval(scores, k)
    gains = [
        [100 * (fmean(task[problem_id]) - fmean(baseline[problem_id])) for problem_id in task if problem_id in baseline]
        for task, baseline in zip(verdicts, map(_group_verdicts, baselines))
    ]
    gain_low, gain_high = compute_gain_interval(gains, k) if all(gains) else (None, None)
    lengths = {name: fmean(fmean(getattr(r, name) for r in records) for records in tasks) for name in _LENGTH_FIELDS}
    pass_rates = [fmean(pass_at_k(len(each), sum(each), k) for each in task.values()) for task in verdicts]
    return {
        "problems": sum(map(len, scores)),
        "samples": k,
        "accuracy": accuracy,
        "low": low,
        "high": high,
        "gain": fmean(map(fmean, gains)) if all(gains) else None,
        "gain_low": gain_low,
        "gain_high": gain_high,
        "pass_at_k": 100 * fmean(pass_rates),
        **lengths,
        "token_efficiency": token_efficiency(accuracy, lengths["response_tokens"] or 1),
        "cut": compute_mean(lambda record: 100 * (record.stop_reason in ("budget", "loop"))),
        "truncated": compute_mean(lambda record: 100 * (not record.finished)),
        "timed_out": sum(record.timed_out for records in tasks for record in records),
        "rfcs": compute_mean(get_rfcs),
        "rfcs_below_1": compute_mean(lambda record: (ratio := get_rfcs(record)) and 100 * (ratio < 1)),
        "tries": compute_mean(lambda record: get_numeric_detail(record, "tries")),
        "seconds": sum(record.seconds for records in tasks for record in records),
    }


def get_rfcs(record: Record) -> float | None:
    """The ratio of the first correct step, for a correct reply whose thought holds the answer."""
    return record.first_correct_step / record.steps if record.first_correct_step else None


def get_numeric_detail(record: Record, name: str, default: float | None = None) -> float | None:
    """A user's method can put a value of any type under any name."""
    return value if isinstance(value := record.details.get(name), int | float) else default


def _group_verdicts(records: list[Record]) -> dict[str, list[bool]]:
    verdicts = defaultdict(list)
    for record in records:
        verdicts[record.problem_id].append(record.correct)
    return verdicts


def _mean_or_none(values: Iterable[float | None]) -> float | None:
    return fmean(known) if (known := [value for value in values if value is not None]) else None
