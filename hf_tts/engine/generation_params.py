"""transformers' generation settings as the engine applies them. An unsupported one raises ValueError by name."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import transformers
from transformers import GenerationConfig, StoppingCriteria

from hf_tts.checks import check_count, check_number
from hf_tts.engine.backend import SamplingParams, check_sampling_params
from hf_tts.engine.logits_processors import (
    PresencePenaltyLogitsProcessor,
    Processor,
    create_processors,
    replace_attributes,
)
from hf_tts.thinking.processor import BudgetForcingLogitsProcessor

_DEFAULT_TOP_K = 50  # what `model.generate` fills in when nobody has set it

# Each with the value at which it has no effect.
UNSUPPORTED_PARAMS = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "length_penalty", "guidance_scale", "typical_p"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "top_h", "penalty_alpha", "dola_layers", "diversity_penalty"), 0),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("watermarking_config", "constraints", "force_words_ids", "token_healing", "use_mtp"), False),
    **dict.fromkeys(("prompt_lookup_num_tokens", "assistant_early_exit", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("output_scores", "output_logits", "output_attentions", "output_hidden_states"), False),
    "encoder_repetition_penalty": 1,
}
# These only tune transformers' own loop, so a checkpoint may set them, but a call may not.
_LOOP_PARAMS = ("cache_implementation", "cache_config", "max_cache_len", "compile_config", "prefill_chunk_size")
_WARPER_PARAMS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What prompts and settings are checked against, wherever the model runs."""

    generation_config: GenerationConfig
    max_model_len: int
    device: torch.device  # of the ids that processors and criteria receive


