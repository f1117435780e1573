"""Rows from CSV, TSV and Markdown tables, as spreadsheets save them and as people type them."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hf_tts.evaluation.sources.rows import BadRowHandler, FileRow, HeaderPredicate, Row, normalize_column_name

_MAX_TITLE_LINES = 20
_MAX_NAME_LENGTH = 100  # characters of a cell that are compared with a column name
_DELIMITERS = ",;\t|"
_MARKDOWN_RULE = re.compile(r"\s*:?-+:?\s*")
_EXCEL_TEXT = re.compile(r'="([^"]*)"')  # how Excel is made to keep leading zeros
# A comma and a space inside a sentence, followed by a delimiter with no space: `If x=2, what is x+1?,3`
_PROSE_COMMA = re.compile(r" [^,]{0,200}[^?.!,], (?:[^,]*\?|[a-z]+ [^,]+),\S")


class Record(NamedTuple):
    """The cells of one row, or the `error` that prevented reading them. `line` is the row's first line."""

    line_number: int
    line: str
    cells: list[str]
    error: str | None = None


def read_table(path: Path, text: str, is_header: HeaderPredicate, on_bad_row: BadRowHandler) -> list[Row]:
    previous_limit = csv.field_size_limit(max(len(text), 1 << 17))
    try:
        header_index, delimiter, header_line = _find_header(text, is_header)
        # Each of several concatenated files starts with a BOM and a header, and may lack a final newline.
        text = text.replace("\n\ufeff", "\n").replace(f"\ufeff{header_line}", f"\n{header_line}")
        records = list(_read_records(text.split("\n"), header_index, delimiter))
    finally:
        csv.field_size_limit(previous_limit)
    return _build_rows(path, records, delimiter, on_bad_row) if records else []


def _find_header(text: str, is_header: HeaderPredicate) -> tuple[int, str, str]:
    """The header's line index, delimiter and text. Without a recognized header, the first line is taken."""
    lines = text.split("\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES]
    for index, line in enumerate(lines):
        for delimiter in _DELIMITERS:
            if is_header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))):
                return index, delimiter, line
    index = next((index for index, line in enumerate(lines) if line.strip()), 0)
    return index, max(_DELIMITERS, key=lines[index].count), lines[index]


def _read_records(lines: list[str], index: int, delimiter: str) -> Iterator[Record]:
    """Each record that is not blank, from `lines[index]` on."""
    is_markdown = delimiter == "|" and (
        lines[index].lstrip().startswith("|")
        or any(_is_markdown_rule(line.split("|")) for line in lines[index : index + 2])
    )
    column_count = len(lines[index].split(delimiter))
    while index < len(lines):
        line, line_count, error = lines[index], 1, None
        if is_markdown:
            cells = re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|"))
            cells = [] if _is_markdown_rule(cells) else [cell.strip().replace(r"\|", "|") for cell in cells]
        else:
            cells, line_count, error = _parse_record(lines, index, delimiter, column_count)
        if (error or any(cell.strip() for cell in cells)) and line.strip() != "```":  # the end of a pasted code block
            yield Record(index + 1, line, cells, error)
        index += line_count


def _is_markdown_rule(cells: list[str]) -> bool:
    return all(map(_MARKDOWN_RULE.fullmatch, cells)) and "---" in "".join(cells)


def _parse_record(lines: list[str], index: int, delimiter: str, column_count: int) -> tuple[list[str], int, str | None]:
    """The cells of the record that starts at `lines[index]`, its number of lines, and an error if it has one."""
    literal_cells = lines[index].split(delimiter)
    is_complete_line = len(literal_cells) == column_count
    remaining_lines = (f"{lines[line_index]}\n" for line_index in range(index, len(lines)))
    reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        # The quotes belong to the text, as in `"Hi" has how many letters?`. TSV is often written with no quoting.
        if is_complete_line and (delimiter == "\t" or not any(cell.count('"') % 2 for cell in literal_cells)):
            return literal_cells, 1, None
        return [], 1, 'a quote is not closed at the end of its cell. Quote the cell, and write each " in it as ""'
    spanning_index = next((cell_index for cell_index, cell in enumerate(cells) if "\n" in cell), None)
    if delimiter == "\t" and is_complete_line and spanning_index is not None and "\t" in cells[spanning_index]:
        last_line_number = index + reader.line_num
        return [], 1, f'a quote joins this row with those up to line {last_line_number}. Remove it, or write it as ""'
    return cells, reader.line_num, None


def _build_rows(path: Path, records: list[Record], delimiter: str, on_bad_row: BadRowHandler) -> list[Row]:
    header_record, *body = records
    if header_record.error:
        raise ValueError(f"{path}, line {header_record.line_number}: {header_record.error}")
    header = _get_column_names(header_record.cells)
    if len(set(names := [name for name in header if name])) < len(names):
        raise ValueError(f"{path} has two columns named {max(names, key=names.count)!r}")
    names_by_key = {normalize_column_name(name[:_MAX_NAME_LENGTH]): name for name in header}
    has_trailing_delimiter = len({len(record.cells) for record in body}) == 1 and len(body) > 1
    rows: list[Row] = []
    for record in body:
        keys = [normalize_column_name(cell[:_MAX_NAME_LENGTH]) for cell in record.cells]
        if len(keys) == len(header) and set(keys) == names_by_key.keys():  # the header again, possibly reordered
            header = [names_by_key[key] for key in keys] if len(names_by_key) == len(header) else header
            continue
        if error := record.error or _get_shift_error(record, header_record, delimiter, has_trailing_delimiter):
            on_bad_row(f"line {record.line_number}", error)
            continue
        cells = [match[1] if (match := _EXCEL_TEXT.fullmatch(cell.strip())) else cell for cell in record.cells]
        row = FileRow((name, cell) for name, cell in zip(header, cells + [""] * len(header)) if name)
        row.line_number, row.delimiter = record.line_number, delimiter
        rows.append(row)
    return rows


def _get_column_names(cells: list[str]) -> list[str]:
    return [" ".join(cell.split()) for cell in cells]


def _get_shift_error(record: Record, header: Record, delimiter: str, has_trailing_delimiter: bool) -> str | None:
    """The reason why an unquoted delimiter in the text may have moved the later cells to the wrong columns."""
    column_count, extra_cells = len(header.cells), record.cells[len(header.cells) :]
    # With two columns, or on every row, an empty extra cell is only a trailing delimiter.
    if any(cell.strip() for cell in extra_cells) or (extra_cells and column_count > 2 and not has_trailing_delimiter):
        return f"there are {len(record.cells)} cells under {column_count} columns. Quote text that holds {delimiter!r}"
    if delimiter == "," and ", " not in header.line and '"' not in record.line and _PROSE_COMMA.search(record.line):
        return "a comma seems to belong to a sentence, and not to separate two cells. Quote text that holds ','"
    return None
