"""Converts a row to a problem: the whole of what it asks, and its accepted answers."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from hf_tts.evaluation.sources.rows import Row, normalize_column_name
from hf_tts.evaluation.tasks.cells import (
    BadRowError,
    Message,
    add_system_message,
    check_cell,
    get_cell_text,
    get_content_text,
    is_empty_cell,
    make_json_safe,
    parse_chat,
)
from hf_tts.evaluation.tasks.gold_answers import extract_gold_answer, get_accepted_answers
from hf_tts.evaluation.tasks.layout import CHAT_COLUMNS, Layout
from hf_tts.evaluation.tasks.multiple_choice import (
    AnswerKey,
    check_options,
    format_question,
    parse_options,
    shuffle_options,
)
from hf_tts.evaluation.tasks.problems import Problem

_MAX_METADATA_LENGTH = 100


class RowConverter:
    """Converts the rows of one task. `check_escapes` rejects LaTeX whose backslash became a control character."""

    def __init__(self, layout: Layout, rows: Sequence[Row], *, seed: int, check_escapes: bool) -> None:
        self._layout, self._seed, self._check_escapes = layout, seed, check_escapes
        self._prompt_columns = layout.prompt_columns
        first_option = layout.option_columns[0] if layout.option_columns else "0"
        first_index = int(first_option[-1]) if first_option[-1] in "01" else None
        self._answer_key = AnswerKey(self._iterate_options(rows), layout.answer or layout.question, first_index)

    def convert(self, row: Row) -> Problem:
        """Raises BadRowError if the row cannot be asked whole."""
        layout = self._layout
        columns = make_json_safe(row)
        for column in (*self._prompt_columns, *filter(None, [layout.answer])):
            check_cell(row.get(column), column, check_escapes=self._check_escapes)
        messages, stem, reply = self._split_chat(row)
        question = self._add_context(stem, row)
        gold = row.get(layout.answer) if layout.answer else reply
        if is_empty_cell(gold):
            raise BadRowError(f"has nothing under {layout.answer!r}" if layout.answer else "has no assistant turn")
        if options := self._get_options(row):
            answers = [self._answer_key.get_letter(options, _get_option_gold(gold))]
        elif any(incorrect := [get_cell_text(row.get(column)) for column in layout.incorrect_answers]):
            options, letter = shuffle_options(question, get_cell_text(gold), incorrect, self._seed)
            answers = [letter]
        else:
            answers = self._get_answers(gold, row)
        # GPQA has further columns with versions of its question and its answers.
        columns = {
            name: value
            for name, value in columns.items()
            if name not in (layout.question, layout.answer)
            and not (layout.incorrect_answers and re.search("question|answer|explan", name, re.IGNORECASE))
        }
        metadata = {
            name: value
            for name, value in columns.items()
            if name not in self._prompt_columns and isinstance(value, str | int | float)
            if len(str(value)) <= _MAX_METADATA_LENGTH and get_cell_text(value) != stem
        }
        question = format_question(question, options) if options else question
        return Problem(question, answers[0], metadata, messages=messages, accepted_answers=answers, columns=columns)

    def get_question(self, row: Row) -> str:
        """The question with its context and its options, for a row that needs no gold answer."""
        question = self._add_context(self._split_chat(row)[1], row)
        return format_question(question, options) if (options := self._get_options(row)) else question

    def get_messages(self, row: Row) -> list[Message]:
        """The turns before the question, the system message included."""
        return self._split_chat(row)[0]

    def is_multiple_choice(self, row: Row) -> bool:
        return bool(self._get_options(row) or any(get_cell_text(row.get(c)) for c in self._layout.incorrect_answers))

    def _split_chat(self, row: Row) -> tuple[list[Message], str, str | None]:
        """The turns before the question, the question, and the assistant's reply to it."""
        if images := [column for column in self._layout.images if not is_empty_cell(row.get(column))]:
            raise BadRowError(f"has an image under {images[0]!r}, and only text can be asked")
        column, reply = self._layout.question, None
        value = row.get(column)
        if (messages := parse_chat(value, column)) is None:
            if isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value):
                raise BadRowError(f"has a list of {len(value)} texts under {column!r}, and a problem has one question")
            messages = [{"role": "user", "content": get_content_text(value, column)}]
        if messages[-1]["role"] == "assistant" and (
            normalize_column_name(column) in CHAT_COLUMNS or not messages[-1]["content"]
        ):
            reply = messages.pop()["content"]
        if not messages or messages[-1]["role"] != "user":
            raise BadRowError(f"has a chat under {column!r} that does not end with the user's question")
        question = messages.pop()["content"]
        system = get_content_text(row.get(self._layout.system), self._layout.system) if self._layout.system else ""
        return add_system_message(messages, system), question, reply

    def _add_context(self, question: str, row: Row) -> str:
        """Context that the question already quotes is not repeated, and neither is a copy of the question."""
        layout = self._layout
        before = [_format_context(row.get(column)) for column in layout.before_question]
        after = [_format_context(row.get(column)) for column in layout.after_question]
        if not question and not (normalize_column_name(layout.question) == "instruction" and any(after)):
            raise BadRowError(f"has nothing under {layout.question!r}")
        before = [text for text in before if text not in question]
        after = [text for text in after if not question or question not in text]
        return "\n\n".join(filter(None, [*before, question, *after]))

    def _get_options(self, row: Row) -> list[str]:
        """Empty if the row is not multiple choice."""
        layout, question = self._layout, row.get(self._layout.question)
        if layout.option_list and not is_empty_cell(row.get(layout.option_list)):
            return parse_options(row[layout.option_list], layout.option_list)
        if isinstance(question, dict) and "choices" in question:  # as in ARC's original files
            return parse_options(question["choices"], layout.question)
        options = [get_cell_text(row.get(column)) for column in layout.option_columns]
        return check_options(options) if any(options) else []

    def _iterate_options(self, rows: Sequence[Row]) -> Iterator[tuple[list[str], str]]:
        for row in rows:
            with suppress(BadRowError, RecursionError):  # `convert` reports the row
                if options := self._get_options(row):
                    gold = row.get(self._layout.answer) if self._layout.answer else self._split_chat(row)[2]
                    yield options, _get_option_gold(gold)

    def _get_answers(self, gold: Any, row: Row) -> list[str]:
        column = self._layout.answer or self._layout.question
        answers = get_accepted_answers(gold, column, getattr(row, "delimiter", None))
        if not answers:
            raise BadRowError(f"has nothing under {column!r}")
        if row.get("is_multiple_answer") is True:  # OlympiadBench lists the parts of one answer
            answers = [", ".join(answers)]
        return answers + [
            answer for name in self._layout.aliases for answer in get_accepted_answers(row.get(name), name)
        ]


def _get_option_gold(gold: Any) -> str:
    if isinstance(gold, list | tuple) and len(gold) > 1:
        raise BadRowError(f"has {len(gold)} correct options, and multiple choice needs exactly one")
    return extract_gold_answer(gold)


def _format_context(value: Any) -> str:
    """Passages are joined by blank lines, and structured data is written as JSON."""
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return "\n\n".join(map(get_cell_text, value))
    if isinstance(value, dict | list | tuple):
        return json.dumps(make_json_safe(value), ensure_ascii=False) if value else ""
    return get_cell_text(value)
