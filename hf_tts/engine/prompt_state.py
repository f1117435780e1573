"""A tokenized prompt under one call's settings: where its turn stands, and how long a completion may be."""

import sys
import warnings
from array import array
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from hf_tts.checks import check_count
from hf_tts.engine.backend import ImageInputs
from hf_tts.engine.generation_params import GenerationParams
from hf_tts.engine.logits_processors import fit_to_prompt
from hf_tts.thinking.budget import Budget, BudgetRule
from hf_tts.thinking.delimiters import Delimiters
from hf_tts.thinking.limits import LengthLimits, compute_length_limits
from hf_tts.thinking.phases import AnswerLimits, Phase

BOX_ANSWER_PREFIXES = ("**Final Answer:** $\\boxed{", "\\boxed{", "")  # the first that fits is used
NO_BUDGET = Budget()


@dataclass(frozen=True, kw_only=True)
class PromptSettings:
    """What all prompts of a call have in common.

    Attributes:
        box_on_cut: A cut opens a box, unless the budget has an `answer_prefix`, and its answer ends with the box.
        strict_budgets: A cap that the length limit would lower is an error, and a checkpoint's limit is ignored.
    """

    delimiters: Delimiters
    params: GenerationParams
    max_answer_tokens: int | None = None
    box_on_cut: bool = False
    strict_budgets: bool = False

    def __post_init__(self) -> None:
        check_count("max_answer_tokens", self.max_answer_tokens, minimum=1, optional=True)


class CompletionLimits(NamedTuple):
    """A budget fitted to a prompt."""

    rule: BudgetRule
    max_tokens: int  # of the whole completion
    answer: AnswerLimits


