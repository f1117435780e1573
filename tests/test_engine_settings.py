"""No setting changes a result in silence: it is applied as the user gave it, or it raises."""

import pytest
import torch

from hf_tts import BudgetForcing, BudgetForcingLogitsProcessor, EngineOptions, Sage, TSearch, generate
from tests import tiny
from tests.engine_helpers import get_token_ids, summarize

THOUGHT = BudgetForcing(min_thinking_tokens=12, max_thinking_tokens=12)
SEARCH = Sage(max_steps=2, max_step_tokens=4)
BYTE_TOKENIZER = tiny.tokenizer(all_bytes=True)
BYTE_MODEL = tiny.model("llama", BYTE_TOKENIZER)


def generate_bound(model, tokenizer, method, questions=("a",), **settings):
    inputs, bound = tiny.inputs(tokenizer, questions), method.bind(tokenizer, seed=0)
    return model.generate(**inputs, custom_generate=bound, return_dict_in_generate=True, **settings).results


def generate_direct(model, tokenizer, method, questions=("a",), **settings):
    return generate(model, tokenizer, questions, method, seed=0, **settings)


entry_points = pytest.mark.parametrize("run", [generate_direct, generate_bound])


def test_a_forgotten_bind_raises_with_the_fix(model, tokenizer):
    with pytest.raises(TypeError, match=r"Sage\(width=3\)\.bind\(tokenizer\)"):
        model.generate(**tiny.inputs(tokenizer, ["a"]), custom_generate=Sage(width=3), max_new_tokens=30)


def test_adapter_names_is_rejected_by_name(tokenizer):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(tiny.model("llama", tokenizer), config).eval()
    for run in (generate_direct, generate_bound):
        with pytest.raises(ValueError, match="`adapter_names`"):
            run(model, tokenizer, THOUGHT, adapter_names=["default"], max_new_tokens=30)


@entry_points
def test_top_k_applies_only_if_it_is_set(run):
    def sample(method, **settings):
        return get_token_ids(run(BYTE_MODEL, BYTE_TOKENIZER, method, max_new_tokens=30, **settings))

    method = BudgetForcing(temperature=3.0, top_p=0.99)
    assert sample(method) == sample(method, do_sample=True, top_k=0) != sample(method, do_sample=True, top_k=50)
    # With `do_sample=True`, `model.generate` samples as it does without a method, with its default `top_k`.
    expected = sample(method, do_sample=True, top_k=50 if run is generate_bound else 0)
    assert sample(BudgetForcing(), do_sample=True, temperature=3.0, top_p=0.99) == expected


@entry_points
def test_a_checkpoints_length_limit_does_not_lower_an_explicit_budget(tokenizer, run):
    model = tiny.model("llama", tokenizer, max_position_embeddings=100)
    model.generation_config.max_new_tokens = 20
    [result] = run(model, tokenizer, BudgetForcing(min_thinking_tokens=40, max_thinking_tokens=40))
    assert result.best.thinking_tokens == 40
    [result] = run(model, tokenizer, BudgetForcing(max_thinking_tokens=40, num_waits=100), max_new_tokens=20)
    assert len(result.best.token_ids) <= 20
    [result] = run(model, tokenizer, BudgetForcing(num_waits=100), suppress_tokens=[tokenizer.eos_token_id])
    assert len(result.best.token_ids) == 20


def test_an_answer_may_exceed_1024_tokens(tokenizer):
    model = tiny.model("llama", tokenizer, num_hidden_layers=1, max_position_embeddings=1100)
    [result] = generate(model, tokenizer, "a", THOUGHT, suppress_tokens=[tokenizer.eos_token_id])
    assert result.best.answer_tokens > 1050


@entry_points
def test_a_max_length_of_the_prompt_plus_20_is_applied(model, tokenizer, run):
    max_length = len(tiny.prompt_ids(tokenizer, "a")) + 20
    [result] = run(model, tokenizer, BudgetForcing(), max_length=max_length, suppress_tokens=[tokenizer.eos_token_id])
    assert len(result.best.token_ids) == 20


def test_a_minimum_that_cannot_be_met_raises(model, tokenizer):
    message = r"`min_thinking_tokens` \(500\) cannot be met.*`max_new_tokens` \(100\)"
    for run in (generate_direct, generate_bound):
        with pytest.raises(ValueError, match=message):
            run(model, tokenizer, BudgetForcing(min_thinking_tokens=500), max_new_tokens=100)
    processor = BudgetForcingLogitsProcessor(tokenizer, min_thinking_tokens=500, max_new_tokens=100)
    with pytest.raises(ValueError, match=message):
        model.generate(**tiny.inputs(tokenizer, ["a"]), logits_processor=[processor], max_new_tokens=100)


