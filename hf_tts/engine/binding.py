"""A method as the `custom_generate` of `model.generate`."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from traceback import walk_stack
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import ModelOutput

from hf_tts.engine.backend import ImageInputs
from hf_tts.engine.backends import get_model_info, resolve_model
from hf_tts.engine.collection import MethodLike, collect_results
from hf_tts.engine.generation_params import GenerationParams
from hf_tts.engine.images import get_tokenizer, split_image_features
from hf_tts.engine.input_processor import check_answer_processors
from hf_tts.engine.logits_processors import Processor
from hf_tts.engine.options import EngineOptions
from hf_tts.engine.prompt_state import PromptSettings, create_prompt_state
from hf_tts.thinking.delimiters import Delimiters
from hf_tts.thinking.formats import FormatLike, resolve_format
from hf_tts.thinking.records import Result


@dataclass
class GenerateOutput(ModelOutput):
    """What `return_dict_in_generate=True` gives: the padded ids, and one `Result` for each prompt."""

    sequences: torch.Tensor
    results: list[Result] | None = None


@dataclass(eq=False, repr=False)
class BoundMethod:
    """See `Method.bind`."""

    method: MethodLike
    tokenizer: PreTrainedTokenizerBase
    streamer: Any
    seed: int | None
    max_answer_tokens: int | None
    answer_processors: Sequence[Processor]
    format: FormatLike
    engine: EngineOptions | None

    def __post_init__(self) -> None:
        self.tokenizer = get_tokenizer(self.tokenizer)
        self.format = resolve_format(self.tokenizer, self.format)
        self.answer_processors = check_answer_processors(self.answer_processors)

    def __call__(
        self,
        model: PreTrainedModel,
        input_ids: torch.Tensor,
        logits_processor: list[Any],
        stopping_criteria: list[Any],
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> torch.Tensor | GenerateOutput:
        model, count = resolve_model(model), generation_config.num_return_sequences
        paddings = _get_paddings(input_ids, model_kwargs)
        images = _pop_images(model, input_ids, paddings, model_kwargs)
        _check_model_inputs(model, model_kwargs)
        arguments = generation_config, logits_processor, stopping_criteria, *_inspect_generate_call()
        params = GenerationParams.from_prepared(get_model_info(model, self.tokenizer), *arguments)
        settings = PromptSettings(
            delimiters=Delimiters(self.tokenizer, self.format, params.eos_token_id),
            params=replace(params, answer_processors=self.answer_processors),
            max_answer_tokens=self.max_answer_tokens,
        )
        rows = zip(input_ids[::count].tolist(), paddings[::count], images[::count])
        prompts = [
            create_prompt_state(row[padding:], settings, padding=padding, name=f"input_ids[{index}]", images=own)
            for index, (row, padding, own) in enumerate(rows)
        ]
        options = {"seed": self.seed, "engine": self.engine, "streamer": self.streamer, "num_return_sequences": count}
        outcomes = collect_results(model, prompts, [[self.method]] * len(prompts), **options)
        results = outcomes.get_results(flatten=True)

        completions = [c.token_ids for result in results for c in islice(cycle(result.completions), count)]
        pad_ids = (
            generation_config.pad_token_id,
            self.tokenizer.pad_token_id,
            *sorted(settings.delimiters.eos_token_ids),
        )
        pad_id = next((token_id for token_id in pad_ids if token_id is not None), 0)
        padded = pad_sequence(list(map(torch.tensor, completions)), batch_first=True, padding_value=pad_id)
        output = torch.cat([input_ids, padded.to(input_ids)], dim=1)
        return GenerateOutput(output, results) if generation_config.return_dict_in_generate else output


def _inspect_generate_call() -> tuple[bool, set[str]]:
    """Whether the running `model.generate` filled in `max_length`, and the names of its keyword arguments.

    It passes on neither, and its merged config does not tell a default from an equal explicit value.
    """
    for frame, _ in walk_stack(inspect.currentframe()):
        if "has_default_max_length" in frame.f_code.co_varnames:
            return frame.f_locals["has_default_max_length"], set(frame.f_locals["kwargs"])
    return False, set()


def _get_paddings(input_ids: torch.Tensor, model_kwargs: dict[str, Any]) -> list[int]:
    """Each row's left padding."""
    if (mask := model_kwargs.get("attention_mask")) is None:
        return [0] * len(input_ids)
    if (mask.long().diff(dim=1) < 0).any():
        raise ValueError("`attention_mask` shows padding after text. Tokenize with padding_side='left'")
    return (mask == 0).sum(1).tolist()


def _pop_images(
    model: PreTrainedModel, input_ids: torch.Tensor, paddings: list[int], model_kwargs: dict[str, Any]
) -> list[ImageInputs | None]:
    """Each row's images. Removes the inputs that describe them from `model_kwargs`."""
    encoder_outputs = dict(model_kwargs.pop("mm_encoder_outputs", None) or {})
    if encoder_outputs.get("video") is not None:
        raise ValueError("`pixel_values_videos` is not supported by hf_tts's engine, which takes text and images")
    if encoder_outputs.get("image") is None:
        return [None] * len(input_ids)
    model_kwargs.pop("mm_token_type_ids", None)
    position_ids = model_kwargs.pop("position_ids") if hasattr(model.base_model, "get_rope_index") else None
    return split_image_features(model, input_ids, paddings, encoder_outputs["image"], position_ids)


def _check_model_inputs(model: PreTrainedModel, model_kwargs: dict[str, Any]) -> None:
    """Raise ValueError for any input that says more than the ids and their mask do."""
    hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    if any("adapter_names" in getattr(hook, "keywords", ()) for hook in hooks):  # PEFT passes it through hooks
        raise ValueError(
            "`adapter_names` is not supported by hf_tts's engine. Call `set_adapter`, once for each adapter"
        )
    mask = model_kwargs.get("attention_mask")
    for name, value in model_kwargs.items():
        if value is None or name in ("attention_mask", "use_cache", "logits_to_keep"):
            continue
        if hasattr(value, "get_seq_length"):
            is_neutral = not value.get_seq_length()
        elif name == "position_ids":
            is_neutral = (value[..., -1] == (value.shape[-1] if mask is None else mask.sum(1)) - 1).all()
        elif name.endswith("token_type_ids"):
            is_neutral = not value.any()
        else:
            is_neutral = isinstance(value, dict) and not value
        if not is_neutral:
            raise ValueError(f"`{name}` is not supported by hf_tts's engine, which takes ids, their mask and images")
