"""Hybrids, sinks, shared keys and multimodal checkpoints on the shared KV cache, through every entry point."""

import argparse
import random
from contextlib import closing

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments

from hf_tts import BudgetForcing, Engine, EngineOptions, Sage, TSearch, evaluate, generate
from hf_tts.cli.models import load_model
from hf_tts.engine.backend import DecodeRequest, SamplingParams
from hf_tts.engine.backends import create_backend
from hf_tts.engine.backends.local import model_runner, recurrent_state
from hf_tts.engine.backends.local.layer_specs import count_kv_elements
from hf_tts.engine.backends.local.model_spec import get_unsupported_reason
from hf_tts.engine.backends.local.recurrent_state import RecurrentStateManager
from hf_tts.training import add_reasoning_eval
from tests import tiny
from tests.engine_helpers import METHODS, SEARCH, record_backends, record_pass_sizes, run_method, summarize
from tests.literal import Literal

FAMILIES = ["qwen3_5", "nemotron_h", "gpt_oss", "gemma4", "glm4_moe_lite"]
FAMILIES += [
    pytest.param(name, marks=pytest.mark.slow)
    for name in ("qwen3_5_moe", "qwen3_next", "gemma2", "gemma4_moe", "ministral3")
]
QUESTIONS = tiny.QUESTIONS[1:3]
LONG_PREFIX = "a tree is a star. " * 10


def create_model(name, tokenizer):
    """As the class that the family's checkpoints name."""
    return tiny.model(name, tokenizer, multimodal=name in tiny.MULTIMODAL)


def check_logprobs(model, tokenizer, questions, results):
    """Each completion's log-probabilities are those of one plain forward pass."""
    for question, result in zip(questions, results, strict=True):
        prompt_ids = tiny.prompt_ids(tokenizer, question)
        for completion in result.completions:
            with torch.no_grad():
                logits = model(torch.tensor([prompt_ids + completion.token_ids])).logits[0, len(prompt_ids) - 1 : -1]
            expected = logits.log_softmax(-1)[range(len(logits)), completion.token_ids]
            assert completion.logprobs == pytest.approx(
                (expected * ~torch.tensor(completion.forced)).tolist(), abs=5e-4
            )


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tokenizer):
    return create_model(request.param, tokenizer)


@pytest.fixture(scope="module")
def hybrid(tokenizer):
    return tiny.model("qwen3_5", tokenizer)


@pytest.mark.parametrize(
    "options", [{"look_ahead": True}, {"look_ahead": False, "max_kv_tokens": 100}], ids=["look_ahead", "preemption"]
)
def test_greedy_methods_equal_the_literal_references(family, tokenizer, options):
    methods = [BudgetForcing(max_thinking_tokens=12, num_waits=1), TSearch(width=2, max_thinking_tokens=6)]
    engine = EngineOptions(executor="tree", **options)
    forced, searched = generate(family, tokenizer, QUESTIONS, methods, max_answer_tokens=2, engine=engine)
    assert forced.best.token_ids == Literal(family, tokenizer, QUESTIONS[0]).budget_forcing(12, 1, 2)
    [(token_ids, phi)] = Literal(family, tokenizer, QUESTIONS[1]).tsearch(2, 1, 1.0, "cumulative", 6, 2)
    assert (searched.best.token_ids, searched.best.phi) == (token_ids, pytest.approx(phi, abs=1e-4))


def test_sage_logprobs_equal_one_forward_pass_with_lora_look_ahead_and_preemption(family, tokenizer):
    names = r"(?!.*vision).*\.(q_proj|q_b_proj|o_proj|in_proj_qkv|in_proj_qkvz|in_proj)"
    model = get_peft_model(family, LoraConfig(r=2, target_modules=names, init_lora_weights=False)).eval()
    try:
        for options in ({"look_ahead": True}, {"max_kv_tokens": 80}):
            method = Sage(num_chains=2, max_steps=3, max_step_tokens=7)
            results = run_method(model, tokenizer, method, QUESTIONS, executor="tree", **options)
            check_logprobs(model, tokenizer, QUESTIONS, results)
    finally:
        model.unload()


