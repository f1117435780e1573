"""A tokenizer's tokens as bytes.

Delimiters, blank lines and characters can all span tokens, so every search for them works on bytes.
"""

import codecs
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import compress, count, repeat
from typing import Any
from weakref import WeakKeyDictionary

from tokenizers.decoders import ByteLevel
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_LEVEL_TABLE = {ord(character): byte for byte, character in bytes_to_unicode().items()}


class Vocabulary(dict[int, bytes]):
    """Token id to bytes. Ids outside the tokenizer's range, which a padded embedding allows, are empty.

    Attributes:
        added_token_ids: The id of each added or special token, by its text.
        cache: Values that other modules derive from the tokenizer. It lives as long as the tokenizer.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.added_token_ids = get_added_token_ids(tokenizer)
        self.update(enumerate(_read_pieces(tokenizer, self.added_token_ids)))
        self.cache: dict[tuple, Any] = {}
        self._completing: dict[tuple[bytes, int], frozenset[int]] = {}
        self._extending: dict[tuple[bytes, int], frozenset[int] | None] = {}
        self._matching: dict[bytes, frozenset[int]] = {}

    def __missing__(self, token_id: int) -> bytes:
        return b""

    @staticmethod
    def from_tokenizer(tokenizer: PreTrainedTokenizerBase) -> "Vocabulary":
        vocabulary = _VOCABULARIES.get(tokenizer)
        if (
            vocabulary is None
            or len(vocabulary) != len(tokenizer)
            or vocabulary.added_token_ids != get_added_token_ids(tokenizer)
        ):
            vocabulary = _VOCABULARIES[tokenizer] = Vocabulary(tokenizer)
        return vocabulary

    def join(self, token_ids: Iterable[int]) -> bytes:
        return b"".join(map(self.__getitem__, token_ids))

    def decode(self, token_ids: Iterable[int]) -> str:
        return self.join(token_ids).decode(errors="replace")

    def is_newline(self, token_id: int) -> bool:
        return bool(self[token_id]) and not self[token_id].strip(b"\r\n")

    def get_tokens_matching(self, pattern: bytes) -> frozenset[int]:
        """Return the tokens in which the regular expression `pattern` has a match."""
        if pattern not in self._matching:
            self._matching[pattern] = frozenset(compress(self, map(re.compile(pattern).search, self.values())))
        return self._matching[pattern]

    def get_tokens_completing(self, marker: bytes, num_matched: int) -> frozenset[int]:
        """Return the tokens that complete `marker` after its first `num_matched` bytes."""
        if (key := (marker, num_matched)) not in self._completing:
            prefix, last_byte = marker[:num_matched], marker[-1]
            self._completing[key] = frozenset(
                token_id for token_id, piece in self.items() if last_byte in piece and marker in prefix + piece
            )
        return self._completing[key]

    def get_tokens_extending(self, marker: bytes, num_matched: int) -> frozenset[int] | None:
        """Return the tokens that can extend a partial match of `marker` beyond `num_matched` bytes.

        Until one of them occurs, `get_tokens_completing` is constant. Return None if there is no such guarantee.
        """
        if (key := (marker, num_matched)) not in self._extending:
            self._extending[key] = self._find_tokens_extending(marker, num_matched)
        return self._extending[key]

    @cached_property
    def partial_utf8_token_ids(self) -> dict[int, frozenset[int]]:
        """For n from 1 to 3, the tokens that end in a UTF-8 character with at least n bytes missing."""
        missing = {token_id: count_missing_bytes(piece) for token_id, piece in self.items() if not piece.isascii()}
        return {n: frozenset(token_id for token_id in missing if missing[token_id] >= n) for n in (1, 2, 3)}

    def _find_tokens_extending(self, marker: bytes, num_matched: int) -> frozenset[int] | None:
        completing = self.get_tokens_completing(marker, 0)
        # Whitespace is frequent in text, so a match of only the marker's leading whitespace is allowed if possible.
        for limit in (max(num_matched, len(marker) - len(marker.lstrip())), num_matched):
            if all(self.get_tokens_completing(marker, length) == completing for length in range(limit + 1)):
                ends = range(limit + 1, len(marker))
                prefixes = tuple(marker[:end] for end in ends)
                infixes = {marker[start:end] for start in range(1, limit + 1) for end in ends}
                return completing.union(
                    token_id for token_id, piece in self.items() if piece.endswith(prefixes) or piece in infixes
                )
        return None


_VOCABULARIES: WeakKeyDictionary[PreTrainedTokenizerBase, Vocabulary] = WeakKeyDictionary()


def is_mistral_common(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether this is a `MistralCommonBackend`, which has no Jinja template and encodes no text as a special token."""
    return any(cls.__name__ == "MistralCommonBackend" for cls in type(tokenizer).__mro__)  # needs no import


