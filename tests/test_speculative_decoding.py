"""Drafts change how many forward passes a result takes, and nothing else."""

import pytest
import torch

from benchmarks.drafts import load_traces, measure_tokens_per_step
from hf_tts import BudgetForcing, EngineOptions, Sage, generate, sweep
from hf_tts.engine.backends.local.ngram_proposer import NgramProposer
from tests import tiny
from tests.engine_helpers import METHODS, get_settings, record_backends, record_pass_sizes, run_method, summarize

LONG = BudgetForcing(min_thinking_tokens=100, max_thinking_tokens=100)


class Alternating:
    """A stateful grammar: every other call allows only the first three tokens."""

    def __init__(self):
        self.num_calls = 0

    def __call__(self, input_ids, scores):
        self.num_calls += 1
        return scores - 1e4 * (torch.arange(scores.shape[1]) > 2) * (self.num_calls % 2)


def assert_same_results(results, expected):
    assert summarize(results) == summarize(expected)
    for result, other in zip(results, expected):
        assert result.best.logprobs == pytest.approx(other.best.logprobs, abs=1e-4)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        (LONG, {}),
        *((method, {}) for method in METHODS),
        (METHODS[0], {"repetition_penalty": 1.3, "presence_penalty": 0.5}),
        (METHODS[0], {"stop_strings": ["t", " "], "max_answer_tokens": 30}),
        (METHODS[1], {"answer_processors": [Alternating()], "max_answer_tokens": 12}),
    ],
)
@pytest.mark.parametrize("samples_all_drafts", [False, True])
def test_results_are_the_same_with_and_without_drafts(
    model, tokenizer, method, settings, samples_all_drafts, monkeypatch
):
    """A GPU samples at every draft at once, and a CPU only along the accepted path."""
    monkeypatch.setattr("hf_tts.engine.backends.local.sampler.Sampler.samples_all_drafts", samples_all_drafts)
    options = get_settings(tokenizer) | settings | {"seed": 0}
    results, expected = (
        generate(model, tokenizer, tiny.QUESTIONS[:2], method, engine=EngineOptions(speculative_decoding=on), **options)
        for on in (True, False)
    )
    assert_same_results(results, expected)
    assert {result.tokens_per_step for result in expected} == {1}
    assert all(result.tokens_per_step > 1 for result in results) or type(method).__name__ == "TSearch"


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"max_kv_tokens": 200}], ids=str)
def test_drafts_are_on_by_default_and_save_forward_passes(model, tokenizer, options):
    with record_pass_sizes(model) as sizes:
        expected = run_method(model, tokenizer, LONG, ["a tree"], speculative_decoding=False)
        num_plain_passes = len(sizes)
        with record_backends() as backends:
            results = run_method(model, tokenizer, LONG, ["a tree"], **options)
    assert_same_results(results, expected)
    assert len(sizes) - num_plain_passes < 0.9 * num_plain_passes
    assert results[0].tokens_per_step == pytest.approx(expected[0].forward_passes / results[0].forward_passes, rel=0.1)
    backends[0].tree.discard_logits()
    assert backends[0].tree.allocator.num_used == 0


def test_a_sweep_with_drafts_equals_separate_runs(model, tokenizer):
    methods = [BudgetForcing(num_waits=n, max_thinking_tokens=20 + 20 * n, temperature=0.5) for n in (0, 1, 3)]
    options = {"seed": 0, "max_answer_tokens": 4}
    [results] = sweep(model, tokenizer, "a", methods, engine=EngineOptions(speculative_decoding=True), **options)
    plain = EngineOptions(speculative_decoding=False)
    assert_same_results(results, [generate(model, tokenizer, "a", m, engine=plain, **options)[0] for m in methods])


def test_a_full_batch_gets_no_drafts(model, tokenizer):
    results = run_method(model, tokenizer, Sage(width=4, max_steps=1, max_step_tokens=5), ["a tree"], max_rows=1)
    assert results[0].tokens_per_step == 1


def test_drafts_stay_within_the_models_positions(tokenizer):
    model = tiny.model("gpt2", tokenizer, max_position_embeddings=64)
    options = {"suppress_tokens": [tokenizer.eos_token_id], "engine": EngineOptions(speculative_decoding=True)}
    [result] = generate(model, tokenizer, "a", BudgetForcing(), **options)
    assert len(result.best.token_ids) == 64 - 20


def test_the_proposer_continues_a_repeated_phrase():
    proposer, token_ids = NgramProposer(), [1, 2, 3, 4, 5, 9, 1, 2, 3, 4, 5, 8, 7, 1, 2]
    proposer.learn(token_ids, 0, len(token_ids))
    drafts = proposer.propose([token_ids], [3], lambda *_: 0.01)
    assert [(draft.parent, draft.token_id) for draft in drafts] == [(-1, 3), (0, 4), (1, 5)]


@pytest.mark.slow
def test_held_out_traces_yield_two_tokens_a_step(data):
    traces = load_traces(data / "traces/math_r1_distill_qwen_32b.json", data / "tokenizers/qwen3", held_out=True)
    assert measure_tokens_per_step(traces, 15, shares_table=False) >= 2
