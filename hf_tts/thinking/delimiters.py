"""A thinking format bound to a tokenizer: the delimiters as tokens and as bytes, and the start of the current turn."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, takewhile

import torch
from transformers import PreTrainedTokenizerBase

from hf_tts.thinking import channels
from hf_tts.thinking.formats import PRESETS, FormatLike, resolve_format
from hf_tts.thinking.messages import Prompt, to_messages
from hf_tts.thinking.templates import ChatTemplate
from hf_tts.thinking.vocabulary import Vocabulary

__all__ = ["Delimiters", "EosLike", "Prompt", "to_messages"]

EosLike = int | Iterable[int] | torch.Tensor | None

_TRAINER_PADDING_ID = -100


class Delimiters:
    """Everything about a thinking format that depends on the tokenizer.

    Args:
        eos_token_id: By default the tokenizer's, and those of the generation config saved beside it.

    Attributes:
        start_ids, end_ids: The tokens that are forced to start and to end a thinking span.
        start_bytes, end_bytes: The bytes that are recognized as doing so, however they were tokenized.
        end_think_token_id: The first token of the end delimiter, or None if only EOS ends thinking.
        end_think_is_reserved: False if that token also occurs in ordinary text, as `</` does.
        end_suffix_ids: The tokens that are forced after it.
        configured_eos_ids: The EOS ids of `eos_token_id` or the saved generation config.
        eos_token_ids: Every id that ends a completion, the chat template's end of turn included.
        has_channels: Whether a gpt-oss message header follows the thinking span.
        encode, render_prompt, encode_prompt, encode_texts: See `ChatTemplate`.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, format: FormatLike = None, eos_token_id: EosLike = None
    ) -> None:
        self.tokenizer = tokenizer
        self.format = resolve_format(tokenizer, format)
        self.vocabulary = Vocabulary.from_tokenizer(tokenizer)
        template = ChatTemplate(tokenizer, self.format, self.vocabulary)
        self.encode, self.render_prompt = template.encode, template.render_prompt
        self.encode_prompt, self.encode_texts = template.encode_prompt, template.encode_texts
        self.turn_markers = template.get_turn_markers()
        self.tool_call_ids = self.turn_markers.tool_call_ids

        self.configured_eos_ids = _to_id_set(template.get_saved_eos_ids() if eos_token_id is None else eos_token_id)
        tokenizer_eos_ids = _to_id_set(tokenizer.eos_token_id if eos_token_id is None else None)
        self.eos_token_ids = self.configured_eos_ids | tokenizer_eos_ids | self.turn_markers.end_of_turn_ids
        self.padding_ids = self.eos_token_ids | _to_id_set(tokenizer.pad_token_id) | {_TRAINER_PADDING_ID}

        self.start_ids, self.end_ids = self.encode(self.format.opener), self.encode(self.format.closer)
        self.start_bytes = self.vocabulary.join(self.start_ids).strip()
        end_bytes = self.vocabulary.join(self.end_ids)
        # With no start delimiter the end delimiter is ordinary prose, and only its leading newlines distinguish it.
        self.end_bytes = end_bytes.strip() if self.start_bytes else end_bytes.rstrip()

        num_leading = self._count_newlines(self.end_ids)
        self.newlines_before_end = max(1, num_leading) if self.start_bytes else 0
        self.newlines_after_end = self._count_newlines(reversed(self.end_ids))
        self.newlines_after_start = max(1, self._count_newlines(reversed(self.start_ids))) if self.start_bytes else 0

        self.end_think_token_id = self.end_ids[num_leading] if self.start_bytes else None
        is_one_token = self.end_think_token_id is None or self.end_bytes in self.vocabulary[self.end_think_token_id]
        self.end_suffix_ids = () if is_one_token else self.end_ids[num_leading + 1 :]
        self.end_think_is_reserved = is_one_token or self.end_think_token_id in self.vocabulary.added_token_ids.values()
        gpt_oss = PRESETS["gpt-oss"]
        is_gpt_oss = (self.format.opener, self.format.closer) == (gpt_oss.opener, gpt_oss.closer)
        self.has_channels = is_gpt_oss and self.vocabulary[self.end_ids[0]] == channels.END

    def find_turn_start(self, token_ids: Sequence[int]) -> int | None:
        """Return the index at which the assistant's current turn starts, or None if `token_ids` does not show it."""
        num_searched = 64 if self.turn_markers.header else len(token_ids)
        while True:
            start = max(0, len(token_ids) - num_searched)
            pieces = list(map(self.vocabulary.__getitem__, token_ids[start:]))
            text = b"".join(pieces)
            offset = self.find_header_end(text, is_whole=start == 0)
            if offset is not None or start == 0:
                break
            num_searched *= 8
        if offset is None and (offset := self._find_open_span(text)) is None:
            return None
        return start + get_token_index(pieces, offset)

    def find_header_end(self, text: bytes, *, is_whole: bool = True) -> int | None:
        """Return the offset after the last assistant header or tool result. `text` may be a suffix of the whole."""
        header = self.turn_markers.header
        markers = (header, *self.turn_markers.tool_result_ends)
        offset = max(
            (text.rfind(marker) + len(marker) for marker in markers if marker and marker in text), default=None
        )
        # gpt-oss starts a new message, with a new header, within the same turn.
        while offset is not None and header == channels.ROLE:
            previous = text.rfind(b"<|start|>", 0, offset - len(header))
            if previous < 0:
                return offset if is_whole else None
            message = text[previous : offset - len(header)]
            if (
                not message.startswith(header)
                or not message.endswith(channels.END)
                or message.startswith(channels.FINAL)
            ):
                break
            offset = previous + len(header)
        return offset

    def count_leading_padding(self, token_ids: Iterable[int]) -> int:
        return len(list(takewhile(self.padding_ids.__contains__, token_ids)))

    def _find_open_span(self, text: bytes) -> int | None:
        """In text with no header, the turn starts with the last thinking span, unless more text follows that."""
        if not self.start_bytes or (offset := text.rfind(self.start_bytes)) < 0:
            return None
        return None if text[offset:].partition(self.end_bytes)[2].strip() else offset

    def _count_newlines(self, token_ids: Iterable[int]) -> int:
        return len(list(takewhile(self.vocabulary.is_newline, token_ids)))


def get_token_index(pieces: Iterable[bytes], offset: int) -> int:
    """Return how many of `pieces` start before byte `offset`."""
    return bisect_left(list(accumulate(map(len, pieces), initial=0)), offset)


def _to_id_set(token_ids: EosLike) -> frozenset[int]:
    if token_ids is None:
        return frozenset()
    tensor = torch.as_tensor(token_ids if isinstance(token_ids, int | torch.Tensor) else [*token_ids])
    return frozenset(tensor.view(-1).tolist())
