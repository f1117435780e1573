"""The options of a multiple-choice row, and the one that its gold answer names by letter, index or text."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from hf_tts.answers.choices import parse_choice
from hf_tts.evaluation.sources.rows import normalize_column_name
from hf_tts.evaluation.tasks.cells import BadRowError, decode_collection, get_cell_text, get_content_text

LETTERS = "ABCDEFGHIJ"
LABEL_SEQUENCES = (LETTERS, "0123456789", "123456789")

_INDEX = re.compile(r"(\d\d?)(?:\.0)?")  # pandas writes integers as floats beside a missing value
CHOICE_INSTRUCTION = "Answer with the letter of the right choice."
_LETTER, _TEXT, _INDEX_FROM_0, _INDEX_FROM_1 = "a letter", "an option's text", "an index from 0", "an index from 1"


def parse_options(value: Any, column: str) -> list[str]:
    """The text of each option, from a list, a mapping from letters, ARC's labels and texts, or one labeled string."""
    value = decode_collection(value)
    if isinstance(value, str):
        value = _split_labeled_text(value, column)
    elif isinstance(value, dict) and "text" in value:
        labels, texts = value.get("label"), value["text"]
        value = dict(zip(map(str, labels), texts)) if isinstance(labels, list) and isinstance(texts, list) else texts
    elif isinstance(value, list) and all(isinstance(item, dict) and "label" in item for item in value):
        value = {str(item["label"]): item for item in value}
    if isinstance(value, dict):
        items = {str(key).upper(): item for key, item in value.items() if item is not None}
        if not any(labels.startswith("".join(sorted(items))) for labels in LABEL_SEQUENCES):
            raise BadRowError(f"has options under {column!r} whose labels are not A, B, C and so on: {list(value)}")
        value = [items[label] for label in sorted(items)]
    if not isinstance(value, list | tuple):
        raise BadRowError(f"has {value!r:.40} under {column!r}, which is not a list of options")
    return check_options([get_content_text(item, column) for item in value])


def check_options(options: list[str]) -> list[str]:
    """The options without empty ones at the end, and without labels if they all have theirs."""
    while options and not options[-1]:
        options = options[:-1]
    if not 2 <= len(options) <= len(LETTERS):
        raise BadRowError(f"has {len(options)} options, and multiple choice needs from 2 to {len(LETTERS)}")
    if "" in options:
        raise BadRowError(f"has nothing for option {LETTERS[options.index('')]}")
    labels = [re.match(rf"\(?{letter}\s?[).:]\s*(?=\S)", text, re.IGNORECASE) for letter, text in zip(LETTERS, options)]
    return [text[label.end() :] if label and all(labels) else text for label, text in zip(labels, options)]


def format_question(question: str, options: Sequence[str]) -> str:
    """The question with its options, unless it already lists them."""
    pairs = list(zip(LETTERS, options))
    if all(text in question and re.search(rf"\b{letter}[).:]\s*{re.escape(text)}", question) for letter, text in pairs):
        return f"{question}\n\n{CHOICE_INSTRUCTION}"
    return "\n\n".join([question, "\n".join(f"{letter}) {text}" for letter, text in pairs), CHOICE_INSTRUCTION])


def shuffle_options(question: str, correct: str, incorrect: Iterable[str], seed: int) -> tuple[list[str], str]:
    """The options in an order that depends on `seed` and the question, and the letter of the correct one."""
    options = [correct, *filter(None, incorrect)]
    order = random.Random(f"{seed} {question}").sample(range(len(options)), len(options))
    return [options[index] for index in order], LETTERS[order.index(0)]


class AnswerKey:
    """Converts gold answers to letters.

    The gold answer 2 may be an index from 0, an index from 1 or an option's text, and A a letter or a blood type. The
    reading that fits the most rows of the task is used for all of them.
    """

    def __init__(self, rows: Iterable[tuple[list[str], str]], column: str, first_index: int | None) -> None:
        """`rows` has the options and the gold answer of each row. `first_index` applies if both index bases fit."""
        self._column = column
        self._counts = Counter(
            (_is_index(gold), name) for options, gold in rows for name in _get_readings(options, gold)
        )
        if self._counts[True, _INDEX_FROM_0] == self._counts[True, _INDEX_FROM_1] and first_index is not None:
            del self._counts[True, _INDEX_FROM_0 if first_index else _INDEX_FROM_1]
        if re.search("index|idx|label", normalize_column_name(column)):
            del self._counts[True, _TEXT]

    def get_letter(self, options: list[str], gold: str) -> str:
        counts = {name: self._counts[_is_index(gold), name] for name in (_LETTER, _TEXT, _INDEX_FROM_0, _INDEX_FROM_1)}
        readings = _get_readings(options, gold)
        max_count = max(counts.values() if _is_index(gold) else (counts[name] for name in readings), default=0)
        readings = {name: index for name, index in readings.items() if counts[name] == max_count > 0}
        if len(set(readings.values())) == 1:
            return LETTERS[next(iter(readings.values()))]
        reason = f"may be {' or '.join(readings)}" if readings else f"names none of its {len(options)} options"
        raise BadRowError(f"has {gold!r:.60} under {self._column!r}, which {reason}. Write the option's letter")


def _is_index(gold: str) -> bool:
    return bool(_INDEX.fullmatch(gold))


def _get_readings(options: list[str], gold: str) -> dict[str, int]:
    """The index of the option that `gold` names, under each reading that fits."""
    indices: dict[str, int] = {}
    if match := _INDEX.fullmatch(gold):
        indices |= {_INDEX_FROM_0: int(match[1]), _INDEX_FROM_1: int(match[1]) - 1}
    choice = parse_choice(re.sub(r"(?i)^(?:option|choice)[ _]?", "", gold.upper() if len(gold) == 1 else gold))
    if choice and (not choice.value or options[LETTERS.index(choice.letter) :][:1] == [choice.value]):
        indices[_LETTER] = LETTERS.index(choice.letter)
    matches = [index for index, text in enumerate(options) if text == gold]
    matches = matches or [index for index, text in enumerate(options) if text.casefold() == gold.casefold()]
    if len(matches) == 1:
        indices[_TEXT] = matches[0]
    return {name: index for name, index in indices.items() if 0 <= index < len(options)}


def _split_labeled_text(text: str, column: str) -> list[str]:
    """`A) 1, B) 2` as its options."""
    _, *parts = re.split(r"(?:^|[\s,;|]+)\(?([A-Ja-j])\s?(?:\)|[.:]\s)", text.strip())
    if len(parts) < 4 or not LETTERS.startswith("".join(parts[::2]).upper()):
        raise BadRowError(f'has {text!r:.40} under {column!r}. Write the options as a list, such as ["one", "two"]')
    return [get_cell_text(part) for part in parts[1::2]]
