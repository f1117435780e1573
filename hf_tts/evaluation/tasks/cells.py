"""The value of a cell as text, as chat messages, or as a JSON-safe value."""

import ast
import json
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

Message = dict[str, Any]

MAX_NESTING_DEPTH = 50

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
# What is left of `\frac`, `\boxed`, `\times` or `\right` when the backslash was read as the start of an escape.
_UNESCAPED_COMMAND = re.compile(
    r"[\a\b\f\v][a-z]{2,}|\t(?:imes|ext(?:bf|it)?(?=\{)|heta|riangle|frac|ilde)\b|\r(?:ight\w*|angle|floor|ceil|ho)\b"
    r"|\n(?:eq|abla|otin)\b(?![.:])|(?P<short>\t(?:an|au|o)|\n(?:e|u|ot|mid))(?![A-Za-z])(?=[^$\n]*\$)"
)
_ESCAPE_LETTERS = str.maketrans("\a\b\f\v\t\r\n", "abfvtrn")


class BadRowError(ValueError):
    """The reason why one row cannot become a problem, as a phrase that follows the row's name."""


def get_cell_text(value: Any) -> str:
    """A cell as text: a chat's last question, a list's items, or the ground truth of a verl record."""
    if isinstance(value, dict):
        return get_cell_text(next((value[key] for key in ("ground_truth", "content", "text") if key in value), None))
    if isinstance(value, list | tuple):
        user_turns = [item for item in value if isinstance(item, dict) and item.get("role") == "user"]
        separator = "\n" if all(isinstance(item, dict) for item in value) else ", "
        return separator.join(map(get_cell_text, user_turns[-1:] or value))
    return "" if value is None or value != value else str(value).strip()


def is_empty_cell(value: Any) -> bool:
    return not value if isinstance(value, dict | list | tuple) else not get_cell_text(value)


def decode_collection(value: Any) -> Any:
    """The list or mapping that a table's cell holds as JSON or as a Python literal. Other values are unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        # Python would join the items of NumPy's ['a' 'b'], and take the `\f` of an unescaped '\frac' as a form feed.
        if not re.search(r"""['"]\s+['"]|(?<!\\)\\(?![\\'"]|n(?![eu]))""", value):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(value.strip())
    return value


def parse_chat(value: Any, column: str) -> list[Message] | None:
    """The turns of an OpenAI or ShareGPT chat, each with its content as text. None if `value` is not a chat."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*['"](?:role|content|from)['"]""", value):
        value = decode_collection(value)
    turns = [value] if isinstance(value, dict) else value
    if not isinstance(turns, list | tuple) or not turns:
        return None
    if not all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns):
        return None
    messages = []
    for turn in turns:
        role = str(turn.get("role", turn.get("from"))).lower()
        extra_fields = {key: item for key, item in turn.items() if key not in ("from", "value") and item is not None}
        content = get_content_text(turn.get("content", turn.get("value")), column)
        messages.append(make_json_safe(extra_fields) | {"role": _ROLES.get(role, role), "content": content})
    return messages


def add_system_message(messages: Sequence[Message], system: str | None) -> list[Message]:
    """A copy of `messages` that starts with `system`. A different system message follows it after a blank line."""
    copies = [dict(message) for message in messages]
    if system and copies and copies[0]["role"] == "system":
        copies[0]["content"] = "\n\n".join(dict.fromkeys([system, copies[0]["content"]]))
    elif system:
        copies.insert(0, {"role": "system", "content": system})
    return copies


def get_content_text(value: Any, column: str) -> str:
    """Text, or a list of `{"type": "text"}` parts, as text. An image or any other part is an error."""
    if isinstance(value, list | tuple):
        return "\n".join(get_content_text(part, column) for part in value).strip()
    if not isinstance(value, dict):
        return get_cell_text(value)
    text_key = next((key for key in ("text", "stem", "content") if value.get(key) is not None), None)
    if not text_key or value.get("type", "text") not in ("text", "input_text", "output_text"):
        description = f"a part of type {value['type']!r}" if "type" in value else f"an object with keys {list(value)}"
        raise BadRowError(f"has {description} under {column!r}, and only text can be asked")
    return get_content_text(value[text_key], column)


def check_cell(value: Any, column: str, *, check_escapes: bool) -> None:
    """Raises BadRowError if any text in `value` was damaged when it was written."""
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            check_cell(item, column, check_escapes=check_escapes)
    elif isinstance(value, str):
        if match := re.search("[\ud800-\udfff]", value):
            raise BadRowError(f"has the lone surrogate {match[0]!a} under {column!r}, which is half of a character")
        for match in _UNESCAPED_COMMAND.finditer(value) if check_escapes else ():
            is_in_formula = value.count("$", 0, match.start()) % 2
            if not match["short"] or is_in_formula:
                command = match[0].translate(_ESCAPE_LETTERS)
                raise BadRowError(
                    f"has the control character {match[0][0]!r} in place of the start of \\{command} under "
                    f"{column!r}. Write each backslash twice, as in \\\\{command}"
                )


def make_json_safe(value: Any, depth: int = 0) -> Any:
    """`value` as lists, mappings, strings, finite numbers and None. Bytes become None, and other objects text."""
    if depth > MAX_NESTING_DEPTH:
        raise BadRowError(f"has a value that is nested more than {MAX_NESTING_DEPTH} levels deep")
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, dict):
        return {make_json_safe(str(key)): make_json_safe(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [make_json_safe(item, depth + 1) for item in value]
    if hasattr(value, "tolist"):  # NumPy and torch
        return make_json_safe(value.tolist(), depth + 1)
    return None if isinstance(value, bytes) else str(value)
