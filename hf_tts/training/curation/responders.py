"""What curation expects of a model, and the implementation for a local one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from hf_tts.engine.backends import VLLMServer, get_model_info, resolve_model
from hf_tts.evaluation.model_fingerprint import get_model_fingerprint
from hf_tts.generation import generate
from hf_tts.methods import BudgetForcing, Method
from hf_tts.thinking.formats import ThinkingFormat
from hf_tts.thinking.records import Result


class Reply(NamedTuple):
    """A model's reply to one prompt.

    Attributes:
        whole: False if the reply was cut short, so that it cannot be trained on.
        error: Why there is no reply. The row is dropped, and tried again when the curation resumes.
    """

    thinking: str
    answer: str
    whole: bool = True
    error: str | None = None

    @property
    def text(self) -> str:
        """The text to grade: the answer, or a complete reply that has no separate answer. Never truncated thinking."""
        return self.answer or (self.thinking if self.whole else "")


@dataclass(frozen=True)
class RowError:
    """A judge's or labeller's output for a row that has no result. It is never cached."""

    message: str

    def __bool__(self) -> bool:
        return False


CompletionFn = Callable[[list[str]], Sequence[Reply]]


class LocalModel:
    """A Hugging Face model or a `VLLMServer`. One with no thinking format runs in `plain`.

    Args:
        **options: For `hf_tts.generate`.
    """

    def __init__(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, method: Method | None = None, **options: Any
    ) -> None:
        self.model, self.tokenizer, self.method = model, tokenizer, method or BudgetForcing()
        format = options.pop("format", None) or ThinkingFormat.from_tokenizer(tokenizer, default="plain")
        self.options = {"seed": 0, "progress": False, "format": format} | options

    def __call__(self, prompts: list[str]) -> list[Reply]:
        try:
            return [
                _convert_result(result)
                for result in generate(self.model, self.tokenizer, prompts, self.method, **self.options)
            ]
        except Exception as error:
            results = getattr(error, "results", None)  # the other prompts have finished
            if results is None:
                raise
            if len(prompts) == 1:
                return [Reply("", "", whole=False, error=str(error))]
        # Only the first error is raised, so each failed prompt runs again by itself to get its own.
        return [
            self([prompt])[0] if result is None else _convert_result(result) for prompt, result in zip(prompts, results)
        ]

    def __repr__(self) -> str:
        return f"LocalModel({self.model.name_or_path!r}, {self.method.label})"

    def get_fingerprint_state(self) -> Any:
        generation_config = get_model_info(resolve_model(self.model), self.tokenizer).generation_config.to_diff_dict()
        return [
            get_model_fingerprint(self.model),
            {name: value for name, value in generation_config.items() if name != "transformers_version"},
            [self.tokenizer, self.tokenizer.chat_template, self.method],
            {name: value for name, value in self.options.items() if name not in ("progress", "engine")},
        ]


def resolve_responder(model: CompletionFn | VLLMServer) -> CompletionFn:
    """A bare server gets the tokenizer of the model that it serves."""
    if isinstance(model, VLLMServer):
        return LocalModel(model, AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False))
    return model


def _convert_result(result: Result) -> Reply:
    best = result.best
    return Reply(best.thinking, best.answer or "", whole=best.finished and best.stop_reason == "stop")
