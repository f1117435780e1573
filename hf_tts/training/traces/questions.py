"""Reads a row's question as a task does: with its context, its options and Alpaca's `input`."""

from collections.abc import Sequence
from dataclasses import replace

from hf_tts.evaluation.sources import Row
from hf_tts.evaluation.tasks.cells import is_empty_cell
from hf_tts.evaluation.tasks.conversion import RowConverter
from hf_tts.evaluation.tasks.layout import detect_layout


class QuestionReader:
    """`column` holds the question, and `prompt_columns` are all the columns that become part of it."""

    def __init__(self, rows: Sequence[Row], question_column: str | None, answer_columns: list[str]) -> None:
        layout = detect_layout("the data", rows, question_column, None, require_answer=False)
        self._answer_column = next(iter(answer_columns), None)
        self._converter = RowConverter(replace(layout, answer=self._answer_column), rows, seed=0, check_escapes=False)
        self.column, self.prompt_columns = layout.question, layout.prompt_columns

    def read_question(self, row: Row) -> tuple[str, str | None]:
        """The question and, for multiple choice with a gold answer, the correct letter. Raises BadRowError."""
        if self._converter.is_multiple_choice(row) and not is_empty_cell(row.get(self._answer_column or "")):
            problem = self._converter.convert(row)
            return problem.question, problem.answer
        return self._converter.get_question(row), None
