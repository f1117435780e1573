"""The two entry points: `hf_tts.generate`, and a method as `custom_generate`."""

import copy

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, TextIteratorStreamer

from hf_tts import (
    AnswerCriteria,
    BudgetForcing,
    BudgetForcingLogitsProcessor,
    EndOfThinkingCriteria,
    EngineOptions,
    RejectionSampling,
    Sage,
    TokenConditional,
    TSearch,
    generate,
)
from tests import tiny
from tests.engine_helpers import get_token_ids

WAITING = BudgetForcing(min_thinking_tokens=16, max_thinking_tokens=16)
SEARCH = Sage(num_chains=2, max_steps=4, max_step_tokens=4)


@pytest.mark.parametrize("method", [WAITING, SEARCH, TSearch(max_thinking_tokens=8)], ids=lambda m: type(m).__name__)
def test_custom_generate_gives_the_padded_results_of_generate(model, tokenizer, method):
    inputs, settings = tiny.inputs(tokenizer, tiny.QUESTIONS), {"max_new_tokens": 40, "min_new_tokens": 30}
    expected = get_token_ids(generate(model, tokenizer, tiny.QUESTIONS, method, seed=0, **settings))
    output = model.generate(
        **inputs, custom_generate=method.bind(tokenizer, seed=0), return_dict_in_generate=True, **settings
    )
    width = max(map(len, expected))
    padded = [reply + [tokenizer.pad_token_id] * (width - len(reply)) for reply in expected]
    assert torch.equal(output.sequences, torch.cat([inputs["input_ids"], torch.tensor(padded)], dim=1))
    assert get_token_ids(output.results) == expected
    assert torch.equal(
        model.generate(**inputs, custom_generate=method.bind(tokenizer, seed=0), **settings), output.sequences
    )


def test_num_return_sequences_gives_a_searchs_chains_or_else_independent_runs(model, tokenizer):
    inputs, settings = tiny.inputs(tokenizer, tiny.QUESTIONS[:2]), {"do_sample": True, "max_new_tokens": 40}
    for method in (SEARCH, WAITING):
        bound = method.bind(tokenizer, seed=0)
        output = model.generate(
            **inputs, custom_generate=bound, num_return_sequences=2, return_dict_in_generate=True, **settings
        )
        completions = [completion for result in output.results for completion in result.completions]
        assert len({tuple(completion.token_ids) for completion in completions}) == len(output.sequences) == 4
        for row, completion in zip(output.sequences[:, inputs["input_ids"].shape[1] :].tolist(), completions):
            assert row[: len(completion.token_ids)] == completion.token_ids
    repeated = generate(model, tokenizer, tiny.QUESTIONS[:1] * 2, WAITING, seed=0, **settings)
    assert get_token_ids(repeated) == [completion.token_ids for completion in completions[:2]]
    with pytest.raises(ValueError, match=r"`num_return_sequences` \(3\).*`num_chains`"):
        generate(model, tokenizer, "a", SEARCH, num_return_sequences=3)


@pytest.mark.filterwarnings("ignore:Using the model-agnostic")
def test_with_no_length_the_limit_is_the_context_and_the_answer_gets_the_rest(tokenizer):
    model, inputs = tiny.model("llama", tokenizer, max_position_embeddings=100), tiny.inputs(tokenizer, ["a"])
    settings = {"suppress_tokens": [tokenizer.eos_token_id]}
    assert model.generate(**inputs, custom_generate=WAITING.bind(tokenizer), **settings).shape[1] == 100
    [result] = generate(model, tokenizer, "a", WAITING, max_length=60, **settings)
    assert len(result.best.token_ids) == 60 - 20
    [result] = generate(model, tokenizer, "a", BudgetForcing(num_waits=100), **settings)
    assert result.best.answer_tokens >= (100 - 20) // 4
    assert (result.best.stop_reason, result.best.finished) == ("budget", False)


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.8},
        {"suppress_tokens": [6, 7], "repetition_penalty": 0.7},
        {"no_repeat_ngram_size": 2},
        {"bad_words_ids": [[3], [4, 5]], "suppress_tokens": [6, 7]},
        {"min_new_tokens": 30, "sequence_bias": [[[17], 4.0]]},
        {"do_sample": True, "min_p": 1.0},
        {"do_sample": True, "top_p": 1e-6},
        {"logits_processor": [lambda ids, scores: scores.roll(int(ids[0, -1]), dims=1)]},
    ],
    ids="-".join,
)
def test_settings_mean_what_they_mean_in_transformers(model, tokenizer, settings):
    expected = []
    for question in tiny.QUESTIONS:
        budget = BudgetForcingLogitsProcessor(tokenizer, min_thinking_tokens=16, max_thinking_tokens=16)
        own = settings | {"logits_processor": [*settings.get("logits_processor", []), budget]}
        criteria = [AnswerCriteria(tokenizer, max_answer_tokens=12)]
        ids = model.generate(**tiny.inputs(tokenizer, [question]), stopping_criteria=criteria, max_new_tokens=50, **own)
        expected.append(budget.parse(ids)[0].token_ids)
    assert (
        get_token_ids(generate(model, tokenizer, tiny.QUESTIONS, WAITING, max_answer_tokens=12, **settings)) == expected
    )
    bound, inputs = WAITING.bind(tokenizer, max_answer_tokens=12), tiny.inputs(tokenizer, tiny.QUESTIONS)
    output = model.generate(
        **inputs, custom_generate=bound, max_new_tokens=50, return_dict_in_generate=True, **settings
    )
    assert get_token_ids(output.results) == expected


