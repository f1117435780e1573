"""The accepted answers in a cell: a value, a list of values, or a worked solution."""

import re
from typing import Any

from hf_tts.answers import extract_answer, last_box
from hf_tts.answers.extraction import find_announcement
from hf_tts.evaluation.sources.rows import normalize_column_name
from hf_tts.evaluation.tasks.cells import BadRowError, decode_collection, get_cell_text

_MAX_ANSWER_LENGTH = 400
_MAX_ANSWER_WORDS = 5  # in a column of worked solutions
_SOLUTION_COLUMNS = ("solution", "messages", "conversations")
_ANSWER_KEYS = ("ground_truth", "answer", "value", "text", "content", "aliases")
_GSM8K_MARKER = re.compile(r"####\s*([^\n#]+)\Z")
_GSM8K_NUMBER = re.compile(r"-?\$?\d{1,3}(?:,\d{3})+(?:\.\d+)?(?: [A-Za-z ]+)?")
_HEADING = re.compile(r"(?i:check|verif|step|note|conclusion|summary|explanation|solution|final answer|answer)")
_MISSING_VALUE = re.compile(r"#(?:N/A|[A-Z/0]+[!?]|#+)|Err:\d+|=\$?[A-Z]+[$\d(].*|<NA>|NA|(?i:n/a|nan|null|tbd)|[-?]")
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_SPREADSHEET_DATE = re.compile(rf"\d\d?-{_MONTH}|{_MONTH}-\d\d")
_ACCOUNTING_NEGATIVE = re.compile(r"\(\$?(?:[\d.]+|[\d,]+\.\d\d)\)|[\d.,]+-")
_DECIMAL_COMMA = re.compile(r"-?\d[\d.]*,\d+(?: ?%|[eE][-+]?\d+)?")


def extract_gold_answer(value: Any) -> str:
    """A gold answer, out of its worked solution if it is in one: a box, GSM8K's `####`, or "the answer is"."""
    text = get_cell_text(value)
    boxed, marker = last_box(text), _GSM8K_MARKER.search(text)
    if marker and not _HEADING.match(marked := marker[1].strip()) and (not boxed or re.match(r"-?\$?\d\S*$", marked)):
        return marked.replace(",", "") if _GSM8K_NUMBER.fullmatch(marked) else marked
    if not boxed and (find_announcement(text) or "</answer>" in text):
        return extract_answer(text) or text
    return boxed or text


def get_accepted_answers(value: Any, column: str, delimiter: str | None = None) -> list[str]:
    """Every answer that the cell accepts. `delimiter` is that of the table that holds the cell."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*['"]""", value):
        value = decode_collection(value)
    if isinstance(value, dict):
        items = [value[key] for key in _ANSWER_KEYS if value.get(key) is not None]
        return [answer for item in items for answer in get_accepted_answers(item, column)]
    if not isinstance(value, list | tuple):
        answer = extract_gold_answer(value)
        _check_answer(answer, get_cell_text(value), column, delimiter)
        return [answer] if answer else []
    if any(isinstance(item, list | tuple) for item in value):
        return [_format_array(value)]
    is_plural = normalize_column_name(column).endswith("s")
    if not is_plural and all(isinstance(item, int | float) for item in value) and len(set(value)) > 1:
        raise BadRowError(
            f"has the numbers {_format_array(value):.60} under {column!r}, which may be one answer or several accepted "
            'answers. Write one answer as "1, 2", and several as ["1", "2"]'
        )
    return [answer for item in value for answer in get_accepted_answers(item, column)]


def _format_array(value: Any) -> str:
    return f"[{','.join(map(_format_array, value))}]" if isinstance(value, list | tuple) else get_cell_text(value)


def _check_answer(answer: str, cell_text: str, column: str, delimiter: str | None) -> None:
    word_count = len(re.findall(r"(?<![\\\w{])[^\W\d_]{2,}", answer))
    is_solution = normalize_column_name(column) in _SOLUTION_COLUMNS or re.search(r"=.*[.\n]\s+[A-Z]", answer)
    if len(answer) > _MAX_ANSWER_LENGTH or (answer == cell_text and is_solution and word_count > _MAX_ANSWER_WORDS):
        raise BadRowError(f'has a long text with no boxed answer under {column!r}. End it with "The answer is ..."')
    if answer != cell_text:
        return
    if _MISSING_VALUE.fullmatch(answer):
        raise BadRowError(f"has {answer!r} under {column!r}, which marks a missing value, an error or a formula")
    if delimiter and _SPREADSHEET_DATE.fullmatch(answer):
        raise BadRowError(f"has {answer!r} under {column!r}, which a spreadsheet may have converted from a fraction")
    if delimiter and _ACCOUNTING_NEGATIVE.fullmatch(answer):
        raise BadRowError(f"has {answer!r} under {column!r}, which may be a negative number. Write it as -5 or 5")
    # Spreadsheets write semicolons where the comma is the decimal mark, and write tabs in every locale.
    is_ambiguous = delimiter == ";" or (delimiter in ("\t", "|") and not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", answer))
    if is_ambiguous and _DECIMAL_COMMA.fullmatch(answer):
        raise BadRowError(
            f"has the answer {answer!r}, whose comma may be a decimal mark. Write a decimal with a point, a large "
            "number with no comma, and a list with spaces"
        )
