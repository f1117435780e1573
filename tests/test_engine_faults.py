"""A failure costs no other prompt or later call its result, and calls do not interfere with one another."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_tts import BudgetForcing, Engine, EngineOptions, MajorityVote, Sage, Sampling, generate
from hf_tts.engine.backends.local import memory
from tests import tiny
from tests.engine_helpers import get_settings, run_method, summarize

THOUGHT = BudgetForcing(min_thinking_tokens=12, max_thinking_tokens=12, temperature=1.0)
SEARCH = Sage(num_chains=2, max_steps=3, max_step_tokens=4)
LONG_QUESTION = "a tree is a tree. " * 3
engine_options = pytest.mark.parametrize("options", [{}, {"overlap": True}, {"executor": "rows"}], ids=str)


def test_a_prompt_that_is_too_long_fails_alone(model, tokenizer):
    with pytest.raises(ValueError, match=r"prompts\[1\] is too long") as error:
        run_method(model, tokenizer, SEARCH, ["a", "a" * 3000, "is"])
    first, failed, last = error.value.results
    assert failed is None
    assert summarize([first, last]) == summarize(run_method(model, tokenizer, SEARCH, ["a", "is"]))


@engine_options
def test_a_processor_that_raises_fails_its_prompt_alone(model, tokenizer, options):
    def fail_on_wait(input_ids, scores):
        if "Wait." in tokenizer.decode(input_ids[0, :8]) and input_ids.shape[1] > 28:
            raise KeyError("no such state")
        return scores

    settings = get_settings(tokenizer) | {"seed": 0, "engine": EngineOptions(**options)}
    with pytest.raises(KeyError, match=r"prompts\[0\].*no such state") as error:
        generate(model, tokenizer, ["Wait.", "is"], THOUGHT, logits_processor=[fail_on_wait], **settings)
    assert summarize(error.value.results[1:]) == summarize(run_method(model, tokenizer, THOUGHT, ["is"]))


@engine_options
@pytest.mark.parametrize("method", [THOUGHT, SEARCH], ids=["thought", "search"])
@pytest.mark.parametrize("prefix", ["", LONG_QUESTION], ids=["separate", "shared_prefix"])
def test_nan_in_one_prompt_does_not_reach_the_others(tokenizer, options, method, prefix):
    model, nan_id = tiny.model("llama", tokenizer), tokenizer.convert_tokens_to_ids("<pad>")
    model.get_input_embeddings().weight.data[nan_id] = torch.nan
    questions = [prefix + text for text in ("a", "<pad> is", "is it")]
    settings = {"seed": 0, "max_answer_tokens": 3, "suppress_tokens": [nan_id], "engine": EngineOptions(**options)}
    with pytest.raises(ValueError, match=r"prompts\[1\].*not finite") as error:
        generate(model, tokenizer, questions, method, **settings)
    expected = generate(model, tokenizer, questions[::2], method, **settings)
    assert summarize(error.value.results[::2]) == summarize(expected)


def fail_once(model, call_index, error):
    """Make the forward pass with this index raise. The hook stays, so that the model's fingerprint does not change."""
    indices = iter(range(10**6))

    def raise_error(module, args):
        if next(indices) == call_index:
            raise error

    model.model.layers[1].register_forward_pre_hook(raise_error)


@engine_options
@pytest.mark.parametrize("call_index", [0, 1, 5])
def test_a_pass_that_runs_out_of_memory_is_retried(model, tokenizer, options, call_index):
    fail_once(failing := tiny.model("llama", tokenizer), call_index, torch.OutOfMemoryError())
    results = run_method(failing, tokenizer, SEARCH, **options)
    assert summarize(results) == summarize(run_method(model, tokenizer, SEARCH))


@engine_options
@pytest.mark.parametrize("call_index", [0, 1, 2])
def test_an_engine_does_not_reuse_the_slots_of_a_failed_pass(model, tokenizer, options, call_index):
    fail_once(failing := tiny.model("llama", tokenizer), call_index, RuntimeError("transient"))
    settings = {"seed": 0, **get_settings(tokenizer)}
    with Engine(failing, tokenizer, options=EngineOptions(**options)) as engine:
        with pytest.raises(RuntimeError, match="transient"):
            engine.submit(LONG_QUESTION, SEARCH, **settings).result(timeout=60)
        result = engine.submit(LONG_QUESTION, SEARCH, **settings).result(timeout=60)
    assert summarize([result]) == summarize(run_method(model, tokenizer, SEARCH, [LONG_QUESTION]))


