"""An HTTP server on 127.0.0.1 whose responses a test supplies."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import Any, NamedTuple


class Response(NamedTuple):
    """A dict `body` is sent as JSON, a string as it is, and any other iterable as server-sent events."""

    body: Any
    status_code: int = 200
    headers: tuple = ()


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serve(respond):
    """Yields the server's `url` and its `requests`. `respond` maps a request's JSON to a `Response` or its body."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
            response = respond(body)
            with suppress(ConnectionError):  # the client has aborted the request
                self.write_response(response if isinstance(response, Response) else Response(response))

        do_GET = do_POST

        def write_response(self, response):
            is_stream = not isinstance(response.body, dict | str)
            self.send_response(response.status_code)
            self.send_header("Content-Type", "text/event-stream" if is_stream else "application/json")
            for name, value in response.headers:
                self.send_header(name, value)
            self.end_headers()
            for value in response.body if is_stream else [response.body]:
                text = value if isinstance(value, str) else json.dumps(value)
                self.wfile.write((f"data: {text}\n\n" if is_stream else text).encode())

        def log_message(self, *arguments):
            pass

    with _Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}/v1", requests=requests)
        finally:
            server.shutdown()
