"""Rows from JSON: objects one after another, a list of them, or one object that holds them."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hf_tts.evaluation.sources.rows import BadRowHandler, FileRow, HeaderPredicate, Row, select_split

_VALUE_START = re.compile(r"[^\s,\ufeff]")
_OBJECT_LINE = re.compile(r"^\{.*\}[ \t]*$", re.MULTILINE)
_MULTILINE_DOCUMENT = re.compile(r"\s*(?:\[|\{(?:.*[\[{])?[ \t]*\n)")
_SPLIT_NAMES = {"train", "test", "validation", "dev"}


class WrittenFloat(float):
    """A float that prints as it was written, so that the gold answer `1.50` is not `1.5`."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def read_json(
    path: Path, text: str, is_header: HeaderPredicate, split: str | None, on_bad_row: BadRowHandler
) -> Iterable[Row]:
    try:
        values = list(_decode_values(text, first_line_number=1))
    except (ValueError, RecursionError) as error:
        # An error affects one line of JSON Lines, but the whole of a document whose values span lines.
        if _MULTILINE_DOCUMENT.match(text) or not _OBJECT_LINE.search(text):
            location = f", line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise ValueError(f"{path}{location}: {_describe_error(error)}") from None
        values = list(_decode_lines(text, on_bad_row))
    if len(values) == 1 and isinstance(values[0][1], dict):
        return unpack_mapping(values[0][1], is_header, split)
    rows: list[Row] = []
    for line_number, value in values:
        if isinstance(value, FileRow):
            value.line_number = line_number
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, dict):
                rows.append(item)
            else:
                kind = "a nested list" if isinstance(item, list) else f"{item!r:.40}"
                on_bad_row(f"line {line_number}", f"each row must be a JSON object, but one is {kind}")
    return rows


def unpack_mapping(mapping: Mapping[str, Any], is_header: HeaderPredicate, split: str | None) -> Iterable[Row]:
    """The rows of a mapping that is one row, a set of columns, a set of splits, or a wrapper around its rows."""

    def has_question(names: Iterable[str]) -> bool:
        return is_header([*map(str, names), "", ""])

    tables = {name: value for name, value in mapping.items() if _is_table(value)}
    if has_question(mapping.keys() - tables.keys()):
        columns = {name: value for name, value in mapping.items() if _is_column(value)}
        # A row's options and accepted answers are lists too, so the question decides.
        is_row = len(columns) < 2 or has_question(mapping.keys() - columns.keys())
        return [dict(mapping)] if is_row else _transpose_columns(columns)
    if isinstance(mapping.get("columns"), list) and _is_list_of_lists(mapping.get("data")):  # pandas' orient="split"
        return [dict(zip(map(str, mapping["columns"]), cells)) for cells in mapping["data"]]
    if len(tables) == 1 and not tables.keys() & _SPLIT_NAMES:  # as in {"version": 1, "data": [...]}
        return next(iter(tables.values()))
    if tables:
        return select_split(tables, split)
    if mapping and all(isinstance(value, dict) for value in mapping.values()):
        if mapping.keys() & _SPLIT_NAMES:
            return unpack_mapping(select_split(mapping, split), is_header, None)
        if all(map(has_question, mapping.values())):  # rows by their id
            return list(mapping.values())
    return [dict(mapping)]


def _is_list_of_lists(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, list) for item in value)


def _is_table(value: Any) -> bool:
    """A `Dataset`, or a sequence of rows."""
    if hasattr(value, "features"):
        return True
    is_sequence = isinstance(value, Sequence) and len(value) > 0
    return is_sequence and not isinstance(value[0], str | int | float | list | None) and not _is_message(value[0])


def _is_column(value: Any) -> bool:
    """A list with a cell for each row, or pandas' mapping from the index to the cell. A chat is one cell."""
    if isinstance(value, dict):
        return bool(value) and not _is_message(value)
    return isinstance(value, list) and not (value and _is_message(value[0]))


def _is_message(value: Any) -> bool:
    """A chat turn, a part of its content, or a structured question."""
    keys = value.keys() if isinstance(value, dict) else set()
    return bool(keys & {"role", "from", "stem"}) or ("type" in keys and len(keys) <= 2)


def _transpose_columns(columns: dict[str, Any]) -> list[Row]:
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns must have one length, but their lengths are {lengths}")
    cells = {name: column if isinstance(column, dict) else dict(enumerate(column)) for name, column in columns.items()}
    return [{name: cells[name].get(index) for name in cells} for index in next(iter(cells.values()))]


def _make_object(pairs: list[tuple[str, Any]]) -> FileRow:
    if len(row := FileRow(pairs)) < len(pairs):
        raise ValueError(f"an object has the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice")
    return row


_DECODER = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_make_object)


def _decode_values(text: str, first_line_number: int) -> Iterator[tuple[int, Any]]:
    """Each top-level value, after the number of the line on which it starts."""
    line_number, previous_start, end = first_line_number, 0, 0
    while match := _VALUE_START.search(text, end):
        line_number += text.count("\n", previous_start, match.start())
        previous_start = match.start()
        value, end = _DECODER.raw_decode(text, match.start())
        yield line_number, value


def _decode_lines(text: str, on_bad_row: BadRowHandler) -> Iterator[tuple[int, Any]]:
    for line_number, line in enumerate(text.split("\n"), start=1):
        try:
            yield from list(_decode_values(line, line_number))
        except (ValueError, RecursionError) as error:
            on_bad_row(f"line {line_number}", _describe_error(error))


def _describe_error(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "the JSON is nested too deeply"
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    hint = r". Write each backslash twice, as in \\sqrt" if "escape" in error.msg else ""
    return f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}{hint}"
