"""Arranges a report's rows into the curves of each task, for the plot."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hf_tts.evaluation.series import Series
from hf_tts.views.labels import get_differing_arguments, shorten_paths

Point = tuple[Series, dict[str, Any]]  # a row, with the first series that it summarizes
TaskCurves = dict[str, dict[str, list[dict[str, Any]]]]  # rows by task and legend label


def group_by_curve(curves: Iterable[list[Point]], run_names: Iterable[str]) -> TaskCurves:
    """A curve with one point has that method's label. In a longer one, each row gets a `point_label`."""
    tasks: TaskCurves = defaultdict(lambda: defaultdict(list))
    prefixes = get_short_prefixes(run_names)
    for points in curves:
        point_labels = get_differing_arguments([series.method.label for series, _ in points])
        for (series, row), point_label in zip(points, point_labels):
            label = series.method.label if len(points) == 1 else series.method.curve_label
            annotation = {} if len(points) == 1 else {"point_label": point_label}
            tasks[row["task"]][prefixes[series.run.name] + label].append(row | annotation)
    return tasks


def group_by_method(points: Iterable[Point], run_names: Iterable[str]) -> TaskCurves:
    """One curve for each method over the `step-N` directories of each training run."""
    tasks: TaskCurves = defaultdict(lambda: defaultdict(list))
    prefixes = get_short_prefixes(str(Path(name).parent) for name in run_names)
    for series, row in points:
        tasks[row["task"]][prefixes[str(Path(series.run.name).parent)] + series.method.label].append(row)
    return tasks


def get_short_prefixes(run_names: Iterable[str]) -> dict[str, str]:
    """The text that precedes each run's labels, which is empty if there is only one run."""
    short_names = shorten_paths(run_names)
    return {name: f"{short_name}: " if len(short_names) > 1 else "" for name, short_name in short_names.items()}