def test_the_memory_limit_counts_what_the_kv_cache_allocates(family, tokenizer):
    with record_backends() as backends:
        generate(family, tokenizer, "a", BudgetForcing(max_thinking_tokens=0), max_answer_tokens=1)
    specs = backends[0]._worker.runner.kv_cache.specs.values()
    expected = sum(spec.num_kv_heads * (spec.key_dim + spec.value_dim) for spec in specs)
    assert count_kv_elements(family.config.get_text_config()) == expected


def test_an_unknown_layer_goes_to_the_padded_runner(tokenizer):
    model = tiny.model("gemma2", tokenizer)
    vars(model.config)["layer_types"] = ["chunked_attention", "full_attention"]
    assert "chunked_attention" in get_unsupported_reason(model)
    model = tiny.model("qwen3_5", tokenizer)
    model.model.layers[0].linear_attn = torch.nn.Identity()
    assert "recurrent layer" in get_unsupported_reason(model)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "ministral3"])
def test_conditional_generation_classes_work_in_every_entry_point(tokenizer, name, tmp_path):
    original, method = create_model(name, tokenizer), BudgetForcing(max_thinking_tokens=5)
    expected = [
        result.best.token_ids for result in generate(original, tokenizer, QUESTIONS, method, max_answer_tokens=2)
    ]
    original.save_pretrained(tmp_path)
    flags = dict.fromkeys(["trust_remote_code", "load_in_4bit", "load_in_8bit"], False)
    loaded = load_model(str(tmp_path), argparse.Namespace(device="cpu", dtype="auto", **flags))
    for model in (original, loaded):
        options = {"custom_generate": method.bind(tokenizer, max_answer_tokens=2), "return_dict_in_generate": True}
        output = model.generate(**tiny.inputs(tokenizer, QUESTIONS), max_new_tokens=30, **options)
        assert [result.best.token_ids for result in output.results] == expected
    task = [{"question": "a tree", "answer": "1"}]
    report = evaluate(original, tokenizer, task, [method], max_answer_tokens=2, out=tmp_path / "run", progress=False)
    assert len(report.records) == 1
    arguments = TrainingArguments(tmp_path / "trainer", use_cpu=True, disable_tqdm=True)
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}]
    trainer = Trainer(original, arguments, eval_dataset=rows, processing_class=tokenizer)
    add_reasoning_eval(trainer, task, [method], max_answer_tokens=2)
    assert trainer.evaluate()["eval_reasoning_accuracy"] == 0


def test_presence_penalty_lowers_each_generated_token_once(hybrid, tokenizer):
    method = BudgetForcing(max_thinking_tokens=12)
    literal = Literal(hybrid, tokenizer, "a tree")
    options = {"max_answer_tokens": 1, "suppress_tokens": [literal.stop, literal.eos]}
    [result] = generate(hybrid, tokenizer, "a tree", method, presence_penalty=1.5, **options)
    token_ids = list(literal.opener)
    for _ in range(12):
        scores = literal.logprobs(token_ids)
        scores[token_ids] -= 1.5
        scores[[literal.stop, literal.eos]] = -torch.inf
        token_ids.append(int(scores.argmax()))
    assert result.best.token_ids[:14] == token_ids
    assert generate(hybrid, tokenizer, "a tree", method, **options)[0].best.token_ids[:14] != token_ids


@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
def test_a_hybrid_computes_as_many_tokens_as_its_branches_need(hybrid, tokenizer, method, monkeypatch):
    """So a fork copies the state, and recomputes nothing."""
    scheduled_counts, execute_model = [], model_runner.SharedKVModelRunner.execute_model

    def count_scheduled(runner, scheduled, *args):
        scheduled_counts.extend(end - start for _, start, end, _ in (*scheduled.decodes, *scheduled.prefills))
        return execute_model(runner, scheduled, *args)

    monkeypatch.setattr(model_runner.SharedKVModelRunner, "execute_model", count_scheduled)
    with record_pass_sizes(hybrid) as sizes:
        results = run_method(hybrid, tokenizer, method, QUESTIONS)
    assert sum(sizes) <= 1.05 * sum(scheduled_counts)
    check_logprobs(hybrid, tokenizer, QUESTIONS, results)


