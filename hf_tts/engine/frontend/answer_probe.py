"""An intermediate answer: a fork closes the thought, opens a box, and decodes greedily until the box closes."""

import math
from statistics import fmean

from hf_tts.answers import find_boxes
from hf_tts.engine.backend import SamplingParams
from hf_tts.engine.frontend.decoding_sequence import DecodingSequence
from hf_tts.engine.frontend.stop_conditions import Callback
from hf_tts.engine.prompt_state import BOX_ANSWER_PREFIXES
from hf_tts.thinking.budget import ForcedTokens
from hf_tts.thinking.records import Probe

MAX_PROBE_TOKENS = 20


async def decode_probe(parent: DecodingSequence) -> tuple[Probe, DecodingSequence]:
    """The probe, and the fork that holds its tokens, which the caller must free."""
    delimiters, position = parent.prompt.delimiters, len(parent.token_ids)
    prefix_ids = _get_box_prefix_ids(parent)
    fork = parent.fork(0)  # it decodes greedily, so its RNG key is not used
    fork.sampling_params, fork.num_tracked_logprobs, fork.is_probe = SamplingParams(), 0, True
    fork.apply_forced_tokens(None)
    if fork.is_thinking:
        fork.apply_forced_tokens(ForcedTokens(delimiters.end_ids + prefix_ids, cut="confident"))

    start = len(fork.token_ids)
    condition = Callback(lambda: len(fork.token_ids) - start >= MAX_PROBE_TOKENS)
    condition.max_tokens = MAX_PROBE_TOKENS
    await fork.decode(condition)
    if boxes := find_boxes(delimiters.vocabulary.decode([*prefix_ids, *fork.token_ids[start:]])):
        return Probe(position, boxes[0].content, math.exp(fmean(fork.logprobs[start:]))), fork
    return Probe(position, None, None), fork


def _get_box_prefix_ids(sequence: DecodingSequence) -> tuple[int, ...]:
    """The longest prefix that leaves half of `max_answer_tokens` for the box's content, or else the shortest."""
    prefixes = [sequence.prompt.delimiters.encode(prefix) for prefix in BOX_ANSWER_PREFIXES if prefix]
    max_length = (sequence.limits.answer.max_tokens or math.inf) / 2
    return next((prefix for prefix in prefixes if len(prefix) <= max_length), prefixes[-1])
