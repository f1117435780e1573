"""Chat messages in OpenAI's and ShareGPT's layouts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hf_tts.evaluation.tasks.cells import decode_collection

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class Turn(NamedTuple):
    """`reasoning` is the thinking that the message holds apart from its `content`."""

    role: str
    content: str
    reasoning: str = ""


def is_chat(value: Any) -> bool:
    """Whether `value` is a list of messages."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and ("role" in first or "from" in first)


def parse_chat(value: Any) -> list[Turn]:
    """The turns of a list of messages, or of its text in a table. Raises ValueError unless it is a text-only chat."""
    messages = decode_collection(value)
    if not is_chat(messages) or not all(isinstance(message, Mapping) for message in messages):
        raise ValueError("has a chat that is not a list of messages with `role` or `from`")
    turns = []
    for message in messages:
        role = str(message.get("role") or message.get("from")).lower()
        if message.get("tool_calls"):
            raise ValueError("has a tool call")
        if role not in _ROLES:
            raise ValueError(f"has a message with the unsupported role {role!r}")
        turns.append(Turn(_ROLES[role], *(text.strip() for text in read_message(message))))
    return turns


def read_message(message: Mapping[str, Any]) -> tuple[str, str]:
    """The content and the reasoning of a message or a streamed delta. Content may be a list of typed parts."""
    content = message.get("value") if message.get("content") is None else message["content"]
    reasoning = next((message[name] for name in _REASONING_FIELDS if message.get(name)), "")
    if isinstance(content, list | tuple):
        reasoning_parts = [part for part in content if _get_part_type(part) in _REASONING_FIELDS]
        content = [part for part in content if _get_part_type(part) not in _REASONING_FIELDS]
        reasoning = reasoning or [part.get(part["type"]) or part.get("text") for part in reasoning_parts]
    return _join_text(content), _join_text(reasoning)


def _get_part_type(part: Any) -> str:
    return part.get("type", "text") if isinstance(part, Mapping) else "text"


def _join_text(content: Any) -> str:
    if isinstance(content, list | tuple):
        return "".join(map(_join_text, content))
    if isinstance(content, Mapping):
        if _get_part_type(content) not in ("text", "input_text", "output_text"):
            raise ValueError(f"has content of the unsupported type {content['type']!r}")
        return _join_text(content.get("text"))
    return "" if content is None else str(content)
