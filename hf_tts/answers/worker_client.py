"""Sends expressions to the worker process, from any thread, within a time budget."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from hf_tts.answers.numbers import parse_number
from hf_tts.checks import import_optional

TIMEOUT_SECONDS = 5.0

_MAX_CACHE_ENTRIES = 1 << 14
_MAX_ATTEMPTS = 3  # at a request whose worker is killed


def require_grader() -> None:
    """Fail now, not after the tokens are spent, if math-verify is missing."""
    if not find_spec("math_verify"):
        import_optional("math_verify", "eval")


@dataclass
class TimeBudget:
    """The seconds that the worker may spend on one reply. After a timeout, every result is False or None."""

    remaining_seconds: float = TIMEOUT_SECONDS
    timed_out: bool = False

    def compare(self, predicted: str, expected: str) -> bool:
        return bool(self._request("compare", predicted, expected))

    def evaluate(self, latex: str) -> float | None:
        """A number that equal expressions share, or None if `latex` has none."""
        if number := parse_number(latex):
            return float(number.value) if abs(number.value) < sys.float_info.max else None
        return self._request("evaluate", latex)

    def _request(self, operation: str, *arguments: str) -> Any:
        if not self.timed_out and self.remaining_seconds > 0:
            with suppress(TimeoutError):
                result, seconds = WORKER.request(operation, arguments, self.remaining_seconds)
                self.remaining_seconds -= seconds
                return result
        self.timed_out = True
        return None


class WorkerClient:
    """Owns the worker process, which starts when it is first needed and again after it has exited."""

    def __init__(self) -> None:
        self._cache: dict[tuple[str, ...], Any] = {}  # results only: a timeout or an exit is never cached
        self.reset_after_fork()

    def reset_after_fork(self) -> None:
        self._lock = threading.Lock()
        self.process: subprocess.Popen[str] | None = None

    def request(self, operation: str, arguments: tuple[str, ...], timeout: float) -> tuple[Any, float]:
        """The result, and the seconds that it took without the wait for the lock and for the process to start.

        Raises:
            TimeoutError: If the request exceeds `timeout` or the worker's memory limit.
            RuntimeError: If the worker exits for another reason at every attempt.
        """
        key = (operation, *arguments)
        with self._lock:
            if key in self._cache:
                return self._cache[key], 0.0
            for _ in range(_MAX_ATTEMPTS):
                response, seconds, exit_status = self._exchange(json.dumps([operation, arguments, timeout]))
                if response.startswith("["):
                    result, needs_restart = json.loads(response)
                    if needs_restart:
                        self.stop()
                    if len(self._cache) >= _MAX_CACHE_ENTRIES:
                        self._cache.clear()
                    self._cache[key] = result
                    return result, seconds
                # GMP, which sympy uses if it is installed, aborts at the memory limit.
                if response.startswith(("Timeout", "MemoryError")) or exit_status == -signal.SIGABRT:
                    raise TimeoutError
        raise RuntimeError(
            f"the grader's worker process exited {_MAX_ATTEMPTS} times in a row, last with status {exit_status}. "
            "Run `python -m hf_tts.answers.worker` to see the cause"
        )

    def stop(self) -> int | None:
        """Ends the process and returns its exit status."""
        process, self.process = self.process, None
        if not process:
            return None
        process.kill()
        process.communicate()
        return process.returncode

    def _exchange(self, request: str) -> tuple[str, float, int | None]:
        """The response line, its duration, and the exit status if the process gave no result."""
        response, seconds, exit_status = "", 0.0, None
        try:
            if process := self.process or self._start():
                assert process.stdin and process.stdout
                start_time = time.monotonic()
                with suppress(BrokenPipeError):
                    print(request, file=process.stdin, flush=True)
                response, seconds = process.stdout.readline(), time.monotonic() - start_time
        finally:
            if not response.startswith(
                "["
            ):  # also on KeyboardInterrupt: a late response must not answer another request
                exit_status = self.stop()
        return response, seconds, exit_status

    def _start(self) -> "subprocess.Popen[str] | None":
        """The process, or None if it exited before it was ready."""
        require_grader()
        self.process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", "hf_tts.answers.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            start_new_session=True,  # so that Ctrl-C reaches the caller only
        )
        return process if process.stdout and process.stdout.readline() == "ready\n" else None


WORKER = WorkerClient()
atexit.register(WORKER.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=WORKER.reset_after_fork)
