"""Test-time scaling for Hugging Face transformers: s1's budget forcing and SAGE, with their evaluation and training.

Names are imported on first use, so the command line and the grader's process start without torch, and the core runs
without the `eval` extra.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from hf_tts.thinking.records import Displayable

if TYPE_CHECKING:
    from hf_tts.api import *  # noqa: F403
    from hf_tts.evaluation import Report, evaluate  # noqa: F401

__version__ = "0.2.0"
_SUBPACKAGES = ("answers", "engine", "evaluation", "methods", "training", "views")
_EVALUATION_NAMES = ("Report", "evaluate")

Displayable.html_renderer = lambda value: import_module("hf_tts.views.notebook").render_html(value)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"hf_tts.{name}")
    if name in _EVALUATION_NAMES:
        return getattr(import_module("hf_tts.evaluation"), name)
    if name == "__all__":
        return [*import_module("hf_tts.api").__all__, *_EVALUATION_NAMES]
    if name[0].isalpha() and not find_spec(f"hf_tts.{name}") and name in (api := import_module("hf_tts.api")).__all__:
        return getattr(api, name)
    raise AttributeError(f"module 'hf_tts' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), *_SUBPACKAGES]
