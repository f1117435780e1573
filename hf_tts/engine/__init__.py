"""Grows trees of tokens for many prompts at once. A method drives it through the names below and nothing else."""

from hf_tts.engine.engine import Engine
from hf_tts.engine.frontend.branch import Branch
from hf_tts.engine.frontend.probed_thought import answer_with_probes
from hf_tts.engine.frontend.search_ops import best, drop, expand, propose
from hf_tts.engine.frontend.tasks import gather, run_in_thread
from hf_tts.engine.options import EngineOptions

__all__ = [
    "Branch",
    "Engine",
    "EngineOptions",
    "answer_with_probes",
    "best",
    "drop",
    "expand",
    "gather",
    "propose",
    "run_in_thread",
]
