"""The open streams of one backend. Sequences with equal tokens and parameters read the same stream."""

import threading
from collections import defaultdict
from collections.abc import Iterable

from hf_tts.engine.backends.vllm_server.parameters import StreamParams
from hf_tts.engine.backends.vllm_server.server import VLLMServer
from hf_tts.engine.backends.vllm_server.stream import CompletionStream, StreamLimits, StreamReader


class StreamPool:
    """A stream is aborted when its last reader releases it."""

    def __init__(self, server: VLLMServer) -> None:
        self.updated = threading.Event()  # set whenever a stream gets tokens, or fails
        self._model, self._max_model_len, self._client = server.served_name, server.max_model_len, server.open_client()
        self._streams: dict[StreamParams, list[CompletionStream]] = defaultdict(list)
        self._unstarted: dict[CompletionStream, None] = {}
        self._started: set[CompletionStream] = set()

    @property
    def num_streams(self) -> int:
        return len(self._unstarted) + len(self._started)

    def acquire(self, reader: StreamReader, params: StreamParams, limits: StreamLimits) -> CompletionStream:
        """A stream that has, or will have, the reader's next token. A new one waits for `start_streams`."""
        token_ids = reader.token_ids
        limits = limits._replace(max_tokens=max(1, min(limits.max_tokens, self._max_model_len - len(token_ids))))
        stream = next(filter(reader.can_read, self._streams[params]), None)
        if stream is None:
            stream = CompletionStream(self._client, self._model, token_ids, params, limits)
            self._streams[params].append(stream)
            self._unstarted[stream] = None
        elif not stream.is_started:
            stream.limits = stream.limits.merge(limits)
        stream.readers.add(reader)
        return stream

    def release(self, reader: StreamReader, streams: Iterable[CompletionStream]) -> None:
        for stream in streams:
            stream.readers.remove(reader)
            if not stream.readers:
                stream.abort()
                self._unstarted.pop(stream, None)
                self._started.discard(stream)
                self._streams[stream.params].remove(stream)
                if not self._streams[stream.params]:
                    del self._streams[stream.params]

    def start_streams(self, max_running: int, max_running_speculative: int) -> int:
        """Send waiting requests, by priority and then oldest first, and return how many requests are in flight."""
        num_running = sum(not stream.is_finished for stream in self._started)
        for stream in sorted(self._unstarted, key=lambda stream: stream.priority):
            if num_running >= (max_running_speculative if stream.priority else max_running):
                break
            del self._unstarted[stream]
            self._started.add(stream)
            stream.start(self.updated.set)
            num_running += 1
        return num_running

    def close(self) -> None:
        for stream in self._started:
            stream.abort()
        self._client.close()
