"""The result of a curation, and its output directory."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hf_tts.checks import import_optional
from hf_tts.evaluation.jsonl import write_atomic
from hf_tts.evaluation.sources import Row
from hf_tts.views.tables import Table

CACHE_FILE, _DATA_FILE, _DROPPED_FILE = "replies.jsonl", "data.jsonl", "dropped.jsonl"
_LINE_PREFIXES = {CACHE_FILE: b'["', _DATA_FILE: b'{"row": ', _DROPPED_FILE: b'{"row": '}


@dataclass(repr=False)
class Curation:
    """The remaining `rows`, and for each `dropped` row its number in the source, its stage and the reason."""

    rows: list[Row]
    dropped: list[Row] = field(default_factory=list)
    stages: list[Row] = field(default_factory=list)

    @property
    def dataset(self) -> Any:
        """The selected rows, as a `Dataset` that `sft_trainer` takes."""
        return import_optional("datasets", "train").Dataset.from_list(self.rows)

    @property
    def funnel(self) -> Table:
        """The number of rows that each stage kept and dropped."""
        return Table(self.stages, {"stage": "{stage}", "kept": "{kept:,}", "dropped": "{dropped:,}", "note": "{note}"})

    def __repr__(self) -> str:
        return repr(self.funnel)

    def _repr_html_(self) -> str:
        return self.funnel._repr_html_()

    def drop_rows(self, stage: str, get_reason: Callable[[Row], str | None], note: str | None = None) -> None:
        """Drop each row for which `get_reason` returns a reason, and record the stage."""
        reasons = [get_reason(row) for row in self.rows]
        dropped = [
            {"row": row["row"], "stage": stage, "reason": reason, "question": row["question"]}
            for row, reason in zip(self.rows, reasons)
            if reason
        ]
        self.dropped += dropped
        self.rows = [row for row, reason in zip(self.rows, reasons) if not reason]
        self.stages.append({"stage": stage, "kept": len(self.rows), "dropped": len(dropped), "note": note})

    def get_rows_missing(self, column: str) -> list[Row]:
        return [row for row in self.rows if not row[column]]

    def save(self, output_directory: Path) -> None:
        for name, rows in ((_DATA_FILE, self.rows), (_DROPPED_FILE, self.dropped)):
            write_atomic(output_directory / name, "".join(json.dumps(row) + "\n" for row in rows))


def check_output_directory(output_directory: Path, sources: Sequence[Any]) -> None:
    """Raise ValueError if a curation in `output_directory` would overwrite an input, or a file of another program."""
    source_paths = [Path(source).expanduser() for source in sources if isinstance(source, str | Path)]
    # A `Dataset` records the files that it was loaded from.
    source_paths += [
        Path(name)
        for source in sources
        for name in getattr(getattr(source, "info", None), "download_checksums", None) or ()
    ]
    for name, prefix in _LINE_PREFIXES.items():
        if not (path := output_directory / name).exists():
            continue
        if any(source.exists() and (source.samefile(path) or source.samefile(path.parent)) for source in source_paths):
            raise ValueError(f"{path} is an input, and the curation would overwrite it. Use another `out`")
        with path.open("rb") as file:
            if not (prefix.startswith(file.read(len(prefix))) and (output_directory / CACHE_FILE).exists()):
                raise ValueError(f"`out` holds a {name} that no curation wrote. Use another directory")
