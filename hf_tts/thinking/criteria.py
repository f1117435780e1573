"""Stopping criteria that know whether a row is thinking or answering."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase, StoppingCriteria

from hf_tts.checks import check_count
from hf_tts.kernels.transfer import async_tensor_h2d
from hf_tts.thinking.budget import Budget, BudgetRule
from hf_tts.thinking.delimiters import Delimiters, EosLike
from hf_tts.thinking.formats import FormatLike
from hf_tts.thinking.phases import AnswerLimits
from hf_tts.thinking.tracking import Position, Tracker
from hf_tts.thinking.transfer import read_input_ids


class _PhaseCriteria(StoppingCriteria):
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, *, format: FormatLike = None, eos_token_id: EosLike = None
    ) -> None:
        self._delimiters = Delimiters(tokenizer, format, eos_token_id)
        self._tracker = Tracker(BudgetRule(self._delimiters, Budget()), sees_prompts=False)
        # transformers pads a stopped row only if some criterion has this attribute.
        self.eos_token_id = torch.tensor(sorted(self._delimiters.eos_token_ids))

    def __call__(self, input_ids: torch.Tensor, scores: Any = None, **kwargs: Any) -> torch.Tensor:
        token_ids = read_input_ids(input_ids)
        positions = self._tracker.get_positions(token_ids)
        return async_tensor_h2d(
            np.array(list(map(self._should_stop, positions, token_ids)), np.bool_), input_ids.device
        )

    def _should_stop(self, position: Position, token_ids: np.ndarray) -> bool:
        raise NotImplementedError


class EndOfThinkingCriteria(_PhaseCriteria):
    """Stops a row at the end of its thinking span."""

    def _should_stop(self, position: Position, token_ids: np.ndarray) -> bool:
        return position.state.parser_state.closed


class AnswerCriteria(_PhaseCriteria):
    """Stops a row by its answer alone: nothing in the thinking span counts.

    Args:
        max_answer_tokens: The most tokens that may follow the end delimiter and its newline.
        stop_strings: The answer ends once it contains one of these.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        max_answer_tokens: int | None = None,
        stop_strings: str | Sequence[str] | None = None,
        format: FormatLike = None,
        eos_token_id: EosLike = None,
    ) -> None:
        check_count("max_answer_tokens", max_answer_tokens, minimum=1, optional=True)
        self._limits = AnswerLimits.create(max_answer_tokens, stop_strings)
        if self._limits == AnswerLimits():
            raise ValueError("AnswerCriteria needs `max_answer_tokens`, `stop_strings` or both")
        super().__init__(tokenizer, format=format, eos_token_id=eos_token_id)

    def _should_stop(self, position: Position, token_ids: np.ndarray) -> bool:
        parser_state = position.state.parser_state
        if self._limits.is_full(parser_state):
            return True
        window = self._limits.get_window_size(parser_state, position.num_new_tokens)
        return window > 0 and self._limits.contains_stop_string(
            self._delimiters.vocabulary.join(token_ids[-window:].tolist())
        )
