"""The engine's loop body: admit requests, step the backend, and resume the methods whose sequences have stopped."""

import time
from collections import deque
from functools import partial
from typing import cast

from hf_tts.engine.backend import Backend, ImageBackend
from hf_tts.engine.frontend.decoding_sequence import DecodingSequence
from hf_tts.engine.frontend.method_run import MethodRun
from hf_tts.engine.frontend.run_context import EngineContext, RunContext
from hf_tts.engine.frontend.stats import RequestStats
from hf_tts.engine.prompt_state import PromptState
from hf_tts.engine.request import Request, TokenCallback
from hf_tts.engine.rng import get_root_key
from hf_tts.thinking.records import Result

_STEP_TIMEOUT_SECONDS = 0.02  # how long a remote backend may delay new requests and finished threads


class EngineCore:
    """Single-threaded. Other threads reach it through `loop.call_soon`."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._context = backend, EngineContext(backend)
        self.loop = self._context.loop
        self.waiting: deque[Request] = deque()
        self.num_sampled_tokens = 0  # an estimate for progress bars: one for each decoding sequence and step
        self._runs: dict[RunContext, MethodRun] = {}
        self._streaming: dict[Request, None] = {}
        self._finished: deque[tuple[Request, int, Result | Exception]] = deque()
        self._last_time = time.perf_counter()

    @property
    def is_idle(self) -> bool:
        return not (self._runs or self.waiting)

    def admit_waiting(self) -> None:
        """Start waiting requests, in order, while the backend has capacity."""
        while self.waiting and self._backend.has_capacity(len(self.waiting[0].input.prompt.token_ids)):
            self._start(self.waiting.popleft())
            self._run_methods()

    def cancel(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        self._streaming.pop(request, None)
        while request.runs:
            run, _ = request.runs.popitem()
            del self._runs[run.context]
            run.cancel()

    def start_streaming(self, request: Request, on_tokens: TokenCallback) -> None:
        request.on_tokens = on_tokens
        for run in request.runs:
            self._streaming[request] = None
            run.start_streaming()

    def step(self) -> None:
        """Run one backend step. If no sequence is decoding, block until a thread calls `loop.call_soon`."""
        context = self._context
        if not context.decoding:
            if self._runs and not self.loop.num_thread_calls:
                self._fail_deadlocked_runs()
            self._run_methods(block=self.is_idle or self.loop.num_thread_calls > 0)
            self._last_time = time.perf_counter()
            return
        outputs, num_forward_passes, context.unused_token_budget = self._backend.step(_STEP_TIMEOUT_SECONDS)
        now = time.perf_counter()
        context.clock.advance(num_forward_passes, now - self._last_time)
        self._last_time = now
        self.num_sampled_tokens += context.clock.num_decoding * num_forward_passes
        for output in outputs:
            if sequence := context.decoding.get(output.sequence_id):
                try:
                    sequence.process_output(output)
                except Exception as error:
                    self._runs[sequence.run].fail(error)
        self._run_methods()

    def close(self) -> None:
        for run in self._runs.values():
            run.cancel()
        self._runs.clear()
        self.loop.close()

    def _start(self, request: Request) -> None:
        prompt, backend = request.input.prompt, self._backend
        try:
            if (
                prompt.processors or prompt.params.answer_processors
            ) and not backend.capabilities.supports_logits_processors:
                names = ", ".join(
                    type(each).__name__ for each in (*prompt.processors, *prompt.params.answer_processors)
                )
                raise ValueError(f"this backend does not support logits processors, but the settings include {names}")
            prompt_id = self._create_prompt_sequence(prompt)
        except ValueError as error:
            self._finished += ((request, index, error) for index in range(len(request.input.methods)))
            return
        for index, (method, sample_index) in enumerate(request.input.methods):
            context = RunContext(self._context, prompt, RequestStats(self._context.clock), bool(request.on_tokens))
            sequence_id = backend.fork_sequence(prompt_id, len(prompt.token_ids))
            try:
                root = DecodingSequence(
                    context, sequence_id, get_root_key(request.seed, prompt.token_ids, sample_index)
                )
            except Exception as error:
                backend.free_sequence(sequence_id)
                self._finished.append((request, index, error))
                continue
            self._runs[context] = run = MethodRun(root, method, partial(self._finish_run, request))
            request.runs[run] = index
        backend.free_sequence(prompt_id)
        if request.on_tokens and request.runs:
            self._streaming[request] = None

    def _create_prompt_sequence(self, prompt: PromptState) -> int:
        if not prompt.images:
            return self._backend.create_sequence(prompt.token_ids)
        if not self._backend.capabilities.supports_images:
            raise ValueError(f"{prompt.name} has an image, which needs a local model on the `tree` executor")
        return cast("ImageBackend", self._backend).create_sequence(prompt.token_ids, prompt.images)

    def _finish_run(self, request: Request, run: MethodRun, outcome: Result | Exception) -> None:
        del self._runs[run.context]
        self._streaming.pop(request, None)
        self._finished.append((request, request.runs.pop(run), outcome))

    def _run_methods(self, *, block: bool = False) -> None:
        """Resume the ready coroutines. Callers' callbacks run last, outside any task."""
        self.loop.run_ready(block=block)
        for request in list(self._streaming):
            for run in request.runs:
                self._stream(request, run.get_committed_tokens(request.num_streamed_tokens))
        while self._finished:
            request, method_index, outcome = self._finished.popleft()
            if isinstance(outcome, Result) and request.on_tokens:
                tokens = zip(outcome.best.token_ids, outcome.best.forced or [False] * len(outcome.best.token_ids))
                self._stream(request, list(tokens)[request.num_streamed_tokens :])
            request.on_result(method_index, outcome)

    @staticmethod
    def _stream(request: Request, tokens: list[tuple[int, bool]]) -> None:
        if tokens and request.on_tokens:
            request.num_streamed_tokens += len(tokens)
            request.on_tokens(tokens)

    def _fail_deadlocked_runs(self) -> None:
        for run in list(self._runs.values()):
            message = f"deadlock in {run.context.prompt.name}: the method is suspended, but no branch is decoding"
            run.fail(RuntimeError(message))
