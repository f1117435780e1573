"""Splits a reply into its thinking and its answer, and detects truncation."""

import re

from hf_tts.answers import find_boxes, is_box_closed
from hf_tts.thinking.formats import PRESETS

OPENTHOUGHTS_DELIMITERS = ("<|begin_of_thought|>", "<|end_of_thought|>")
_DELIMITERS = [
    *((format.opener.strip(), format.closer.strip()) for format in PRESETS.values() if format.opener),
    OPENTHOUGHTS_DELIMITERS,
]
_ANSWER_TAGS = {"<|begin_of_solution|>": "<|end_of_solution|>", "<answer>": "</answer>"}
# What remains of the s1 and gpt-oss delimiters after decoding with `skip_special_tokens=True`.
_STRIPPED_DELIMITERS = [("think\n", "\nanswer\n"), ("analysis", "assistantfinal")]
_FINAL_ANSWER = re.compile(r"^[*# \t]{0,8}Final Answer[*: \t]*", re.MULTILINE | re.IGNORECASE)


def split_at_delimiters(reply: str) -> tuple[str, str] | None:
    """The thinking and the answer, or None if `reply` has no known delimiters. Unclosed thinking has no answer."""
    reply = reply.strip()
    opened = [pair for pair in _DELIMITERS if reply.startswith(pair[0])]
    closed = sorted((pair for pair in opened or _DELIMITERS if pair[1] in reply), key=lambda pair: reply.find(pair[1]))
    if not (closed or opened):
        return None
    start_delimiter, end_delimiter = (closed or opened)[0]
    thinking, _, answer = reply.partition(end_delimiter)
    return thinking.removeprefix(start_delimiter).strip(), _remove_answer_tags(answer.strip())


def split_reply(reply: str) -> tuple[str, str]:
    """The thinking and the answer, which is empty if the reply ends before one is complete.

    A reply with no delimiters is split at its last "Final Answer" line, or else at the paragraph of its last box.
    """
    reply = reply.strip()
    if parts := split_at_delimiters(reply):
        return parts
    for start_delimiter, end_delimiter in _STRIPPED_DELIMITERS:
        if reply.startswith(start_delimiter) and reply.count(end_delimiter) == 1:
            thinking, _, answer = reply.removeprefix(start_delimiter).partition(end_delimiter)
            return thinking.strip(), answer.strip()
    if headings := list(_FINAL_ANSWER.finditer(reply)):
        start, answer_end = headings[-1].span()
    elif boxes := find_boxes(reply):
        start, answer_end = max(0, reply.rfind("\n\n", 0, boxes[-1][0])), boxes[-1][1]
    else:
        return reply, ""
    remainder = reply[answer_end:].strip()
    ends_mid_sentence = bool(re.search(r"\.\s|\n\n", remainder) and re.search(r"[^\W\d]|,", remainder[-1]))
    if ends_mid_sentence or (headings and not remainder):
        return reply, ""
    return reply[:start].strip(), reply[start:].strip()


def is_reasoning_reply(text: str) -> bool:
    """Whether `text` has thinking delimiters or a "Final Answer" line, as a reasoning model's reply does."""
    return bool(split_at_delimiters(text) or _FINAL_ANSWER.search(text))


def ends_inside_box(answer: str) -> bool:
    start = answer.rfind("\\boxed{")
    return start >= 0 and not is_box_closed(answer[start:])


def _remove_answer_tags(answer: str) -> str:
    for start_tag, end_tag in _ANSWER_TAGS.items():
        if answer.startswith(start_tag):
            content, found_end_tag, _ = answer.removeprefix(start_tag).partition(end_tag)
            return content.strip() if found_end_tag else ""
    return answer
