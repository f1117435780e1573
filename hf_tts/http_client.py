"""The HTTP client for OpenAI-compatible servers: timeouts, retries with backoff, and the credential policy.

It is built on httpx2, which transformers installs. OpenAI's SDK adds headers from the environment to the requests for
any server. Here a request carries only the headers that `get_credential_headers` returns.
"""

import json
import os
import random
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from hf_tts.checks import check_count, check_number, import_optional

_OPENAI_URL = "https://api.openai.com/v1"
_HEADER_VARIABLES = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
_MAX_MESSAGE_LENGTH = 500


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    """Timeouts and retry delays, in seconds.

    Args:
        read_timeout: The longest interval with no data from the server. A streamed response may take any time in all.
        initial_backoff: The delay before the first retry. It doubles with each retry, up to `max_backoff`.
        max_backoff: Also limits the delay that a server requests with `Retry-After`.
    """

    connect_timeout: float = 10.0
    read_timeout: float = 3600.0
    max_retries: int = 6
    initial_backoff: float = 0.5
    max_backoff: float = 120.0

    def __post_init__(self) -> None:
        check_count("max_retries", self.max_retries)
        for name in ("connect_timeout", "read_timeout", "initial_backoff", "max_backoff"):
            check_number(name, getattr(self, name), 0)

    def get_retry_delay(self, retry_index: int, retry_after: float = 0.0) -> float:
        jitter = random.SystemRandom().uniform(0.75, 1.0)  # leaves the user's seeded generator unchanged
        return min(self.max_backoff, max(retry_after, self.initial_backoff * 2 ** min(retry_index, 32) * jitter))


class HttpError(OSError):
    """A failed request. `status_code` is None if no complete, valid response arrived."""

    def __init__(self, message: str, status_code: int | None = None, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.status_code, self.retry_after = status_code, retry_after

    @property
    def is_retryable(self) -> bool:
        return self.status_code is None or self.status_code in (408, 409, 425, 429) or self.status_code >= 500


class HttpConnectError(HttpError):
    """No connection to the server could be opened."""


def get_default_url() -> str:
    return os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL


def get_credential_headers(base_url: str, api_key: str | None = None) -> dict[str, str]:
    """The headers for `base_url`. The `OPENAI_*` variables belong to `get_default_url()`, and go to no other URL."""
    headers = {}
    if base_url.rstrip("/") == get_default_url().rstrip("/"):
        api_key = api_key or os.environ.get("OPENAI_API_KEY")
        headers = {header: os.environ[name] for header, name in _HEADER_VARIABLES.items() if os.environ.get(name)}
    if api_key := (api_key or "").strip():
        if not (api_key.isascii() and api_key.isprintable()):  # the transport's error would quote the key
            raise ValueError("`api_key` must consist of printable ASCII characters")
        headers["Authorization"] = f"Bearer {api_key}"
    return headers


class HttpClient:
    """A thread-safe connection pool for one server. Redirects are errors, so credentials never follow one.

    Attributes:
        url: `base_url` without user name, password and query, for messages and stored files.
    """

    def __init__(
        self, base_url: str | None = None, api_key: str | None = None, settings: HttpSettings | None = None
    ) -> None:
        self._httpx, self.settings = import_optional("httpx2", "train"), settings or HttpSettings()
        base_url = base_url or get_default_url()
        try:
            self._base_url = self._httpx.URL(base_url)
        except self._httpx.InvalidURL as error:
            raise ValueError(f"the server's URL is invalid: {error}") from None
        if self._base_url.scheme not in ("http", "https") or not self._base_url.host:
            raise ValueError("the server's URL must start with http:// or https://, as in http://localhost:8000/v1")
        self.url = str(self._base_url.copy_with(userinfo=b"", query=None)).rstrip("/")
        headers = get_credential_headers(base_url, api_key)
        self._api_key = headers.get("Authorization", "").removeprefix("Bearer ")
        self._closed = threading.Event()
        self._client = self._httpx.Client(
            headers=headers,
            timeout=self._httpx.Timeout(self.settings.read_timeout, connect=self.settings.connect_timeout),
            limits=self._httpx.Limits(max_connections=None),
        )

    def request_json(self, path: str, body: Any = None) -> Any:
        """The JSON response to a GET or, with a `body`, to a POST. Transient failures are retried."""
        return self.call_with_retries(lambda: list(self.stream_json(path, body)))[0]

    def stream_json(
        self,
        path: str,
        body: Any = None,
        headers: dict[str, str] | None = None,
        *,
        on_connect: Callable[[Callable[[], None]], None] | None = None,
    ) -> Iterator[Any]:
        """Each server-sent event's JSON, or the whole body if it is not an event stream. There is no retry.

        Closing the iterator closes the connection, which aborts the request on the server. `on_connect` gets a function
        with which another thread can do so while this one waits for an event.
        """
        url = self._base_url.copy_with(path=f"{self._base_url.path.rstrip('/')}/{path}")
        try:
            with self._client.stream("GET" if body is None else "POST", url, json=body, headers=headers) as response:
                if not response.is_success:
                    response.read()
                    retry_after = response.headers.get("retry-after", "")
                    delay = float(retry_after) if retry_after.isdecimal() else 0.0
                    raise self._make_error(response.text, response.status_code, delay)
                if on_connect:
                    on_connect(partial(_shut_down, response.extensions["network_stream"].get_extra_info("socket")))
                if response.headers.get("content-type", "").startswith("text/event-stream"):
                    events = self._httpx.EventSource(response, max_event_size=None)
                    yield from (self._parse(event.data) for event in events if event.data not in ("", "[DONE]"))
                else:
                    yield self._parse(response.read())
        except (self._httpx.ConnectError, self._httpx.ConnectTimeout) as error:
            raise HttpConnectError(f"cannot connect to {self.url}: {error}") from error
        except self._httpx.RequestError as error:
            raise self._make_error(f"{type(error).__name__}: {error}") from error

    def call_with_retries[T](self, function: Callable[[], T]) -> T:
        """Call `function` again after each retryable `HttpError`, up to `max_retries` times or until `close`."""
        for retry_index in range(self.settings.max_retries):
            try:
                return function()
            except HttpError as error:
                delay = self.settings.get_retry_delay(retry_index, error.retry_after)
                if not error.is_retryable or self._closed.wait(delay):
                    raise
        return function()

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def _parse(self, data: str | bytes) -> Any:
        try:
            value = json.loads(data)
        except ValueError:
            raise self._make_error(f"the response is not JSON: {data!r}") from None
        if isinstance(value, dict) and (error := value.get("error")):  # a failure after the status line was sent
            code = error.get("code") if isinstance(error, dict) else None
            raise self._make_error(json.dumps(error), code if isinstance(code, int) else None)
        return value

    def _make_error(self, detail: str, status_code: int | None = None, retry_after: float = 0.0) -> HttpError:
        detail = detail.replace(self._api_key, "[api_key]") if self._api_key else detail
        outcome = f"returned HTTP {status_code}" if status_code else "failed"
        message = f"{self.url} {outcome}: {' '.join(detail.split())[:_MAX_MESSAGE_LENGTH]}"
        return HttpError(message, status_code, retry_after)


def _shut_down(connection: socket.socket) -> None:
    with suppress(OSError):  # it is already closed
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # `SSLSocket.shutdown` would change the reader's state
