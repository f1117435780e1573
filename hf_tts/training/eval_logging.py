"""Shows a reasoning evaluation where a Trainer's users look: the console, experiment trackers and Jupyter."""

import importlib
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from hf_tts.evaluation import Report
from hf_tts.views.terminal import escape_control_characters

_RECORD_FIELDS = [
    "task",
    "method",
    "question",
    "thinking",
    "answer",
    "gold",
    "correct",
    "thinking_tokens",
    "stop_reason",
]
_MAX_PRINTED_CHARACTERS = 600


def log_completion_table(trainer: Any, report: Report, name: str, num_completions_to_print: int | None) -> None:
    """Log every completion where TRL's `log_completions` does: the console, a Parquet file, W&B and Trackio."""
    step, frame = trainer.state.global_step, report.to_pandas()[_RECORD_FIELDS]
    frame.insert(0, "step", step)
    directory = Path(trainer.args.output_dir, "completions")
    directory.mkdir(parents=True, exist_ok=True)
    frame.to_parquet(directory / f"{name}_{step:05d}.parquet")
    for tracker_name in {"wandb", "trackio"}.intersection(trainer.args.report_to or ()):
        tracker = importlib.import_module(tracker_name)
        if tracker_name != "wandb" or tracker.run is not None:
            tracker.log({name: tracker.Table(dataframe=frame)})

    records = report.records
    row_count = len(records) if num_completions_to_print is None else min(num_completions_to_print, len(records))
    table = Table("Question", "Thinking", "Answer", "Gold", "Correct", title=f"Step {step}", show_lines=True)
    for index in range(row_count):  # evenly spaced, so that each step prints the same problems
        record = records[index * len(records) // row_count]
        table.add_row(
            *map(_format_cell, (record.question, record.thinking, record.answer, record.gold, record.correct))
        )
    if row_count:
        Console().print(table)


def write_notebook_row(trainer: Any, metrics: dict[str, float]) -> None:
    """Add `metrics` to Jupyter's training table, which by itself shows only the trainer's own evaluations."""
    state = trainer.state
    for callback in trainer.callback_handler.callbacks:
        if (tracker := getattr(callback, "training_tracker", None)) is None:
            continue
        position = round(state.epoch, 2) if callback.first_column == "Epoch" else state.global_step
        row = dict.fromkeys(tracker.inner_table[0], "No log") | {callback.first_column: position}
        if len(tracker.inner_table) > 1 and tracker.inner_table[-1][0] == position:
            row |= dict(zip(tracker.inner_table[0], tracker.inner_table[-1]))
        for name, value in metrics.items():
            row[" ".join(word.capitalize() for word in name.split("_")[1:])] = value
        tracker.write_line(row)


def _format_cell(value: Any) -> Text:
    """Literal text, with the middle of a long value omitted."""
    text, half = "" if value is None else str(value), _MAX_PRINTED_CHARACTERS // 2
    return Text(
        escape_control_characters(text if len(text) <= _MAX_PRINTED_CHARACTERS else f"{text[:half]} […] {text[-half:]}")
    )
