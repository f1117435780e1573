"""Which columns of a task hold the question, its context, its options and the answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, takewhile

from hf_tts.evaluation.sources.rows import HeaderPredicate, Row, find_column, find_columns, normalize_column_name
from hf_tts.evaluation.tasks.cells import get_cell_text, is_empty_cell
from hf_tts.evaluation.tasks.multiple_choice import LABEL_SEQUENCES, LETTERS

QUESTION_COLUMNS = ("problem", "question", "prompt", "query", "input")
CHAT_COLUMNS = ("messages", "conversations")

_QUESTION_NAMES = (*QUESTION_COLUMNS, "instruction", "question_text", "problem_text", "questions", *CHAT_COLUMNS)
_ANSWER_NAMES = (
    *("answer", "final_answer", "correct_answer", "gold", "ground_truth", "expected_answer", "target", "reward_model"),
    *("answers", "accepted_answers", "answer_key", "answer_index", "correct_option", "solution", "label", "output"),
)
_ALIAS_NAMES = ("accepted_answers", "aliases", "answer_aliases")
_CONTEXT_NAMES = ("instruction", "context", "passage", "paragraph", "article", "story", "background", "body", "table")
_OPTION_LIST_NAMES = ("choices", "options", "answer_choices", "endings")
_OPTION_PREFIXES = ("option", "choice", "answer", "op", "")
_NUMBERING = re.compile(r"(?i:problem|question|exercise|task|no|q|p)?[\s#._-]{0,4}(?=.{0,20}\d)[\w.()-]{1,20}")
_INTEGER = re.compile(r"\d+\.?0?")
_SAMPLE_SIZE = 200  # rows that are inspected to tell what a column holds


@dataclass(frozen=True)
class Layout:
    """The columns of a task, by their role.

    Attributes:
        answer: None if the answer is the last turn of the chat under `question`.
        before_question, after_question: Text that is asked with the question, such as a passage or Alpaca's `input`.
        option_list: The column that holds all options. `option_columns` hold one each.
        incorrect_answers: The options beside the correct answer, as in GPQA.
    """

    question: str
    answer: str | None
    aliases: list[str]
    system: str | None
    before_question: list[str]
    after_question: list[str]
    option_list: str | None
    option_columns: list[str]
    incorrect_answers: list[str]
    images: list[str]

    @property
    def prompt_columns(self) -> list[str]:
        columns = [self.question, self.system, self.option_list, *self.before_question, *self.after_question]
        return [*filter(None, columns), *self.option_columns, *self.incorrect_answers]


def make_header_predicate(question_column: str | None) -> HeaderPredicate:
    """A header names the question's column and another, or is a lone column of chats."""
    names = [question_column] if question_column else _QUESTION_NAMES
    return lambda cells: bool(find_columns(cells, names if len(cells) > 1 else CHAT_COLUMNS))


def require_column(name: str, columns: list[str], option: str, given: str | None, usual: Sequence[str]) -> str:
    """The column named `given`, or else the first of `usual`. The error names the keyword argument `option`."""
    if column := find_column(columns, [given] if given else usual):
        return column
    missing = f"no column {given!r}" if given else f"no {option.replace('_', ' ')}"
    raise ValueError(f"{name} has {missing}. Set `{option}` to one of {_format_names(columns)}")


def detect_layout(
    name: str,
    rows: Sequence[Row],
    question_column: str | None,
    answer_column: str | None,
    *,
    require_answer: bool = True,
) -> Layout:
    columns, sample = list(dict.fromkeys(chain.from_iterable(rows))), rows[:_SAMPLE_SIZE]
    if question_column:
        question = require_column(name, columns, "question_column", question_column, ())
    else:
        question = _detect_question_column(name, columns, sample)
    others = [column for column in columns if column != question]
    is_chat_with_answer = normalize_column_name(question) in CHAT_COLUMNS and not find_columns(others, _ANSWER_NAMES)
    answer = None
    if not require_answer:
        answer = find_column(others, _ANSWER_NAMES)
    elif answer_column or not is_chat_with_answer:
        answer = require_column(name, columns, "answer_column", answer_column, _ANSWER_NAMES)
    others = [column for column in others if column != answer]
    incorrect_names = [f"{prefix}{number}" for prefix in ("incorrect_answer", "distractor") for number in range(1, 10)]
    return Layout(
        question=question,
        answer=answer,
        aliases=find_columns(others, _ALIAS_NAMES),
        system=find_column(others, ("system", "system_prompt")),
        before_question=find_columns(others, _CONTEXT_NAMES),
        after_question=find_columns(others, ["input"]),
        option_list=find_column(others, _OPTION_LIST_NAMES),
        option_columns=_detect_option_columns(others, [get_cell_text(row.get(answer or "")) for row in sample]),
        incorrect_answers=find_columns(others, incorrect_names),
        images=[column for column in others if re.fullmatch(r"images?\d*", normalize_column_name(column))],
    )


def _detect_question_column(name: str, columns: list[str], sample: Sequence[Row]) -> str:
    """The first column with a usual name that holds more than the problems' numbers."""
    candidates = find_columns(columns, _QUESTION_NAMES)
    candidates = [column for column in candidates if not _do_cells_match(_NUMBERING, column, sample)] or candidates
    if not find_columns(candidates, set(QUESTION_COLUMNS) - {"input"}):  # Alpaca, whose `input` may be empty
        candidates = find_columns(candidates, ["instruction"]) or candidates
    column = require_column(name, candidates or columns, "question_column", None, _QUESTION_NAMES)
    if len(columns) > 2 and _do_cells_match(_INTEGER, column, sample):
        raise ValueError(
            f"{name} has only numbers under {column!r}. Set `question_column` to one of {_format_names(columns)}"
        )
    if normalize_column_name(column) == "problem" and (other := find_column(candidates, ["question"])):
        pairs = [(get_cell_text(row.get(column)), get_cell_text(row.get(other))) for row in sample]
        if 2 * sum(first not in second and second not in first for first, second in pairs) > len(pairs):
            raise ValueError(
                f"{name} has different texts under {column!r} and {other!r}. Set `question_column` to the one that "
                "holds the question, and rename the other to `context` if it must be asked too"
            )
    return column


def _do_cells_match(pattern: re.Pattern[str], column: str, sample: Sequence[Row]) -> bool:
    cells = [row[column] for row in sample if not is_empty_cell(row.get(column))]
    return bool(cells) and all(
        isinstance(cell, str | int | float) and pattern.fullmatch(str(cell).strip()) for cell in cells
    )


def _format_names(columns: list[str]) -> str:
    return ", ".join(map(repr, columns))[:300]


def _detect_option_columns(columns: list[str], gold_answers: list[str]) -> list[str]:
    """Columns such as A to D or `option_1` to `option_4`."""
    for prefix in _OPTION_PREFIXES:
        for labels in LABEL_SEQUENCES if prefix else (LETTERS,):
            found = [*takewhile(bool, (find_column(columns, [prefix + label]) or "" for label in labels))]
            # Columns a and b may also be a problem's parameters.
            is_parameters = found[:1] == ["a"] and all(re.fullmatch(r"[-\d./]+", gold) for gold in gold_answers)
            if len(found) > 1 and not is_parameters:
                return found
    return []
