"""`hf_tts.parse`: finds the last assistant turn in token ids, text or a pipeline's output."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase
from transformers.utils import ModelOutput

from hf_tts.checks import check_count
from hf_tts.thinking.delimiters import Delimiters, EosLike, get_token_index
from hf_tts.thinking.formats import FormatLike
from hf_tts.thinking.messages import format_assistant_message, to_messages
from hf_tts.thinking.parsing import find_first_token, split_completion
from hf_tts.thinking.records import Completion

type Outputs = torch.Tensor | ModelOutput | str | Mapping[str, Any] | Sequence[Any]


def parse(
    tokenizer: PreTrainedTokenizerBase,
    ids: Outputs,
    *,
    format: FormatLike = None,
    eos_token_id: EosLike = None,
    prompt_length: int | None = None,
) -> list[Completion]:
    """Split generated output into thinking and answer, with one `Completion` for each sequence.

    Args:
        ids: The output of `model.generate`, of shape `(rows, length)` or `(length,)`; or a text or a list of texts,
            with or without the prompt; or the output of a text-generation pipeline.
        prompt_length: The padded length of the prompts in tokens. By default the chat template shows where each ends.
    """
    check_count("prompt_length", prompt_length, optional=True)
    delimiters = Delimiters(tokenizer, format, eos_token_id)
    return [parse_row(delimiters, row, prompt_length) for row in to_rows(delimiters, ids)]


def to_rows(delimiters: Delimiters, outputs: Any) -> list[list[int] | str]:
    """Return each sequence in `outputs` as token ids or as text."""
    outputs = getattr(outputs, "sequences", outputs)
    outputs = outputs.tolist() if hasattr(outputs, "tolist") else outputs
    if isinstance(outputs, str):
        return [outputs]
    if isinstance(outputs, Mapping):
        if "role" in outputs:
            return [format_assistant_message(to_messages([dict(outputs)])[0], delimiters.format)]
        for key in ("generated_token_ids", "generated_text"):
            if key in outputs:
                return to_rows(delimiters, outputs[key])
    elif isinstance(outputs, Sequence):
        if outputs and (isinstance(outputs[0], Integral) or getattr(outputs[0], "ndim", None) == 0):
            return [list(map(int, outputs))]
        if outputs and isinstance(outputs[-1], Mapping) and "role" in outputs[-1]:
            return to_rows(delimiters, outputs[-1])
        return [row for output in outputs for row in to_rows(delimiters, output) or [[]]]
    raise ValueError(f"`ids` must be token ids, text or a pipeline's output, but contains {outputs!r:.80}")


def parse_row(delimiters: Delimiters, row: list[int] | str, prompt_length: int | None) -> Completion:
    """Parse the last assistant turn of one padded sequence."""
    if isinstance(row, str):
        if prompt_length is not None:
            raise ValueError(f"`prompt_length` ({prompt_length}) counts tokens, so it cannot be used with text")
        token_ids, num_prefix_tokens = _encode_turn(delimiters, row)
    elif prompt_length is None:
        token_ids = row[_find_turn(delimiters, row) :]
        num_prefix_tokens = _count_prefix_tokens(delimiters, token_ids)
    elif prompt_length > len(row):
        raise ValueError(f"`prompt_length` is {prompt_length}, but a row of `ids` has only {len(row)} tokens")
    else:
        turn_start = delimiters.find_turn_start(row[:prompt_length])
        num_prefix_tokens = 0 if turn_start is None else prompt_length - turn_start
        token_ids = row[prompt_length - num_prefix_tokens :]
    length = find_first_token(token_ids, delimiters.eos_token_ids) + 1
    if length > len(token_ids):
        length = len(token_ids) - delimiters.count_leading_padding(reversed(token_ids[num_prefix_tokens:]))
    return split_completion(delimiters, token_ids[:length], num_prefix_tokens)


def _find_turn(delimiters: Delimiters, token_ids: list[int]) -> int:
    if (index := delimiters.find_turn_start(token_ids)) is not None:
        return index
    pieces = list(map(delimiters.vocabulary.__getitem__, token_ids))
    if not delimiters.start_bytes or (offset := b"".join(pieces).rfind(delimiters.start_bytes)) < 0:
        raise ValueError("`ids` contains no assistant header. Pass `prompt_length` to give the start of the completion")
    return get_token_index(pieces, offset)


def _count_prefix_tokens(delimiters: Delimiters, token_ids: list[int]) -> int:
    """Return how many tokens of a turn the chat template wrote."""
    prefixes = map(delimiters.encode, delimiters.turn_markers.assistant_prefixes)
    return max((len(prefix) for prefix in prefixes if tuple(token_ids[: len(prefix)]) == prefix), default=0)


def _encode_turn(delimiters: Delimiters, text: str) -> tuple[list[int], int]:
    """Return the tokens of the last assistant turn in `text`, and how many of them belong to the prompt."""
    encoded, start, end = text.encode(), delimiters.start_bytes, delimiters.end_bytes
    if (offset := delimiters.find_header_end(encoded)) is not None:
        token_ids = list(delimiters.encode(encoded[offset:].decode()))
        return token_ids, _count_prefix_tokens(delimiters, token_ids)
    if start and not encoded.lstrip().startswith(start):
        if start in encoded:  # the prompt was decoded without its special tokens
            text = encoded[encoded.rfind(start) :].decode()
        elif end in encoded or "".join(delimiters.turn_markers.assistant_prefixes[:1]).strip().encode() == start:
            # The chat template wrote the start delimiter, and the text is the completion alone.
            return [*delimiters.start_ids, *delimiters.encode(text)], len(delimiters.start_ids)
    return list(delimiters.encode(text)), 0