class EndAfterTenCalls:
    def __init__(self, end_id):
        self.end_id, self.lengths = end_id, []

    def __call__(self, input_ids, scores):
        self.lengths.append(input_ids.shape[1])
        return scores.index_fill(1, torch.tensor(self.end_id), 1e4 if len(self.lengths) > 10 else -1e4)


@engine_options
@pytest.mark.parametrize(
    "method",
    [BudgetForcing(), MajorityVote(method=Sampling(), samples=3), Sage(num_chains=2, max_step_tokens=3)],
    ids=["thought", "vote", "search"],
)
def test_each_branch_has_its_own_copy_of_a_stateful_processor(model, tokenizer, method, options):
    processor = EndAfterTenCalls(tokenizer.convert_tokens_to_ids("</think>"))
    settings = {"max_answer_tokens": 1, "suppress_tokens": [tokenizer.eos_token_id], "engine": EngineOptions(**options)}
    results = generate(model, tokenizer, tiny.QUESTIONS, method, logits_processor=[processor], seed=0, **settings)
    completions = [completion for result in results for completion in result.completions]
    assert {completion.token_texts.index("</think>") for completion in completions} == {len(["<think>", "\n"]) + 10}
    assert not processor.lengths


@pytest.mark.parametrize("caller", ["processor", "criterion", "streamer"])
def test_a_nested_call_does_not_corrupt_the_outer_call(model, tokenizer, caller):
    nested_results = []

    def run_nested_call(*args):
        if len(nested_results) < 4:
            nested_results.append(summarize(run_method(model, tokenizer, SEARCH, ["is it"])))

    callbacks = {
        "processor": {"logits_processor": [lambda ids, scores: run_nested_call() or scores]},
        "criterion": {"stopping_criteria": [lambda ids, scores: run_nested_call() or torch.tensor([False])]},
        "streamer": {"streamer": SimpleNamespace(put=run_nested_call, end=run_nested_call)},
    }
    results = generate(model, tokenizer, "a", SEARCH, seed=0, **get_settings(tokenizer), **callbacks[caller])
    assert summarize(results) == summarize(run_method(model, tokenizer, SEARCH, ["a"]))
    assert nested_results == [summarize(run_method(model, tokenizer, SEARCH, ["is it"]))] * 4


def test_votes_are_admitted_together_with_overlap(model, tokenizer):
    vote, passes = MajorityVote(method=THOUGHT, samples=3), []
    with model.lm_head.register_forward_hook(lambda *_: passes.append(1)):
        run_method(model, tokenizer, vote, overlap=True, speculative_decoding=False)
    assert len(passes) < 2 * (12 + 4)


def test_offloaded_embeddings(saved, tmp_path):
    devices = {"model.embed_tokens": "disk", "model.layers": "cpu", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    offloaded = AutoModelForCausalLM.from_pretrained(
        saved, device_map=devices | {"lm_head": "cpu"}, offload_folder=tmp_path
    )
    model, tokenizer = AutoModelForCausalLM.from_pretrained(saved), AutoTokenizer.from_pretrained(saved)
    assert offloaded.device.type == "meta"
    expected = summarize(run_method(model, tokenizer, SEARCH, ["a"]))
    for executor in ("tree", "rows"):
        assert summarize(run_method(offloaded, tokenizer, SEARCH, ["a"], executor=executor)) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"memory.max": "1000", "memory.current": "700", "memory.stat": "anon 500\ninactive_file 200\n"}, 500),
        ({"memory.max": "max", "memory.current": "700", "memory.stat": "anon 500\n"}, 8000),
        (
            {"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "700"}
            | {"memory/memory.stat": "total_cache 100\n"},
            400,
        ),
    ],
    ids=["cgroup_v2", "unlimited", "cgroup_v1"],
)
def test_free_memory_is_the_containers_divided_among_its_processes(monkeypatch, tmp_path, files, expected):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=8000))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert memory.get_free_bytes(torch.device("cpu")) == expected // 4
