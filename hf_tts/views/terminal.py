"""Text for a terminal, in which nothing that a model wrote can act as a control sequence."""

import codecs
import re
from typing import Any, TextIO

from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_FORCED_STYLE = Style(color="yellow", bold=True)


def escape_control_characters(text: object) -> str:
    """`text` with a backslash escape for each control character other than tab and line feed."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], str(text))


def format_single_line(text: object) -> str:
    return escape_control_characters(" ".join(str(text).split()))


class TerminalStreamer:
    """Prints a completion as it grows. Forced text is highlighted, or set in ⟦brackets⟧ where there is no color.

    Args:
        token_bytes: The bytes of each token id.
    """

    def __init__(self, token_bytes: dict[int, bytes], file: TextIO) -> None:
        self._token_bytes, self._console = token_bytes, Console(file=file, force_jupyter=False)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._has_color = bool(self._console.color_system) and not self._console.no_color
        self._was_forced = False

    def put(self, tokens: Any) -> None:
        if tokens.ndim == 1:  # the prompt comes as a batch
            self._write_tokens(tokens.tolist(), is_forced=False)

    def put_forced(self, tokens: Any) -> None:
        self._write_tokens(tokens.tolist(), is_forced=True)

    def end(self) -> None:
        self._write_tokens([], is_forced=False)
        self._console.line()

    def _write_tokens(self, token_ids: list[int], is_forced: bool) -> None:
        text = self._decoder.decode(b"".join(self._token_bytes[token_id] for token_id in token_ids))
        bracket = "" if self._has_color or is_forced == self._was_forced else "⟦" if is_forced else "⟧"
        self._was_forced = is_forced
        style = _FORCED_STYLE if is_forced and self._has_color else None
        self._console.print(Segments([Segment(bracket + escape_control_characters(text), style)]), crop=False)
