"""s1's budget rule, which tells the logits processor and the engine what to force and what to ban."""

import math
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from hf_tts.checks import check_count, check_number
from hf_tts.thinking import channels
from hf_tts.thinking.delimiters import Delimiters
from hf_tts.thinking.loops import CHECK_INTERVAL, History, is_looping
from hf_tts.thinking.phases import ParserState, Phase, advance_parser, get_initial_parser_state, skip_parser
from hf_tts.thinking.records import StopReason
from hf_tts.thinking.vocabulary import count_missing_bytes

_EMPTY: frozenset[int] = frozenset()
_SENTENCE_END = re.compile(r"(\D[.!?]|[.!?]\s+|\n\n|。|！|？)\Z".encode())
_NUMBER_END = re.compile(rb"\d[.!?]\Z")  # a sentence end only if whitespace follows: 4. but not 4.5
_MAY_END_SENTENCE = rb"([.!?]\s*|[\n\x81\x82\x9f])\Z"  # the last 3 bytes end the full-width punctuation


@dataclass(frozen=True, kw_only=True)
class Budget:
    """How long to think.

    Args:
        max_thinking_tokens: The most thinking tokens. At this length thinking is cut, even if Waits remain.
        min_thinking_tokens: Below this length, an attempt to end thinking is replaced with a Wait.
        num_waits: How many attempts to end thinking are replaced with a Wait.
        wait: The text of a Wait, or several texts to rotate through. It may be empty.
        answer_prefix: The text that starts the answer after a cut. By default the format's.
        stop_loops: Cut thinking that has begun to repeat itself.
        budget_message: The text that ends the thinking span at a cut. It counts toward `max_thinking_tokens`.
        grace_tokens: Cut up to this many tokens early, at the end of a sentence.
        max_thinking_seconds: Cut thinking after this many seconds.
    """

    max_thinking_tokens: int | None = None
    min_thinking_tokens: int = 0
    num_waits: int = 0
    wait: str | Sequence[str] = "Wait"
    answer_prefix: str | None = None
    stop_loops: bool = False
    budget_message: str = ""
    grace_tokens: int = 0
    max_thinking_seconds: float | None = None

    def __post_init__(self) -> None:
        check_count("max_thinking_tokens", self.max_thinking_tokens, optional=True)
        check_count("min_thinking_tokens", self.min_thinking_tokens)
        check_count("num_waits", self.num_waits)
        check_count("grace_tokens", self.grace_tokens)
        check_number("max_thinking_seconds", self.max_thinking_seconds, 0, optional=True)
        if self.max_thinking_tokens is not None and self.min_thinking_tokens > self.max_thinking_tokens:
            raise ValueError(
                f"`min_thinking_tokens` ({self.min_thinking_tokens}) is above "
                f"`max_thinking_tokens` ({self.max_thinking_tokens})"
            )
        if not isinstance(self.wait, str):
            if not isinstance(self.wait, Sequence) or not self.wait or not all(isinstance(w, str) for w in self.wait):
                raise ValueError(f"`wait` must be a string or a list of strings, but is {self.wait!r}")
            object.__setattr__(self, "wait", tuple(self.wait))
        if not isinstance(self.answer_prefix, str | None):
            raise ValueError(f"`answer_prefix` must be a string, but is {self.answer_prefix!r}")
        if not isinstance(self.budget_message, str):
            raise ValueError(f"`budget_message` must be a string, but is {self.budget_message!r}")


class ForcedTokens(NamedTuple):
    """Tokens that the rule forces, and why."""

    token_ids: tuple[int, ...]
    is_wait: bool = False
    cut: StopReason | None = None


class BudgetState(NamedTuple):
    """The parser's state, and the state of the rule that token ids alone do not determine."""

    parser_state: ParserState
    pending_forced_ids: tuple[int, ...] = ()
    num_waits: int = 0
    after_wait: bool = False  # no sampled token has followed the last Wait
    after_end_think: bool = False  # the last token was the end-of-thinking token
    cut: StopReason | None = None
    thinking_disabled: bool = False  # the prompt ends in the answer phase
    history: History | None = None

    def begin(self, forced: ForcedTokens) -> "BudgetState":
        """Return the state in which `forced` is pending."""
        return self._replace(
            pending_forced_ids=forced.token_ids,
            num_waits=self.num_waits + forced.is_wait,
            after_wait=forced.is_wait,
            cut=forced.cut or self.cut,
        )


