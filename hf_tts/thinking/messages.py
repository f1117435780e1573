"""Chat messages: validation, and the text of an assistant message that is to be continued."""

from collections.abc import Sequence
from typing import Any

from hf_tts.thinking.formats import ThinkingFormat

Message = dict[str, Any]
Prompt = str | Sequence[Message]

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class ImagePlaceholder(dict[str, str]):
    """A content part in place of an image that the engine has loaded. Any other image part would be dropped."""


def to_messages(prompt: Prompt) -> list[Message]:
    """Return a question as a chat of one message, or a validated copy of a chat in which each text is a string."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    messages: list[Any] = list(prompt) if isinstance(prompt, Sequence) else []
    if not messages or not all(isinstance(message, dict) and "role" in message for message in messages):
        raise ValueError(f"each of `prompts` must be a question or a list of chat messages, but one is {prompt!r:.80}")
    return [message | {"content": _normalize_content(message, index)} for index, message in enumerate(messages)]


def to_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def format_assistant_message(message: Message, format: ThinkingFormat) -> str:
    """Return the text that a model generates for `message`. With no content, the thinking span is left open."""
    content = message["content"]
    reasoning = next((message[field] for field in _REASONING_FIELDS if message.get(field)), "")
    if isinstance(content, list):
        reasoning += "".join(part["thinking"] for part in content if part["type"] == "thinking")
        content = "".join(part["text"] for part in content if part["type"] == "text")
    if not reasoning:
        return content
    if not content:
        return format.opener + reasoning
    return format.opener + reasoning.rstrip("\n") + format.closer + content


def _normalize_content(message: Message, index: int) -> Any:
    """Join text parts, which many chat templates would print as a list, and reject parts that they would drop."""
    content = message.get("content")
    if content is None:
        return ""
    if not isinstance(content, list | tuple):
        return content
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    if message["role"] == "tool" and not all(isinstance(part, dict) and "type" in part for part in parts):
        return content  # a tool's result may be any JSON value
    for part in parts:
        if isinstance(part, ImagePlaceholder):
            continue
        part_type = part.get("type") if isinstance(part, dict) else type(part).__name__
        if part_type not in ("text", "thinking") or not isinstance(part.get(part_type), str):
            raise ValueError(
                f"the content of message {index} has a part of type {part_type!r}, but only text parts, such as "
                "{'type': 'text', 'text': 'Hello'}, are supported here. Images need hf_tts.generate or Engine"
            )
    return "".join(part["text"] for part in parts) if all(part["type"] == "text" for part in parts) else parts
