"""The lines above a report's tables: what was run, with which settings, and what qualifies the scores."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from hf_tts.evaluation.runs import Run
from hf_tts.evaluation.series import Series

_MAX_LISTED_FAILURES = 5


def describe_runs(runs: list[Run], all_series: list[Series]) -> Iterator[str]:
    has_several_runs = len({run.name for run in runs}) > 1
    for name, group in groupby(runs, lambda run: run.name):
        task_runs = list(group)
        settings, missing = task_runs[0].settings, sum(run.missing for run in task_runs)
        yield (
            f"{f'{name}: ' * has_several_runs}{settings.model or 'The model'} on "
            f"{', '.join(run.task for run in task_runs)}, seed {settings.seed}"
            + f", unfinished: {missing:,} samples to go"
            * bool(missing)
        )
        yield from _describe_sampling(task_runs)
        yield f"Settings: {settings.description}. Graded by {settings.grader}."
        for run in task_runs:
            task = f"{run.task}: " if len(task_runs) > 1 else ""
            run_series = [series for series in all_series if series.run is run]
            yield from (task + line for line in (*_describe_comparison(run, run_series), *_describe_failures(run)))


def _describe_sampling(runs: list[Run]) -> Iterator[str]:
    curve_labels: dict[str, dict[str, None]] = defaultdict(dict)
    methods = [method for run in runs for method in run.methods]
    for method in methods:
        is_swept = any(m.curve_label == method.curve_label and m.sampling != method.sampling for m in methods)
        curve_labels[method.sampling][method.label if is_swept else method.curve_label] = None
    for sampling, labels in curve_labels.items():
        yield f"Sampling{f' of {", ".join(labels)}' * (len(curve_labels) > 1)}: {sampling}."


def _describe_comparison(run: Run, run_series: list[Series]) -> Iterator[str]:
    compared_count = len({record.problem for series in run_series for record in series.compared_records})
    if compared_count < len(run.problems):
        yield (
            f"The table has only the {compared_count:,} of {len(run.problems):,} problems that all its methods have "
            "finished." + " Those that finish first tend to be the easier ones." * (run.missing > len(run.failures))
        )
    for series in run_series:
        if compared_count and not series.compared_records:
            yield f"{series.method.label} has finished no problem, and is not in the table."
        replies = {(record.problem, record.thinking, record.answer) for record in series.compared_records}
        if series.method.samples > 1 and replies and len(replies) == compared_count:
            yield f"{series.method.label} gave the same reply in all samples of each problem."
    if timeout_count := sum(record.timed_out for record in run.records):
        yield f"Grading timed out for {timeout_count:,} replies, which count as wrong (see `timed_out` in the records)."


def _describe_failures(run: Run) -> Iterator[str]:
    problems_by_error: dict[str, dict[int | None, None]] = defaultdict(dict)
    for failure in run.failures:
        problems_by_error[failure.error][failure.problem] = None
    if run.failures:
        yield f"{len(run.failures):,} samples failed, and a resume retries them. `Report.failures` lists all."
    for error, indices in list(problems_by_error.items())[:_MAX_LISTED_FAILURES]:
        others = f" and {len(indices) - 1:,} more" * (len(indices) > 1)
        yield f"Problem {(next(iter(indices)) or 0) + 1}{others} failed: {error:.400}"