class PromptState:
    """Creating it checks that the delimiters and an answer fit after the prompt.

    Args:
        padding: The prompt's left padding in the caller's batch, which `max_length` counts.
        name: For error messages.
    """

    def __init__(
        self,
        token_ids: list[int],
        settings: PromptSettings,
        *,
        padding: int = 0,
        question: str | None = None,
        name: str = "the prompt",
        images: ImageInputs | None = None,
    ) -> None:
        if not token_ids:
            raise ValueError(f"{name} has no tokens")
        self.token_ids, self.settings, self.name = array("i", token_ids), settings, name
        self.delimiters, self.params = settings.delimiters, settings.params
        self._padding, self._question, self.images = padding, question, images
        self._limits: dict[tuple[Budget, bool, int], CompletionLimits] = {}
        self.processors = tuple(fit_to_prompt(each, len(token_ids), padding) for each in self.params.processors)

        turn_start = self.delimiters.find_turn_start(token_ids)
        self.assistant_prefix = [] if turn_start is None else token_ids[turn_start:]
        rule = BudgetRule(self.delimiters, NO_BUDGET)
        state = rule.get_initial_state()
        for token_id in self.assistant_prefix:
            state = rule.advance(state, token_id)
        if state.parser_state.phase is Phase.DONE:
            raise ValueError(
                f"{name} ends after the assistant's reply. End it with the assistant header, padded on the left"
            )
        self.initial_state = state._replace(thinking_disabled=state.parser_state.phase is Phase.ANSWER)
        self.check_budget(None)

    @cached_property
    def question(self) -> str:
        return self._question or self.delimiters.tokenizer.decode(self.token_ids.tolist(), skip_special_tokens=True)

    def check_budget(self, budget: Budget | None) -> None:
        """Raise ValueError if an explicit value of `budget` cannot be met after this prompt."""
        self.get_limits(budget or NO_BUDGET, allow_sampled_eos=True)

    def get_limits(self, budget: Budget, allow_sampled_eos: bool, max_kv_tokens: int = sys.maxsize) -> CompletionLimits:
        """The budget's rule, with its cap lowered so that the end delimiter and the answer fit."""
        max_kv_tokens = min(max_kv_tokens, self.params.max_model_len)
        if (key := (budget, allow_sampled_eos, max_kv_tokens)) not in self._limits:
            self._limits[key] = self._compute_limits(*key)
        return self._limits[key]

    def _compute_limits(self, budget: Budget, allow_sampled_eos: bool, max_kv_tokens: int) -> CompletionLimits:
        settings, parser_state = self.settings, self.initial_state.parser_state
        max_tokens, source = self._get_max_tokens(budget)
        lengths = compute_length_limits(self.delimiters, parser_state, max_tokens, settings.max_answer_tokens)
        if lengths.min_new_tokens > max_tokens:
            raise ValueError(
                f"{self.name} is too long: after prompt_length ({len(self.token_ids)}), {source} allows "
                f"{max(0, max_tokens)} tokens, but the delimiters and `max_answer_tokens` need {lengths.min_new_tokens}"
            )
        self._check_explicit_values(budget, lengths.token_limit, source)
        if (kv_limit := max_kv_tokens - len(self.token_ids)) < max_tokens:
            max_tokens, lengths = kv_limit, self._fit_to_memory(budget, kv_limit)

        if budget.answer_prefix is None and self.params.answer_processors:
            budget = replace(budget, answer_prefix="")
        elif budget.answer_prefix is None and settings.box_on_cut:
            max_length = (lengths.max_answer_tokens or max_tokens) // 2
            fitting = (prefix for prefix in BOX_ANSWER_PREFIXES if len(self.delimiters.encode(prefix)) <= max_length)
            budget = replace(budget, answer_prefix=next(fitting))
        options = {"token_limit": lengths.token_limit, "allow_sampled_eos": allow_sampled_eos}
        rule = BudgetRule(self.delimiters, budget, force_start=True, **options)  # type: ignore[arg-type]
        return CompletionLimits(rule, max_tokens, self._get_answer_limits(rule))

    def _get_max_tokens(self, budget: Budget) -> tuple[int, str]:
        """How many tokens may follow the prompt, and the setting that limits them."""
        params, length = self.params, len(self.token_ids)
        limits = [(params.max_model_len - length, f"max_model_len ({params.max_model_len})")]
        is_explicit = budget.max_thinking_tokens is not None or budget.min_thinking_tokens > 0
        if not (params.is_length_inherited and (is_explicit or self.settings.strict_budgets)):
            if params.max_new_tokens is not None:
                limits.append((params.max_new_tokens, f"`max_new_tokens` ({params.max_new_tokens})"))
            if params.max_length is not None:
                limits.append((params.max_length - length - self._padding, f"`max_length` ({params.max_length})"))
        return min(limits)

    def _check_explicit_values(self, budget: Budget, token_limit: float, source: str) -> None:
        if self.initial_state.thinking_disabled:
            if budget.min_thinking_tokens or budget.num_waits:
                raise self.create_closed_thought_error("`num_waits`" if budget.num_waits else "`min_thinking_tokens`")
            return
        for name in ("min_thinking_tokens", "max_thinking_tokens")[: 1 + self.settings.strict_budgets]:
            if (getattr(budget, name) or 0) > token_limit:
                raise ValueError(
                    f"`{name}` ({getattr(budget, name)}) cannot be met: after {self.name} ({len(self.token_ids)} "
                    f"tokens), {source} leaves {token_limit} thinking tokens beside the delimiters and the answer"
                )

    def create_closed_thought_error(self, setting: str) -> ValueError:
        return ValueError(
            f"{setting} has no effect, because {self.name} has already closed its thought. Remove "
            "enable_thinking=False, or the end delimiter in the last assistant message"
        )

    def _fit_to_memory(self, budget: Budget, kv_limit: int) -> LengthLimits:
        """A thought that outgrows the KV cache is cut and answered, so the answer may get less than it asked for."""
        arguments = self.delimiters, self.initial_state.parser_state, kv_limit
        max_answer_tokens = self.settings.max_answer_tokens
        lengths = compute_length_limits(*arguments, max_answer_tokens)
        if lengths.min_new_tokens > kv_limit:
            lengths = compute_length_limits(*arguments, None)
        if lengths.min_new_tokens > kv_limit:
            raise MemoryError(
                f"{self.name} does not fit in the KV cache: prompt_length ({len(self.token_ids)}) + delimiter and "
                f"answer tokens ({lengths.min_new_tokens}) exceeds max_kv_tokens ({kv_limit + len(self.token_ids)})"
            )
        if max(budget.min_thinking_tokens, budget.max_thinking_tokens or 0) > lengths.token_limit:
            message = (
                f"the KV cache holds {kv_limit + len(self.token_ids)} tokens, so long thoughts are cut before their "
                "budget. Free some memory, or raise `max_kv_tokens`"
            )
            if self.settings.strict_budgets:
                raise MemoryError(message.replace("are cut", "would be cut"))
            warnings.warn(message, stacklevel=2)
        return lengths

    def _get_answer_limits(self, rule: BudgetRule) -> AnswerLimits:
        """With no `max_answer_tokens`, the answer may use all the tokens that the thought leaves."""
        max_answer_tokens, prefix_length = self.settings.max_answer_tokens, len(rule.answer_prefix_ids)
        if max_answer_tokens is not None and prefix_length > max_answer_tokens:
            raise ValueError(
                f"`answer_prefix` ({rule.budget.answer_prefix!r}) has {prefix_length} tokens, which exceeds "
                f"`max_answer_tokens` ({max_answer_tokens})"
            )
        return AnswerLimits.create(max_answer_tokens, self.params.stop_strings)


def create_prompt_state(token_ids: list[int], settings: PromptSettings, **options: Any) -> PromptState | ValueError:
    """The state, or the error that fails this prompt alone."""
    try:
        return PromptState(token_ids, settings, **options)
    except ValueError as error:
        return error