def test_recurrent_states_stay_within_their_memory(hybrid, tokenizer, monkeypatch):
    expected = summarize(run_method(hybrid, tokenizer, SEARCH, QUESTIONS))
    state_counts, run_decode = [], RecurrentStateManager.run_decode

    def count_states(manager, decodes, tree, run_pass):
        output = run_decode(manager, decodes, tree, run_pass)
        state_counts.append(len({sequence.runner_state for sequence in tree} - {None}))
        return output

    monkeypatch.setattr(RecurrentStateManager, "run_decode", count_states)
    monkeypatch.setattr(model_runner, "get_max_num_states", lambda model: 6)
    assert summarize(run_method(hybrid, tokenizer, SEARCH, QUESTIONS)) == expected
    assert max(state_counts) <= 6


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h"])
def test_a_hybrid_computes_a_shared_prompt_prefix_once(tokenizer, name):
    model, method = tiny.model(name, tokenizer), BudgetForcing(max_thinking_tokens=2)
    questions = [LONG_PREFIX * 4 + question for question in (*tiny.QUESTIONS, tiny.QUESTIONS[0])]
    with record_pass_sizes(model) as sizes:
        results = run_method(model, tokenizer, method, questions)
    assert sum(sizes) < 1.3 * len(tiny.prompt_ids(tokenizer, questions[0]))
    check_logprobs(model, tokenizer, questions, results)


def test_a_long_lived_engine_reuses_the_state_of_a_prompt_and_of_a_prefix(hybrid, tokenizer):
    questions = [LONG_PREFIX + question for question in ("a", "is", "sun", "sun")]
    method, token_counts, results = BudgetForcing(max_thinking_tokens=2), [], []
    with record_pass_sizes(hybrid) as sizes, Engine(hybrid, tokenizer) as engine:
        for question in questions:
            results.append(engine.submit(question, method, max_answer_tokens=1).result())
            token_counts.append(sum(sizes) - sum(token_counts))
    assert max(token_counts[2:]) < 40 < len(LONG_PREFIX) < token_counts[0]
    check_logprobs(hybrid, tokenizer, questions, results)


@pytest.mark.parametrize("executor", ["tree", "rows"])
@pytest.mark.parametrize("seed", range(2))
def test_random_forks_rollbacks_and_preemption_give_the_logprobs_of_a_forward_pass(hybrid, executor, seed, monkeypatch):
    monkeypatch.setattr(recurrent_state, "MIN_CHECKPOINT_TOKENS", 8)
    rng, options = random.Random(seed), EngineOptions(executor=executor, max_kv_tokens=(150, 1000)[seed])
    prefix, sequences = rng.choices(range(16), k=36), {}
    with closing(create_backend(hybrid, options, max_cached_prompts=2)) as backend:
        for _ in range(25):
            for _ in range(3):
                new_ids = rng.choices(range(16), k=rng.choice([1, 2, 20]))
                source_id = rng.choice(list(sequences)) if sequences else None
                action = rng.choice(["create", "fork", "fork", "append", "free"]) if sequences else "create"
                if action == "create":
                    sequences[backend.create_sequence(prefix + new_ids)] = prefix + new_ids
                elif action == "fork":
                    length = max(1, len(sequences[source_id]) - rng.choice([0, 0, 1, 2, 25]))
                    sequences[backend.fork_sequence(source_id, length)] = sequences[source_id][:length]
                elif action == "append" and len(sequences[source_id]) < 80:
                    backend.append_tokens(source_id, new_ids)
                    sequences[source_id] += new_ids
                else:
                    backend.free_sequence(source_id)
                    del sequences[source_id]
            running = set(rng.sample(list(sequences), min(3, len(sequences))))
            for sequence_id in running:
                backend.submit_decode(
                    DecodeRequest(sequence_id, SamplingParams(1.0), sequence_id, 0, rng.randint(1, 2))
                )
            while running:
                for output in backend.step(None).outputs:
                    running.remove(output.sequence_id)
                    token_ids, count = sequences[output.sequence_id], len(output.token_ids)
                    token_ids += output.token_ids
                    with torch.no_grad():
                        logprobs = hybrid(torch.tensor([token_ids])).logits[0, -count - 1 : -1].log_softmax(-1)
                    assert output.logprobs == pytest.approx(logprobs[range(count), output.token_ids].tolist(), abs=5e-4)
