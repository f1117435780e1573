"""Budget forcing for transformers' generation loop."""

import time
from collections.abc import Sequence

import torch
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from hf_tts.checks import check_count
from hf_tts.thinking.budget import Budget, BudgetRule
from hf_tts.thinking.delimiters import Delimiters, EosLike
from hf_tts.thinking.formats import FormatLike
from hf_tts.thinking.limits import compute_length_limits
from hf_tts.thinking.masks import NOT_FORCED, RowConstraints, apply_constraints
from hf_tts.thinking.outputs import Outputs, parse_row, to_rows
from hf_tts.thinking.phases import ParserState, Phase
from hf_tts.thinking.records import Completion
from hf_tts.thinking.tracking import Position, Tracker
from hf_tts.thinking.transfer import AsyncHostCopy, prefetch_next_input_ids, read_input_ids


class BudgetForcingLogitsProcessor(LogitsProcessor):
    """s1's budget forcing: cut thinking at a limit, and replace attempts to end it early with "Wait".

    The budget's arguments are those of `hf_tts.Budget`.

    Args:
        max_new_tokens: The value that `generate` is given. Thinking is then cut in time for an answer to fit.
        format: A `ThinkingFormat` or a preset's name. By default the tokenizer's.
        eos_token_id: The ids that end a completion. By default the tokenizer's, and those saved beside it.

    Example:
        >>> budget = BudgetForcingLogitsProcessor(tokenizer, max_thinking_tokens=2048, num_waits=2)
        >>> ids = model.generate(**inputs, logits_processor=[budget], max_new_tokens=4096)
        >>> budget.parse(ids)[0].answer
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        max_thinking_tokens: int | None = None,
        min_thinking_tokens: int = 0,
        num_waits: int = 0,
        wait: str | Sequence[str] = "Wait",
        answer_prefix: str | None = None,
        stop_loops: bool = False,
        budget_message: str = "",
        grace_tokens: int = 0,
        max_thinking_seconds: float | None = None,
        max_new_tokens: int | None = None,
        format: FormatLike = None,
        eos_token_id: EosLike = None,
    ) -> None:
        budget = Budget(
            max_thinking_tokens=max_thinking_tokens,
            min_thinking_tokens=min_thinking_tokens,
            num_waits=num_waits,
            wait=wait,
            answer_prefix=answer_prefix,
            stop_loops=stop_loops,
            budget_message=budget_message,
            grace_tokens=grace_tokens,
            max_thinking_seconds=max_thinking_seconds,
        )
        check_count("max_new_tokens", max_new_tokens, minimum=1, optional=True)
        if grace_tokens and max_thinking_tokens is None and max_new_tokens is None:
            raise ValueError(f"`grace_tokens` ({grace_tokens}) requires `max_thinking_tokens` or `max_new_tokens`")
        self._max_new_tokens = max_new_tokens
        self._delimiters = Delimiters(tokenizer, format, eos_token_id)
        # A completion with no start delimiter is all answer, so it would escape any limit on thinking.
        limits = (max_thinking_tokens, max_thinking_seconds, max_new_tokens)
        has_limit = stop_loops or any(limit is not None for limit in limits)
        self._rule = BudgetRule(self._delimiters, budget, force_start=has_limit)
        self._rules_by_limit: dict[int, BudgetRule] = {}
        self._tracker = Tracker(self._rule, sees_prompts=True, get_prompt_rule=self._get_prompt_rule)

    def __deepcopy__(self, memo: dict[int, object]) -> "BudgetForcingLogitsProcessor":
        """One instance serves any number of calls, so it is shared.

        lm-evaluation-harness deep-copies its settings for each problem, and batches only those that are equal.
        """
        return self

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """Force or ban tokens in `scores`, of shape `(rows, vocab_size)`, after `input_ids`, `(rows, length)`.

        In transformers' sampling loop this does not wait for `scores`: a decision that depends on the argmax is made
        on the device, and the host reads it in the next call.
        """
        token_ids = read_input_ids(input_ids)
        positions = self._tracker.get_positions(token_ids, is_slice=input_ids._base is not None)
        now = time.monotonic()
        rows = [self._get_constraints(*pair, now) for pair in zip(positions, token_ids[:, -1].tolist())]
        scores, argmax_ids = apply_constraints(scores, rows)
        if argmax_ids is not None:
            unresolved = [(index, positions[index]) for index, row in enumerate(rows) if row.overrides]
            self._tracker.record_overrides(unresolved, AsyncHostCopy(argmax_ids))
        if any(position.parent is not None for position in positions):  # a prompt's tensor is the caller's own
            prefetch_next_input_ids(input_ids)
        return scores

    def parse(self, ids: Outputs) -> list[Completion]:
        """Like `hf_tts.parse`, with the forced tokens marked in token ids that were generated with this object."""
        return [
            parse_row(self._delimiters, row, None) if isinstance(row, str) else self._tracker.parse(row)
            for row in to_rows(self._delimiters, ids)
        ]

    def _get_constraints(self, position: Position, last_token_id: int, now: float) -> RowConstraints:
        rule, state = position.rule, position.state
        if state.parser_state.phase is Phase.DONE:
            return RowConstraints(self._get_fallback_eos(last_token_id))
        forced = None if state.pending_forced_ids else rule.get_required_tokens(state, now - position.start_time)
        if forced_ids := forced.token_ids if forced else state.pending_forced_ids:
            self._tracker.record_forced_tokens(position, forced)
            return RowConstraints(forced_ids[0])
        overrides = tuple(
            (argmax_ids, forced.token_ids[0] if forced.token_ids else NOT_FORCED)
            for argmax_ids, forced in rule.get_overrides(state)
        )
        if not overrides:
            self._tracker.record_forced_tokens(position, None)
        return RowConstraints(NOT_FORCED, rule.get_banned_token_ids(state), overrides)

    def _get_fallback_eos(self, last_token_id: int) -> int:
        """Return the token that stops `generate` after an end of turn which its generation config does not list."""
        delimiters = self._delimiters
        if last_token_id not in delimiters.eos_token_ids or last_token_id in delimiters.configured_eos_ids:
            return NOT_FORCED
        # With no saved generation config, the model's EOS is in practice the tokenizer's EOS or padding token.
        tokenizer = delimiters.tokenizer
        candidates = (*sorted(delimiters.configured_eos_ids), tokenizer.eos_token_id, tokenizer.pad_token_id)
        return next((token_id for token_id in candidates if token_id not in (None, last_token_id)), NOT_FORCED)

    def _get_prompt_rule(self, parser_state: ParserState) -> BudgetRule:
        if self._max_new_tokens is None:
            return self._rule
        limits = compute_length_limits(self._delimiters, parser_state, self._max_new_tokens)
        if limits.min_new_tokens > self._max_new_tokens:
            raise ValueError(
                f"`max_new_tokens` ({self._max_new_tokens}) is below the {limits.min_new_tokens} tokens that the "
                "thinking delimiters and an answer need"
            )
        if parser_state.phase <= Phase.THINKING and self._rule.budget.min_thinking_tokens > limits.token_limit:
            raise ValueError(
                f"`min_thinking_tokens` ({self._rule.budget.min_thinking_tokens}) cannot be met: `max_new_tokens` "
                f"({self._max_new_tokens}) leaves {limits.token_limit} thinking tokens beside the answer"
            )
        if limits.token_limit not in self._rules_by_limit:
            self._rules_by_limit[limits.token_limit] = BudgetRule(
                self._delimiters, self._rule.budget, force_start=True, token_limit=limits.token_limit
            )
        return self._rules_by_limit[limits.token_limit]