@dataclass(frozen=True, kw_only=True)
class GenerationParams:
    """One call's settings, merged with the model's."""

    do_sample: bool
    sampling_params: SamplingParams  # for methods that sample even if `do_sample` is off
    max_model_len: int
    max_new_tokens: int | None
    max_length: int | None
    is_length_inherited: bool = False  # the two above come from the checkpoint, so an explicit budget outranks them
    eos_token_id: Any
    stop_strings: list[str]
    processors: list[Processor]
    answer_processors: Sequence[Processor] = ()
    criteria: list[StoppingCriteria]
    device: torch.device

    @staticmethod
    def from_arguments(model: ModelInfo, arguments: dict[str, Any]) -> "GenerationParams":
        """Read keywords of `model.generate`. Each is the call's, else the model's."""
        arguments = dict(arguments)
        processors, criteria = (
            list(arguments.pop(name, None) or ()) for name in ("logits_processor", "stopping_criteria")
        )
        given_config = arguments.pop("generation_config", None) or GenerationConfig()
        known_names = {*vars(GenerationConfig()), "presence_penalty"} - {"return_dict_in_generate"}
        if unknown_names := arguments.keys() - known_names:
            raise ValueError(f"`{min(unknown_names)}` is not a generation setting that hf_tts takes")
        sampling = {name: arguments[name] for name in SamplingParams._fields if arguments.get(name) is not None}
        if sampling.get("temperature") == 0:
            arguments |= {"do_sample": False, "temperature": None}
        elif sampling:
            arguments.setdefault("do_sample", True)
        given = {name: value for name, value in vars(given_config).items() if value is not None} | arguments
        lengths = {name: given.get(name) for name in ("max_new_tokens", "max_length")}
        if arguments.get("max_length") and not arguments.get("max_new_tokens"):
            lengths["max_new_tokens"] = None
        is_length_inherited = not any(length is not None for length in lengths.values())

        config = copy.copy(model.generation_config)
        vars(config).update({name: value for name, value in given.items() if name not in lengths})
        vars(config).update({} if is_length_inherited else lengths)
        for name in lengths:
            check_count(name, getattr(config, name), minimum=1, optional=True)
        if config.max_time is not None:
            criteria.append(transformers.MaxTimeCriteria(config.max_time))
        eos_token_ids = (
            torch.tensor([] if config.eos_token_id is None else config.eos_token_id).long().view(-1).tolist()
        )
        processors = [*create_processors(config, eos_token_ids, model.device), *processors]
        max_length = config.max_length if config.max_new_tokens is None else None
        params = GenerationParams._create(model, config, processors, criteria, max_length)
        stop_strings = [config.stop_strings] if isinstance(config.stop_strings, str) else config.stop_strings or []
        return replace(
            params, is_length_inherited=is_length_inherited, stop_strings=[*params.stop_strings, *stop_strings]
        )

    @staticmethod
    def from_prepared(
        model: ModelInfo,
        config: GenerationConfig,
        processors: list[Processor],
        criteria: list[StoppingCriteria],
        has_default_max_length: bool,
        given_names: Collection[str],
    ) -> "GenerationParams":
        """Read what `model.generate` passes to a `custom_generate` callable. `given_names` are its keywords."""
        defaults, config = model.generation_config, copy.copy(config)
        if not config.do_sample and config.top_k == _DEFAULT_TOP_K and defaults.top_k is None:
            config.top_k = None
        max_length = None if has_default_max_length or config.max_new_tokens is not None else config.max_length
        length_name = "max_length" if config.max_new_tokens is None else "max_new_tokens"
        is_inherited = length_name not in given_names and getattr(config, length_name) == getattr(defaults, length_name)
        processors = [
            replace_attributes(processor, prompt_ignore_length=None)  # a tensor holds the padding of each row
            if isinstance(getattr(processor, "prompt_ignore_length", None), torch.Tensor)
            else processor
            for processor in processors
            if not (name := _WARPER_PARAMS.get(type(processor)))
            or not (config.do_sample and getattr(processor, name) == getattr(config, name))
        ]
        criteria = [each for each in criteria if getattr(each, "max_length", None) != config.max_length]
        params = GenerationParams._create(model, config, processors, criteria, max_length)
        return replace(params, is_length_inherited=is_inherited and params.max_length == max_length)

    @staticmethod
    def _create(
        model: ModelInfo,
        config: GenerationConfig,
        processors: list[Processor],
        criteria: list[StoppingCriteria],
        max_length: int | None,
    ) -> "GenerationParams":
        _check_supported(config, model.generation_config, processors)
        check_sampling_params(config.temperature, config.top_k, config.top_p, config.min_p)
        is_greedy_default = not config.do_sample and config.temperature == model.generation_config.temperature
        temperature = 1.0 if is_greedy_default else config.temperature or 1.0
        top_p = 1.0 if config.top_p is None else config.top_p
        if config.min_new_tokens:  # it outranks `min_length`
            processors = [each for each in processors if not isinstance(each, transformers.MinLengthLogitsProcessor)]
        if presence_penalty := getattr(config, "presence_penalty", None):
            check_number("presence_penalty", presence_penalty, -2, 2)
            processors = [PresencePenaltyLogitsProcessor(presence_penalty), *processors]

        eos_token_id, stop_strings, other_criteria = config.eos_token_id, [], []
        for criterion in criteria:
            if isinstance(criterion, transformers.MaxLengthCriteria):
                max_length = min(criterion.max_length, max_length or criterion.max_length)
            elif isinstance(criterion, transformers.EosTokenCriteria):
                eos_token_id = criterion.eos_token_id
            elif isinstance(criterion, transformers.StopStringCriteria):
                stop_strings += criterion.stop_strings
            else:
                other_criteria.append(criterion)
        return GenerationParams(
            do_sample=bool(config.do_sample),
            sampling_params=SamplingParams(temperature, config.top_k or 0, top_p, config.min_p or 0.0),
            max_model_len=model.max_model_len,
            max_new_tokens=config.max_new_tokens,
            max_length=max_length,
            eos_token_id=eos_token_id,
            stop_strings=stop_strings,
            processors=processors,
            criteria=other_criteria,
            device=model.device,
        )

    def check_criteria(self, token_ids: Sequence[int]) -> Literal["stop", "length"] | None:
        """Why the caller's criteria end a sequence, if they do. A timeout leaves it unfinished, as a length does."""
        input_ids = torch.asarray(token_ids, dtype=torch.int32, copy=True).to(self.device, torch.long)[None]
        for criterion in self.criteria:
            if criterion(input_ids, None):
                return "length" if isinstance(criterion, transformers.MaxTimeCriteria) else "stop"
        return None


def _check_supported(config: GenerationConfig, defaults: GenerationConfig, processors: list[Processor]) -> None:
    names = [name for name, neutral in UNSUPPORTED_PARAMS.items() if getattr(config, name, None) not in (None, neutral)]
    names += [name for name in _LOOP_PARAMS if getattr(config, name, None) not in (None, getattr(defaults, name, None))]
    if any(isinstance(processor, transformers.PrefixConstrainedLogitsProcessor) for processor in processors):
        names.append("prefix_allowed_tokens_fn")
    if names:
        raise ValueError(f"`{names[0]}` is not supported by hf_tts's engine. Unset it, or use transformers' own loop")
    if any(isinstance(processor, BudgetForcingLogitsProcessor) for processor in processors):
        raise ValueError("`logits_processor` holds a BudgetForcingLogitsProcessor. On the engine, use BudgetForcing")
