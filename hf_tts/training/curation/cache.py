"""Caches models' outputs by row, so that a curation resumes where it stopped."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from hf_tts.evaluation.digest import compute_digest
from hf_tts.evaluation.fingerprint import get_fingerprint, ignore_state_changes
from hf_tts.evaluation.jsonl import JsonlWriter, read_jsonl
from hf_tts.training.curation.endpoint import Endpoint
from hf_tts.training.curation.responders import Reply, RowError
from hf_tts.training.curation.v1_keys import get_v1_name

RowFunction = Callable[..., Sequence[Any]]


class ResponseCache:
    """An output's key is the digest of its stage, its callable's fingerprint and its inputs.

    The file has a `[key, output]` line for each. Errors are not stored, so they are retried.
    """

    def __init__(self, path: Path | None, batch_size: int) -> None:
        self._batch_size = batch_size
        self._writer = JsonlWriter(path) if path else None
        try:
            self._outputs: dict[str, Any] = dict(read_jsonl(path, _parse_entry)) if path else {}
        except BaseException:
            self.close()
            raise

    def compute_outputs(self, stage: str, function: RowFunction, *columns: list[str]) -> list[Any]:
        """`function(*columns)`, computed only for rows that are not cached. A row that failed has a `RowError`.

        Raises:
            ValueError: If every row failed, which points to the model's settings.
        """
        rows = list(zip(*columns))
        if not rows:
            return []
        stateful_functions = [function] if self._writer else []
        keys = self._get_keys(stage, function, rows) if self._writer else []
        outputs = {index: self._outputs[key] for index, key in enumerate(keys) if key in self._outputs}
        pending = [index for index in range(len(rows)) if index not in outputs]
        with (
            ignore_state_changes(*stateful_functions),
            tqdm(desc=stage, total=len(rows), initial=len(outputs), delay=3, unit="row") as progress_bar,
        ):
            for position, output in self._iterate_outputs(stage, function, [rows[index] for index in pending]):
                outputs[pending[position]] = output = _normalize_output(output)
                if keys and not isinstance(output, RowError):
                    self._store(keys[pending[position]], output)
                progress_bar.update()
        if all(isinstance(output, RowError) for output in outputs.values()):
            raise ValueError(f"the {stage} failed on all {len(rows):,} rows. The first error: {outputs[0].message}")
        return [outputs[index] for index in range(len(rows))]

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _get_keys(self, stage: str, function: RowFunction, rows: list[tuple[str, ...]]) -> list[str]:
        """Version 0.1's keys hold only a name. The first callable of that name to read them becomes their owner."""
        fingerprint = get_fingerprint(function)
        keys = [compute_digest([stage, fingerprint, row]) for row in rows]
        if not self._outputs:
            return keys
        v1_identity = [stage, get_v1_name(function)]
        owner_key = compute_digest(["owner", v1_identity])
        v1_keys = [compute_digest([v1_identity, row]) for row in rows]
        if owner_key not in self._outputs and any(key in self._outputs for key in v1_keys):
            warnings.warn(
                f"hf_tts 0.1 stored the {stage}'s outputs by name only, so they are assumed to come from this "
                f"{v1_identity[1]:.100}. If it has changed since then, use another `out`",
                stacklevel=2,
            )
            self._store(owner_key, fingerprint)
        if self._outputs.get(owner_key) != fingerprint:
            return keys
        return [v1_key if v1_key in self._outputs else key for key, v1_key in zip(keys, v1_keys)]

    def _iterate_outputs(
        self, stage: str, function: RowFunction, rows: list[tuple[str, ...]]
    ) -> Iterator[tuple[int, Any]]:
        if type(function) is Endpoint:  # without batches, one long reply does not hold up the other connections
            yield from function.iterate_replies([prompt for (prompt,) in rows])
            return
        for indices in batched(range(len(rows)), self._batch_size, strict=False):
            outputs = function(*map(list, zip(*(rows[index] for index in indices))))
            if len(outputs) != len(indices):
                raise ValueError(f"the {stage} must return a value for each of {len(indices)} rows, not {len(outputs)}")
            yield from zip(indices, outputs)

    def _store(self, key: str, output: Any) -> None:
        assert self._writer
        self._writer.append([key, output])
        self._outputs[key] = output


def _parse_entry(entry: Any) -> tuple[str, Any]:
    key, output = entry
    return key, output


def _normalize_output(output: Any) -> Any:
    if output is None:
        return RowError("it returned None")
    if isinstance(output, Reply) and output.error:
        return RowError(output.error)
    return output.item() if hasattr(output, "item") else output  # a NumPy or torch scalar
