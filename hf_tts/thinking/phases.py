"""An incremental parser that finds the phase of a completion from its token ids."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from hf_tts.thinking import channels
from hf_tts.thinking.delimiters import Delimiters
from hf_tts.thinking.vocabulary import match_prefix


class Phase(IntEnum):
    START = 0  # only whitespace or part of a delimiter so far
    THINKING = 1
    ANSWER = 2
    DONE = 3  # after EOS


class ParserState(NamedTuple):
    """The parser's state after a prefix of the assistant's turn."""

    phase: Phase
    num_tokens: int = 0  # of the thinking span, or of the answer once that has begun
    uncounted_newlines: int = 0  # newline tokens that may still follow the last delimiter as part of it
    tail: bytes = b"\n"  # the last 3 bytes; in START, all bytes after the leading whitespace
    end_match: int = 0  # the length of the end delimiter's prefix that the text ends with
    start_match: int = 0  # the same for the start delimiter
    closed: bool = False  # an end delimiter or a tool call ended the thinking span
    answer_is_blank: bool = False  # only whitespace follows the end delimiter; tracked if there is no start delimiter
    header: bytes | None = None  # gpt-oss: the message header so far, while it is incomplete
    other_channel: bool = False  # gpt-oss: the answer is not in the `final` channel, so more messages may follow


def get_initial_parser_state(delimiters: Delimiters) -> ParserState:
    return ParserState(Phase.START, tail=b"") if delimiters.start_bytes else ParserState(Phase.THINKING)


def advance_parser(delimiters: Delimiters, state: ParserState, token_id: int) -> ParserState:
    """Return the state after one more token."""
    if state.phase is Phase.DONE or token_id in delimiters.eos_token_ids:
        return state._replace(phase=Phase.DONE)
    piece, end = delimiters.vocabulary[token_id], delimiters.end_bytes
    if state.phase is not Phase.ANSWER and token_id in delimiters.tool_call_ids:
        return ParserState(Phase.ANSWER, num_tokens=1, closed=True)
    if state.phase is Phase.START:
        return _advance_start(delimiters, state, piece)
    if state.header is not None:
        return _advance_header(state.header, piece)
    if state.phase is Phase.THINKING:
        if delimiters.has_channels and token_id == delimiters.end_think_token_id:
            return ParserState(Phase.ANSWER, header=b"")
        if end in end[: state.end_match] + piece:
            return _get_closed_state(delimiters, end[: state.end_match] + piece)
    if state.uncounted_newlines and delimiters.vocabulary.is_newline(token_id):
        return _append_text(delimiters, state, piece, 0, state.uncounted_newlines - 1)
    return _append_text(delimiters, state, piece, 1, 0)


def skip_parser(delimiters: Delimiters, state: ParserState, token_ids: Sequence[int]) -> ParserState:
    """`advance_parser` over tokens that do not change the phase, with no Python work per token."""
    index = 0
    while index < len(token_ids) and (
        state.uncounted_newlines or state.phase is Phase.START or state.header is not None
    ):
        state = advance_parser(delimiters, state, token_ids[index])
        index += 1
    if index == len(token_ids) or state.phase is Phase.DONE:
        return state
    # Only the end of the text matters, if that is longer than any delimiter and is not blank.
    text = delimiters.vocabulary.join(token_ids[max(index, len(token_ids) - 4) :])
    if len(text.strip()) < max(3, len(delimiters.start_bytes), len(delimiters.end_bytes)):
        text = delimiters.vocabulary.join(token_ids[index:])
    return _append_text(delimiters, state, text, len(token_ids) - index, 0)


def _advance_start(delimiters: Delimiters, state: ParserState, piece: bytes) -> ParserState:
    text, start, end = (state.tail + piece).lstrip(), delimiters.start_bytes, delimiters.end_bytes
    if text.startswith(start):
        return ParserState(Phase.THINKING, uncounted_newlines=delimiters.newlines_after_start)
    if text.startswith(end):
        return _get_closed_state(delimiters, text)
    if start.startswith(text) or end.startswith(text):
        return ParserState(Phase.START, state.num_tokens + 1, tail=text)
    if delimiters.has_channels:
        return _advance_header(channels.ROLE, text)
    return ParserState(Phase.ANSWER, state.num_tokens + 1, tail=text)


def _advance_header(header: bytes, piece: bytes) -> ParserState:
    if header.startswith(channels.ANALYSIS):  # a second thinking span, which only `<|end|>` ends
        return ParserState(Phase.ANSWER, header=b"" if piece == channels.END else header)
    header += piece
    if channels.is_final_header(header):
        return ParserState(Phase.ANSWER, closed=True)
    if channels.is_incomplete_header(header):
        return ParserState(Phase.ANSWER, header=header)
    return ParserState(Phase.ANSWER, num_tokens=1, closed=True, other_channel=True)


def _get_closed_state(delimiters: Delimiters, text: bytes) -> ParserState:
    """Return the state after the token that completes the end delimiter, which is in `text`."""
    is_blank = not delimiters.start_bytes and not text.partition(delimiters.end_bytes)[2].strip()
    return ParserState(Phase.ANSWER, 0, delimiters.newlines_after_end, closed=True, answer_is_blank=is_blank)


def _append_text(
    delimiters: Delimiters, state: ParserState, text: bytes, num_new_tokens: int, uncounted_newlines: int
) -> ParserState:
    phase, num_tokens, _, tail, end_match, start_match, closed, is_blank, _, other_channel = state
    if phase is Phase.ANSWER and delimiters.start_bytes:
        start_match = match_prefix(delimiters.start_bytes, start_match, text)
    return ParserState(
        phase,
        num_tokens + num_new_tokens,
        uncounted_newlines,
        (tail + text[-3:])[-3:],
        match_prefix(delimiters.end_bytes, end_match, text),
        start_match,
        closed,
        is_blank and not text.strip(),
        None,
        other_channel,
    )


class AnswerLimits(NamedTuple):
    """The conditions other than EOS that end an answer."""

    max_tokens: int | None = None
    stop_strings: tuple[bytes, ...] = ()

    @staticmethod
    def create(max_tokens: int | None, stop_strings: str | Sequence[str] | None) -> "AnswerLimits":
        strings = [stop_strings] if isinstance(stop_strings, str) else stop_strings or ()
        if not all(isinstance(string, str) and string for string in strings):
            raise ValueError(f"`stop_strings` must be strings that are not empty, but is {stop_strings!r}")
        return AnswerLimits(max_tokens, tuple(string.encode() for string in strings))

    def is_full(self, state: ParserState) -> bool:
        return state.phase is Phase.ANSWER and self.max_tokens is not None and state.num_tokens >= self.max_tokens

    def get_window_size(self, state: ParserState, num_new_tokens: int = 1) -> int:
        """Return how many of the last tokens could contain a stop string that the last `num_new_tokens` completed."""
        if state.phase is not Phase.ANSWER or not self.stop_strings:
            return 0
        return min(state.num_tokens, num_new_tokens + max(map(len, self.stop_strings)))

    def contains_stop_string(self, text: bytes) -> bool:
        return any(string in text for string in self.stop_strings)
