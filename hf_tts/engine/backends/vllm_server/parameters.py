"""The engine's sampling settings as fields of vLLM's `/v1/completions`. What vLLM cannot apply raises ValueError."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import transformers

from hf_tts.engine.backend import NO_TOKENS, SamplingParams
from hf_tts.engine.generation_params import GenerationParams
from hf_tts.engine.logits_processors import Processor
from hf_tts.engine.rng import get_child_key

MAX_LOGPROBS = 20  # the default of vLLM's `--max-logprobs`
MAX_LOGIT_BIAS_TOKENS = 1024  # vLLM does not validate this limit: a longer `logit_bias` raises in its model runner
MAX_USER_BIAS_TOKENS = 512  # the other entries are for the budget rule's bans
MAX_BIAS = 100.0  # vLLM clamps `logit_bias` to this magnitude
MIN_TEMPERATURE, MAX_TEMPERATURE = 0.01, 2.0

_SETTING_NAMES = {
    "PresencePenaltyLogitsProcessor": "`presence_penalty`, which vLLM restarts at each request of a completion",
    "NoRepeatNGramLogitsProcessor": "`no_repeat_ngram_size`",
    "MinLengthLogitsProcessor": "`min_length`",
    "MinNewTokensLengthLogitsProcessor": "`min_new_tokens`",
    "InfNanRemoveLogitsProcessor": "`remove_invalid_values`",
    "SuppressTokensAtBeginLogitsProcessor": "`begin_suppress_tokens`",
    "NoBadWordsLogitsProcessor": "`bad_words_ids` with an entry of several tokens",
    "SequenceBiasLogitsProcessor": "`sequence_bias` with an entry of several tokens, or after a repetition penalty",
}


class Penalties(NamedTuple):
    """The logits processors that vLLM applies as transformers does: first the biases, and then the penalty."""

    logit_bias: tuple[tuple[int, float], ...] = ()
    repetition_penalty: float = 1.0


NO_PENALTIES = Penalties()


class StreamParams(NamedTuple):
    """All that determines a stream's tokens, beside its prompt. Sequences with equal values can share a stream."""

    sampling_params: SamplingParams = SamplingParams()
    rng_key: int = 0
    penalties: Penalties = NO_PENALTIES
    banned_token_ids: frozenset[int] = NO_TOKENS
    num_top_logprobs: int = 0

    def build_fields(self, prompt_length: int) -> dict[str, Any]:
        """Every sampling field is explicit, since the server fills in missing ones from its own configuration."""
        logit_bias = dict(self.penalties.logit_bias) | dict.fromkeys(self.banned_token_ids, -MAX_BIAS)
        fields = self.sampling_params._asdict() | {
            "repetition_penalty": self.penalties.repetition_penalty,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "logit_bias": logit_bias or None,
            "logprobs": self.num_top_logprobs,
        }
        if not self.sampling_params.top_p:  # vLLM rejects 0, which keeps only the top token
            fields |= {"top_p": 1.0, "top_k": 1}
        if self.sampling_params.temperature:  # with one seed, every request of a sequence would repeat the same noise
            fields["seed"] = get_child_key(get_child_key(~self.rng_key, prompt_length), len(logit_bias)) >> 1
        return fields


def check_server_params(params: GenerationParams) -> None:
    if params.answer_processors:
        raise create_unsupported_error("`answer_processors`")
    convert_processors(params.processors)
    check_temperature(params.sampling_params.temperature)


def check_temperature(temperature: float) -> None:
    if temperature and not MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE:
        raise ValueError(
            f"on a vLLM server `temperature` must be 0, or from {MIN_TEMPERATURE} to {MAX_TEMPERATURE}, but is "
            f"{temperature}"
        )


def convert_processors(processors: Iterable[Processor]) -> Penalties:
    biases: dict[int, float] = {}
    penalty = 1.0
    for processor in processors:
        state: Any = processor
        if type(processor) is transformers.SuppressTokensLogitsProcessor:
            biases |= dict.fromkeys(state.suppress_tokens.tolist(), -math.inf)
        elif _is_single_token_bias(processor, follows_penalty=penalty != 1):
            for (token_id,), bias in state.sequence_bias.items():
                biases[token_id] = biases.get(token_id, 0.0) + bias
        elif type(processor) is transformers.RepetitionPenaltyLogitsProcessor and penalty == 1:
            if state.prompt_ignore_length:
                raise create_unsupported_error("`prompt_ignore_length`")
            penalty = state.penalty
        else:
            name = getattr(processor, "__name__", type(processor).__name__)
            raise create_unsupported_error(_SETTING_NAMES.get(name, f"`logits_processor` ({name})"))
    if any(abs(bias) > MAX_BIAS and bias != -math.inf for bias in biases.values()):
        raise create_unsupported_error(f"a `sequence_bias` outside the range from {-MAX_BIAS} to {MAX_BIAS}")
    if len(biases) > MAX_USER_BIAS_TOKENS:
        raise create_unsupported_error(
            f"more than {MAX_USER_BIAS_TOKENS} tokens in `sequence_bias`, `bad_words_ids` and `suppress_tokens`"
        )
    return Penalties(tuple((token_id, max(bias, -MAX_BIAS)) for token_id, bias in sorted(biases.items())), penalty)


def create_unsupported_error(setting: str) -> ValueError:
    return ValueError(f"a vLLM server does not support {setting}. Unset it, or use a local model")


def _is_single_token_bias(processor: Any, *, follows_penalty: bool) -> bool:
    """A ban commutes with a repetition penalty, but a finite bias does not."""
    kinds = transformers.SequenceBiasLogitsProcessor, transformers.NoBadWordsLogitsProcessor
    return type(processor) in kinds and all(
        len(token_ids) == 1 and (bias == -math.inf or not follows_penalty)
        for token_ids, bias in processor.sequence_bias.items()
    )
