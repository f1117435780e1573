"""The methods that the papers compare themselves with."""

import math

import pytest
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from hf_tts import (
    BudgetForcing,
    ClassConditional,
    MajorityVote,
    Rebase,
    RejectionSampling,
    RewardModel,
    Sage,
    Sampling,
    StepConditional,
    TokenConditional,
    generate,
)
from hf_tts.methods.rebase import allocate_children
from hf_tts.thinking.records import Completion
from tests import tiny

TOKENIZER = tiny.tokenizer(all_bytes=True)
MODEL = tiny.model("llama", TOKENIZER)


def run(method, wants, seed=0, **options):
    prompts = []

    def spy(ids, scores):
        prompts.append(TOKENIZER.decode(ids[0]))
        return scores

    processors = [spy, tiny.Script(TOKENIZER, wants)]
    options = {"max_answer_tokens": 12, "max_new_tokens": 200, "top_k": 1} | options
    return generate(MODEL, TOKENIZER, ["q"], method, seed=seed, logits_processor=processors, **options)[0], prompts[0]


def test_token_conditional_asks_and_cuts_only_if_enforced():
    result, prompt = run(TokenConditional(tokens=4, enforce=True), lambda reply: "x")
    assert "q\n\nThink for up to 4 tokens.<|im_end|>" in prompt
    assert result.best.thinking == "xxxx"
    assert run(TokenConditional(tokens=4), lambda reply: "x")[0].best.thinking_tokens > 100


def test_step_conditional_counts_down():
    def wants(reply):
        return "</think>" if reply.count("x") == 4 else ".\n\n" if reply.endswith("x") else "x"

    result, prompt = run(StepConditional(steps=2, enforce=True), wants)
    assert "q\n\nThink for up to 2 steps." in prompt
    assert (result.best.thinking, result.best.stop_reason) == ("2 steps left\nx.\n\n1 steps left\nx.", "budget")
    result, _ = run(StepConditional(steps=2), wants)
    assert (result.details["steps"], result.best.stop_reason) == (4, "stop")


def test_class_conditional():
    result, prompt = run(ClassConditional(length="short", max_thinking_tokens=2), lambda reply: "x")
    assert "q\n\nAnswer after a short amount of thinking." in prompt
    assert result.best.thinking == "xx"


def test_rejection_sampling_keeps_the_first_thought_that_fits(model, tokenizer):
    results = generate(
        model,
        tokenizer,
        ["a"] * 12,
        RejectionSampling(max_thinking_tokens=3, max_tries=50),
        seed=0,
        max_answer_tokens=1,
    )
    assert all(r.best.thinking_tokens <= 3 and r.best.stop_reason == "stop" for r in results)
    assert max(r.details["tries"] for r in results) > 2
    result, _ = run(RejectionSampling(max_thinking_tokens=3, max_tries=4), lambda reply: "x")
    assert (result.details["tries"], result.best.thinking, result.best.stop_reason) == (4, "xxx", "budget")
    assert result.generated_tokens == 3 * (2 + 5) + len(result.best.token_ids)


def test_sampling_samples_even_where_the_model_is_greedy(model, tokenizer):
    results = generate(model, tokenizer, ["a"] * 4, Sampling(max_thinking_tokens=10), seed=0, max_answer_tokens=2)
    assert len({tuple(result.best.token_ids) for result in results}) == 4


def test_degrade_sage_generates_nothing_but_its_chain(model, tokenizer):
    [result] = generate(
        model, tokenizer, "a", Sage(width=1, candidates=1, max_step_tokens=3), seed=0, max_answer_tokens=2
    )
    assert result.generated_tokens == len(result.best.token_ids)


