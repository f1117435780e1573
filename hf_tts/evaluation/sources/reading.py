"""Selects the reader for a source."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from hf_tts.checks import import_optional
from hf_tts.evaluation.sources.json_files import read_json, unpack_mapping
from hf_tts.evaluation.sources.rows import BadRowHandler, HeaderPredicate, Row, select_split
from hf_tts.evaluation.sources.tables import read_table

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")


def read_rows(
    source: Any,
    is_header: HeaderPredicate = any,
    *,
    config: str | None = None,
    split: str | None = None,
    on_bad_row: BadRowHandler | None = None,
) -> Iterable[Row]:
    """The rows of a file, a directory, a Hub id, a `Dataset`, a `DataFrame`, a mapping or a list.

    Args:
        is_header: Whether a list of names is the header, and not a title line or the keys of a wrapper object.
        on_bad_row: Receives the location and the reason for each line that cannot be parsed. Without it, the first
            such line raises ValueError.
    """
    if isinstance(source, Mapping):
        return unpack_mapping(source, is_header, split)
    if hasattr(source, "itertuples"):  # a pandas DataFrame, which iterates over its column names
        return source.astype(object).where(source.notna(), None).to_dict("records")
    if not isinstance(source, str | Path):
        return source
    path = Path(source).expanduser()
    if path.is_file():
        return _read_file(path, is_header, split, on_bad_row)
    if path.is_dir() and any((path / name).exists() for name in ("state.json", "dataset_dict.json")):
        return read_rows(import_optional("datasets", "eval").load_from_disk(str(path)), is_header, split=split)
    if path.suffix.lower() in _SUFFIXES or not (path.is_dir() or re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source))):
        raise FileNotFoundError(f"there is no file {str(source)!r}")
    datasets = import_optional("datasets", "eval")
    try:
        loaded = datasets.load_dataset(str(source), config, split=split)
    except Exception as error:  # the Hub's client and datasets each have their own exception types
        first_line = str(error).strip().partition("\n")[0]
        raise OSError(f"cannot load the dataset {str(source)!r}: {first_line}") from error
    return loaded if split else select_split(loaded, None)


def _read_file(
    path: Path, is_header: HeaderPredicate, split: str | None, on_bad_row: BadRowHandler | None
) -> Iterable[Row]:
    def raise_error(location: str, reason: str) -> None:
        raise ValueError(f"{path}, {location}: {reason}") from None

    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise ValueError(f"{path} must end in one of {', '.join(_SUFFIXES)}")
    if suffix == ".parquet":
        return import_optional("pyarrow.parquet", "eval").read_table(path).to_pylist()
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 (see byte {error.start}). Save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, as UTF-16 does. Save it as UTF-8")
    if suffix in (".csv", ".tsv"):
        return read_table(path, text, is_header, on_bad_row or raise_error)
    return read_json(path, text, is_header, split, on_bad_row or raise_error)
