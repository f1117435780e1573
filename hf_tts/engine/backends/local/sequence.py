"""The local backend's view of a sequence: its tokens, their KV slots, and the decode requests that extend it."""

import sys
from array import array
from collections.abc import Container
from functools import lru_cache
from typing import Any, NamedTuple

from hf_tts.engine.backend import DecodeRequest, ImageInputs, SequenceOutput

IDLE = sys.maxsize  # the priority of a sequence that has no decode request


class Decode:
    """A running `DecodeRequest`, and the log-probabilities that it has not reported yet."""

    __slots__ = (
        "event_token_ids",
        "last_position",
        "logprobs",
        "num_accepted_drafts",
        "packed_params",
        "position",
        "request",
        "stop_argmax_ids",
    )

    def __init__(self, request: DecodeRequest, packed_params: bytes) -> None:
        self.packed_params, self.stop_argmax_ids = packed_params, request.stop_argmax_ids
        self.position, self.last_position = request.position, request.position + request.max_tokens - 1
        self.logprobs: list[float] = []  # of the sequence's last tokens
        self.num_accepted_drafts = 0
        self.set_request(request)

    def set_request(self, request: DecodeRequest) -> None:
        self.request = request
        # A token outside this set, before the last position, needs nothing but to be appended.
        self.event_token_ids = _get_event_token_ids(request.stop_token_ids, request.report_token_ids)


@lru_cache(maxsize=256)
def _get_event_token_ids(stop_token_ids: frozenset[int], report_token_ids: frozenset[int] | None) -> Container[int]:
    """It includes -1, the sampler's error value."""
    return range(-1, sys.maxsize) if report_token_ids is None else stop_token_ids | report_token_ids | {-1}


class DraftNode(NamedTuple):
    """A token that was computed before it was sampled. A sequence that appends it gets its slot and logits."""

    slot: int
    logits_index: int
    children: dict[int, "DraftNode"]


class SequenceRef:
    """What a sequence id names. A fork only adds a reference, and references with equal tokens share one `Sequence`."""

    __slots__ = ("decode", "pending_token_ids", "sequence", "sequence_id")

    def __init__(self, sequence_id: int, sequence: "Sequence", pending_token_ids: list[int]) -> None:
        self.sequence_id, self.sequence = sequence_id, sequence
        self.pending_token_ids = pending_token_ids  # its tokens past the end of `sequence`
        self.decode: Decode | None = None
        sequence.refs.append(self)

    def take_output(self, **details: Any) -> SequenceOutput:
        """The tokens that the decode request has not reported yet."""
        decode, token_ids = self.decode, self.sequence.token_ids
        assert decode
        logprobs, num_accepted_drafts = decode.logprobs, decode.num_accepted_drafts
        decode.logprobs, decode.num_accepted_drafts = [], 0
        start = len(token_ids) + len(self.pending_token_ids) - len(logprobs)
        new_ids = token_ids[start:].tolist() + self.pending_token_ids
        return SequenceOutput(self.sequence_id, new_ids, logprobs, num_accepted_drafts=num_accepted_drafts, **details)


class Sequence:
    """One root-to-leaf path of the prefix tree, and one row of a decode batch."""

    __slots__ = (
        "common_prefix_len",
        "drafts",
        "images",
        "logits_index",
        "next",
        "num_drafts",
        "num_learned_tokens",
        "placeholder_index",
        "previous",
        "priority",
        "prompt_id",
        "refs",
        "runner_state",
        "slots",
        "table_len",
        "table_row",
        "token_ids",
    )

    def __init__(self, token_ids: array, prompt_id: int) -> None:
        self.token_ids, self.prompt_id = token_ids, prompt_id
        self.images: ImageInputs | None = None  # of its prompt
        self.slots = array("i")  # the KV slot of each token that has been computed
        self.refs: list[SequenceRef] = []
        self.priority = IDLE  # the lowest of its decode requests'
        self.previous = self.next = self  # its neighbors in depth-first order
        self.common_prefix_len = 0  # with `previous`
        self.logits_index = -1  # the row of the last forward pass that predicts its next token
        self.placeholder_index = -1  # the row of the unread sampler output that holds its next token
        self.drafts: dict[int, DraftNode] | None = None  # by token id
        self.num_drafts = self.num_learned_tokens = 0
        self.table_row = self.table_len = 0  # the runner's slot table holds `slots[:table_len]` in this row
        self.runner_state: Any = (
            None  # a recurrent state or a row of the model's own cache, with its `num_computed_tokens`
        )

    def update_priority(self) -> None:
        self.priority = IDLE
        for ref in self.refs:
            if ref.decode and ref.decode.request.priority < self.priority:
                self.priority = ref.decode.request.priority
