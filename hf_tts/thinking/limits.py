"""How a length limit is divided between the delimiters, the thinking span and the answer."""

from typing import NamedTuple

from hf_tts.thinking.delimiters import Delimiters
from hf_tts.thinking.phases import ParserState, Phase

_MAX_DEFAULT_ANSWER_TOKENS = 1024


class LengthLimits(NamedTuple):
    token_limit: int  # the most thinking tokens that fit, those in the prompt included
    max_answer_tokens: int | None
    min_new_tokens: int  # the delimiters and the answer; a smaller `max_new_tokens` cannot be met


def compute_length_limits(
    delimiters: Delimiters, parser_state: ParserState, max_new_tokens: int, max_answer_tokens: int | None = None
) -> LengthLimits:
    """Divide `max_new_tokens` for a prompt that ends in `parser_state`.

    By default the answer gets a quarter, and at most 1,024 tokens. After a closed thinking span it gets all.
    """
    if parser_state.phase >= Phase.ANSWER:
        return LengthLimits(max_new_tokens - 1, max_answer_tokens, 1)
    answer_tokens = max_answer_tokens or max(1, min(_MAX_DEFAULT_ANSWER_TOKENS, max_new_tokens // 4))
    if parser_state.phase is Phase.START:
        ends_with_newline = delimiters.vocabulary.is_newline(delimiters.start_ids[-1])
        start_tokens, prompt_thinking_tokens = len(delimiters.start_ids) + (not ends_with_newline), 0
    else:
        start_tokens, prompt_thinking_tokens = parser_state.uncounted_newlines, parser_state.num_tokens
    reserved = start_tokens + len(delimiters.end_ids) + answer_tokens
    return LengthLimits(max_new_tokens - reserved + prompt_thinking_tokens, answer_tokens, reserved)
