"""Files that survive `kill -9`: append-only JSONL, and files that are replaced atomically."""

import errno
import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from hf_tts.checks import import_optional


def read_jsonl(path: Path, parse: Callable[[Any], Any] = lambda value: value) -> Iterator[Any]:
    """Yield `parse` of each line's value. An incomplete last line is skipped."""
    with path.open("rb") as file:
        for line_number, line in enumerate(file, start=1):
            try:
                if line.strip():
                    yield parse(json.loads(line))
            except (ValueError, KeyError, TypeError) as error:
                if line.endswith(b"\n"):
                    message = f"{path}, line {line_number}, is corrupt. Delete that line to compute it again"
                    raise ValueError(message) from error


class JsonlWriter:
    """The only writer of a JSONL file. Its lock is released by `close` or when the process ends."""

    def __init__(self, path: Path) -> None:
        filelock = import_optional("filelock", "eval")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        with ExitStack() as resources, _add_path_to_errors(path):
            lock = filelock.FileLock(path.with_name(f".{path.stem}.lock"), thread_local=False)
            try:
                resources.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                raise ValueError(
                    f"another process is writing to {path.parent}. Wait for it, or use another directory"
                ) from None
            self._file = resources.enter_context(path.open("ab", buffering=0))
            self._repair_last_line()
            self._resources = resources.pop_all()

    def append(self, value: Any) -> None:
        """Write one line. If that fails, as on a full disk, the file is left without a partial line."""
        self.check_exists()
        data, size = json.dumps(value).encode() + b"\n", os.fstat(self._file.fileno()).st_size
        try:
            with _add_path_to_errors(self._path):
                while data:
                    data = data[self._file.write(data) :]
        except OSError:
            self._file.truncate(size)
            raise

    def check_exists(self) -> None:
        """Raise FileNotFoundError if the file was deleted, since writes to it would still succeed."""
        if not self._path.exists():
            raise FileNotFoundError(errno.ENOENT, "Deleted or moved while it was being written", str(self._path))

    def close(self) -> None:
        self._resources.close()

    def _repair_last_line(self) -> None:
        """Terminate a last line that is valid JSON but has no newline, and remove one that is incomplete."""
        with self._path.open("rb") as file:
            line = next((line for line in file if not line.endswith(b"\n")), b"")
        if line:
            try:
                json.loads(line)
                self._file.write(b"\n")
            except ValueError:
                self._file.truncate(self._path.stat().st_size - len(line))


def write_atomic(path: Path, text: str) -> None:
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with _add_path_to_errors(path):
            temporary_path.write_text(text, encoding="utf-8")
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def _add_path_to_errors(path: Path) -> Iterator[None]:
    """The OSError of a failed write has no filename."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