def test_the_methods_sampling_outranks_the_calls_which_outranks_the_models(tokenizer):
    model = tiny.model("llama", tokenizer)

    def reply(call=(), **own):
        method = BudgetForcing(min_thinking_tokens=30, max_thinking_tokens=30, **own)
        return get_token_ids(generate(model, tokenizer, "a", method, seed=0, max_answer_tokens=2, **dict(call)))

    greedy, hot = reply(), reply(temperature=3.0)
    assert greedy != hot == reply({"temperature": 3.0})
    model.generation_config.update(do_sample=True, temperature=3.0)
    assert reply() == reply({"temperature": 0.1}, temperature=3.0) == hot
    assert reply({"do_sample": False}) == reply({"temperature": 0}) == reply(temperature=0) == reply(top_k=1) == greedy


def test_the_callers_criteria_apply_to_each_branch(model, tokenizer):
    results = generate(
        model, tokenizer, tiny.QUESTIONS, SEARCH, seed=0, stopping_criteria=[EndOfThinkingCriteria(tokenizer)]
    )
    assert {c.token_texts[-1] for result in results for c in result.completions} == {"</think>"}
    limited = generate(
        model,
        tokenizer,
        tiny.QUESTIONS,
        SEARCH,
        seed=0,
        stopping_criteria=[AnswerCriteria(tokenizer, max_answer_tokens=3)],
    )
    assert get_token_ids(limited) == get_token_ids(
        generate(model, tokenizer, tiny.QUESTIONS, SEARCH, seed=0, max_answer_tokens=3)
    )


@pytest.mark.parametrize(
    "method", [WAITING, SEARCH, RejectionSampling(max_thinking_tokens=2)], ids=lambda m: type(m).__name__
)
@pytest.mark.parametrize("seed", range(3))
def test_a_streamer_gets_the_best_reply(model, tokenizer, method, seed):
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=1)
    bound = method.bind(tokenizer, streamer=streamer, seed=seed, engine=EngineOptions(look_ahead=True))
    output = model.generate(
        **tiny.inputs(tokenizer, ["a"]), custom_generate=bound, max_new_tokens=40, return_dict_in_generate=True
    )
    assert "".join(streamer) == "".join(output.results[0].best.token_texts)


def test_a_search_streams_before_it_ends(model, tokenizer):
    passes, seen = [], []

    class Streamer:
        def put(self, tokens):
            seen.append(len(passes))

        def end(self):
            pass

    hook = model.register_forward_hook(lambda *_: passes.append(1))
    generate(
        model,
        tokenizer,
        "a",
        Sage(max_steps=12, max_step_tokens=3),
        seed=0,
        streamer=Streamer(),
        max_answer_tokens=1,
        suppress_tokens=[17, 21],
    )
    hook.remove()
    assert any(0 < at < len(passes) / 2 for at in seen)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_beams": 2}, "`num_beams`"),
        ({"typical_p": 0.5, "do_sample": True}, "`typical_p`"),
        ({"output_scores": True}, "`output_scores`"),
        ({"cache_implementation": "static"}, "`cache_implementation`"),
        ({"prompt_lookup_num_tokens": 3}, "`prompt_lookup_num_tokens`"),
        ({"prefix_allowed_tokens_fn": lambda row, ids: [1]}, "`prefix_allowed_tokens_fn`"),
        ({"labels": torch.ones(1, 20, dtype=torch.long)}, "`labels`"),
        ({"max_new_tokens": 4}, r"too long.*`max_new_tokens` \(4\)"),
    ],
)
def test_what_is_unsupported_is_rejected_by_name(model, tokenizer, arguments, message):
    arguments = {"max_new_tokens": 40} | arguments
    with pytest.raises(ValueError, match=message):
        generate(model, tokenizer, "a", WAITING, **arguments)
    with pytest.raises(ValueError, match=message):
        model.generate(**tiny.inputs(tokenizer, ["a"]), custom_generate=WAITING.bind(tokenizer), **arguments)


