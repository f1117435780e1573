"""The `Backend` for a vLLM server, which owns memory and batching. A sequence is a list of ids; a fork is a slice."""

import itertools
import sys
from array import array
from collections.abc import Sequence

from hf_tts.engine.backend import BackendCapabilities, DecodeRequest, SequenceOutput, StepOutput
from hf_tts.engine.backends.vllm_server.parameters import (
    MAX_LOGPROBS,
    check_temperature,
    convert_processors,
    create_unsupported_error,
)
from hf_tts.engine.backends.vllm_server.sequence import RemoteSequence
from hf_tts.engine.backends.vllm_server.server import VLLMServer
from hf_tts.engine.backends.vllm_server.stream_pool import StreamPool
from hf_tts.engine.options import EngineOptions
from hf_tts.http_client import HttpError

DEFAULT_MAX_ROWS = 256
_MAX_SEQUENCES_PER_ROW = 16  # limits the admission of prompts whose methods wait for something else
_SUPPORTED_OPTIONS = ("max_rows", "max_kv_tokens", "look_ahead")
_REQUEST_STATUS_CODES = (400, 413, 422)  # these fail one sequence. Any other HTTP error ends the call


class VLLMBackend:
    def __init__(self, server: VLLMServer, options: EngineOptions) -> None:
        for name, default in vars(EngineOptions()).items():
            if name not in _SUPPORTED_OPTIONS and getattr(options, name) != default:
                raise create_unsupported_error(f"the engine option `{name}`")
        self.capabilities = BackendCapabilities(
            options.max_kv_tokens or sys.maxsize, MAX_LOGPROBS, supports_entropy=False
        )
        self._max_rows = options.max_rows or DEFAULT_MAX_ROWS
        self._look_ahead_rows = self._max_rows if options.look_ahead else 0  # a server's cost for each row is unknown
        self._pool, self._ids = StreamPool(server), itertools.count()
        self._sequences: dict[int, RemoteSequence] = {}
        self._active: dict[int, RemoteSequence] = {}  # those that may hold a stream

    def has_capacity(self, prompt_length: int) -> bool:
        max_sequences = _MAX_SEQUENCES_PER_ROW * self._max_rows
        return self._pool.num_streams < self._max_rows and len(self._sequences) < max_sequences

    def create_sequence(self, token_ids: Sequence[int]) -> int:
        return self._add_sequence(RemoteSequence(self._pool, array("i", token_ids)))

    def fork_sequence(self, sequence_id: int, length: int) -> int:
        return self._add_sequence(self._sequences[sequence_id].fork(length))

    def append_tokens(self, sequence_id: int, token_ids: Sequence[int]) -> None:
        self._sequences[sequence_id].append_tokens(token_ids)

    def free_sequence(self, sequence_id: int) -> int:
        self._active.pop(sequence_id, None)
        sequence = self._sequences.pop(sequence_id)
        sequence.release_streams()
        return len(sequence.unreported)

    def submit_decode(self, request: DecodeRequest) -> None:
        check_temperature(request.sampling_params.temperature)
        sequence = self._active[request.sequence_id] = self._sequences[request.sequence_id]
        sequence.start_decoding(request, convert_processors(request.logits_processors))

    def update_decode(self, request: DecodeRequest) -> None:
        self._sequences[request.sequence_id].update_request(request)

    def step(self, timeout: float | None) -> StepOutput:
        for sequence_id in [key for key, sequence in self._active.items() if not sequence.request]:
            self._active.pop(sequence_id).release_streams()  # its method has not asked for more tokens
        output = self._read_streams()
        if not output.outputs and self._pool.updated.wait(timeout):
            later = self._read_streams()
            return later._replace(num_forward_passes=output.num_forward_passes + later.num_forward_passes)
        return output

    def close(self) -> None:
        self._pool.close()
        self._sequences.clear()
        self._active.clear()

    def _add_sequence(self, sequence: RemoteSequence) -> int:
        sequence_id = next(self._ids)
        self._sequences[sequence_id] = self._active[sequence_id] = sequence
        return sequence_id

    def _read_streams(self) -> StepOutput:
        """The server's passes are not visible, so the most tokens that one sequence has got stand in for them."""
        self._pool.updated.clear()
        outputs: list[SequenceOutput] = []
        num_forward_passes = 0
        for sequence_id, sequence in self._active.items():
            length = len(sequence.token_ids)
            try:
                outputs += sequence.read_outputs()
            except (HttpError, ValueError) as error:
                if isinstance(error, HttpError) and error.status_code not in _REQUEST_STATUS_CODES:
                    raise
                sequence.request = None
                outputs.append(SequenceOutput(sequence_id, [], [], is_finished=True, error=error))
            num_forward_passes = max(num_forward_passes, len(sequence.token_ids) - length)
        num_running = self._pool.start_streams(self._max_rows, self._look_ahead_rows)
        return StepOutput(outputs, num_forward_passes, max(0, self._look_ahead_rows - num_running))
