"""A table of results, as aligned text, HTML or CSV."""

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from hf_tts.views.rendering import render_fragment
from hf_tts.views.terminal import format_single_line

MAX_TEXT_WIDTH = 100
_MAX_KEY_WIDTH = 46  # of all key columns together
_COLUMN_GAP = 2
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")


class Column(NamedTuple):
    """A displayed column. Key columns identify a row: they are left-aligned, and they wrap."""

    heading: str
    cells: list[str]
    is_key: bool

    @property
    def width(self) -> int:
        return max(cell_len(format_single_line(text)) for text in (self.heading, *self.cells))


class Table(list[dict[str, Any]]):
    """Rows with the same keys. `pandas.DataFrame(table)` takes it as it is.

    Args:
        formats: A format string for each displayed column, by its heading. CSV has every key of the rows.
        key_count: How many of the first columns identify a row.
        short_labels: Replacements for the cells of the first column.
        caption: A line above the table.
    """

    def __init__(
        self,
        rows: list[dict[str, Any]],
        formats: dict[str, str],
        *,
        key_count: int = 1,
        short_labels: Mapping[str, str] | None = None,
        caption: str = "",
    ) -> None:
        super().__init__(rows)
        self._formats, self._key_count, self._short_labels = formats, key_count, short_labels or {}
        self.caption = caption

    def __repr__(self) -> str:
        """Columns that exceed `MAX_TEXT_WIDTH` continue in another block, which repeats the key columns."""
        if not self:
            return "(no rows)"
        columns = self.get_columns()
        keys = _limit_widths([column for column in columns if column.is_key], _MAX_KEY_WIDTH)
        available_width = MAX_TEXT_WIDTH - sum(width + _COLUMN_GAP for _, width in keys)
        blocks: list[list[tuple[Column, int]]] = [[]]
        for column in (column for column in columns if not column.is_key):
            width = min(column.width, available_width)
            if sum(used + _COLUMN_GAP for _, used in blocks[-1]) + width > available_width:
                blocks.append([])
            blocks[-1].append((column, width))
        text = "\n\n".join(_format_block([*keys, *block]) for block in blocks)
        return f"{format_single_line(self.caption)}\n{text}" if self.caption else text

    def _repr_html_(self) -> str:
        return render_fragment("render_table", self)

    def to_csv(self, path: str | Path) -> None:
        """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
        with open(path, "w", newline="", encoding="utf-8") as file:
            for row in [list(self[0]), *(row.values() for row in self)] if self else []:
                csv.writer(file).writerow(f"'{v}" if isinstance(v, str) and _FORMULA.match(v) else v for v in row)

    def get_columns(self) -> list[Column]:
        """The displayed columns, without those that no row has a value for."""
        columns = []
        for index, (heading, template) in enumerate(self._formats.items()):
            cells = [_format_cell(template, row) for row in self]
            if index == 0:
                cells = [self._short_labels.get(cell, cell) for cell in cells]
            if any(cells) or not self:
                columns.append(Column(heading, cells, is_key=index < self._key_count))
        return columns


def _format_cell(template: str, row: dict[str, Any]) -> str:
    return "" if any(row[name] is None for name in re.findall(r"\{(\w+)", template)) else template.format_map(row)


def _limit_widths(columns: list[Column], total_width: int) -> list[tuple[Column, int]]:
    """Each column with its width. The widest are narrowed until all fit in `total_width`."""
    widths = [column.width for column in columns]
    limit = next(limit for limit in range(total_width, 0, -1) if sum(min(w, limit) for w in widths) <= total_width)
    return [(column, min(width, limit)) for column, width in zip(columns, widths)]


def _break_long_words(text: str, width: int) -> str:
    """A word wider than `width` continues on a new line after its last opening parenthesis."""
    words = format_single_line(text).split(" ")
    return " ".join("(\n".join(word.rsplit("(", 1)) if cell_len(word) > width else word for word in words)


def _format_block(columns: list[tuple[Column, int]]) -> str:
    table = rich.table.Table(box=None, pad_edge=False, padding=(0, _COLUMN_GAP // 2))
    for column, width in columns:
        heading = Text(format_single_line(column.heading))
        table.add_column(heading, justify="left" if column.is_key else "right", max_width=width, overflow="fold")
    for cells in zip(*(column.cells for column, _ in columns)):
        table.add_row(*(Text(_break_long_words(cell, width)) for cell, (_, width) in zip(cells, columns)))
    Console(file=(output := io.StringIO()), width=MAX_TEXT_WIDTH, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