def test_bad_input_is_rejected_before_any_work(model, tokenizer):
    model = copy.deepcopy(model)
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=30))
    right = tiny.tokenizer()
    right.padding_side = "right"
    for call, message in [
        (lambda: generate(model, tokenizer, "a" * 3000, WAITING), r"max_model_len \(2048\)"),
        (lambda: generate(model, tokenizer, ["a", 3], WAITING), "`prompts`"),
        (lambda: generate(model, tokenizer, "a", Sage), "`method`"),
        (lambda: generate(model, tokenizer, "a", WAITING, temprature=1), "`temprature`"),
        (lambda: generate(model, tokenizer, "a", WAITING, top_p=2), "`top_p`"),
        (lambda: generate(model, tokenizer, "a", WAITING, seed=-1), "`seed`"),
        (lambda: generate(model, tokenizer, ["a", "a"], WAITING, streamer=object()), "`streamer`"),
        (lambda: generate(t5, tokenizer, "a", WAITING), "encoder-decoder"),
        (lambda: Sage(width=1, num_chains=2), "`num_chains`"),
        (lambda: TSearch(temperature=1.0), "`temperature`"),
        (lambda: TokenConditional(tokens=4).bind(tokenizer), "hf_tts.generate"),
        (
            lambda: model.generate(
                **tiny.inputs(right, tiny.QUESTIONS), custom_generate=WAITING.bind(right), max_new_tokens=40
            ),
            "padding_side",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("error", [None, KeyboardInterrupt, RuntimeError])
def test_the_model_is_not_modified(tokenizer, error):
    model = tiny.model("llama", tokenizer, attention_dropout=0.5)
    expected = get_token_ids(generate(model, tokenizer, "a", WAITING, max_answer_tokens=3))
    model.train().gradient_checkpointing_enable()
    model.lm_head.eval()

    def snapshot():
        modes = [module.training for module in model.modules()]
        return model.config._attn_implementation, model.config.to_dict(), model.generation_config.to_dict(), modes

    def fail(*_):
        raise error

    before = copy.deepcopy(snapshot())
    if error:
        model.model.layers[1].register_forward_hook(fail)
        with pytest.raises(error):
            generate(model, tokenizer, "a", WAITING)
    else:
        assert get_token_ids(generate(model, tokenizer, "a", WAITING, max_answer_tokens=3)) == expected
    assert snapshot() == before


def test_peft(tokenizer):
    peft = pytest.importorskip("peft")
    model, options = tiny.model("llama", tokenizer), {"seed": 0, "max_new_tokens": 40}
    base = get_token_ids(generate(model, tokenizer, tiny.QUESTIONS, WAITING, **options))
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    )
    found = get_token_ids(generate(adapted, tokenizer, tiny.QUESTIONS, WAITING, **options))
    output = adapted.generate(
        **tiny.inputs(tokenizer, tiny.QUESTIONS),
        custom_generate=WAITING.bind(tokenizer),
        max_new_tokens=40,
        return_dict_in_generate=True,
    )
    assert base != found == get_token_ids(output.results)
    assert found == get_token_ids(generate(adapted.merge_and_unload(), tokenizer, tiny.QUESTIONS, WAITING, **options))


@pytest.mark.parametrize("way", ["4bit", "8bit", "auto", "offloaded"])
def test_quantized_and_dispatched_models(saved, tmp_path, way):
    options = {"device_map": "auto"}
    if way == "offloaded":
        places = dict.fromkeys(
            ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu"
        )
        options = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path}
    elif way != "auto":
        pytest.importorskip("bitsandbytes")
        options["quantization_config"] = BitsAndBytesConfig(**{f"load_in_{way}": True})
    model, tokenizer = AutoModelForCausalLM.from_pretrained(saved, **options), AutoTokenizer.from_pretrained(saved)
    [result] = generate(model, tokenizer, "a", SEARCH, seed=0, max_answer_tokens=3)
    prompt, best = tiny.prompt_ids(tokenizer, "a"), result.best
    with torch.no_grad():
        logits = (
            model(torch.tensor([prompt + best.token_ids], device=model.device)).logits[0, len(prompt) - 1 : -1].cpu()
        )
    expected = logits.float().log_softmax(-1)[range(len(logits)), best.token_ids] * ~torch.tensor(best.forced)
    assert best.logprobs == pytest.approx(expected.tolist(), abs=0.3 if "bit" in way else 1e-4)


def test_a_real_model_agrees_with_transformers_own_loop():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    budget = {"num_waits": 1, "max_thinking_tokens": 20}
    [result] = generate(model, tokenizer, "What is 12*3?", BudgetForcing(**budget), format="plain", max_answer_tokens=4)
    processor = BudgetForcingLogitsProcessor(tokenizer, format="plain", **budget)
    ids = model.generate(
        **tiny.inputs(tokenizer, ["What is 12*3?"]),
        logits_processor=[processor],
        max_new_tokens=len(result.best.token_ids),
    )
    assert processor.parse(ids)[0].token_ids == result.best.token_ids
    assert "36.Wait" in result.best.thinking


def test_importing_loads_no_optional_library():
    optional = {"datasets", "evaluate", "math_verify", "matplotlib", "trl", "bitsandbytes", "openai"}
    code = "import sys, hf_tts; print('torch' in sys.modules); hf_tts.Sage, hf_tts.training; print(*sys.modules)"
    eager, modules = tiny.python("-c", code).splitlines()
    assert eager == "False"
    assert not optional & set(modules.split())
    assert not [module for module in modules.split() if module.startswith("hf_tts") and "triton" in module]
