"""A sequence on a server: it applies a decode request's bans and stop conditions to the tokens of shared streams."""

import math
from array import array
from collections.abc import Iterator, Sequence

from hf_tts.engine.backend import NO_TOKENS, DecodeRequest, Distribution, SamplingParams, SequenceOutput
from hf_tts.engine.backends.vllm_server.parameters import (
    MAX_LOGIT_BIAS_TOKENS,
    MAX_LOGPROBS,
    NO_PENALTIES,
    Penalties,
    StreamParams,
)
from hf_tts.engine.backends.vllm_server.stream import CompletionStream, Sample, StreamLimits
from hf_tts.engine.backends.vllm_server.stream_pool import StreamPool

MAX_SENT_TOKEN_IDS = 128  # a larger set of bans is applied by rejection sampling, so that a stream can outlast it
NUM_ARGMAX_CANDIDATES = 5  # the raw top tokens that a penalty is assumed able to make the argmax
STREAM_INTERVAL = 4  # tokens in each event, where no method waits for single tokens


class _PendingError(Exception):
    """The server has not yet sent a token that the next position needs."""


class RemoteSequence:
    """Its main stream samples freely. Where that token is banned, a one-token request with bans replaces it."""

    def __init__(self, pool: StreamPool, token_ids: array) -> None:
        self.token_ids, self.priority, self._forced_length = token_ids, 0, 0
        self.request: DecodeRequest | None = None
        self.unreported: list[Sample] = []
        self._pool, self._params, self._num_sampled = pool, StreamParams(), 0
        self._streams: dict[StreamParams, CompletionStream] = {}

    def fork(self, length: int) -> "RemoteSequence":
        """The fork keeps this sequence's streams open, because the frontend truncates a sequence by forking it."""
        child = RemoteSequence(self._pool, self.token_ids[:length])
        child.priority, child._forced_length = self.priority, min(self._forced_length, length)
        child._params, child._streams = self._params, dict(self._streams)
        for stream in self._streams.values():
            stream.readers.add(child)
        return child

    def append_tokens(self, token_ids: Sequence[int]) -> None:
        self.token_ids.extend(token_ids)
        self._forced_length = len(self.token_ids)

    def can_read(self, stream: CompletionStream) -> bool:
        """A stream may also have sampled the forced tokens. To read on would make the samples depend on timing."""
        spans_forced_tokens = stream.params.sampling_params.temperature and stream.prompt_length < self._forced_length
        return not spans_forced_tokens and stream.continues(self.token_ids)

    def update_request(self, request: DecodeRequest) -> None:
        if self.request:
            self.request, self.priority = request, request.priority

    def start_decoding(self, request: DecodeRequest, penalties: Penalties) -> None:
        self.request, self.priority, self._num_sampled = request, request.priority, 0
        self._params = self._choose_params(request, penalties)
        previous, self._streams = set(self._streams.values()), {}
        self._pool.release(self, previous - {self._get_stream(self._params)})

    def release_streams(self) -> None:
        self._pool.release(self, self._streams.values())
        self._streams = {}

    def read_outputs(self) -> Iterator[SequenceOutput]:
        """Consume the tokens that have arrived."""
        try:
            while self.request:
                if output := self._read_position(self.request):
                    yield output
        except _PendingError:
            return

    def _read_position(self, request: DecodeRequest) -> SequenceOutput | None:
        """It changes nothing until all that the position needs has arrived, so it can be called again."""
        sample = self._get_sample(self._params)
        distribution = self._get_distribution(request, sample) if request.num_top_logprobs else None
        stop_argmax = self._find_stop_argmax(request, sample) if request.max_tokens else None
        is_finished = True
        if request.max_tokens and not stop_argmax:
            allowed = self._sample_allowed(self._params, request.banned_token_ids)
            self.token_ids.append(allowed.token_id)
            self.unreported.append(allowed)
            self._num_sampled += 1
            if len(self._streams) > 1 or allowed is not sample:
                is_shared = allowed.token_id == sample.token_id
                main = {self._params: self._streams.pop(self._params)} if is_shared else {}
                self.release_streams()
                self._streams = main
            is_finished = allowed.token_id in request.stop_token_ids or self._num_sampled == request.max_tokens
            if not (is_finished or request.report_token_ids is None or allowed.token_id in request.report_token_ids):
                return None
        samples, self.unreported = self.unreported, []
        self.request = None if is_finished else request
        token_ids, logprobs = [each.token_id for each in samples], [each.logprob for each in samples]
        return SequenceOutput(request.sequence_id, token_ids, logprobs, is_finished, stop_argmax, distribution)

    def _choose_params(self, request: DecodeRequest, penalties: Penalties) -> StreamParams:
        """Rejection sampling is exact unless top-k, top-p or min-p follows the bans. Only then are they sent."""
        sampling, banned_ids = request.sampling_params, request.banned_token_ids
        num_top_logprobs = request.num_top_logprobs and min(MAX_LOGPROBS, request.num_top_logprobs + len(banned_ids))
        if not (sampling.temperature and request.max_tokens):
            return StreamParams(penalties=penalties, num_top_logprobs=num_top_logprobs)
        if sampling == SamplingParams(sampling.temperature):
            banned_ids = NO_TOKENS
        elif len(banned_ids) > MAX_SENT_TOKEN_IDS:
            banned_ids = self._params.banned_token_ids & banned_ids
        num_candidates = 1 if penalties == NO_PENALTIES else NUM_ARGMAX_CANDIDATES
        return StreamParams(sampling, request.rng_key, penalties, banned_ids, max(num_top_logprobs, num_candidates))

    def _find_stop_argmax(self, request: DecodeRequest, sample: Sample) -> tuple[int, float] | None:
        """The argmax after penalties and before bans, if it is in `stop_argmax_ids`."""
        stop_ids, penalties = request.stop_argmax_ids, self._params.penalties
        if not self._params.sampling_params.temperature:
            argmax = sample.token_id, sample.logprob
        elif penalties == NO_PENALTIES:
            argmax = sample.top_logprobs[0]
        else:
            promoted = (pair for pair in penalties.logit_bias if pair[1] > 0)
            if not any(token_id in stop_ids for token_id, _ in (*sample.top_logprobs, *promoted)):
                return None
            argmax = self._get_sample(StreamParams(penalties=penalties))[:2]
        return argmax if argmax[0] in stop_ids else None

    def _sample_allowed(self, params: StreamParams, banned_ids: frozenset[int]) -> Sample:
        """While the sampled token is banned, add it and the other likely banned tokens to `logit_bias`."""
        while (sample := self._get_sample(params)).token_id in banned_ids:
            likely_ids = banned_ids.intersection([sample.token_id, *dict(sample.top_logprobs)])
            sent_ids = params.banned_token_ids | (banned_ids if len(banned_ids) <= MAX_SENT_TOKEN_IDS else likely_ids)
            num_biases = len(sent_ids) + len(params.penalties.logit_bias)
            if sent_ids == params.banned_token_ids or num_biases > MAX_LOGIT_BIAS_TOKENS:
                raise ValueError(
                    f"the server sampled only banned tokens: {len(banned_ids)} are banned at this position, and vLLM's "
                    f"`logit_bias` holds {MAX_LOGIT_BIAS_TOKENS}"
                )
            params = params._replace(banned_token_ids=sent_ids, num_top_logprobs=MAX_LOGPROBS)
        return sample

    def _get_distribution(self, request: DecodeRequest, sample: Sample) -> Distribution:
        """Where the raw top tokens do not give the ranking, each further token takes a greedy request."""
        count, banned_ids, penalties = request.num_top_logprobs, request.banned_token_ids, self._params.penalties
        raw = sample.top_logprobs[: self._params.num_top_logprobs] if penalties == NO_PENALTIES else []
        top_logprobs = [pair for pair in raw if pair[0] not in banned_ids][:count]
        while len(top_logprobs) < count:
            chosen_ids = frozenset(dict(top_logprobs))
            params = StreamParams(penalties=penalties, banned_token_ids=chosen_ids, num_top_logprobs=MAX_LOGPROBS)
            top_logprobs.append(self._sample_allowed(params, banned_ids | chosen_ids)[:2])
        return Distribution(top_logprobs, entropy=math.nan)

    def _get_sample(self, params: StreamParams) -> Sample:
        stream = self._get_stream(params)
        index = len(self.token_ids) - stream.prompt_length
        error = stream.error  # read first: tokens that precede a failure are still used
        if index < len(stream.samples):
            return stream.samples[index]
        raise error or _PendingError

    def _get_stream(self, params: StreamParams) -> CompletionStream:
        stream = self._streams.get(params)
        if stream is None or not stream.covers(len(self.token_ids)):
            limits = self._get_limits() if params == self._params else StreamLimits()
            self._streams[params] = self._pool.acquire(self, params, limits)
            if stream:
                self._pool.release(self, [stream])
        return self._streams[params]

    def _get_limits(self) -> StreamLimits:
        """The stream outlasts the request, up to its horizon, so the next request usually reads on."""
        request = self.request
        assert request
        max_tokens, stop_ids = request.horizon or (request.max_tokens, request.stop_token_ids)
        if not self._params.sampling_params.temperature and len(request.stop_argmax_ids) <= MAX_SENT_TOKEN_IDS:
            stop_ids |= request.stop_argmax_ids
        interval = STREAM_INTERVAL if request.report_token_ids == NO_TOKENS else 1
        return StreamLimits(max_tokens - self._num_sampled, stop_ids, interval)
