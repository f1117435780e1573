"""From token ids to a `Completion`: split a turn into its thinking span and its answer."""

from collections.abc import Collection
from itertools import accumulate, compress, count

from hf_tts.thinking import channels
from hf_tts.thinking.delimiters import Delimiters, get_token_index
from hf_tts.thinking.phases import ParserState, Phase, advance_parser, get_initial_parser_state, skip_parser
from hf_tts.thinking.records import Completion
from hf_tts.thinking.vocabulary import decode_pieces


def split_completion(delimiters: Delimiters, token_ids: list[int], num_prefix_tokens: int) -> Completion:
    """Parse the tokens that follow the assistant header, of which the first `num_prefix_tokens` are the prompt's."""
    pieces = list(map(delimiters.vocabulary.__getitem__, token_ids))
    length = find_first_token(token_ids, delimiters.eos_token_ids)
    state, index = get_initial_parser_state(delimiters), 0
    while index < length and state.phase is Phase.START:
        state, index = advance_parser(delimiters, state, token_ids[index]), index + 1

    text = b"".join(pieces[:length])
    thinking_state, thinking_start = state, index
    has_thinking = state.phase is Phase.THINKING
    if has_thinking:
        state, index = _skip_thinking(delimiters, state, token_ids[:length], pieces, text, index)
    thinking_end = index
    # Pass the rest of the end delimiter: its newlines, or gpt-oss's message header.
    while index < length and (state.header is not None or state.uncounted_newlines):
        if state.header is None and not delimiters.vocabulary.is_newline(token_ids[index]):
            break
        state, index = advance_parser(delimiters, state, token_ids[index]), index + 1

    text = text.lstrip().removeprefix(delimiters.start_bytes) if delimiters.start_bytes else text
    answer: bytes | None
    if state.phase is Phase.THINKING:
        thinking, answer, num_thinking_tokens, index = text, None, state.num_tokens, len(token_ids)
    elif not state.closed and state.header is None:
        thinking, answer, num_thinking_tokens, index = b"", text, 0, 0
    else:
        last_id = token_ids[thinking_end - 1]
        if last_id in delimiters.tool_call_ids:
            index = thinking_end = thinking_end - 1
            answer = b"".join(pieces[index:length])
            thinking = text[: len(text) - len(answer)]
        elif delimiters.has_channels:
            thinking_end -= 1
            thinking, answer, index = _split_channels(pieces[:length], text, state, index, has_thinking)
        else:
            thinking, _, answer = text.partition(delimiters.end_bytes)
            thinking_end = _find_end_delimiter(delimiters, pieces, thinking_end)
        num_thinking_tokens = 0
        if has_thinking:
            for _ in range(delimiters.newlines_before_end):
                thinking_end -= thinking_end > 0 and delimiters.vocabulary.is_newline(token_ids[thinking_end - 1])
            num_thinking_tokens = _count_tokens(delimiters, thinking_state, token_ids[thinking_start:thinking_end])
    return Completion(
        token_ids=token_ids[num_prefix_tokens:],
        token_texts=decode_pieces(pieces)[num_prefix_tokens:],
        thinking=thinking.decode(errors="replace").strip(),
        answer=None if answer is None else answer.decode(errors="replace").strip(),
        thinking_tokens=num_thinking_tokens,
        answer_start=max(0, (len(token_ids) if answer is None else index) - num_prefix_tokens),
        stop_reason="truncated" if answer is None else None,
        finished=length < len(token_ids) and answer is not None,
    )


def _skip_thinking(
    delimiters: Delimiters, state: ParserState, token_ids: list[int], pieces: list[bytes], text: bytes, start: int
) -> tuple[ParserState, int]:
    """Return the state and the index after the token that ends the thinking span, which starts at index `start`."""
    marker = channels.END if delimiters.has_channels else delimiters.end_bytes
    end = start + find_first_token(token_ids[start:], delimiters.tool_call_ids)
    if delimiters.has_channels:
        end = min(end, start + find_first_token(token_ids[start:], {delimiters.end_think_token_id}))
    elif (offset := text.find(marker, sum(map(len, pieces[:start])))) >= 0:
        # Counted from the end, because the answer is usually much shorter than the thinking span.
        answer_bytes = len(text) - offset - len(marker)
        lengths = accumulate(map(len, reversed(pieces[: len(token_ids)])))
        end = min(end, len(token_ids) - 1 - next(compress(count(), map(answer_bytes.__lt__, lengths))))
    if end == len(token_ids):
        return state._replace(num_tokens=_count_tokens(delimiters, state, token_ids[start:])), end
    state = skip_parser(delimiters, state, token_ids[max(start, end - 4 * len(marker)) : end])
    return advance_parser(delimiters, state, token_ids[end]), end + 1


def _count_tokens(delimiters: Delimiters, state: ParserState, token_ids: list[int]) -> int:
    """Return how many of `token_ids`, which follow the start delimiter, count as thinking tokens."""
    head = token_ids[: state.uncounted_newlines]
    return skip_parser(delimiters, state, head).num_tokens + len(token_ids) - len(head)


def _find_end_delimiter(delimiters: Delimiters, pieces: list[bytes], end: int) -> int:
    """Return the index of the first token of the end delimiter that `pieces[end - 1]` completes."""
    index, text = end, b""
    while delimiters.end_bytes not in text:
        index -= 1
        text = pieces[index] + text
    starts_inside_token = text.partition(delimiters.end_bytes)[0].strip() and index + 1 < end
    return index + 1 if starts_inside_token else index


def _split_channels(
    pieces: list[bytes], text: bytes, state: ParserState, header_end: int, has_thinking: bool
) -> tuple[bytes, bytes | None, int]:
    """Return gpt-oss's thinking, its answer and the answer's first index. A tool call keeps its channel header."""
    thinking = b""
    if has_thinking:
        spans = text[: len(text) - sum(map(len, pieces[header_end:]))].split(channels.END + channels.ANALYSIS)
        thinking = b"\n\n".join(span.partition(channels.END)[0] for span in spans)
    if state.header is not None:
        return thinking, None if state.header.startswith(channels.ANALYSIS) else b"", len(pieces)
    if state.other_channel:
        role_offset = b"".join(pieces[:header_end]).rfind(channels.END + channels.ROLE)
        offset = 0 if role_offset < 0 else role_offset + len(channels.END + channels.ROLE)
        header_end = get_token_index(pieces, offset)
    return thinking, b"".join(pieces[header_end:]), header_end


def find_first_token(token_ids: list[int], targets: Collection[int | None]) -> int:
    """Return the index of the first token in `targets`, or the length if there is none."""
    return next(compress(count(), map(targets.__contains__, token_ids)), len(token_ids)) if targets else len(token_ids)
