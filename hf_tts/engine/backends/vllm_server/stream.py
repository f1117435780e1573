"""One streamed completion, read by a thread. A retry continues after the last token that has arrived."""

import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple, Protocol

from hf_tts.engine.backends.vllm_server.parameters import StreamParams
from hf_tts.http_client import HttpClient, HttpError


class Sample(NamedTuple):
    """One position of a completion. Log-probabilities are raw."""

    token_id: int
    logprob: float
    top_logprobs: list[tuple[int, float]]  # best first


class StreamLimits(NamedTuple):
    """Where the server stops, and how many tokens it sends at once. Each reader also checks its own conditions."""

    max_tokens: int = 1
    stop_token_ids: frozenset[int] = frozenset()
    interval: int = 1

    def merge(self, other: "StreamLimits") -> "StreamLimits":
        stop_token_ids = self.stop_token_ids & other.stop_token_ids
        return StreamLimits(max(self.max_tokens, other.max_tokens), stop_token_ids, min(self.interval, other.interval))


class StreamReader(Protocol):
    token_ids: array
    priority: int  # as in `DecodeRequest`

    def can_read(self, stream: "CompletionStream") -> bool: ...


class CompletionStream:
    """Its thread only appends to `token_ids` and `samples`, and sets `is_finished` last."""

    def __init__(
        self, client: HttpClient, model: str, prompt_ids: array, params: StreamParams, limits: StreamLimits
    ) -> None:
        self.params, self.limits = params, limits
        self.token_ids, self.prompt_length = prompt_ids[:], len(prompt_ids)
        self.samples: list[Sample] = []
        self.readers: set[StreamReader] = set()
        self.is_started = self.is_finished = False
        self.error: Exception | None = None
        self._client, self._model = client, model
        self._lock, self._is_aborted = threading.Lock(), False
        self._disconnect: Callable[[], None] | None = None

    @property
    def priority(self) -> int:
        return min(reader.priority for reader in self.readers)

    def covers(self, length: int) -> bool:
        """Whether the token at index `length` has arrived, or is the next to arrive, or has failed."""
        is_open = not self.is_finished or self.error is not None
        return 0 <= length - self.prompt_length < len(self.samples) + is_open

    def continues(self, token_ids: array) -> bool:
        length = len(token_ids)
        return (
            self.covers(length) and self.token_ids[length - 1] == token_ids[-1] and self.token_ids[:length] == token_ids
        )

    def start(self, on_update: Callable[[], None]) -> None:
        self.is_started = True
        threading.Thread(target=self.read, args=(on_update,), name="hf_tts.CompletionStream", daemon=True).start()

    def read(self, on_update: Callable[[], None] = lambda: None) -> None:
        """Block until the completion has ended, has failed or is aborted."""
        try:
            while not (self.is_finished or self._is_aborted):
                self._client.call_with_retries(lambda: self._read_response(on_update))
        except Exception as error:
            self.error, self.is_finished = error, True
            on_update()

    def abort(self) -> None:
        """Close the connection, at which vLLM aborts the request."""
        with self._lock:
            self._is_aborted = True
            if self._disconnect:
                self._disconnect()

    def _set_disconnect(self, disconnect: Callable[[], None] | None) -> None:
        with self._lock:
            self._disconnect = disconnect
        if self._is_aborted:
            self.abort()

    def _read_response(self, on_update: Callable[[], None]) -> None:
        """A failure raises only if no token has arrived, so `max_retries` counts consecutive failures."""
        if self._is_aborted:
            return
        num_samples = len(self.samples)
        events = self._client.stream_json("completions", self._build_body(), on_connect=self._set_disconnect)
        try:
            with closing(events):  # type: ignore[type-var]
                for choice in (choice for event in events for choice in event.get("choices", ())):
                    self._process_choice(choice)
                    on_update()
            if not self.is_finished:
                raise HttpError(f"{self._client.url} failed: the stream ended before the completion did")
        except HttpError as error:
            if not self._is_aborted and not (error.is_retryable and len(self.samples) > num_samples):
                raise
        finally:
            self._set_disconnect(None)

    def _process_choice(self, choice: dict[str, Any]) -> None:
        try:
            samples = list(_parse_samples(choice))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise ValueError(
                f"{self._client.url} did not return token ids with their log-probabilities. It must be a vLLM server "
                "that supports `return_token_ids`"
            ) from error
        self.token_ids.extend(sample.token_id for sample in samples)
        self.samples += samples
        has_stopped = choice.get("finish_reason") in ("stop", "length") and self.samples
        if has_stopped or len(self.samples) >= self.limits.max_tokens:
            self._set_disconnect(None)  # the connection returns to the pool
            self.is_finished = True

    def _build_body(self) -> dict[str, Any]:
        return self.params.build_fields(len(self.token_ids)) | {
            "model": self._model,
            "prompt": self.token_ids.tolist(),
            "max_tokens": self.limits.max_tokens - len(self.samples),
            "stop_token_ids": sorted(self.limits.stop_token_ids),
            "ignore_eos": True,
            "stream": True,
            "stream_interval": self.limits.interval,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }


def _parse_samples(choice: dict[str, Any]) -> Iterator[Sample]:
    if not choice["token_ids"] and not choice.get("text"):
        return
    logprobs = choice["logprobs"]
    rows = zip(choice["token_ids"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    for token_id, logprob, top in rows:
        pairs = [(int(name.removeprefix("token_id:")), float(value)) for name, value in top.items()]
        yield Sample(token_id, float(logprob), sorted(pairs, key=lambda pair: (-pair[1], pair[0])))
