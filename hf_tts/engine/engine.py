"""A long-lived engine, which requests from any thread or event loop join while it runs."""

import threading
import weakref
from concurrent.futures import Future, InvalidStateError
from contextlib import closing, suppress
from functools import partial
from typing import Any, Self

import torch
from transformers import PreTrainedTokenizerBase

from hf_tts.engine.backend import Backend
from hf_tts.engine.backends import create_backend, get_model_info, resolve_model
from hf_tts.engine.batch import resolve_seed
from hf_tts.engine.collection import MethodLike
from hf_tts.engine.core import EngineCore
from hf_tts.engine.images import get_tokenizer
from hf_tts.engine.input_processor import InputProcessor, PromptInput
from hf_tts.engine.options import EngineOptions
from hf_tts.engine.request import Request, RequestInput
from hf_tts.engine.request_handle import RequestHandle
from hf_tts.thinking.formats import FormatLike, resolve_format
from hf_tts.thinking.records import Result

MAX_CACHED_PROMPTS = 64


class Engine:
    """Runs requests in one batch, in a background thread, without modifying the model.

    Until it is closed it keeps its CUDA graphs, and the KV cache of recent prompts, which a chat's next turn reuses.
    It notices a change to the model whenever it has been idle.

    Example:
        >>> with Engine(model, tokenizer) as engine:
        ...     request = engine.submit("Is 91 prime?", Sage(width=2), seed=0)
        ...     for chunk in request:
        ...         print(chunk.phase, chunk.text)
        ...     result = request.result()
    """

    def __init__(
        self,
        model: Any,
        tokenizer: PreTrainedTokenizerBase,
        *,
        options: EngineOptions | None = None,
        format: FormatLike = None,
    ) -> None:
        self._model, self._tokenizer = resolve_model(model), tokenizer
        self._format = resolve_format(get_tokenizer(tokenizer), format)
        device = get_model_info(self._model, tokenizer).device
        self._thread = _EngineThread(create_backend(self._model, options, MAX_CACHED_PROMPTS), device.type)
        self._thread.start()
        self._stop = weakref.finalize(self, self._thread.stop)  # also at exit

    def submit(
        self, prompt: PromptInput, method: MethodLike, *, seed: int | None = None, **settings: Any
    ) -> RequestHandle:
        """Add a request to the running batch. It takes the settings of `hf_tts.generate`, and gives the same result."""
        if isinstance(method, type) or not hasattr(method, "run"):
            raise ValueError(f"`method` must be an instance such as BudgetForcing() or Sage(), but is {method!r:.200}")
        settings.setdefault("format", self._format)
        processor = InputProcessor(self._model, self._tokenizer, **settings)
        [prompt_state] = processor.build_prompt_states([prompt], [method.instruction])
        if isinstance(prompt_state, Exception):
            raise prompt_state
        prompt_state.check_budget(method.get_budget())
        return self._thread.submit(RequestInput(prompt_state, [(method.run, 0)]), resolve_seed(seed), self)

    def close(self) -> None:
        """Cancel the unfinished requests, and free the engine's memory."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _EngineThread(threading.Thread):
    def __init__(self, backend: Backend, device_type: str) -> None:
        super().__init__(name="hf_tts.Engine", daemon=True)
        self.backend, self._core = backend, EngineCore(backend)
        # Autocast is thread-local, so the creating thread's is carried over.
        dtype, enabled = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)
        self._autocast = partial(torch.autocast, device_type, dtype, enabled, cache_enabled=False)
        self._lock, self._is_closed = threading.Lock(), False
        self._owners: dict[Future[Result], object] = {}  # an unfinished request keeps its `Engine` alive
        self._requests: dict[Future[Result], Request] = {}

    def submit(self, request_input: RequestInput, seed: int, owner: object) -> RequestHandle:
        future: Future[Result] = Future()
        request = Request(request_input, seed, lambda _, outcome: _resolve(future, outcome))
        call_soon, core = self._core.loop.call_soon, self._core
        start_streaming = partial(call_soon, lambda: core.start_streaming(request, handle.add_tokens))
        handle: RequestHandle = RequestHandle(request_input.prompt, future, start_streaming)
        with self._lock:
            if self._is_closed:
                raise RuntimeError("this Engine is closed")
            self._owners[future] = owner
            call_soon(partial(self._add_request, future, request))
        future.add_done_callback(lambda _: call_soon(partial(self._remove_request, future)))
        return handle

    def stop(self) -> None:
        with self._lock:
            self._is_closed = True
        self._core.loop.call_soon(lambda: None)
        if threading.current_thread() is not self:
            self.join()

    def run(self) -> None:
        try:
            with closing(self.backend), closing(self._core), torch.no_grad(), self._autocast():
                while not self._is_closed:
                    self._step()
        finally:
            with self._lock:
                self._is_closed = True
            for future in list(self._owners):
                future.cancel()
            self._owners.clear()
            self._requests.clear()
            del self.backend

    def _step(self) -> None:
        try:
            self._core.admit_waiting()
            self._core.step()
        except Exception as error:  # from the backend. It ends the current requests, but not the engine
            for future, request in list(self._requests.items()):
                self._core.cancel(request)
                _resolve(future, error)

    def _add_request(self, future: Future[Result], request: Request) -> None:
        self._requests[future] = request
        self._core.waiting.append(request)

    def _remove_request(self, future: Future[Result]) -> None:
        self._core.cancel(self._requests.pop(future))
        del self._owners[future]


def _resolve(future: Future[Result], outcome: Result | Exception) -> None:
    with suppress(InvalidStateError):  # it was cancelled meanwhile
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
