"""A minimal event loop for methods. A coroutine is resumed only when the future that it awaits is done."""

import types
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any


class Future:
    """A value that one task waits for."""

    __slots__ = ("error", "is_done", "task", "value")

    def __init__(self) -> None:
        self.is_done = False
        self.value: Any = None
        self.error: BaseException | None = None
        self.task: Task | None = None

    def resolve(self, value: Any = None, error: BaseException | None = None) -> None:
        """Schedule the waiting task. Only the first call has an effect."""
        if not self.is_done:
            self.is_done, self.value, self.error = True, value, error
            if self.task:
                self.task.loop.ready_tasks.append(self.task)

    def __await__(self) -> Generator["Future", None, Any]:
        if not self.is_done:
            yield self
        if self.error:
            raise self.error
        return self.value


class Waiter:
    """Wakes one task whenever any of several sequences stops."""

    def __init__(self) -> None:
        self._future = Future()

    def wait(self) -> Future:
        self._future = Future()
        return self._future

    def notify(self) -> None:
        self._future.resolve()


class Task:
    """A running coroutine. `on_done` gets its value or its exception.

    `lineage` holds its index in each enclosing `gather`, which orders tasks independently of scheduling.
    """

    def __init__(
        self,
        loop: "TaskLoop",
        coroutine: Coroutine[Any, Any, Any],
        on_done: Callable[[Any, Exception | None], None],
        lineage: tuple[int, ...] = (),
    ) -> None:
        if not isinstance(coroutine, Coroutine):
            raise TypeError(f"expected a coroutine, as an `async def` function returns, but got {coroutine!r:.200}")
        self.loop, self.lineage, self.is_done = loop, lineage, False
        self._coroutine, self._on_done = coroutine, on_done
        loop.ready_tasks.append(self)

    def resume(self) -> None:
        try:
            awaited = self._coroutine.send(None)
            while awaited is _CURRENT_TASK:
                awaited = self._coroutine.send(self)
            if not isinstance(awaited, Future):
                raise TypeError(
                    f"a method awaited {awaited!r:.80}. Await only Branch methods and hf_tts.engine functions; "
                    "use `run_in_thread` for anything else"
                )
            awaited.task = self
            return
        except StopIteration as stop:
            value, error = stop.value, None
        except Exception as raised:
            value, error = None, raised
        self.cancel()
        self._on_done(value, error)

    def cancel(self) -> None:
        self.is_done = True
        self._coroutine.close()


class TaskLoop:
    """Other threads reach it only through `call_soon`."""

    def __init__(self) -> None:
        self.ready_tasks: deque[Task] = deque()
        self.current_task: Task | None = None
        self.num_thread_calls = 0
        self.executor = ThreadPoolExecutor(thread_name_prefix="hf_tts")
        self._callbacks: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Run `callback` in the loop's thread. It is safe to call from any thread."""
        self._callbacks.put(callback)

    def run_ready(self, *, block: bool = False) -> None:
        """Run callbacks and tasks until none is ready. With `block`, first wait for a callback."""
        while block or not self._callbacks.empty():
            with suppress(Empty):  # the timeout lets Ctrl-C through on Windows
                callback, block = self._callbacks.get(timeout=1), False
                callback()
        while self.ready_tasks:
            self.current_task = task = self.ready_tasks.popleft()
            if not task.is_done:
                task.resume()
        self.current_task = None

    def close(self) -> None:
        self.executor.shutdown(wait=False, cancel_futures=True)


_CURRENT_TASK = object()


@types.coroutine
def _get_current_task() -> Generator[object, Task, Task]:
    return (yield _CURRENT_TASK)


async def gather[Value](coroutines: Iterable[Coroutine[Any, Any, Value]]) -> list[Value]:
    """Run coroutines concurrently, in the same forward passes, and return their values in order.

    If one raises, the others are cancelled.
    """
    parent, finished = await _get_current_task(), Future()
    values: dict[int, Value] = {}
    tasks: list[Task] = []

    def create_task(index: int, coroutine: Coroutine[Any, Any, Value]) -> Task:
        def on_done(value: Value, error: Exception | None) -> None:
            values[index] = value
            if error or len(values) == len(tasks):
                finished.resolve(error=error)

        return Task(parent.loop, coroutine, on_done, (*parent.lineage, index))

    try:
        tasks += (create_task(index, coroutine) for index, coroutine in enumerate(coroutines))
        if tasks:
            await finished
        return [values[index] for index in range(len(tasks))]
    finally:
        for task in tasks:
            task.cancel()


async def run_in_thread[Value](function: Callable[..., Value], /, *args: Any, **kwargs: Any) -> Value:
    """Call a blocking function, such as a verifier, in a worker thread while the other branches keep decoding."""
    loop, finished = (await _get_current_task()).loop, Future()
    call = loop.executor.submit(function, *args, **kwargs)
    call.add_done_callback(lambda _: loop.call_soon(finished.resolve))
    loop.num_thread_calls += 1
    try:
        await finished
        return call.result()
    finally:
        loop.num_thread_calls -= 1
        call.cancel()
