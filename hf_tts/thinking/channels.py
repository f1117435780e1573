"""The grammar of gpt-oss's message header, which follows a thinking span and selects an answer or a tool call.

A header is the text after `<|end|>`, such as `<|start|>assistant<|channel|>final<|message|>`.
"""

from hf_tts.thinking.vocabulary import Vocabulary

END = b"<|end|>"
ROLE = b"<|start|>assistant"
MESSAGE = b"<|message|>"
FINAL = ROLE + b"<|channel|>final"
ANALYSIS = ROLE + b"<|channel|>analysis" + MESSAGE

_MAX_HEADER_BYTES = 96
_VALID_PREFIXES = (
    FINAL + MESSAGE,
    FINAL + b" ",
    FINAL + b"<|constrain|>",
    ROLE + b" to=",
    ROLE + b"<|channel|>commentary",
    ROLE + b"<|channel|>analysis to=",
)


def is_final_header(header: bytes) -> bool:
    return header.startswith(FINAL) and MESSAGE in header


def is_incomplete_header(header: bytes) -> bool:
    """Whether `header` may still become that of the `final` or the `analysis` channel."""
    if header.startswith(FINAL):
        return MESSAGE not in header and len(header) < _MAX_HEADER_BYTES
    return FINAL.startswith(header) or ANALYSIS.startswith(header)


def get_invalid_token_ids(vocabulary: Vocabulary, header: bytes) -> frozenset[int]:
    """Return the tokens after which `header` leads neither to an answer nor to a tool call."""
    suffixes = tuple(prefix[len(header) :] for prefix in _VALID_PREFIXES if prefix.startswith(header))
    if not suffixes or b"" in suffixes:
        return frozenset()
    if (key := ("invalid_header_ids", header)) not in vocabulary.cache:
        partial = {suffix[:length] for suffix in suffixes for length in range(1, len(suffix))}
        vocabulary.cache[key] = frozenset(
            token_id for token_id, piece in vocabulary.items() if not (piece in partial or piece.startswith(suffixes))
        )
    return vocabulary.cache[key]


def get_text_to_final(header: bytes) -> str:
    """Return the text that leads from the incomplete `header` to the answer."""
    if (FINAL + MESSAGE).startswith(header):
        return (FINAL + MESSAGE)[len(header) :].decode()
    if header.startswith(FINAL):
        return MESSAGE.decode()
    return (ANALYSIS[len(header) :] + END + FINAL + MESSAGE).decode()  # an empty second thinking span