def get_added_token_ids(tokenizer: PreTrainedTokenizerBase) -> dict[str, int]:
    if is_mistral_common(tokenizer):
        return dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids))
    return {token.content: token_id for token_id, token in tokenizer.added_tokens_decoder.items()}


def _read_pieces(tokenizer: Any, added_token_ids: dict[str, int]) -> list[bytes]:
    """Return the bytes of every token, in order of id."""
    token_ids = range(len(tokenizer))
    if is_mistral_common(tokenizer):
        backend = tokenizer.tokenizer.instruct_tokenizer.tokenizer
        if hasattr(backend, "id_to_byte_piece"):
            pieces = list(map(backend.id_to_byte_piece, token_ids))
        else:
            pieces = [_parse_raw_token(token.replace("▁", " ")) for token in map(backend.id_to_piece, token_ids)]
    elif tokenizer.is_fast and isinstance(tokenizer.backend_tokenizer.decoder, ByteLevel):
        tokens = map(tokenizer.backend_tokenizer.id_to_token, token_ids)
        pieces = [(token or "").translate(_BYTE_LEVEL_TABLE).encode("latin-1", "replace") for token in tokens]
    else:
        # Decoding after another token keeps the leading space that SentencePiece strips from a text's first token.
        anchor_id = tokenizer.encode("a", add_special_tokens=False)[-1]
        pairs = [[anchor_id], *([anchor_id, token_id] for token_id in token_ids)]
        decode = tokenizer.backend_tokenizer.decode_batch if tokenizer.is_fast else tokenizer.batch_decode
        anchor, *texts = decode(pairs, skip_special_tokens=False)
        return [
            _parse_raw_token(tokenizer.convert_ids_to_tokens(token_id), byte_level=True)
            if "\ufffd" in text
            else text[len(anchor) :].encode()
            for token_id, text in enumerate(texts)
        ]
    added_pieces = {token_id: text.encode() for text, token_id in added_token_ids.items()}
    return list(map(added_pieces.get, token_ids, pieces))


def _parse_raw_token(token: str, *, byte_level: bool = False) -> bytes:
    """Return the bytes of a vocabulary entry such as `<0xE2>`, or of one in GPT-2's byte-level alphabet."""
    if re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
        return bytes.fromhex(token[3:-1])
    if byte_level and all(ord(character) in _BYTE_LEVEL_TABLE for character in token):
        return token.translate(_BYTE_LEVEL_TABLE).encode("latin-1")
    return token.encode()


def decode_pieces(pieces: list[bytes]) -> list[str]:
    """Return the text of each piece. A character that spans pieces belongs to the last of them."""
    try:
        return list(map(bytes.decode, pieces))
    except UnicodeDecodeError:
        texts = list(map(bytes.decode, pieces, repeat("utf-8"), repeat("replace")))
    decoder, end = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0
    for start in list(compress(count(), map(str.__contains__, texts, repeat("\ufffd")))):
        while end < len(pieces) and (end <= start or decoder.getstate()[0]):
            end = max(end, start)
            texts[end] = decoder.decode(pieces[end])
            end += 1
    return texts


def count_missing_bytes(text: bytes) -> int:
    """Return how many more bytes the last UTF-8 character of `text` needs."""
    for num_bytes, byte in enumerate(text[:-4:-1], start=1):
        if byte < 0x80 or byte > 0xF4:
            return 0
        if byte >= 0xC0:
            return max(0, 2 + (byte >= 0xE0) + (byte >= 0xF0) - num_bytes)
    return 0


def match_prefix(marker: bytes, num_matched: int, text: bytes) -> int:
    """Return the length of the longest proper prefix of `marker` that ends `marker[:num_matched] + text`."""
    text = marker[:num_matched] + text[-len(marker) :]
    index = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while index >= 0 and not marker.startswith(text[index:]):
        index = text.find(marker[0], index + 1)
    return len(text) - index if index >= 0 else 0
