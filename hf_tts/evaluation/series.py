"""A series is one method on one task of one run: the unit that a report compares."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from hf_tts.evaluation.records import Record
from hf_tts.evaluation.runs import Run
from hf_tts.evaluation.schema import MethodSettings
from hf_tts.evaluation.sources import find_column


@dataclass(eq=False, repr=False)
class Series:
    """
    Attributes:
        prefix: The run's name, if the report has several runs.
        records: All that the method has finished.
        compared_records: Those of the problems that every method on the same problems has finished.
        baseline: The first series of the same task or problems, unless this is the first.
    """

    prefix: str
    run: Run
    method: MethodSettings
    records: list[Record]
    compared_records: list[Record]
    baseline: Series | None = None

    @property
    def name(self) -> str:
        return self.prefix + self.method.label


def build_series(runs: list[Run]) -> list[Series]:
    """A method with no finished problem is left out of the comparison, which would otherwise be empty."""
    groups: dict[frozenset[str], list[Series]] = defaultdict(list)
    all_series = []
    has_several_runs = len({run.name for run in runs}) > 1
    for run in runs:
        records = defaultdict(list)
        for record in run.records:
            records[record.method].append(record)
        prefix = f"{run.name}: " if has_several_runs else ""
        run_series = [Series(prefix, run, method, records[method.label], []) for method in run.methods]
        groups[frozenset(problem.id for problem in run.problems)] += run_series
        all_series += run_series

    baselines: dict[object, Series] = {}
    for problem_ids, group in groups.items():
        finished_ids = {series: ids for series in group if (ids := _get_finished_ids(series))}
        common_ids = problem_ids.intersection(*finished_ids.values())
        for series in finished_ids if common_ids else ():
            series.compared_records = [record for record in series.records if record.problem_id in common_ids]
            first = baselines.setdefault(series.run.task, baselines.get(problem_ids, series))
            baselines.setdefault(problem_ids, first)
            series.baseline = None if first is series else first
    return all_series


def check_column(runs: list[Run], by: str) -> None:
    if find_column(columns := _list_columns(runs), [by]) is None:
        raise ValueError(
            f"`by` must be a short column of the task ({', '.join(columns) or 'it has none'}), but is {by!r}"
        )


def group_records(series: Series, by: str | None) -> dict[str, list[Record]]:
    """The compared records by their problem's value in the column `by`, in natural order."""
    column = by and find_column(_list_columns([series.run]), [by])
    groups = defaultdict(list)
    for record in series.compared_records:
        groups[str(series.run.problems[record.problem].metadata.get(column, "")) if column else ""].append(record)
    return dict(sorted(groups.items(), key=lambda item: re.sub(r"\d+", lambda number: number[0].zfill(20), item[0])))


def _list_columns(runs: list[Run]) -> list[str]:
    return list({name: None for run in runs for problem in run.problems for name in problem.metadata})


def _get_finished_ids(series: Series) -> set[str]:
    counts = Counter(record.problem_id for record in series.records)
    return {problem_id for problem_id, count in counts.items() if count == series.method.samples}
