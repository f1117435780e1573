"""A run's directory: `settings.json`, `problems.jsonl`, and each process's records, grades and failures."""

import json
import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from hf_tts.evaluation.format_1 import convert_problems, convert_record, convert_settings
from hf_tts.evaluation.jsonl import JsonlWriter, read_jsonl, write_atomic
from hf_tts.evaluation.records import Failure, Reply
from hf_tts.evaluation.schema import FORMAT_VERSION, WITHHELD, Grade, RunSettings, StoredProblem, StoredRun, validate

_FILE_PREFIXES = {Reply: "records", Grade: "grades", Failure: "failures"}
_RUN_FILE = re.compile(rf"settings\.json|problems\.jsonl|({'|'.join(_FILE_PREFIXES.values())})-.*\.jsonl", re.I)


class RunWriter:
    """One rank's exclusive, thread-safe write access to a run's directory. With no directory, it writes nothing."""

    def __init__(self, directory: Path | None, rank: int = 0) -> None:
        self.directory, self._rank = directory, rank
        self._writers: dict[type, JsonlWriter] = {}
        self._lock = threading.Lock()

    def open(self) -> None:
        if self.directory:
            check_output_directory(self.directory)
            self._writers[Reply] = self._open_file(Reply)

    def write_manifest(self, run: StoredRun) -> None:
        """Write the settings and the problems. A kill between the two leaves a run that opens and resumes."""
        if not self.directory:
            return
        lines = (json.dumps(vars(withhold_question(problem)), default=str) + "\n" for problem in run.problems)
        texts = {
            "settings.json": json.dumps(asdict(run.settings), indent=2) + "\n",
            "problems.jsonl": "".join(lines),
        }
        # New runs need settings.json first, and the problems of format 1 cannot be read under settings of format 2.
        is_new = not (self.directory / "settings.json").exists()
        for name in texts if is_new else reversed(texts):
            path = self.directory / name
            if not path.exists() or path.read_text(encoding="utf-8") != texts[name]:
                write_atomic(path, texts[name])

    def append(self, outcome: Reply | Grade | Failure) -> None:
        with self._lock:
            if self._writers:
                if type(outcome) not in self._writers:
                    self._writers[type(outcome)] = self._open_file(type(outcome))
                self._writers[type(outcome)].append(vars(outcome))

    def check_exists(self) -> None:
        for writer in self._writers.values():
            writer.check_exists()

    def close(self) -> None:
        with self._lock, ExitStack() as stack:
            while self._writers:
                stack.callback(self._writers.popitem()[1].close)

    def _open_file(self, kind: type) -> JsonlWriter:
        assert self.directory
        self.check_exists()
        return JsonlWriter(self.directory / f"{_FILE_PREFIXES[kind]}-{self._rank}.jsonl")


def withhold_question(problem: StoredProblem) -> StoredProblem:
    """Remove a gated problem's text. A prompt is dropped unless a placeholder can replace all of that text."""
    if not problem.gated or problem.question == WITHHELD:
        return problem
    prompts = {
        instruction: text.replace(problem.question, WITHHELD)
        for instruction, text in problem.prompts.items()
        if problem.question in text and not problem.messages
    }
    return replace(problem, question=WITHHELD, prompts=prompts, messages=[], columns={})


def check_output_directory(directory: Path) -> None:
    """Raise unless `directory` can be written to, and holds either a run or none of a run's files."""
    existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
        for path in _list_run_files(directory):
            path.open("ab").close()
    except OSError as error:
        raise OSError(error.errno, f"`out` is not writable: {error.strerror}", str(directory)) from error
    if is_run_directory(directory):
        _read_settings(directory)
    elif any(path.stat().st_size for path in _list_run_files(directory)):
        raise ValueError(f"{directory} holds problems or records, but no settings.json. Use another directory")


def check_export_path(path: str | Path) -> None:
    """Raise ValueError if writing to `path` would corrupt a stored run."""
    resolved = Path(path).resolve()
    if _RUN_FILE.fullmatch(resolved.name) and is_run_directory(resolved.parent):
        raise ValueError(f"{path} would overwrite or corrupt the stored run in {resolved.parent}. Use another name")


def is_run_directory(directory: Path) -> bool:
    return (directory / "settings.json").is_file()


def find_run_directories(directory: str | Path) -> list[tuple[Path, int | None]]:
    """`directory` itself or, for a Trainer's evaluations, each of its `step-N` subdirectories with its step."""
    directory = Path(directory).expanduser()
    if is_run_directory(directory):
        return [(directory, None)]
    steps = {int(path.name[5:]): path for path in directory.glob("step-*") if path.name[5:].isdecimal()}
    if found := [(steps[step], step) for step in sorted(steps) if is_run_directory(steps[step])]:
        return list(found)
    raise FileNotFoundError(f"{directory} is not a stored run: it has no settings.json")


def read_run(directory: Path) -> StoredRun:
    """Read a run of any format. A resumed run of format 1 holds lines of both formats."""
    settings, path = _read_settings(directory), directory / "problems.jsonl"
    rows = list(read_jsonl(path)) if path.exists() else []
    try:
        if settings.format_1 and not any("id" in row for row in rows):
            problems = convert_problems(rows, settings.format_1)
        else:
            problems = [validate(StoredProblem, row) for row in rows]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} does not hold the problems of an hf_tts run") from error
    run = StoredRun(settings, problems)
    problems_by_index = {problem.format_1_index: problem for problem in problems}

    def parse_reply(row: dict[str, Any]) -> Reply:
        if "problem_id" in row:
            return validate(Reply, row)
        reply, grade = convert_record(row, problems_by_index[row["problem"]])
        run.grades[grade.id] = grade
        return reply

    run.replies = {reply.key: reply for reply in _read_lines(directory, Reply, parse_reply)}
    run.grades |= {grade.id: grade for grade in _read_lines(directory, Grade, partial(validate, Grade))}
    run.failures = {failure.key: failure for failure in _read_lines(directory, Failure, partial(validate, Failure))}
    return run


def _list_run_files(directory: Path) -> list[Path]:
    return [path for path in directory.glob("*") if _RUN_FILE.fullmatch(path.name)]


def _read_lines(directory: Path, kind: type, parse: Any) -> Iterator[Any]:
    """Rank 0 comes last: `regrade` appends to its file, and a later line replaces an earlier one."""
    for path in sorted(directory.glob(f"{_FILE_PREFIXES[kind]}-*.jsonl"), reverse=True):
        yield from read_jsonl(path, parse)


def _read_settings(directory: Path) -> RunSettings:
    path = directory / "settings.json"
    try:
        settings = json.loads(path.read_bytes())
        if (version := settings["format_version"]) == 1:
            return convert_settings(settings)
        if version == FORMAT_VERSION:
            return validate(RunSettings, settings)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not the settings of an hf_tts run") from error
    raise ValueError(f"{path} has format version {version}, but this hf_tts reads up to {FORMAT_VERSION}. Upgrade it")
