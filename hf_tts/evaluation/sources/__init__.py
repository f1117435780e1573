"""Rows from a local file, a Hub dataset or a `Dataset`, with their values as they were written."""

from hf_tts.evaluation.sources.reading import read_rows
from hf_tts.evaluation.sources.rows import FileRow, Row, find_column

__all__ = ["FileRow", "Row", "find_column", "read_rows"]
