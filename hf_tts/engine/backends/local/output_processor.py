"""Tracks the running decode requests, and applies the sampler's output to their sequences."""

import math
from typing import Any

from hf_tts.engine.backend import DecodeRequest, SequenceOutput
from hf_tts.engine.backends.local.prefix_tree import PrefixTree
from hf_tts.engine.backends.local.sampler import AsyncSamplerOutput
from hf_tts.engine.backends.local.sequence import Decode, SequenceRef
from hf_tts.kernels.sampling import SamplerOutput

_SAMPLING_ERROR = "no token can be sampled: the logits are not finite, or the logits processors ban every token"


class OutputProcessor:
    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self.outputs: list[SequenceOutput] = []  # for the frontend
        self.num_decodes = self.num_speculative = 0
        self.num_with_extras = 0  # requests that have logits processors or ask for their distribution
        self.has_nan = False

    def add_decode(self, ref: SequenceRef, decode: Decode) -> None:
        ref.decode = decode
        ref.sequence.priority = min(ref.sequence.priority, decode.request.priority)
        self._count_decode(decode.request, 1)

    def update_decode(self, ref: SequenceRef, request: DecodeRequest) -> None:
        if decode := ref.decode:
            self.num_speculative += bool(request.priority) - bool(decode.request.priority)
            decode.set_request(
                decode.request._replace(priority=request.priority, report_token_ids=request.report_token_ids)
            )
            ref.sequence.update_priority()

    def update_from_output(self, refs: list[SequenceRef], output: SamplerOutput, sampled: AsyncSamplerOutput) -> None:
        has_extras = sampled.errors or sampled.distributions
        for ref, token_id, logprob, argmax_id, argmax_logprob in zip(refs, *output):  # type: ignore[call-overload]
            sequence, decode = ref.sequence, ref.decode
            sequence.placeholder_index = -1
            if not decode:
                continue
            if (
                token_id in decode.event_token_ids
                or argmax_id in decode.stop_argmax_ids
                or decode.position >= decode.last_position
                or len(sequence.refs) > 1
                or has_extras
            ):
                self.process_event(ref, SamplerOutput(token_id, logprob, argmax_id, argmax_logprob), sampled)
                continue
            if len(sequence.slots) > len(sequence.token_ids):  # the running pass is computing it
                sequence.token_ids.append(token_id)
            else:
                self._tree.append_token(sequence, token_id)
            decode.logprobs.append(logprob)
            decode.position += 1

    def process_event(self, ref: SequenceRef, output: SamplerOutput, sampled: AsyncSamplerOutput) -> None:
        """The general case of appending a token: it may be rejected, fork its sequence, or need to be reported."""
        sequence, decode, token_id = ref.sequence, ref.decode, output.token_id
        assert decode
        request, distribution = decode.request, sampled.distributions.get(ref)
        if len(sequence.slots) > len(sequence.token_ids):
            self._tree.convert_placeholder(sequence, token_id)
        if error := sampled.errors.get(ref) or (ValueError(_SAMPLING_ERROR) if token_id < 0 else None):
            self.has_nan |= math.isnan(output.argmax_logprob)
            self.finish_decode(ref, error=error)
        elif not request.max_tokens:
            self.finish_decode(ref, distribution=distribution)
        elif output.argmax_token_id in request.stop_argmax_ids:
            stop_argmax = output.argmax_token_id, output.argmax_logprob
            self.finish_decode(ref, stop_argmax=stop_argmax, distribution=distribution)
        else:
            if len(sequence.refs) > 1:
                self._tree.add_pending_tokens(ref, [token_id])
            else:
                self._tree.append_token(sequence, token_id)
            decode.logprobs.append(output.logprob)
            decode.position += 1
            if token_id in request.stop_token_ids or decode.position > decode.last_position:
                self.finish_decode(ref, distribution=distribution)
            elif token_id in decode.event_token_ids:
                self.outputs.append(ref.take_output(is_finished=False, distribution=distribution))

    def finish_decode(self, ref: SequenceRef, **details: Any) -> None:
        self.outputs.append(ref.take_output(is_finished=True, **details))
        self.remove_decode(ref)
        ref.sequence.update_priority()

    def remove_decode(self, ref: SequenceRef) -> Decode:
        decode, ref.decode = ref.decode, None
        assert decode
        self._count_decode(decode.request, -1)
        return decode

    def _count_decode(self, request: DecodeRequest, change: int) -> None:
        self.num_decodes += change
        if request.priority:
            self.num_speculative += change
        if request.logits_processors or request.num_top_logprobs:
            self.num_with_extras += change
