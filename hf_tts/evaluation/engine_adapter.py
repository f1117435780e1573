"""All of evaluation's contact with the engine's internals."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from transformers import GenerationConfig, PreTrainedTokenizerBase

from hf_tts.engine import EngineOptions
from hf_tts.engine.batch import run_requests
from hf_tts.engine.input_processor import InputProcessor
from hf_tts.engine.prompt_state import PromptState
from hf_tts.engine.request import RequestInput
from hf_tts.evaluation.digest import compute_digest
from hf_tts.evaluation.fingerprint import get_fingerprint
from hf_tts.evaluation.model_fingerprint import get_model_fingerprint, get_tokenizer_fingerprint
from hf_tts.methods.base import Method, get_stable_repr
from hf_tts.thinking.records import Result

_INPUT_OPTIONS = {"max_answer_tokens", "format", "chat_template_kwargs", "tools", "answer_processors"}
_EXTRA_GENERATION_OPTIONS = {"generation_config", "logits_processor", "stopping_criteria", "presence_penalty"}


def check_generation_options(names: Iterable[str]) -> None:
    """Raise ValueError for a keyword that the engine does not know. It needs no model."""
    if unknown := set(names) - _INPUT_OPTIONS - _EXTRA_GENERATION_OPTIONS - vars(GenerationConfig()).keys():
        raise ValueError(f"`{min(unknown)}` is neither an argument of `evaluate` nor a generation setting")


class EngineAdapter:
    """A model and a tokenizer under one call's generation settings."""

    def __init__(
        self, model: Any, tokenizer: PreTrainedTokenizerBase, box_on_cut: bool, options: dict[str, Any]
    ) -> None:
        self._processor = InputProcessor(model, tokenizer, box_on_cut=box_on_cut, strict_budgets=True, **options)
        self._params, self._box_on_cut = self._processor.params, box_on_cut
        self._processors = [*self._params.processors, *self._params.criteria]
        self.model, self.tokenizer = self._processor.model, self._processor.delimiters.tokenizer
        self.model_name: str = self.model.name_or_path
        self.max_model_len = self._params.max_model_len
        self.do_sample, self.sampling = self._params.do_sample, self._params.sampling_params._asdict()
        self.callbacks = [*self._processors, *self._params.answer_processors]

    def get_settings(self) -> dict[str, Any]:
        """The generation settings that are plain values. An evaluation ignores a checkpoint's length limits."""
        params = self._params
        return {
            "do_sample": self.do_sample,
            **self.sampling,
            "max_new_tokens": None
            if params.is_length_inherited
            else self.normalize_length_limit(params.max_new_tokens),
            "max_length": None if params.is_length_inherited else self.normalize_length_limit(params.max_length),
            "max_answer_tokens": self._processor.max_answer_tokens,
            "box_on_cut": self._box_on_cut,
            "stop_strings": list(params.stop_strings),
            "eos_token_id": sorted(self._processor.delimiters.eos_token_ids),
            "format": asdict(self._processor.delimiters.format),
        }

    def get_fingerprints(self) -> dict[str, Any]:
        """All else that the replies depend on. This reads every weight."""
        return {
            "model": get_model_fingerprint(self.model),
            "tokenizer": get_tokenizer_fingerprint(self.tokenizer),
            "chat_template": compute_digest(self.tokenizer.chat_template),
            "chat_template_kwargs": get_fingerprint(self._processor.template_kwargs),
            "processors": [get_fingerprint(each) for each in self._processors],
            "answer_processors": [get_fingerprint(each) for each in self._params.answer_processors],
        }

    def describe_as_format_1(self) -> dict[str, str]:
        return {
            "chat_template_kwargs": get_stable_repr(sorted(self._processor.template_kwargs.items())),
            "processors": get_stable_repr(self._processors),
        }

    def normalize_length_limit(self, limit: int | None) -> int | None:
        return limit if limit is not None and limit < self.max_model_len else None

    def render_prompt(self, prompt: Any, instruction: str) -> str:
        return self._processor.render_prompt(prompt, instruction)

    def build_prompt_state(self, prompt: Any, text: str) -> PromptState:
        """Raises ValueError if the prompt is too long."""
        return self._processor.build_prompt_state(prompt, text)

    def check_budget(self, prompt_state: PromptState, method: Method) -> None:
        """Raise ValueError if `method`'s explicit budget cannot be met after this prompt."""
        prompt_state.check_budget(method.get_budget())

    def run_requests(
        self,
        requests: Iterable[tuple[PromptState, list[Method], int]],
        seed: int,
        options: EngineOptions | None,
        *,
        total: int,
        progress: bool,
        on_result: Callable[[int, int, Result | Exception], None],
    ) -> None:
        """A request is a prompt state, its methods and a sample index."""
        inputs = (
            RequestInput(state, [(method.run, index) for method in methods]) for state, methods, index in requests
        )
        run_requests(self.model, inputs, seed, options, total=total, progress=progress, on_result=on_result)
