"""A report: the records of one or several runs, as tables, plots and a page."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from hf_tts.checks import check_choice, import_optional
from hf_tts.evaluation.metrics import control, scaling
from hf_tts.evaluation.notes import describe_runs
from hf_tts.evaluation.page_data import build_page_problems
from hf_tts.evaluation.plot_data import get_short_prefixes, group_by_curve, group_by_method
from hf_tts.evaluation.records import Failure, Record
from hf_tts.evaluation.runs import Run, load_runs
from hf_tts.evaluation.series import Series, build_series, check_column, group_records
from hf_tts.evaluation.storage import check_export_path
from hf_tts.evaluation.summary import MEAN_TASK, get_numeric_detail, get_rfcs, summarize
from hf_tts.views import plots
from hf_tts.views.labels import ShortLabels, shorten_labels
from hf_tts.views.page import Overview, render_page
from hf_tts.views.rendering import render_fragment
from hf_tts.views.tables import Table
from hf_tts.views.terminal import format_single_line

_COLUMN_FORMATS = {
    "n": "{problems}×{samples}",
    "accuracy": "{accuracy:.1f} [{low:.0f}, {high:.0f}]",
    "vs first": "{gain:+.1f} [{gain_low:+.0f}, {gain_high:+.0f}]",
    "pass@k": "{pass_at_k:.1f}",
    "thinking": "{thinking_tokens:,.0f}",
    "answer": "{answer_tokens:,.0f}",
    "generated": "{generated_tokens:,.0f}",
    "efficiency": "{token_efficiency:.1f}",
    "cut": "{cut:.0f}%",
    "truncated": "{truncated:.0f}%",
    "RFCS": "{rfcs:.2f}",
    "tries": "{tries:.1f}",
    "seconds": "{seconds:,.0f}",
}
_CURVE_COLUMN_FORMATS = {
    "curve": "{curve}",
    "Control": "{control:.0f}%",
    "Scaling": "{scaling:.1f}",
    "Performance": "{performance:.1f}",
}
_PLOTTED_COSTS = ("thinking_tokens", "generated_tokens", "seconds")
_LEADING_FIELDS = ("run", "model", "task", "method", "problem", "sample", "question", "gold", "answer", "correct")

RowSeries = tuple[Series, ...]  # what one row summarizes: a series, or one for each task of a mean


class Report:
    """What `evaluate` returns. Print it, or show it in a notebook."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self._series = build_series(runs)
        self._has_several_tasks = len({run.task for run in runs}) > 1

    @staticmethod
    def load(*directories: str | Path) -> Report:
        """Open stored runs, finished or not. The directory of a Trainer's evaluations gives a run for each step."""
        return Report([run for directory in dict.fromkeys(map(Path, directories)) for run in load_runs(directory)])

    @property
    def records(self) -> list[Record]:
        return [record for run in self.runs for record in run.records]

    @property
    def failures(self) -> list[Failure]:
        return [failure for run in self.runs for failure in run.failures]

    @property
    def generated_tokens(self) -> int:
        """Every token generated, with those that a sweep shared counted once."""
        return sum(record.generated_tokens - record.shared_tokens for record in self.records)

    @cached_property
    def metrics(self) -> dict[str, dict[str, Any]]:
        """Each method's row of `table`, by its label. With several tasks, it is the row of their mean."""
        task_counts = Counter(series.name for series in self._series)
        return {row["method"]: row for each, row in self._rows.items() if len(each) == task_counts[row["method"]]}

    def table(self, by: str | None = None) -> Table:
        """A row for each task and method, then each method's mean over tasks.

        With `by`, there is a row for each value in that column of the task. `gain` is the paired difference from the
        first method on the same task.
        """
        formats = {"method": "{method}"} | ({"task": "{task}"} if self._has_several_tasks else {})
        formats |= {"step": "{step}"} if any(run.step is not None for run in self.runs) else {}
        rows = [dict(row) for row in self._rows.values()]
        if by is not None:
            check_column(self.runs, by)
            formats[f"{by} (column)" if by in formats | _COLUMN_FORMATS else by] = "{group}"
            rows = []
            for series in self._series:
                baselines = group_records(series.baseline, by) if series.baseline else {}
                for value, records in group_records(series, by).items():
                    summary = summarize([records], [baselines.get(value, [])])
                    rows.append(self._build_row((series,), {"group": value} | summary))
        key_count = len(formats)
        formats |= _COLUMN_FORMATS
        if all(row["samples"] == 1 for row in rows):
            del formats["pass@k"]
        labels, caption = self._short_names
        return Table(rows, formats, key_count=key_count, short_labels=labels, caption=caption)

    def curves(self) -> Table:
        """s1's Control, Scaling and Performance for each set of methods that differ only in how much they spend."""
        rows = []
        for curve, members in self._curves.items():
            points = [self._rows[each] for each in members]
            cost = members[0][0].method.curve_cost
            slope = scaling([point[cost] for point in points], [point["accuracy"] for point in points])
            spent = [fmean(map(_get_mean_spent, each)) for each in members]
            # The line break before the closer is not counted, so a thought may be one token short of its minimum.
            targets = [(low - 1, high) for low, high in (each[0].method.token_range for each in members)]
            rows.append(
                {
                    "curve": curve,
                    "points": len(points),
                    "control": control(spent, targets),
                    "scaling": None if math.isnan(slope) else slope,
                    "performance": max(point["accuracy"] for point in points),
                }
            )
        return Table(rows, _CURVE_COLUMN_FORMATS)

    def plot(
        self, x: str | Sequence[str] | None = None, y: str = "accuracy", *, ax: Any = None, task: str | None = None
    ) -> Any:
        """`y` against each cost, as a matplotlib figure with a row of panels for each task.

        The Pareto frontier is marked: the points that no cheaper method matches.

        Args:
            x: A column of `table`, or several. By default thinking tokens, all generated tokens and seconds, each as
                a mean over replies. `step` draws each method's progress in a Trainer's evaluations.
            y: A column of `table`, such as `accuracy`, `gain`, `pass_at_k` or `thinking_tokens`.
            ax: Matplotlib axes to draw one panel on: that of the first `x` and, with several tasks, of their mean.
            task: Plot only this task.
        """
        costs = {members[0][0].method.curve_cost for members in self._curves.values() if len(members) > 1}
        default_xs = sorted(_PLOTTED_COSTS, key=lambda cost: cost != "generated_tokens" or cost not in costs)
        xs = [x] if isinstance(x, str) else list(x or default_xs[: None if ax is None else 1])
        columns = [name for name in plots.AXIS_LABELS if name != "step" or any(r.step is not None for r in self.runs)]
        for name, column in [("y", y), *(("x", column) for column in xs)]:
            check_choice(name, column, columns)
        curves = [[(each[0], self._rows[each]) for each in members] for members in self._curves.values()]
        names = [run.name for run in self.runs]
        tasks = group_by_method(chain(*curves), names) if "step" in xs else group_by_curve(curves, names)
        if task is None and ax is not None and MEAN_TASK in tasks:
            task = MEAN_TASK
        if task is not None:
            check_choice("task", task, tasks)
            tasks = {task: tasks[task]}
        if ax is not None and len(tasks) * len(xs) > 1:
            raise ValueError(f"`ax` holds one panel, but there are {len(tasks) * len(xs)}. Set one `x` and one `task`")
        return plots.plot_scaling_grid(tasks or {"": {}}, xs, y, None if ax is None else [ax])

    def plot_first_correct_step(self) -> Any:
        ratios: dict[str, list[float]] = defaultdict(list)
        for series in self._series:
            ratios[self._short_names.labels[series.name]] += filter(None, map(get_rfcs, series.compared_records))
        return plots.plot_first_correct_step(ratios)

    def to_pandas(self) -> Any:
        """A `DataFrame` with a row for each record. The task's short columns follow, unless a field has their name."""
        names = [*_LEADING_FIELDS, *(field.name for field in fields(Record) if not field.name.startswith("encoded_"))]
        rows = []
        for run in self.runs:
            for record in run.records:
                row = {name: getattr(record, name) for name in names} | ({} if run.step is None else {"step": run.step})
                rows.append(row | run.problems[record.problem].metadata | row)
        return import_optional("pandas", "eval").DataFrame(rows, columns=None if rows else list(dict.fromkeys(names)))

    def to_csv(self, path: str | Path, by: str | None = None) -> None:
        check_export_path(path)
        self.table(by).to_csv(path)

    def to_html(self, path: str | Path, by: str | None = None) -> None:
        """One self-contained page with the tables, the plot, and each problem's replies side by side."""
        check_export_path(path)
        names = self._short_names.labels
        problems = build_page_problems(self._series, list(names))
        chunks = render_page(self._build_overview(by), list(names.values()), problems)
        with open(path, "w", encoding="utf-8", errors="replace") as file:
            file.writelines(chunks)

    def text(self, by: str | None = None) -> str:
        tables = [repr(table) for table in self._get_tables(by)]
        return "\n\n".join(["\n".join(map(format_single_line, self._get_notes())), *tables])

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return render_fragment("render_overview", self._build_overview(None))

    @cached_property
    def _rows(self) -> dict[RowSeries, dict[str, Any]]:
        series_by_name = defaultdict(list)
        for series in self._series:
            series_by_name[series.name].append(series)
        means = [tuple(each) for each in series_by_name.values() if len(each) > 1]
        rows = {}
        for each in [*((series,) for series in self._series), *means]:
            if all(series.compared_records for series in each):
                baselines = [series.baseline.compared_records if series.baseline else [] for series in each]
                rows[each] = self._build_row(each, summarize([series.compared_records for series in each], baselines))
        return rows

    @cached_property
    def _curves(self) -> dict[str, list[RowSeries]]:
        curves = defaultdict(list)
        for each, row in self._rows.items():
            task = f"{row['task']}: " if self._has_several_tasks else ""
            curves[each[0].prefix + task + each[0].method.curve_label].append(each)
        return curves

    def _build_row(self, row_series: RowSeries, summary: dict[str, Any]) -> dict[str, Any]:
        first = row_series[0]
        row: dict[str, Any] = {"method": first.name, "task": first.run.task if len(row_series) == 1 else MEAN_TASK}
        row |= {"step": first.run.step} if any(run.step is not None for run in self.runs) else {}
        return (
            row
            | summary
            | {
                "failed": sum(f.method == series.method.label for series in row_series for f in series.run.failures),
                "seed": first.run.settings.seed,
                "sampling": first.method.sampling,
            }
        )

    @cached_property
    def _short_names(self) -> ShortLabels:
        labels, caption = shorten_labels(series.method.label for series in self._series)
        prefixes = get_short_prefixes(run.name for run in self.runs)
        return ShortLabels({s.name: prefixes[s.run.name] + labels[s.method.label] for s in self._series}, caption)

    def _build_overview(self, by: str | None) -> Overview:
        return Overview(self._get_notes(), self._get_tables(by), plots.encode_data_url(self.plot()))

    def _get_tables(self, by: str | None) -> list[Table]:
        return [self.table(by)] + [self.curves()] * (len(self._curves) < len(self._rows))

    def _get_notes(self) -> list[str]:
        notes = list(describe_runs(self.runs, self._series))
        points = [self._rows[each] for members in self._curves.values() if len(members) > 1 for each in members]
        if any(point["thinking_tokens"] == 0 for point in points):
            notes.append("Scaling is per doubling, so it omits the points with 0 thinking tokens.")
        return [
            *notes,
            f"{self.generated_tokens:,} tokens generated. Brackets are 95% intervals; token columns are means.",
        ]


def _get_mean_spent(series: Series) -> float:
    """Thinking tokens, or steps for a method that counts them."""
    return fmean(get_numeric_detail(r, "steps", r.thinking_tokens) or 0 for r in series.compared_records)
