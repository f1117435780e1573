"""Timeouts, retries and credentials, against a mock server."""

import threading
from contextlib import closing

import pytest

from hf_tts.http_client import HttpClient, HttpError, HttpSettings
from tests.mock_server import Response, serve

NO_BACKOFF = HttpSettings(max_retries=2, max_backoff=0)


def request_json(url, api_key=None, settings=NO_BACKOFF):
    with closing(HttpClient(url, api_key, settings)) as client:
        return client.request_json("models")


def test_environment_credentials_go_only_to_the_default_url(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", f"secret-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Token: secret")
    with serve(lambda body: {}) as default, serve(lambda body: {}) as other:
        monkeypatch.setenv("OPENAI_BASE_URL", f"{default.url}/")
        for url, api_key in [(None, None), (default.url, None), (other.url, None), (other.url, "explicit\n")]:
            request_json(url, api_key)
    names = ("Authorization", "OpenAI-Organization", "OpenAI-Project")
    expected = ["Bearer secret-API_KEY", "secret-ORG_ID", "secret-PROJECT_ID"]
    assert [[request.headers[name] for name in names] for request in default.requests] == [expected] * 2
    assert [request.headers["Authorization"] for request in other.requests] == [None, "Bearer explicit"]
    assert not any("secret" in str(request.headers) for request in other.requests)


def test_a_redirect_is_not_followed():
    with (
        serve(lambda body: {}) as other,
        serve(lambda body: Response("", 307, [("Location", other.url)])) as server,
        pytest.raises(HttpError, match="HTTP 307"),
    ):
        request_json(server.url, "secret")
    assert not other.requests


def test_errors_do_not_quote_credentials():
    with serve(lambda body: Response({"error": "bad key secret"}, 401)) as server, pytest.raises(HttpError) as error:
        request_json(server.url.replace("//", "//user:secret@") + "?key=secret", "secret")
    assert str(error.value) == f'{server.url} returned HTTP 401: {{"error": "bad key [api_key]"}}'
    assert [request.path for request in server.requests] == ["/v1/models?key=secret"]


@pytest.mark.parametrize(
    ("failure", "request_count"),
    [
        (Response("", 429), 3),
        (Response("", 503), 3),
        (Response('{"cut'), 3),
        (Response([{"error": {"code": 500}}]), 3),
        (Response([{"error": {"code": 400}}]), 1),
        (Response("", 400), 1),
    ],
)
def test_only_transient_failures_are_retried(failure, request_count):
    with serve(lambda body: failure) as server, pytest.raises(HttpError):
        request_json(server.url)
    assert len(server.requests) == request_count


def test_a_read_timeout_is_retried():
    retried = threading.Event()

    def respond(body):
        if len(server.requests) == 1:
            retried.wait()
        retried.set()
        return {"data": 1}

    with serve(respond) as server:
        assert request_json(server.url, settings=HttpSettings(read_timeout=0.2, max_backoff=0)) == {"data": 1}
    assert len(server.requests) >= 2


def test_backoff_is_exponential_bounded_and_follows_retry_after():
    settings = HttpSettings()
    assert 3 <= settings.get_retry_delay(3) <= 4
    assert [settings.get_retry_delay(0, 30), settings.get_retry_delay(5000)] == [30, 120]
    with serve(lambda body: Response("", 429, [("Retry-After", "7")])) as server, pytest.raises(HttpError) as error:
        request_json(server.url)
    assert error.value.retry_after == 7


def test_a_url_without_a_scheme_is_rejected():
    with pytest.raises(ValueError, match="must start with http"):
        HttpClient("127.0.0.1:8000/v1")
