r"""Finds `\boxed{...}` in a reply, in time linear in its length."""

import re
from collections.abc import Callable
from typing import NamedTuple

_COMMAND = r"\\(?:boxed|fbox|framebox)(?![A-Za-z])\s{0,8}"
_BOX = re.compile(_COMMAND + r"(?:(?P<brace>\{)|(?P<number>-?\d++(?:[.,/]\d++)*+)|\Z)")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BOX_OR_BRACE = re.compile(rf"({_COMMAND}\{{)|\\[^a-z]|[{{}}]")

_MAX_GAP_LENGTH = 80  # characters between two boxes of one answer
_MARKUP_GAP = re.compile(r"(?:[\s,;$*]|\\[()\[\],; ]|\\q?quad|\\text\{|\}|and|or|\w(?:_\{?\w\}?)?\s?=)*+")
_ALTERNATIVE = re.compile(r"\b(?:or|alternatively)\b|或", re.IGNORECASE)
_CONJUNCTION = re.compile(r"\b(?:and|while|whereas|as well as)\b|(?<!\\)[,;]|[和与及、，；]")
_SENTENCE_END = re.compile(r"[.!?]\s|。|\n\s*\n")
# After one of these words, a box corrects the previous box, restates it or follows from it.
_SUPERSEDING_WORD = re.compile(
    r"\b(?:no|not|wait|actually|but|however|instead|wrong|mistake|sorry|(?:in)?correct\w*|should|mean|rather|so|thus"
    r"|therefore|hence|then|which|giv\w+|get|yield\w*|that is|i\.e|final|answer|total)\b|所以|因此|不对|答案",
    re.IGNORECASE,
)


class Box(NamedTuple):
    start: int
    end: int
    content: str


def find_boxes(text: str) -> list[Box]:
    """Each outermost box that is closed and not empty."""
    return _scan_boxes(text)[0]


def is_last_box_open(text: str) -> bool:
    """Whether `text` was truncated inside its last box."""
    return _scan_boxes(text)[1]


def is_box_closed(text: str) -> bool:
    r"""Whether `text` holds a complete `\boxed{...}`, which may be empty."""
    depth = 0
    for token in _BOX_OR_BRACE.finditer(text):
        if token[1] or (depth and token[0] == "{"):
            depth += 1
        elif depth and token[0] == "}":
            depth -= 1
            if not depth:
                return True
    return False


def last_box(text: str) -> str | None:
    """The content of the last box, or None if there is none or it is not closed.

    Boxes that one sentence lists are one answer, joined by commas, and a repeated box counts once.
    """
    return ", ".join(dict.fromkeys(_get_last_contents(text, _is_list_gap))) or None


def get_answer_parts(text: str) -> list[str]:
    """The contents of the boxes that no later box supersedes, for a gold answer that has several values."""
    return _get_last_contents(text, lambda gap: not _SUPERSEDING_WORD.search(gap))


def _get_last_contents(text: str, is_joined: Callable[[str], bool]) -> list[str]:
    boxes, is_open = _scan_boxes(text)
    if is_open or not boxes:
        return []
    first_index = len(boxes) - 1
    while first_index and is_joined(text[boxes[first_index - 1].end : boxes[first_index].start]):
        first_index -= 1
    return [box.content for box in boxes[first_index:]]


def _is_list_gap(gap: str) -> bool:
    if len(gap) > _MAX_GAP_LENGTH:
        return False
    if _MARKUP_GAP.fullmatch(gap) or (_ALTERNATIVE.search(gap) and "rather" not in gap and "\n\n" not in gap):
        return True
    return bool(_CONJUNCTION.search(gap)) and not _SENTENCE_END.search(gap) and not _SUPERSEDING_WORD.search(gap)


def _scan_boxes(text: str) -> tuple[list[Box], bool]:
    """The closed boxes, and whether the last box is open."""
    if not _BOX.search(text):
        return [], False
    closing_indices, open_indices = {}, []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            open_indices.append(brace.start())
        elif brace[0] == "}" and open_indices:
            closing_indices[open_indices.pop()] = brace.start()
    boxes: list[Box] = []
    is_open = False
    for match in _BOX.finditer(text):
        if boxes and match.start() < boxes[-1].end:
            continue
        closing_index = closing_indices.get(match.start("brace"))
        is_open = closing_index is None and not match["number"]
        if match["number"]:
            boxes.append(Box(match.start(), match.end(), match["number"]))
        elif closing_index and (content := text[match.end() : closing_index].strip()):
            boxes.append(Box(match.start(), closing_index + 1, content))
    return boxes, is_open
