"""Accuracy against thinking tokens: tasks, grading, metrics and stored runs."""

from hf_tts.answers import grade
from hf_tts.evaluation.accuracy import accuracy_metric
from hf_tts.evaluation.grading import regrade
from hf_tts.evaluation.metrics import bootstrap, control, pass_at_k, scaling, token_efficiency
from hf_tts.evaluation.records import Failure, Record
from hf_tts.evaluation.report import Report
from hf_tts.evaluation.tasks import Problem, Task, load_task
lazy from hf_tts.evaluation.runner import evaluate  # only it needs torch, so stored runs open without torch

__all__ = [
    "Failure",
    "Problem",
    "Record",
    "Report",
    "Task",
    "accuracy_metric",
    "bootstrap",
    "control",
    "evaluate",
    "grade",
    "load_task",
    "pass_at_k",
    "regrade",
    "scaling",
    "token_efficiency",
]
