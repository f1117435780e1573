"""Rows, and the lookup of their columns by name."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Row = dict[str, Any]
HeaderPredicate = Callable[[list[str]], bool]
BadRowHandler = Callable[[str, str], None]  # takes a location, such as "line 7", and a reason


class FileRow(Row):
    """A row that knows its line in the file, and for a table its delimiter."""

    line_number: int | None = None
    delimiter: str | None = None


def find_column(columns: Iterable[str], names: Iterable[str]) -> str | None:
    """The column that has the first of `names` to be found, in any letter case and spacing."""
    columns = list(columns)
    for name in names:
        matches = find_columns(columns, [name])
        if name in matches or len(matches) == 1:
            return name if name in matches else matches[0]
        if matches:
            raise ValueError(f"the columns {matches} could each be {name!r}. Name one of them exactly")
    return None


def find_columns(columns: Iterable[str], names: Iterable[str]) -> list[str]:
    """Every column that has one of `names`, in the order of `names`."""
    keys = {column: normalize_column_name(column) for column in columns}
    return [column for name in map(normalize_column_name, names) for column, key in keys.items() if key == name]


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", str(name)).lower()


def select_split(splits: Mapping[str, Any], split: str | None) -> Any:
    """The split named `split`, which defaults to the only one or to "test"."""
    name = split or (next(iter(splits)) if len(splits) == 1 else "test")
    if name not in splits:
        raise ValueError(f"`split` must be one of {', '.join(map(str, splits))}, but is {split!r}")
    return splits[name]
