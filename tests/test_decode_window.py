"""`get_decode_window` and `skip_tokens` against the per-token path, on random completions in every format."""

import random
import sys

import pytest

from hf_tts import Budget, ThinkingFormat
from hf_tts.thinking.budget import BudgetRule
from hf_tts.thinking.delimiters import Delimiters
from hf_tts.thinking.formats import PRESETS
from hf_tts.thinking.phases import Phase
from tests import tiny

ADDED_TOKENS = {
    "think": ("<think>", "</think>", "<tool_call>"),
    "gpt-oss": ("<|channel|>", "<|message|>", "<|end|>", "<|start|>"),
    "mistral": ("[THINK]", "[/THINK]"),
    "seed-oss": ("<seed:think>", "</seed:think>"),
    "gemma4": ("<|channel>", "<channel|>"),
}
CASES = [*ADDED_TOKENS.items(), *((name, ()) for name in PRESETS), (ThinkingFormat("aab", "\nabab\n"), ())]


def create_random_rule(delimiters, rng):
    maximum = rng.choice([None, rng.randrange(12), rng.randrange(300)])
    budget = Budget(
        max_thinking_tokens=maximum,
        min_thinking_tokens=rng.choice([0, rng.randint(0, 40 if maximum is None else maximum)]),
        num_waits=rng.choice([0, 0, 1, 3]),
        wait=rng.choice(["Wait", "", "Hmm,\n"]),
        stop_loops=rng.random() < 0.3,
        budget_message=rng.choice(["", "", " Done."]),
        grace_tokens=rng.choice([0, 0, 5, 100]),
    )
    return BudgetRule(delimiters, budget, force_start=rng.random() < 0.8, allow_sampled_eos=rng.random() < 0.5)


def generate_token_ids(delimiters, rng):
    """Yield text, multibyte characters, EOS, and whole and partial delimiters in random tokenizations."""
    tags = [delimiters.format.opener, delimiters.format.closer, "<tool_call>", "<|channel|>analysis to=x"]
    while True:
        if rng.random() < 0.8:
            yield from delimiters.encode(
                rng.choice(["x", " so", ".", "\n", ".\n\n", "é", "🧮", "ab", " ", "4", "4.", "。"])
            )
        elif rng.random() < 0.1:
            yield rng.choice([*delimiters.eos_token_ids, len(delimiters.vocabulary) + 1])
        else:
            tag = rng.choice(tags)
            tag = rng.choice([tag, tag.strip(), tag[: rng.randint(0, len(tag))], tag[: rng.randint(0, len(tag))]])
            index = rng.randint(0, len(tag))
            yield from delimiters.encode(tag[:index]) + delimiters.encode(tag[index:])


def check_window(rule, start_state, token_ids, rng):
    """Decode one window token by token, and return the state after it."""
    window, state, chunk = rule.get_decode_window(start_state), start_state, []
    assert 1 <= window.max_tokens <= sys.maxsize
    candidates = window.stop_argmax_ids | window.banned_token_ids | rule.delimiters.eos_token_ids
    while len(chunk) < min(window.max_tokens, 200) and not window.stop_token_ids.intersection(chunk[-1:]):
        assert rule.skip_tokens(start_state, chunk) == state
        assert state.parser_state.phase is start_state.parser_state.phase
        assert rule.get_required_tokens(state) is None
        assert rule.get_banned_token_ids(state) == window.banned_token_ids
        token_id = next(token_ids)
        overridden = {candidate for candidate in candidates | {token_id} if rule.get_argmax_override(state, candidate)}
        assert overridden == window.stop_argmax_ids
        if token_id in overridden and rng.random() < 0.5:
            return state.begin(rule.get_argmax_override(state, token_id))
        if token_id not in window.banned_token_ids:
            chunk.append(token_id)
            state = rule.advance(state, token_id)
    return state


@pytest.mark.parametrize(("format", "added_tokens"), CASES, ids=lambda value: str(value)[:12])
def test_windows_match_the_per_token_path(format, added_tokens):
    delimiters, rng = Delimiters(tiny.tokenizer(all_bytes=True, tags=added_tokens), format), random.Random(0)
    token_ids, phases = generate_token_ids(delimiters, rng), set()
    for _ in range(40):
        rule = create_random_rule(delimiters, rng)
        state = rule.get_initial_state()._replace(thinking_disabled=rng.random() < 0.1)
        for _ in range(40):
            if state.pending_forced_ids:
                state = rule.advance(state, state.pending_forced_ids[0])
            elif forced := rule.get_required_tokens(state):
                state = state.begin(forced)
            elif state.parser_state.phase is not Phase.DONE:
                state = check_window(rule, state, token_ids, rng)
            phases.add(state.parser_state.phase)
    assert phases >= {Phase.THINKING, Phase.ANSWER}


@pytest.mark.parametrize(
    ("format", "expected"), [("think", {"<", "</", ".</", "</think>"}), ("plain", {"F", "Fi", "Fin", "Fina", "Final"})]
)
def test_windows_are_long_and_have_few_stop_tokens(format, expected):
    delimiters = Delimiters(tiny.tokenizer(all_bytes=True), format)
    rule = BudgetRule(delimiters, Budget(max_thinking_tokens=1000))
    state = rule.get_initial_state()
    for token_id in delimiters.start_ids:
        state = rule.advance(state, token_id)
    window = rule.get_decode_window(state)
    assert window.max_tokens == 997
    assert {delimiters.vocabulary.decode([token_id]) for token_id in window.stop_token_ids} == expected
