"""`load_task`: finds a task's source, and converts its rows to problems."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from hf_tts.evaluation.sources import FileRow, find_column, read_rows
from hf_tts.evaluation.tasks.cells import BadRowError, is_empty_cell
from hf_tts.evaluation.tasks.conversion import RowConverter
from hf_tts.evaluation.tasks.layout import Layout, detect_layout, make_header_predicate
from hf_tts.evaluation.tasks.problems import Problem, SkippedRow, Task

logger = logging.getLogger(__name__)

_MAX_LOGGED_ROWS = 20


class Benchmark(NamedTuple):
    hub_id: str
    split: str
    config: str | None = None


BENCHMARKS = {
    "math500": Benchmark("HuggingFaceH4/MATH-500", "test"),
    "aime24": Benchmark("HuggingFaceH4/aime_2024", "train"),
    "aime25": Benchmark("math-ai/aime25", "test"),
    "amc23": Benchmark("knoveleng/AMC-23", "train"),
    "minerva": Benchmark("knoveleng/Minerva-Math", "train"),
    "olympiadbench": Benchmark("Hothan/OlympiadBench", "train", "OE_TO_maths_en_COMP"),
    "gsm8k": Benchmark("openai/gsm8k", "test", "main"),
    "gpqa_diamond": Benchmark("Idavidrein/gpqa", "train", "gpqa_diamond"),
}
_ALIASES = {"aime2024": "aime24", "aime2025": "aime25", "minervamath": "minerva", "gpqa": "gpqa_diamond"}


def load_task(
    name_or_path: Any,
    *,
    question_column: str | None = None,
    answer_column: str | None = None,
    config: str | None = None,
    split: str | None = None,
    seed: int = 0,
    skip_bad_rows: bool = False,
) -> Task:
    """Load a benchmark by name, a Hub id, a `Dataset`, a list of rows, or a JSONL, JSON, CSV, TSV or Parquet file.

    Args:
        question_column, answer_column: By default, those with a usual name in any letter case.
        config, split: Of a Hub dataset. `split` also selects from a JSON object of splits.
        seed: Shuffles the options of rows that have `Incorrect Answer 1` and so on, as GPQA's do.
        skip_bad_rows: Skip each row that cannot be asked whole, log it and list it in `Task.skipped_rows`. By default
            the first such row raises ValueError.
    """
    if isinstance(name_or_path, Task):
        return name_or_path
    name, source = _get_task_name(name_or_path), name_or_path
    is_remote = isinstance(source, str) and not Path(source).expanduser().is_file()
    if is_remote and (benchmark := BENCHMARKS.get(name)):
        source, split, config = benchmark.hub_id, split or benchmark.split, config or benchmark.config

    skipped_rows: list[SkippedRow] = []
    on_bad_row = (lambda *row: skipped_rows.append(SkippedRow(*row))) if skip_bad_rows else None
    source_rows = read_rows(
        source, make_header_predicate(question_column), config=config, split=split, on_bad_row=on_bad_row
    )
    rows_by_number = {
        number: row
        for number, row in enumerate(source_rows, start=1)
        if not isinstance(row, dict) or not all(map(is_empty_cell, row.values()))
    }
    rows = list(rows_by_number.values())
    if not rows:
        raise _make_empty_task_error(name, skipped_rows)
    if all(isinstance(row, Problem) for row in rows):
        return Task(name, rows)  # type: ignore[arg-type]
    if not all(isinstance(row, dict) for row in rows):
        raise ValueError("`task` must hold a row with a question and an answer for each problem")

    try:
        layout = detect_layout(repr(name), rows, question_column, answer_column)
    except RecursionError:
        raise ValueError(f"{name!r} has a value that is nested too deeply") from None
    # A published dataset is asked as it is, since its user cannot correct it.
    converter = RowConverter(
        layout, rows, seed=seed, check_escapes=not is_remote and not hasattr(source_rows, "features")
    )
    problems = []
    for number, row in rows_by_number.items():
        try:
            problems.append(converter.convert(row))
        except BadRowError as error:
            line_number = row.line_number if isinstance(row, FileRow) else None
            if not on_bad_row:
                location = f"row {number}" + (f" (line {line_number})" if line_number else "")
                raise ValueError(f"{location} of {name!r} {error}. `skip_bad_rows` skips such rows") from None
            on_bad_row(f"line {line_number}" if line_number else f"row {number}", f"it {error}")
    if not problems:
        raise _make_empty_task_error(name, skipped_rows)
    skipped_rows.sort(key=lambda skipped: int(skipped.location.split()[-1]))
    _log_skipped_rows(name, skipped_rows, len(problems))
    return Task(name, problems, _is_gated(name, is_remote, layout, rows[0]), skipped_rows)


def _get_task_name(source: Any) -> str:
    """A file's stem, a benchmark's standard name, or a Hub id."""
    if not isinstance(source, str | Path):
        return "task"
    path = Path(source).expanduser()
    if isinstance(source, str) and not path.is_file():
        if known_name := find_column([*BENCHMARKS, *_ALIASES], [source]):
            return _ALIASES.get(known_name, known_name)
        if not set(source) & set("/.\\") and not path.exists():
            raise ValueError(f"unknown task {source!r}. Give a file, a Hub id, or one of {', '.join(BENCHMARKS)}")
    return path.stem if path.exists() else str(source)


def _is_gated(name: str, is_remote: bool, layout: Layout, row: dict[str, Any]) -> bool:
    """GPQA from the Hub, or a copy that has its canary string, or both its name and its columns."""
    is_gpqa = "gpqa" in name.lower() and (is_remote or bool(layout.incorrect_answers))
    return is_gpqa or bool(find_column(row, ["canary_string"]))


def _make_empty_task_error(name: str, skipped_rows: list[SkippedRow]) -> ValueError:
    cause = ": every row was skipped. At {}, {}".format(*skipped_rows[0]) if skipped_rows else ""
    return ValueError(f"the task {name!r} has no problems{cause}")


def _log_skipped_rows(name: str, skipped_rows: list[SkippedRow], problem_count: int) -> None:
    if skipped_rows:
        lines = [f"  {location}: {reason}" for location, reason in skipped_rows[:_MAX_LOGGED_ROWS]]
        lines += ["  ... (see Task.skipped_rows)"] * (len(skipped_rows) > _MAX_LOGGED_ROWS)
        row_count = len(skipped_rows) + problem_count
        logger.warning("Skipped %d of the %d rows of %r:\n%s", len(skipped_rows), row_count, name, "\n".join(lines))