class DecodeWindow(NamedTuple):
    """A span of decoding in which the rule has nothing to do.

    The window ends after `max_tokens` tokens, after a token in `stop_token_ids`, or before a position whose argmax
    (before bans) is in `stop_argmax_ids`. At each position in it the banned tokens are `banned_token_ids`, nothing is
    forced, and the phase is the same. Only its last token can change the phase.
    """

    max_tokens: int
    banned_token_ids: frozenset[int]
    stop_token_ids: frozenset[int]
    stop_argmax_ids: frozenset[int]


class BudgetRule:
    """A budget bound to a tokenizer. It is stateless: each completion has its own `BudgetState`.

    At each position, force `state.pending_forced_ids` if there are any, else `get_required_tokens`, else
    `get_argmax_override`. Otherwise sample a token outside `get_banned_token_ids`. Then call `advance`.
    `get_decode_window` and `skip_tokens` do the same for many tokens at a time.

    Args:
        force_start: Force the start delimiter even if the budget has no minimum and no Wait.
        token_limit: An upper bound on `max_thinking_tokens`, which reserves tokens for the answer.
        allow_sampled_eos: Allow EOS in the thinking span. The caller must replace it with `close_tokens`.
    """

    def __init__(
        self,
        delimiters: Delimiters,
        budget: Budget,
        *,
        force_start: bool = False,
        token_limit: float = math.inf,
        allow_sampled_eos: bool = False,
    ) -> None:
        self.delimiters, self.budget, self.allow_sampled_eos = delimiters, budget, allow_sampled_eos
        maximum = budget.max_thinking_tokens
        self.max_thinking_tokens = token_limit if maximum is None else min(token_limit, maximum)
        self.force_start = force_start or budget.num_waits > 0 or budget.min_thinking_tokens > 0
        waits = [budget.wait] if isinstance(budget.wait, str) else budget.wait
        self._waits = [ForcedTokens(self._encode_text("wait", text), is_wait=True) for text in waits]
        prefix = delimiters.format.answer_prefix if budget.answer_prefix is None else budget.answer_prefix
        self.answer_prefix_ids = self._encode_text("answer_prefix", prefix)
        self.close_tokens = ForcedTokens(delimiters.end_ids)
        message_ids = self._encode_text("budget_message", budget.budget_message)
        message_ids = message_ids if len(message_ids) <= self.max_thinking_tokens else ()
        self._bare_cut_tokens = ForcedTokens(delimiters.end_ids + self.answer_prefix_ids, cut="budget")
        self.cut_tokens = ForcedTokens(message_ids + self._bare_cut_tokens.token_ids, cut="budget")
        # The token counts at which thinking is cut, and from which it is cut at the end of a sentence.
        self._cut_length = self.max_thinking_tokens - len(message_ids)
        grace_start = max(self._cut_length - budget.grace_tokens, budget.min_thinking_tokens, 1)
        self._grace_start = grace_start if budget.grace_tokens else math.inf
        end_think_id = delimiters.end_think_token_id
        self._end_think_ids = _EMPTY if end_think_id is None else frozenset({end_think_id})
        self._unconditional_stop_ids = delimiters.eos_token_ids | delimiters.tool_call_ids
        self._all_stop_ids = self._unconditional_stop_ids | self._end_think_ids
        self._windows: dict[tuple, DecodeWindow] = {}

    def get_initial_state(self) -> BudgetState:
        """Return the state that follows the assistant header."""
        return BudgetState(get_initial_parser_state(self.delimiters))

    def get_cut_tokens(self, state: BudgetState) -> ForcedTokens:
        """Return `cut_tokens`, without `budget_message` if that would exceed `max_thinking_tokens` in `state`."""
        return self.cut_tokens if state.parser_state.num_tokens <= self._cut_length else self._bare_cut_tokens

    def get_required_tokens(self, state: BudgetState, elapsed_seconds: float = 0.0) -> ForcedTokens | None:
        """Return the tokens to force regardless of the logits."""
        parser_state, delimiters = state.parser_state, self.delimiters
        if parser_state.phase is Phase.START:
            return ForcedTokens(delimiters.start_ids) if self.force_start and not parser_state.tail else None
        if parser_state.phase is not Phase.THINKING:
            needs_role = parser_state.header == b"" and self._is_guarded_answer(state)
            return ForcedTokens(delimiters.encode(channels.ROLE.decode())) if needs_role else None
        if state.after_end_think and delimiters.end_suffix_ids:
            return ForcedTokens(delimiters.end_suffix_ids)
        num_tokens, timeout = parser_state.num_tokens, self.budget.max_thinking_seconds
        if num_tokens >= self._cut_length:
            return self.get_cut_tokens(state)
        if state.after_wait:
            return None
        if num_tokens >= self._grace_start and _SENTENCE_END.search(parser_state.tail):
            return self.cut_tokens
        if timeout is not None and elapsed_seconds >= timeout and not count_missing_bytes(parser_state.tail):
            return self.cut_tokens
        if state.history and num_tokens % CHECK_INTERVAL == 0 and not count_missing_bytes(parser_state.tail):
            return self.cut_tokens._replace(cut="loop") if is_looping(state.history) else None
        return None

    def get_argmax_override(self, state: BudgetState, argmax_token_id: int) -> ForcedTokens | None:
        """Return the tokens to force if `argmax_token_id` has the highest logit before bans."""
        return next((forced for token_ids, forced in self.get_overrides(state) if argmax_token_id in token_ids), None)

    def get_overrides(self, state: BudgetState) -> list[tuple[frozenset[int], ForcedTokens]]:
        """Return sets of argmax tokens, each with the tokens that it forces. The first set that matches applies."""
        parser_state, delimiters = state.parser_state, self.delimiters
        if parser_state.header is not None and self._is_guarded_answer(state):
            forced = ForcedTokens(delimiters.encode(channels.get_text_to_final(parser_state.header)))
            return [(channels.get_invalid_token_ids(delimiters.vocabulary, parser_state.header), forced)]
        if parser_state.phase is not Phase.THINKING or state.after_wait:
            return []
        remaining, overrides = self._cut_length - parser_state.num_tokens, []
        if self._must_continue(state):
            wait = self._waits[state.num_waits % len(self._waits)]
            forced = wait if len(wait.token_ids) < remaining else self.get_cut_tokens(state)
            overrides.append((self._get_stop_token_ids(parser_state), forced))
        elif not self.allow_sampled_eos:
            overrides.append((delimiters.eos_token_ids, self.close_tokens))
        if remaining <= 3 and not count_missing_bytes(parser_state.tail):
            overrides.append((self._get_partial_utf8_ids(remaining), self.cut_tokens))
        if parser_state.num_tokens >= self._grace_start and _NUMBER_END.search(parser_state.tail):
            overrides.append((delimiters.vocabulary.get_tokens_matching(rb"\A\s"), self.cut_tokens))
        return overrides

    def may_force_first(self, state: BudgetState, token_id: int) -> bool:
        """Whether forced tokens could begin with `token_id` in `state`, or an empty Wait could precede it."""
        if state.parser_state.phase is Phase.START:
            return self.force_start and not state.parser_state.tail
        candidates = [self.close_tokens, self.cut_tokens, *(self._waits if self._must_continue(state) else ())]
        return state.after_end_think or any(forced.token_ids[:1] in ((), (token_id,)) for forced in candidates)

    def get_banned_token_ids(self, state: BudgetState) -> frozenset[int]:
        """Return the tokens that must not be sampled in `state`."""
        parser_state, delimiters = state.parser_state, self.delimiters
        get_completing = delimiters.vocabulary.get_tokens_completing
        if parser_state.phase is Phase.THINKING:
            partial_ids = self._get_partial_utf8_ids(self._cut_length - parser_state.num_tokens)
            if self._must_continue(state) or state.after_wait:
                completing_ids = get_completing(delimiters.end_bytes, parser_state.end_match)
                return _union(self._get_stop_token_ids(parser_state), completing_ids, partial_ids)
            return _union(_EMPTY if self.allow_sampled_eos else delimiters.eos_token_ids, partial_ids)
        if not self._is_guarded_answer(state):
            return _EMPTY
        if (header := parser_state.header) is not None:
            num_matched = len(header) if channels.ANALYSIS.startswith(header) else 0
            return _union(delimiters.eos_token_ids, get_completing(channels.ANALYSIS, num_matched))
        start_ids = (
            get_completing(delimiters.start_bytes, parser_state.start_match) if delimiters.start_bytes else _EMPTY
        )
        if parser_state.other_channel:
            return start_ids
        return _union(
            start_ids,
            get_completing(delimiters.end_bytes, parser_state.end_match),
            self._end_think_ids if delimiters.end_think_is_reserved else _EMPTY,
            delimiters.eos_token_ids if parser_state.answer_is_blank else _EMPTY,
        )

    def advance(self, state: BudgetState, token_id: int) -> BudgetState:
        """Return the state after `token_id`."""
        parser_state, pending_ids, num_waits, after_wait, _, cut, thinking_disabled, history = state
        is_thinking = parser_state.phase is Phase.THINKING
        is_forced = bool(pending_ids) and pending_ids[0] == token_id
        if pending_ids and not is_forced and is_thinking:
            cut = None  # an assistant prefix or a beam with score -inf diverged from the forced tokens
        return BudgetState(
            advance_parser(self.delimiters, parser_state, token_id),
            pending_ids[1:] if is_forced else (),
            num_waits,
            after_wait and is_forced,
            is_thinking and token_id in self._end_think_ids and token_id in self._get_stop_token_ids(parser_state),
            cut,
            thinking_disabled,
            (history or History()).extend((token_id,)) if is_thinking and self.budget.stop_loops else None,
        )

    def get_decode_window(self, state: BudgetState) -> DecodeWindow:
        """Return the longest window that starts at `state`, in which nothing may be pending or required."""
        parser_state, budget, max_tokens = state.parser_state, self.budget, sys.maxsize
        if parser_state.phase is Phase.THINKING:
            num_tokens, tail = parser_state.num_tokens, parser_state.tail
            remaining, in_grace = self._cut_length - num_tokens, num_tokens >= self._grace_start
            if remaining != math.inf:  # the bans change at each of the last 3 positions
                max_tokens = max(1, int(min(remaining - 3, math.inf if in_grace else self._grace_start - num_tokens)))
            if state.num_waits >= budget.num_waits and num_tokens < budget.min_thinking_tokens:
                max_tokens = min(max_tokens, budget.min_thinking_tokens - num_tokens)
            if budget.stop_loops:
                max_tokens = min(max_tokens, CHECK_INTERVAL - num_tokens % CHECK_INTERVAL)
            key: tuple = (
                parser_state.end_match,
                self._must_continue(state),
                state.after_wait,
                tail[-1:] == b"\n",
                remaining <= 3 and (remaining, count_missing_bytes(tail)),
                in_grace and (bool(_NUMBER_END.search(tail)),),
            )
        else:
            key = (parser_state.phase, state.thinking_disabled, *parser_state[4:])
        if (window := self._windows.get(key)) is None:
            window = self._windows[key] = self._build_window(state)
        return window if window.max_tokens <= max_tokens else DecodeWindow(max_tokens, *window[1:])

    def skip_tokens(self, state: BudgetState, token_ids: Sequence[int]) -> BudgetState:
        """`advance` over tokens inside one decode window, none of which is a stop token."""
        if not len(token_ids):
            return state
        parser_state, _, num_waits, _, _, cut, thinking_disabled, history = state
        has_history = parser_state.phase is Phase.THINKING and self.budget.stop_loops
        history = (history or History()).extend(token_ids) if has_history else None
        parser_state = skip_parser(self.delimiters, parser_state, token_ids)
        return BudgetState(parser_state, (), num_waits, False, False, cut, thinking_disabled, history)

    def _build_window(self, state: BudgetState) -> DecodeWindow:
        """Return the window at `state` without the limits that depend on the token count."""
        parser_state, delimiters, vocabulary = state.parser_state, self.delimiters, self.delimiters.vocabulary
        # None stands for a state that any token can change.
        stop_sets: list[frozenset[int] | None] = [delimiters.eos_token_ids]
        if parser_state.phase is Phase.START or parser_state.header is not None:
            stop_sets.append(None)
        elif parser_state.phase is Phase.THINKING:
            stop_sets += [
                self._all_stop_ids,
                vocabulary.get_tokens_extending(delimiters.end_bytes, parser_state.end_match),
            ]
            if state.after_wait:
                stop_sets.append(None)
            if self._must_continue(state) and not delimiters.end_think_is_reserved:
                stop_sets.append(
                    None if parser_state.tail.endswith(b"\n") else vocabulary.get_tokens_matching(rb"\n\Z")
                )
            if parser_state.num_tokens >= self._grace_start:
                after_number = _NUMBER_END.search(parser_state.tail)
                stop_sets.append(None if after_number else vocabulary.get_tokens_matching(_MAY_END_SENTENCE))
        elif self._is_guarded_answer(state):
            stop_sets.append(vocabulary.get_tokens_extending(delimiters.end_bytes, parser_state.end_match))
            if delimiters.start_bytes:
                stop_sets.append(vocabulary.get_tokens_extending(delimiters.start_bytes, parser_state.start_match))
            if parser_state.answer_is_blank:
                stop_sets.append(None)
        banned_ids = self.get_banned_token_ids(state)
        stop_ids = _union(_union(*filter(None, stop_sets)) - banned_ids)
        argmax_ids = _union(*(token_ids for token_ids, _ in self.get_overrides(state)))
        return DecodeWindow(1 if None in stop_sets else sys.maxsize, banned_ids, stop_ids, argmax_ids)

    def _is_guarded_answer(self, state: BudgetState) -> bool:
        """Whether `state` is in an answer whose thinking span did not end in the prompt."""
        return state.parser_state.phase is Phase.ANSWER and not state.thinking_disabled

    def _must_continue(self, state: BudgetState) -> bool:
        budget = self.budget
        return state.num_waits < budget.num_waits or state.parser_state.num_tokens < budget.min_thinking_tokens

    def _get_stop_token_ids(self, parser_state: ParserState) -> frozenset[int]:
        """Return the tokens with which the model ends the thinking span at this position."""
        if self.delimiters.end_think_is_reserved or parser_state.tail.endswith(b"\n"):
            return self._all_stop_ids
        return self._unconditional_stop_ids

    def _get_partial_utf8_ids(self, remaining: float) -> frozenset[int]:
        """Return the tokens that start a character which `remaining` tokens may not complete."""
        return self.delimiters.vocabulary.partial_utf8_token_ids[int(remaining)] if 1 <= remaining <= 3 else _EMPTY

    def _encode_text(self, name: str, text: str) -> tuple[int, ...]:
        delimiters = self.delimiters
        token_ids = delimiters.encode(text)
        encoded = delimiters.vocabulary.join(token_ids)
        has_delimiter = any(tag and tag in encoded for tag in (delimiters.start_bytes, delimiters.end_bytes))
        if has_delimiter or not delimiters.eos_token_ids.isdisjoint(token_ids):
            raise ValueError(f"`{name}` must not contain a thinking delimiter or EOS, but is {text!r}")
        return token_ids


@lru_cache(maxsize=1024)
def _union(*sets: frozenset[int]) -> frozenset[int]:
    """Return the union, cached so that equal arguments give the same object."""
    if len(sets) == 1:
        return sets[0]
    return _EMPTY.union(*sets)
