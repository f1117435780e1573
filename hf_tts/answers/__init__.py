"""Finding the final answer in a reply, and deciding whether two answers are equal."""

from hf_tts.answers.boxes import find_boxes, is_box_closed, last_box
from hf_tts.answers.extraction import extract_answer
from hf_tts.answers.grading import GRADER_VERSION, Verdict, compare_answer, grade
from hf_tts.answers.grouping import group_answers
from hf_tts.answers.steps import first_correct_step, split_steps
from hf_tts.answers.worker_client import require_grader

__all__ = [
    "GRADER_VERSION",
    "Verdict",
    "compare_answer",
    "extract_answer",
    "find_boxes",
    "first_correct_step",
    "grade",
    "group_answers",
    "is_box_closed",
    "last_box",
    "require_grader",
    "split_steps",
]
