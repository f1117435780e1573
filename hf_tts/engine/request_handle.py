"""What `Engine.submit` returns."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any

from hf_tts.engine.prompt_state import PromptState
from hf_tts.engine.streaming import Chunk, ChunkStream
from hf_tts.thinking.records import Result


class RequestHandle:
    """Iterate over it for `Chunk`s, and call `result()` or await it for the `Result`. Any thread may use it.

    A search streams text once all its beams share it. Cancelling an asyncio task that awaits it or iterates over it
    cancels the request.
    """

    def __init__(self, prompt: PromptState, future: Future[Result], start_streaming: Callable[[], None]) -> None:
        self._prompt, self._future, self._start_streaming = prompt, future, start_streaming
        self._token_ids: list[int] = []
        self._listeners: list[Callable[[], object]] = []
        future.add_done_callback(lambda _: self._notify())

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the result. Raises the request's error, `TimeoutError` or `concurrent.futures.CancelledError`."""
        return self._future.result(timeout)

    def done(self) -> bool:
        """Whether the request has finished, failed or been cancelled."""
        return self._future.done()

    def cancel(self) -> bool:
        """Stop the request and free its memory. Returns False if it had already finished."""
        return self._future.cancel()

    def cancelled(self) -> bool:
        return self._future.cancelled()

    def __await__(self) -> Generator[Any, None, Result]:
        return asyncio.wrap_future(self._future).__await__()

    def __iter__(self) -> Iterator[Chunk]:
        """The chunks from the start of the completion. They end early if the request is cancelled."""
        changed = threading.Event()
        for chunk in self._read_chunks(changed.set):
            if chunk:
                yield chunk
            else:
                changed.wait()
                changed.clear()

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        changed, loop = asyncio.Event(), asyncio.get_running_loop()

        def notify() -> None:
            with suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(changed.set)

        try:
            for chunk in self._read_chunks(notify):
                if chunk:
                    yield chunk
                else:
                    await changed.wait()
                    changed.clear()
        except asyncio.CancelledError:
            self.cancel()
            raise

    def add_tokens(self, tokens: list[tuple[int, bool]]) -> None:
        """For the engine's thread."""
        self._token_ids += [token_id for token_id, _ in tokens]
        self._notify()

    def _read_chunks(self, listener: Callable[[], object]) -> Iterator[Chunk | None]:
        """Yields None where the caller must wait until `listener` is called."""
        stream, num_read = ChunkStream(self._prompt), 0
        self._listeners.append(listener)
        self._start_streaming()
        try:
            while not self.done():
                token_ids = self._token_ids[num_read:]
                num_read += len(token_ids)
                yield from stream.add_tokens(token_ids)
                yield None
            with suppress(CancelledError):
                yield from stream.finish(self.result().best)
        finally:
            self._listeners.remove(listener)

    def _notify(self) -> None:
        for listener in self._listeners[:]:
            listener()
