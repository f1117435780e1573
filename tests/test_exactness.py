"""The processor and the engine against the literal algorithms, on real architectures."""

import pytest
import torch

from hf_tts import AnswerCriteria, BudgetForcing, BudgetForcingLogitsProcessor, EngineOptions, Sage, TSearch, generate
from hf_tts.engine.backends.local.model_spec import SUPPORTED_MODEL_TYPES, get_unsupported_reason
from tests import tiny
from tests.literal import Literal

ASKED = tiny.QUESTIONS[:3]


@pytest.fixture(scope="module", params=tiny.REQUIRED)
def net(request, tokenizer):
    return tiny.model(request.param, tokenizer)


def check(results, expected):
    for result, chains in zip(results, expected, strict=True):
        assert [c.token_ids for c in result.completions] == [tokens for tokens, _ in chains]
        assert [c.phi for c in result.completions] == pytest.approx([phi for _, phi in chains], abs=1e-4)


@pytest.mark.parametrize(("cap", "waits"), [(0, 0), (24, 0), (24, 2)])
def test_budget_forcing_is_stop_append_resume(net, tokenizer, cap, waits):
    expected = [Literal(net, tokenizer, question).budget_forcing(cap, waits, 4) for question in ASKED]
    results = generate(
        net, tokenizer, ASKED, BudgetForcing(max_thinking_tokens=cap, num_waits=waits), max_answer_tokens=4
    )
    assert [result.best.token_ids for result in results] == expected

    budget = BudgetForcingLogitsProcessor(tokenizer, max_thinking_tokens=cap, num_waits=waits)
    ids = net.generate(
        **tiny.inputs(tokenizer, ASKED, prefill="<think>\n"),
        logits_processor=[budget],
        stopping_criteria=[AnswerCriteria(tokenizer, max_answer_tokens=4)],
        max_new_tokens=60,
    )
    for completion, result in zip(budget.parse(ids), results):
        assert (completion.token_ids, completion.forced) == (result.best.token_ids[2:], result.best.forced[2:])
        for name in ("thinking", "answer", "thinking_tokens", "num_waits", "stop_reason"):
            assert getattr(completion, name) == getattr(result.best, name)


def test_the_comparison_meets_waits_cuts_and_stops(tokenizer):
    methods = [BudgetForcing(max_thinking_tokens=24, num_waits=waits) for waits in (0, 2)]
    nets = [tiny.model(name, tokenizer) for name in tiny.REQUIRED[:4]]
    seen = [r.best for net in nets for m in methods for r in generate(net, tokenizer, ASKED, m, max_answer_tokens=4)]
    assert {c.stop_reason for c in seen} == {"stop", "budget"}
    assert {c.num_waits for c in seen} >= {0, 2}


@pytest.mark.parametrize(("m", "r"), [(2, 2), (1, 1)])
def test_sage_is_the_papers(net, tokenizer, m, r):
    method = Sage(width=m, num_chains=r, max_steps=3, max_step_tokens=4)
    results = generate(net, tokenizer, ASKED, method, seed=1, max_answer_tokens=3)
    check(results, [Literal(net, tokenizer, question).sage(m, r, 3, 4, 1, 3) for question in ASKED])


@pytest.mark.parametrize(("tolerance", "score"), [(1.0, "cumulative"), (0.25, "next_token")])
def test_tsearch_is_the_papers(net, tokenizer, tolerance, score):
    method = TSearch(width=2, num_chains=2, tolerance=tolerance, score=score, max_thinking_tokens=10)
    results = generate(net, tokenizer, ASKED, method, max_answer_tokens=3)
    check(results, [Literal(net, tokenizer, question).tsearch(2, 2, tolerance, score, 10, 3) for question in ASKED])


def test_phi_is_the_teacher_forced_mean_under_the_raw_distribution(net, tokenizer):
    method = BudgetForcing(min_thinking_tokens=20, max_thinking_tokens=20, temperature=0.7, top_k=5)
    [result] = generate(net, tokenizer, ASKED[:1], method, seed=0, max_answer_tokens=4, repetition_penalty=1.3)
    best, prompt = result.best, tiny.prompt_ids(tokenizer, ASKED[0])
    logits = net(torch.tensor([prompt + best.token_ids])).logits[0, len(prompt) - 1 : -1].detach()
    logprobs = logits.log_softmax(-1)[range(len(logits)), best.token_ids]
    chosen = ~torch.tensor(best.forced)
    assert best.logprobs == pytest.approx((logprobs * chosen).tolist(), abs=1e-4)
    assert best.phi == pytest.approx(float(logprobs[: best.answer_start][chosen[: best.answer_start]].mean()), abs=1e-4)


@pytest.mark.parametrize("name", list(tiny.ARCHITECTURES)[7:])
def test_every_other_family_is_exact_on_the_executor_that_it_gets(tokenizer, name):
    net = tiny.model(name, tokenizer)
    assert bool(get_unsupported_reason(net)) == (name in ("qwen2_moe", "longrope"))
    results = generate(
        net, tokenizer, ASKED[:2], Sage(num_chains=2, max_steps=3, max_step_tokens=4), seed=2, max_answer_tokens=8
    )
    check(results, [Literal(net, tokenizer, question).sage(2, 2, 3, 4, 2, 8) for question in ASKED[:2]])


def test_every_family_on_the_tree_is_among_those_tested():
    assert {family for family, _ in (*tiny.ARCHITECTURES.values(), *tiny.MULTIMODAL.values())} >= SUPPORTED_MODEL_TYPES


def test_an_untested_family_is_refused_the_tree(tokenizer):
    with pytest.raises(ValueError, match=r"`executor`.*qwen2_moe"):
        generate(tiny.model("qwen2_moe", tokenizer), tokenizer, "a", Sage(), engine=EngineOptions(executor="tree"))