@pytest.mark.parametrize(
    "method", [THOUGHT, BudgetForcing(num_waits=1), SEARCH, TSearch(max_thinking_tokens=4)], ids=str
)
def test_a_method_that_needs_a_thought_raises_if_the_prompt_has_closed_it(model, tokenizer, method):
    with pytest.raises(ValueError, match="already closed its thought"):
        generate(model, tokenizer, "a", method, chat_template_kwargs={"enable_thinking": False})


def test_each_prompt_may_have_its_own_method_and_be_given_as_token_ids(model, tokenizer):
    questions, methods, options = tiny.QUESTIONS[:2], [THOUGHT, SEARCH], {"seed": 0, "max_answer_tokens": 3}
    expected = summarize([generate(model, tokenizer, *pair, **options)[0] for pair in zip(questions, methods)])
    token_ids = [tiny.prompt_ids(tokenizer, question) for question in questions]
    for prompts in (questions, token_ids, [questions[0], token_ids[1]]):
        assert summarize(generate(model, tokenizer, prompts, methods, **options)) == expected
    assert summarize(generate(model, tokenizer, torch.tensor(token_ids[0]), THOUGHT, **options)) == expected[:1]
    with pytest.raises(ValueError, match=r"2 methods for 4 prompts"):
        generate(model, tokenizer, tiny.QUESTIONS, methods)


def test_an_image_in_a_message_raises(model, tokenizer):
    content = [{"type": "image", "url": "image.png"}, {"type": "text", "text": "a"}]
    with pytest.raises(ValueError, match="image"):
        generate(model, tokenizer, [{"role": "user", "content": content}], THOUGHT)


def test_an_answer_in_the_plain_format_is_not_empty():
    bias = [[[BYTE_TOKENIZER.eos_token_id], 100.0]]
    [result] = generate(BYTE_MODEL, BYTE_TOKENIZER, "a", THOUGHT, format="plain", sequence_bias=bias)
    assert result.best.answer_tokens > 0


def test_an_answer_that_max_time_stops_is_not_finished(model, tokenizer, monkeypatch):
    def start_timeout(input_ids, scores):
        monkeypatch.setattr("transformers.MaxTimeCriteria.__call__", lambda *args: torch.tensor([True]))
        return scores

    options = {"answer_processors": [start_timeout], "suppress_tokens": [tokenizer.eos_token_id]}
    [result] = generate(model, tokenizer, "a", THOUGHT, max_time=1000, **options)
    assert (result.best.answer_tokens, result.best.finished) == (1, False)


@pytest.mark.parametrize("name", ["fused", "overlap"])
def test_an_option_that_the_row_executor_cannot_apply_warns(model, tokenizer, name):
    with pytest.warns(UserWarning, match=f"`{name}=True` has no effect"):
        generate(
            model, tokenizer, "a", THOUGHT, max_answer_tokens=1, engine=EngineOptions(executor="rows", **{name: True})
        )


@pytest.mark.parametrize(
    "budget",
    [
        {"max_thinking_tokens": 20, "min_thinking_tokens": 10, "budget_message": " rest."},
        {"max_thinking_tokens": 30, "num_waits": 9, "grace_tokens": 20},
        {"max_thinking_tokens": 30, "num_waits": 9, "grace_tokens": 15, "budget_message": " rest."},
        {"max_thinking_seconds": 1e-9, "budget_message": " rest."},
        {"num_waits": 99, "budget_message": " rest."},
    ],
    ids="-".join,
)
@pytest.mark.parametrize("overlap", [False, True])
def test_cuts_on_the_engine_equal_those_of_the_processor(model, tokenizer, budget, overlap):
    processor = BudgetForcingLogitsProcessor(tokenizer, max_new_tokens=48, **budget)
    ids = model.generate(**tiny.inputs(tokenizer, tiny.QUESTIONS), logits_processor=[processor], max_new_tokens=48)
    engine = EngineOptions(overlap=overlap)
    results = generate(model, tokenizer, tiny.QUESTIONS, BudgetForcing(**budget), max_new_tokens=48, engine=engine)
    expected, actual = (
        [(each.token_ids, each.forced, each.stop_reason) for each in completions]
        for completions in (processor.parse(ids), [result.best for result in results])
    )
    assert actual == expected
    assert "budget" in [stop_reason for _, _, stop_reason in actual]
