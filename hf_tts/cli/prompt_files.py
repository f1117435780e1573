"""Reads the prompts of `hf-tts run` from a file or from standard input."""

import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from hf_tts.evaluation.sources import Row, read_rows
from hf_tts.evaluation.tasks.cells import BadRowError, Message, make_json_safe
from hf_tts.evaluation.tasks.conversion import RowConverter
from hf_tts.evaluation.tasks.layout import detect_layout, make_header_predicate

STDIN = "-"


class PromptRow(NamedTuple):
    """A question with the turns before it and the row's other columns, or the `error` that prevented reading it."""

    question: str | None
    messages: list[Message]
    columns: dict[str, Any]
    error: str | None = None


def read_text(path: str) -> str:
    name = "standard input" if path == STDIN else path
    try:
        text = (sys.stdin.buffer.read() if path == STDIN else Path(path).expanduser().read_bytes()).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 (see byte {error.start}). Save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{name} holds NUL bytes, as UTF-16 does. Save it as UTF-8")
    return re.sub(r"\r\n?", "\n", text)


def read_prompt_rows(path: str, question_column: str | None) -> list[PromptRow]:
    """Plain text has one question on each line that is not blank. Other files have rows, as a task does."""
    if path == STDIN or Path(path).suffix.lower() in ("", ".txt"):
        lines = [line.strip() for line in read_text(path).split("\n") if line.strip()]
        if question_column or (lines and re.fullmatch(r'\{\s*".*\}', lines[0])):
            raise ValueError(f"`prompts` {path} is read as plain text. For rows, name a .jsonl or .csv file")
        prompt_rows = [PromptRow(line, [], {}) for line in lines]
    else:
        prompt_rows = _read_table(path, question_column)
    if not prompt_rows:
        raise ValueError(f"`prompts` {path} has no prompts")
    return prompt_rows


def _read_table(path: str, question_column: str | None) -> list[PromptRow]:
    """A line that cannot be parsed keeps its position, so that the output lines up with the file."""
    by_line: list[tuple[int, PromptRow]] = []

    def add_bad_line(location: str, reason: str) -> None:
        line_number = re.search(r"\d+", location)
        by_line.append((int(line_number[0]) if line_number else 0, PromptRow(None, [], {}, f"{location}: {reason}")))

    is_task_header = make_header_predicate(question_column)  # a task has at least two columns, and prompts need one
    rows = list(read_rows(Path(path), lambda cells: is_task_header([*cells, ""]), on_bad_row=add_bad_line))
    if rows:
        layout = detect_layout(path, rows, question_column, None, require_answer=False)
        converter = RowConverter(layout, rows, seed=0, check_escapes=False)
        by_line += [(getattr(r, "line_number", 0) or 0, _convert_row(r, converter, layout.question)) for r in rows]
    return [prompt_row for _, prompt_row in sorted(by_line, key=lambda item: item[0])]


def _convert_row(row: Row, converter: RowConverter, question_column: str) -> PromptRow:
    columns = make_json_safe({name: value for name, value in row.items() if name != question_column})
    try:
        return PromptRow(converter.get_question(row), converter.get_messages(row), columns)
    except BadRowError as error:
        return PromptRow(None, [], columns, f"the row {error}")
