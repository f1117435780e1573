"""Logits processors on the engine, where every sequence is unpadded and can be forked."""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
import transformers
from transformers import GenerationConfig

type Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class PresencePenaltyLogitsProcessor(transformers.LogitsProcessor):
    """Subtracts `penalty` from every token that the completion already holds, as OpenAI's API and vLLM do."""

    def __init__(self, penalty: float, prompt_length: int = 0) -> None:
        self.penalty, self.prompt_length = penalty, prompt_length

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        generated_ids = input_ids[:, self.prompt_length :]
        return scores.scatter(1, generated_ids, scores.gather(1, generated_ids) - self.penalty)


def create_processors(config: GenerationConfig, eos_token_ids: list[int], device: torch.device) -> list[Processor]:
    """The processors that `model.generate` would build from `config`, in its order, for `fit_to_prompt`."""
    eos = torch.tensor(eos_token_ids, device=device)
    factories: dict[str, Callable[[Any], Any]] = {
        "sequence_bias": transformers.SequenceBiasLogitsProcessor,
        "repetition_penalty": lambda value: value != 1 and transformers.RepetitionPenaltyLogitsProcessor(float(value)),
        "no_repeat_ngram_size": transformers.NoRepeatNGramLogitsProcessor,
        "bad_words_ids": lambda ids: transformers.NoBadWordsLogitsProcessor(ids, eos),
        "min_length": lambda length: transformers.MinLengthLogitsProcessor(length, eos, device=device),
        "min_new_tokens": lambda count: transformers.MinNewTokensLengthLogitsProcessor(1, count, eos, device=device),
        "remove_invalid_values": lambda _: transformers.InfNanRemoveLogitsProcessor(),
        "suppress_tokens": lambda ids: transformers.SuppressTokensLogitsProcessor(ids, device=device),
        "begin_suppress_tokens": lambda ids: transformers.SuppressTokensAtBeginLogitsProcessor(ids, 1, device=device),
    }
    processors = (create(value) for name, create in factories.items() if (value := getattr(config, name, None)))
    return [processor for processor in processors if processor]


def fit_to_prompt(processor: Processor, prompt_length: int, padding: int) -> Processor:
    """A processor that counts from the batch's padded width, made to count from this prompt."""
    match processor:
        case transformers.MinNewTokensLengthLogitsProcessor():
            changes = {"prompt_length_to_skip": prompt_length}
        case transformers.SuppressTokensAtBeginLogitsProcessor():
            changes = {"begin_index": prompt_length}
        case PresencePenaltyLogitsProcessor():
            changes = {"prompt_length": prompt_length}
        case transformers.MinLengthLogitsProcessor(min_length=min_length):
            changes = {"min_length": min_length - padding}
        case transformers.RepetitionPenaltyLogitsProcessor(prompt_ignore_length=int(length)):
            changes = {"prompt_ignore_length": max(0, length - padding)}
        case _:
            return processor
    return replace_attributes(processor, **changes)


def replace_attributes(processor: Processor, **attributes: Any) -> Processor:
    processor = copy.copy(processor)
    vars(processor).update(attributes)
    return processor


def can_share_batch(processors: Iterable[Processor]) -> bool:
    """Whether rows of different lengths may be processed together, each padded with a token of its own."""
    kinds = transformers.RepetitionPenaltyLogitsProcessor, transformers.SuppressTokensLogitsProcessor
    return all(type(each) in kinds and not getattr(each, "prompt_ignore_length", None) for each in processors)


def copy_processors(processors: tuple[Processor, ...]) -> tuple[Processor, ...]:
    """Copies with their own state, for a new branch. If all are known to be stateless, it is the same tuple."""
    return processors if all(map(_is_stateless, processors)) else tuple(map(_copy_state, processors))


def _is_stateless(processor: Processor) -> bool:
    """A function cannot be copied, so it is shared too."""
    module = type(processor).__module__
    return module.startswith(("transformers.", "builtins", "functools", __name__)) or not hasattr(processor, "__dict__")


def _copy_state(processor: Processor) -> Processor:
    """A deep copy, but for models, tokenizers, and native objects that cannot be copied, such as a compiled grammar."""
    if _is_stateless(processor):
        return processor
    if hasattr(processor, "__deepcopy__"):
        return copy.deepcopy(processor)
    duplicate, memo = copy.copy(processor), {}  # type: ignore[var-annotated]
    vars(duplicate).update(_copy_value(vars(processor), memo))
    return duplicate


def _copy_value(value: Any, memo: dict[int, Any]) -> Any:
    if isinstance(value, int | float | str | torch.nn.Module | transformers.PreTrainedTokenizerBase):
        return value
    if type(value) in (list, tuple):
        return type(value)(_copy_value(item, memo) for item in value)
    if type(value) is dict:
        return {key: _copy_value(item, memo) for key, item in value.items()}
    if hasattr(type(value), "deep_copy"):  # llguidance's matchers
        return value.deep_copy()
    with suppress(TypeError, RuntimeError, copy.Error):
        return copy.deepcopy(value, memo)
    return value