def test_a_searchs_tree_spells_its_best_thought_and_its_cap_holds(model, tokenizer):
    for result in generate(
        model,
        tokenizer,
        tiny.QUESTIONS,
        Sage(num_chains=2, max_thinking_tokens=9, max_step_tokens=4),
        seed=0,
        max_answer_tokens=2,
    ):
        path = "".join(result.tree.nodes[index].text for index in result.tree.winning_path)
        assert "".join(result.best.token_texts).startswith(path)
        assert result.best.thinking in path
        assert all(completion.thinking_tokens <= 9 for completion in result.completions)
        order = [(completion.stop_reason == "budget", -completion.phi) for completion in result.completions]
        assert order == sorted(order)


@pytest.mark.parametrize(("weighted", "winner", "votes"), [(False, r"\boxed{0.5}", 3), (True, "7", 2)])
def test_a_vote_groups_answers_by_equality(weighted, winner, votes):
    replies = iter(
        [
            ("7", -0.1),
            (None, 0.0),
            (r"\boxed{\frac{1}{2}}", -3.0),
            (r"\boxed{0.5}", -2.0),
            ("So 7", -0.2),
            ("1/2", -3.0),
        ]
    )

    class Canned(Sampling):
        async def run(self, root):
            answer, phi = next(replies)
            empty = {"token_ids": [], "token_texts": [], "thinking": "", "thinking_tokens": 0, "answer_start": 0}
            return [Completion(answer=answer, phi=phi, stop_reason="stop", finished=True, **empty)]

    [result] = generate(MODEL, TOKENIZER, "q", MajorityVote(method=Canned(), samples=6, weighted=weighted))
    assert (result.best.answer, result.details["votes"], result.completions[-1].answer) == (winner, votes, None)


@pytest.mark.parametrize(
    "method", [BudgetForcing(max_thinking_tokens=8, num_waits=1), Sage(max_steps=2, max_step_tokens=4)]
)
def test_a_vote_runs_any_method_with_different_draws(model, tokenizer, method):
    [result] = generate(model, tokenizer, "a", MajorityVote(method=method, samples=4), seed=0, max_answer_tokens=3)
    assert len({tuple(completion.token_ids) for completion in result.completions}) == 4


def test_rebase_shares_its_budget_as_worked_out_on_paper():
    rewards = [0.2 * math.log(weight) for weight in (1, 6, 3)]
    assert allocate_children(rewards, 10, 0.2) == [1, 6, 3]
    assert allocate_children(rewards, 4, 0.2) == [0, 3, 1]  # ceil(4 * 6/10), then ceil(1 * 3/4)
    assert allocate_children([0.0, -1000.0], 3, 0.2) == [3, 0]


def test_rebase_follows_its_reward_and_ends_with_a_leaf_for_each_unit_of_budget(model, tokenizer):
    def count(sign):
        method = Rebase(
            width=8,
            max_step_tokens=2,
            max_thinking_tokens=12,
            reward=lambda q, ts: [sign * t.count("a") for t in ts],
            temperature=3.0,
        )
        results = generate(model, tokenizer, tiny.QUESTIONS, method, seed=0, max_answer_tokens=1)
        assert {len(result.completions) for result in results} == {8}
        return sum(c.thinking.count("a") for result in results for c in result.completions)

    assert count(1) > 2 * count(-1)


@pytest.mark.parametrize(
    ("head", "labels"), [(AutoModelForSequenceClassification, 1), (AutoModelForTokenClassification, 2)]
)
def test_a_hugging_face_reward_model(model, tokenizer, head, labels):
    reward = RewardModel(tiny.model("llama", tokenizer, auto_class=head, num_labels=labels), tokenizer)
    scores = reward("a", ["tree", "tree\n\nis a nut"])
    assert len(set(scores)) == 2
    assert all(0 < score < 1 for score in scores)
    [result] = generate(
        model,
        tokenizer,
        "a",
        Rebase(width=3, reward=reward, max_thinking_tokens=6, max_step_tokens=2),
        seed=0,
        max_answer_tokens=1,
    )
    assert len(result.completions) == 3
    with pytest.raises(ValueError, match="classifier"):
        RewardModel(model, tokenizer)
