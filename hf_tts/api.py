"""The names of `import hf_tts` that need only torch and transformers."""

from hf_tts import methods
from hf_tts.engine import Engine, EngineOptions
from hf_tts.engine.backends import VLLMServer, release
from hf_tts.generation import generate, sweep
from hf_tts.methods import *  # noqa: F403
from hf_tts.thinking.budget import Budget
from hf_tts.thinking.criteria import AnswerCriteria, EndOfThinkingCriteria
from hf_tts.thinking.formats import ThinkingFormat
from hf_tts.thinking.outputs import parse
from hf_tts.thinking.processor import BudgetForcingLogitsProcessor
from hf_tts.thinking.records import Completion, Result

__all__ = [
    "AnswerCriteria",
    "Budget",
    "BudgetForcingLogitsProcessor",
    "Completion",
    "EndOfThinkingCriteria",
    "Engine",
    "EngineOptions",
    "Result",
    "ThinkingFormat",
    "VLLMServer",
    "generate",
    "parse",
    "release",
    "sweep",
]
__all__ += methods.__all__
