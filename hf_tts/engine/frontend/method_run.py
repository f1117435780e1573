"""One method running on one prompt, from its root branch to its `Result`."""

from collections.abc import Callable, Coroutine
from typing import Any

from hf_tts.engine.frontend.branch import Branch
from hf_tts.engine.frontend.decoding_sequence import DecodingSequence
from hf_tts.engine.frontend.run_context import RunContext
from hf_tts.engine.frontend.tasks import Task
from hf_tts.thinking.records import Completion, Result

type MethodFn = Callable[[Branch], Coroutine[Any, Any, list[Completion]]]


class MethodRun:
    """`on_done` gets the result, or the exception that ended the run, unless the run is cancelled."""

    def __init__(
        self, root: DecodingSequence, method: MethodFn, on_done: Callable[["MethodRun", Result | Exception], None]
    ) -> None:
        self.context: RunContext = root.run
        self._root, self._on_done = root, on_done
        self._task = Task(self.context.engine.loop, self._run(method), self._finish)

    def cancel(self) -> None:
        self._task.cancel()
        for sequence in list(self.context.sequences):
            sequence.free()

    def fail(self, error: Exception) -> None:
        self.cancel()
        self._on_done(self, error)

    def start_streaming(self) -> None:
        self.context.is_streaming = True
        for sequence in self.context.sequences:
            sequence.update_decode()

    def get_committed_tokens(self, start: int) -> list[tuple[int, bool]]:
        """The tokens from index `start` that all possible completions share, each with whether it was forced."""
        answered = (sequence for _, sequence in self.context.answers)
        sequences = [sequence for sequence in (*answered, *self.context.sequences) if not sequence.priority]
        committed: list[tuple[int, bool]] = []
        for index in range(start, min((len(sequence.token_ids) for sequence in sequences), default=0)):
            if len(tokens := {(each.token_ids[index], bool(each.is_forced[index])) for each in sequences}) > 1:
                break
            committed += tokens
        return committed

    async def _run(self, method: MethodFn) -> list[Completion]:
        coroutine = method(Branch(self._root))
        if not isinstance(coroutine, Coroutine):
            raise TypeError(f"a method's `run` must be an `async def` function, but returned {coroutine!r:.200}")
        completions = await coroutine
        if isinstance(completions, list) and completions and all(isinstance(c, Completion) for c in completions):
            return completions
        values = completions if isinstance(completions, list) else [completions]
        unawaited = [value for value in values if isinstance(value, Coroutine)]
        for value in unawaited:
            value.close()
        hint = ". An `await` is missing" if unawaited else ""
        raise TypeError(f"a method's `run` must return a list of completions, but returned {completions!r:.200}{hint}")

    def _finish(self, completions: list[Completion], error: Exception | None) -> None:
        if error:
            self.fail(error)
            return
        self.cancel()
        stats = self.context.stats
        result = Result(
            completions=completions,
            tree=self.context.build_search_tree(completions[0]),
            generated_tokens=stats.generated_tokens,
            speculative_tokens=stats.speculative_tokens,
            forward_passes=stats.forward_passes,
            tokens_per_step=stats.tokens_per_step,
            seconds=stats.seconds,
            details=self._root.details,
        )
        self._on_done(self, result)
