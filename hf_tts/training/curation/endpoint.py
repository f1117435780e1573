"""A model behind an OpenAI-compatible chat completions API."""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from multiprocessing.pool import ThreadPool
from typing import Any

from hf_tts.checks import check_count
from hf_tts.http_client import HttpClient, HttpConnectError, HttpError, HttpSettings
from hf_tts.training.curation.responders import Reply
from hf_tts.training.traces.chats import read_message
from hf_tts.training.traces.splitting import split_at_delimiters

_COMPLETE_FINISH_REASONS = ("stop", "stop_sequence", "eos", "eos_token", "end_turn")
_CLIENT_OPTIONS = ("extra_headers", "timeout")  # as in OpenAI's SDK, these are not fields of the request
_SERVER_WIDE_STATUS_CODES = (*range(300, 400), 401, 402, 404, 405)
_MAX_CONSECUTIVE_FAILURES = 64  # requests that used up their retries, after which the server counts as down


@dataclass(repr=False)
class Endpoint:
    """A model served through OpenAI's chat API. A request that fails gives a `Reply` with `error` set.

    An error that no request can avoid, such as a wrong key or a server that is down, raises `OSError`.

    Args:
        base_url: By default `OPENAI_BASE_URL`, or else OpenAI's.
        api_key: By default `OPENAI_API_KEY` at the default `base_url`, and none at any other.
        concurrency: The number of requests in flight.
        options: Further fields of each request, such as `max_tokens`.
        http: Timeouts and retries.
    """

    model: str
    base_url: str | None = None
    api_key: str | None = None
    concurrency: int = 16
    options: dict[str, Any] | None = None
    http: HttpSettings = field(default_factory=HttpSettings, kw_only=True)

    def __post_init__(self) -> None:
        check_count("concurrency", self.concurrency, minimum=1)
        with closing(self._open_client()) as client:
            self.url = client.url
        self._rejected_parameters: set[str] = set()

    def __call__(self, prompts: list[str]) -> list[Reply]:
        replies: dict[int, Reply] = {}
        try:
            replies.update(self.iterate_replies(prompts))  # keeps the replies that precede an error
        except HttpError as error:
            if all(reply.error for reply in replies.values()):
                raise
            replies = dict.fromkeys(range(len(prompts)), Reply("", "", whole=False, error=str(error))) | replies
        return [replies[index] for index in range(len(prompts))]

    def __repr__(self) -> str:
        return f"Endpoint({self.model!r}, {self.url!r})"

    def get_fingerprint_state(self) -> Any:
        return [self.url, self._build_body("", rejected_parameters=set())]

    def iterate_replies(self, prompts: list[str]) -> Iterator[tuple[int, Reply]]:
        """Each prompt's index and reply, in order of completion. Requests in flight finish before an error raises."""
        fatal_errors: list[HttpError] = []

        def request_reply(index: int) -> tuple[int, Reply | HttpError]:
            if fatal_errors:
                return index, fatal_errors[0]
            try:
                return index, client.call_with_retries(lambda: self._request_reply(client, prompts[index]))
            except HttpError as error:
                if isinstance(error, HttpConnectError) or error.status_code in _SERVER_WIDE_STATUS_CODES:
                    fatal_errors.append(error)
                return index, error

        failure_count = 0
        # ThreadPool's workers are daemon threads, so Ctrl-C does not wait for the requests in flight.
        with closing(self._open_client()) as client, ThreadPool(self.concurrency) as pool:
            for index, outcome in pool.imap_unordered(request_reply, range(len(prompts))):
                if isinstance(outcome, Reply):
                    failure_count = 0
                    yield index, outcome
                elif not fatal_errors:
                    failure_count += outcome.is_retryable
                    if failure_count >= _MAX_CONSECUTIVE_FAILURES:
                        fatal_errors.append(outcome)
                    yield index, Reply("", "", whole=False, error=str(outcome))
        if fatal_errors:
            raise fatal_errors[0]

    def _open_client(self) -> HttpClient:
        timeout = (self.options or {}).get("timeout") or self.http.read_timeout
        return HttpClient(self.base_url, self.api_key, replace(self.http, read_timeout=timeout))

    def _build_body(self, prompt: str, rejected_parameters: set[str]) -> dict[str, Any]:
        """The response is streamed, so that neither this client nor a gateway times out on long thinking."""
        body: dict[str, Any] = {"model": self.model, "messages": [{"role": "user", "content": prompt}], "stream": True}
        body |= {name: value for name, value in (self.options or {}).items() if name not in _CLIENT_OPTIONS}
        body |= body.pop("extra_body", None) or {}
        if "stream" in rejected_parameters:
            del body["stream"]
        if "max_tokens" in rejected_parameters:
            body["max_completion_tokens"] = body.pop("max_tokens")
        return body

    def _request_reply(self, client: HttpClient, prompt: str) -> Reply:
        body = self._build_body(prompt, self._rejected_parameters)
        try:
            chunks = client.stream_json("chat/completions", body, (self.options or {}).get("extra_headers"))
            return _parse_reply(chunks)
        except HttpError as error:
            if not (parameter := _find_rejected_parameter(error, body)):
                raise
        self._rejected_parameters.add(parameter)
        return self._request_reply(client, prompt)


def _find_rejected_parameter(error: HttpError, body: dict[str, Any]) -> str | None:
    """The parameter that the server does not support, if there is an equivalent request without it."""
    message = str(error).partition("returned HTTP")[2].lower()
    if error.status_code not in (400, 422):
        return None
    is_unsupported = any(word in message for word in ("support", "instead", "unknown", "unrecognized", "permitted"))
    if "max_tokens" in body and "max_tokens" in message and is_unsupported:
        return "max_tokens"
    return "stream" if "stream" in body and re.search(r"\bstream", message) else None


def _parse_reply(chunks: Iterable[Any]) -> Reply:
    """Join a stream's deltas, or read a single message. Content without delimiters is an answer with no thinking."""
    contents, reasonings, finish_reason, is_streamed = [], [], None, True
    try:
        for choice in (choice for chunk in chunks for choice in (chunk.get("choices") or ())[:1]):
            is_streamed = "delta" in choice or "message" not in choice
            content, reasoning = read_message(choice.get("delta" if is_streamed else "message") or {})
            contents.append(content)
            reasonings.append(reasoning)
            finish_reason = choice.get("finish_reason") or finish_reason
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise HttpError(f"the response is not a chat completion: {error}", status_code=200) from error
    if finish_reason in ("error", "abort") or (is_streamed and not finish_reason):
        raise HttpError("the response ended before the completion had finished")
    content, reasoning = "".join(contents).strip(), "".join(reasonings).strip()
    thinking, answer = split_at_delimiters(content) or ("", content)
    is_complete = finish_reason in _COMPLETE_FINISH_REASONS and bool(answer)
    return Reply(reasoning or thinking, answer, whole=is_complete)
