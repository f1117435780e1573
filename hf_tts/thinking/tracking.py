"""Finds the budget state of each row that transformers passes to a processor or a criterion.

transformers reorders rows (beams), rewinds them (assisted decoding) and reuses the object across calls, so nothing
here depends on a row's index or on a count of calls. A state is a function of the ids and of the tokens forced along
them, which are recorded under the hash of the prefix at which they began. Each thread caches its last rows with their
states, so that the Python work for a token does not grow with the length of its row.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from hf_tts.thinking.budget import BudgetRule, BudgetState, ForcedTokens
from hf_tts.thinking.outputs import parse_row
from hf_tts.thinking.phases import ParserState, Phase
from hf_tts.thinking.records import Completion
from hf_tts.thinking.transfer import AsyncHostCopy

MAX_CACHE_ENTRIES = 1 << 17  # of decisions, and of prompts
_MAX_EXTRA_ROWS = 128  # cached in addition to those of the last call
_KEY_TOKENS = 8  # a row is looked up by its length and this many last tokens
_MAX_DRAFT_TOKENS = 128  # a longer rewind is a new call, not a rejected draft


class Position(NamedTuple):
    """The end of a prefix."""

    state: BudgetState
    prefix_hash: int
    parent: "Position | None"  # None at the end of a prompt
    rule: BudgetRule
    start_time: float
    num_new_tokens: int = 1  # since the previous call


class _Row(NamedTuple):
    token_ids: np.ndarray
    position: Position


class _ThreadCache(threading.local):
    def __init__(self) -> None:
        self.rows: OrderedDict[tuple[int, bytes], list[_Row]] = OrderedDict()
        self.last_rows: list[_Row] = []


class Tracker:
    """The states of one processor's or criterion's rows. It may be shared between threads, and pickled.

    Args:
        sees_prompts: False for a criterion, which is first called after a token has been generated.
        get_prompt_rule: Returns the rule for a prompt that ends in the given state. By default it is `rule`.
    """

    def __init__(
        self,
        rule: BudgetRule,
        *,
        sees_prompts: bool,
        get_prompt_rule: Callable[[ParserState], BudgetRule] | None = None,
    ) -> None:
        self._rule, self._sees_prompts, self._get_prompt_rule = rule, sees_prompts, get_prompt_rule
        # None records that a token which could have been forced was sampled.
        self._decisions: OrderedDict[int, ForcedTokens | None] = OrderedDict()
        self._prompts: OrderedDict[int, None] = OrderedDict()
        self._unresolved: list[tuple[list[tuple[int, Position]], AsyncHostCopy]] = []
        self._lock, self._cache = threading.RLock(), _ThreadCache()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            self._resolve_overrides()
            copies = {"_decisions": self._decisions.copy(), "_prompts": self._prompts.copy(), "_unresolved": []}
            return self.__dict__ | copies | {"_lock": None, "_cache": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _lock=threading.RLock(), _cache=_ThreadCache())

    def get_positions(self, input_ids: np.ndarray, *, is_slice: bool = False) -> list[Position]:
        """Return the position at the end of each row. Assisted decoding verifies a draft with slices of its ids."""
        if input_ids.shape[-1] == 0:
            raise ValueError(
                "`input_ids` is empty, so the prompt's thinking state is unknown. "
                "With `inputs_embeds`, also pass the prompt's `input_ids` to `generate`"
            )
        with self._lock:
            self._resolve_overrides()
            rows = [
                _Row(token_ids.copy(), self._find_position(token_ids, is_slice))
                for token_ids in input_ids.astype(np.int32)
            ]
        cached_rows = self._cache.rows
        for row in rows:
            cached_rows.pop(_get_key(row.token_ids[:-1]), None)
            cached_rows.pop(_get_key(row.token_ids), None)
        for row in rows:
            cached_rows.setdefault(_get_key(row.token_ids), []).append(row)
        while len(cached_rows) > len(rows) + _MAX_EXTRA_ROWS:
            cached_rows.popitem(last=False)
        self._cache.last_rows = rows
        return [row.position for row in rows]

    def record_forced_tokens(self, position: Position, forced: ForcedTokens | None) -> None:
        """Record the decision at `position`, replacing that of a draft or an earlier call."""
        with self._lock:
            if forced is not None or position.prefix_hash in self._decisions:
                _put(self._decisions, position.prefix_hash, forced)

    def record_overrides(self, positions: list[tuple[int, Position]], argmax_ids: AsyncHostCopy) -> None:
        """Record the decisions at rows and positions that depend on an argmax, which is read in the next call."""
        with self._lock:
            self._unresolved.append((positions, argmax_ids))

    def parse(self, token_ids: list[int]) -> Completion:
        """Return the completion in `token_ids`, with its forced tokens marked if all its decisions are cached."""
        delimiters = self._rule.delimiters
        token_ids = token_ids[delimiters.count_leading_padding(token_ids) :]
        prefix_hashes = list(accumulate(token_ids, _extend_hash, initial=0))
        with self._lock:
            self._resolve_overrides()
            prompt_lengths = (length for length, key in enumerate(prefix_hashes) if key in self._prompts)
            prompt_length = max(prompt_lengths, default=None)
            completion = parse_row(delimiters, token_ids, prompt_length)
            if prompt_length is None:
                return completion
            position = self._read_row(token_ids[:prompt_length], prompt_length)
            is_forced: list[bool] = []
            has_thinking = position.state.parser_state.closed
            for token_id in completion.token_ids:
                is_last = len(is_forced) == len(completion.token_ids) - 1  # no call followed it, to record a None
                if (
                    not is_last
                    and self._needs_record(position, token_id)
                    and position.prefix_hash not in self._decisions
                ):
                    return completion
                has_thinking |= position.state.parser_state.phase is Phase.THINKING
                is_forced.append(self._begin_forced(position, token_id).pending_forced_ids[:1] == (token_id,))
                position = self._advance(position, token_id)
        stop_reason = completion.stop_reason or position.state.cut or ("stop" if has_thinking else None)
        return replace(completion, forced=is_forced, num_waits=position.state.num_waits, stop_reason=stop_reason)

    def _resolve_overrides(self) -> None:
        while self._unresolved:
            positions, copy = self._unresolved.pop(0)
            argmax_ids = copy.get_array().ravel().tolist()
            for row, position in positions:
                self.record_forced_tokens(position, position.rule.get_argmax_override(position.state, argmax_ids[row]))

    def _find_position(self, token_ids: np.ndarray, is_slice: bool) -> Position:
        num_known, position, num_rewound = self._find_longest_prefix(token_ids)
        is_new_call = self._sees_prompts and num_rewound > _MAX_DRAFT_TOKENS
        if position is not None and num_known == len(token_ids):
            is_prompt = is_new_call or position.parent is None or (num_rewound > 0 and not is_slice)
            return self._start_prompt(position) if self._sees_prompts and is_prompt else position
        if position is not None and num_known == len(token_ids) - 1 and not is_new_call:
            token_id = int(token_ids[-1])
            if self._sees_prompts and self._needs_record(position, token_id):
                _put(self._decisions, position.prefix_hash, self._decisions.get(position.prefix_hash))
            position = self._advance(position, token_id)
            self._prompts.pop(position.prefix_hash, None)
            return position

        delimiters = self._rule.delimiters
        if self._sees_prompts and int(token_ids[-1]) in delimiters.padding_ids:
            raise ValueError("a row of `input_ids` ends in padding. Tokenize with padding_side='left'")
        all_ids = token_ids.tolist()
        turn_start = delimiters.find_turn_start(all_ids) if delimiters.turn_markers.header else None
        is_same_turn = not self._sees_prompts if turn_start is None else turn_start <= num_known
        if position is not None and is_same_turn:
            position = reduce(self._advance, all_ids[num_known:], position)
        else:
            all_ids = all_ids[delimiters.count_leading_padding(all_ids) :]
            position = self._read_row(all_ids, len(all_ids) - (not self._sees_prompts))
        position = position._replace(num_new_tokens=len(token_ids) - num_known)
        return self._start_prompt(position) if self._sees_prompts else position

    def _start_prompt(self, position: Position) -> Position:
        parser_state = position.state.parser_state
        rule = self._get_prompt_rule(parser_state) if self._get_prompt_rule else self._rule
        _put(self._prompts, position.prefix_hash, None)
        state = position.state._replace(thinking_disabled=parser_state.phase >= Phase.ANSWER)
        return position._replace(state=state, parent=None, rule=rule, start_time=time.monotonic())

    def _find_longest_prefix(self, token_ids: np.ndarray) -> tuple[int, Position | None, int]:
        """Return the length and the position of the longest cached prefix, and how many tokens were rewound."""
        for row in self._cache.rows.get(_get_key(token_ids[:-1]), ()):
            if np.array_equal(row.token_ids, token_ids[:-1]):
                return len(token_ids) - 1, row.position, 0
        if not self._cache.last_rows:
            return 0, None, 0
        row = max(self._cache.last_rows, key=lambda row: get_common_prefix_length(row.token_ids, token_ids))
        length, position = get_common_prefix_length(row.token_ids, token_ids), row.position
        num_rewound = len(row.token_ids) - length
        for _ in range(num_rewound):
            if position.parent is None:
                return 0, None, 0
            position = position.parent
        return length, position, num_rewound

    def _read_row(self, token_ids: list[int], prompt_length: int) -> Position:
        """Return the position at the end of a row that has no padding, parsed from the start of its turn."""
        turn_start = self._rule.delimiters.find_turn_start(token_ids)
        turn_start = prompt_length if turn_start is None else turn_start
        prefix_hash = reduce(_extend_hash, token_ids[:turn_start], 0)
        position = Position(self._rule.get_initial_state(), prefix_hash, None, self._rule, 0.0)
        return reduce(self._advance, token_ids[turn_start:], position)

    def _needs_record(self, position: Position, token_id: int) -> bool:
        """Whether only a recorded decision can tell if forced tokens began with `token_id`."""
        state = position.state
        is_active = state.parser_state.phase <= Phase.THINKING and not state.pending_forced_ids
        return is_active and self._rule.may_force_first(state, token_id)

    def _begin_forced(self, position: Position, token_id: int) -> BudgetState:
        """Return the state at `position`, with the tokens forced there pending if `token_id` is the first of them."""
        forced = self._decisions.get(position.prefix_hash)
        return position.state.begin(forced) if forced and forced.token_ids[:1] in ((), (token_id,)) else position.state

    def _advance(self, position: Position, token_id: int) -> Position:
        state = position.rule.advance(self._begin_forced(position, token_id), token_id)
        return Position(
            state, _extend_hash(position.prefix_hash, token_id), position, position.rule, position.start_time
        )


def get_common_prefix_length(first: np.ndarray | Sequence[int], second: np.ndarray | Sequence[int]) -> int:
    length = min(len(first), len(second))
    differs = np.not_equal(first[:length], second[:length])
    return int(differs.argmax()) if differs.any() else length


def _extend_hash(prefix_hash: int, token_id: int) -> int:
    return hash((prefix_hash, token_id))


def _get_key(token_ids: np.ndarray) -> tuple[int, bytes]:
    return len(token_ids), token_ids[-_KEY_TOKENS:].tobytes()


def _put[Value](cache: OrderedDict[int, Value], key: int, value: Value) -> None:
    cache[key] = value
    cache.move_to_end(key)
    if len(cache) > MAX_CACHE_ENTRIES:
        cache.popitem(last=False)
