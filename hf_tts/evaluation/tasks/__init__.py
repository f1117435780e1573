"""Tasks: problems with gold answers, from a benchmark, a dataset or a file."""

from hf_tts.evaluation.tasks.cells import get_cell_text
from hf_tts.evaluation.tasks.gold_answers import extract_gold_answer
from hf_tts.evaluation.tasks.layout import QUESTION_COLUMNS, make_header_predicate, require_column
from hf_tts.evaluation.tasks.loading import BENCHMARKS, load_task
from hf_tts.evaluation.tasks.problems import Problem, SkippedRow, Task, build_prompt, grade_problem

__all__ = [
    "BENCHMARKS",
    "QUESTION_COLUMNS",
    "Problem",
    "SkippedRow",
    "Task",
    "build_prompt",
    "extract_gold_answer",
    "get_cell_text",
    "grade_problem",
    "load_task",
    "make_header_predicate",
    "require_column",
]
