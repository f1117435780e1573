"""Accessors for the rows of a curation."""

from typing import Any

from hf_tts.evaluation.sources import Row
from hf_tts.evaluation.tasks import get_cell_text

_TRUE, _FALSE = {"true", "1", "1.0", "yes"}, {"false", "0", "0.0", "no", ""}


def get_column(rows: list[Row], name: str) -> list[Any]:
    return [row[name] for row in rows]


def get_prompt_text(row: Row) -> str:
    """The question, after any earlier turns. Curation's models take one string for each row."""
    turns = [f"{message['role'].capitalize()}: {message['content']}" for message in row["history"]]
    return "\n\n".join([*turns, f"User: {row['question']}"]) if turns else row["question"]


def parse_boolean(row: Row, column: str) -> bool:
    if (value := get_cell_text(row.get(column)).lower()) not in _TRUE | _FALSE:
        raise ValueError(f"row {row['row']} has {value!r:.80} under {column!r}, which must be true or false")
    return value in _TRUE
