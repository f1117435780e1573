"""The filters that need no model: duplicates, overlap with benchmarks, and questions that text alone cannot answer."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise

from hf_tts.evaluation import Task
from hf_tts.evaluation.tasks.multiple_choice import CHOICE_INSTRUCTION

_NGRAM_LENGTH = 8
_ASYMPTOTE = re.compile(r"\[asy\]|\\begin\{(?:asy|tikzpicture)\}")
_IMAGE = re.compile(
    r"!\[[^\]\n]{0,200}\]\(|\\includegraphics|<img\b|\[img\]|\.(?:png|jpe?g|gif|svg)\b"
    r"|\b(?:figure|diagram|picture|image) (?:below|above|shown)"
    r"|\b(?:shown in|see) (?:the )?(?:figure|diagram|picture)\b",
    re.IGNORECASE,
)
_LINE_ART_CHARACTERS = set("|+-_/\\*=#.o<>^─│┌┐└┘├┤┬┴┼")
_ITEM = re.compile(r"^[ \t]*(?:\(([a-h]|\d{1,2})\)|([a-h]|\d{1,2})[.)])[ \t]", re.MULTILINE | re.IGNORECASE)


def normalize_question(question: str) -> str:
    """The question without letter case and whitespace."""
    return "".join(question.lower().split())


class NgramIndex:
    """The word 8-grams of benchmarks' questions, regardless of letter case and spacing."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._tasks = {ngram: task for task in tasks for problem in task for ngram in _iterate_ngrams(problem.question)}

    def find_overlap(self, question: str) -> Task | None:
        """A benchmark that shares an n-gram with `question`."""
        return next((self._tasks[ngram] for ngram in _iterate_ngrams(question) if ngram in self._tasks), None)


def _iterate_ngrams(question: str) -> Iterator[tuple[str, ...]]:
    question = question.removesuffix(CHOICE_INSTRUCTION)  # which all multiple-choice questions share
    yield (normalize_question(question),)  # matches a question that is shorter than an n-gram
    words = re.findall(r"\w+", question.lower())
    yield from zip(*(words[offset:] for offset in range(_NGRAM_LENGTH)))


def get_quality_issue(question: str) -> str | None:
    """Why the question is unsuitable, or None."""
    if _ASYMPTOTE.search(question):
        return "has a figure in code"
    if _IMAGE.search(question):
        return "refers to an image"
    if sum(map(_is_ascii_art, question.splitlines())) >= 3:
        return "has an ASCII figure"
    items = [(bracketed or plain).lower() for bracketed, plain in _ITEM.findall(question)]
    for has_type in (str.isdigit, str.isalpha):
        numbers = [int(item) if item.isdigit() else ord(item) - ord("a") + 1 for item in items if has_type(item)]
        if any(after not in (1, before + 1) for before, after in pairwise([0, *numbers])):
            return "has broken numbering"
    return None


def _is_ascii_art(line: str) -> bool:
    characters = "".join(line.split())
    return len(characters) >= 2 and sum(character in _LINE_ART_CHARACTERS for character in characters) >= 0.8 * len(
        characters
    )
