"""No way of scheduling the work changes a result, and the work is no more than the job needs."""

from dataclasses import dataclass

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_tts import BudgetForcing, EngineOptions, MajorityVote, Method, Sage, Sampling, generate, sweep
from hf_tts.engine import gather
from tests import tiny
from tests.engine_helpers import (
    METHODS,
    SEARCH,
    get_token_ids,
    record_backends,
    record_pass_sizes,
    run_method,
    summarize,
)


@pytest.fixture(scope="module", params=METHODS, ids=lambda method: type(method).__name__)
def method_and_expected(request, model, tokenizer):
    return request.param, summarize(run_method(model, tokenizer, request.param, look_ahead=False))


@pytest.mark.parametrize(
    "options",
    [
        {"executor": "rows"},
        {"executor": "rows", "max_kv_tokens": 200},
        {"look_ahead": True},
        {"overlap": True},
        {"max_rows": 1},
        {"max_rows": 3, "overlap": True},
        {"max_kv_tokens": 140},
        {"max_kv_tokens": 140, "overlap": True, "look_ahead": True},
    ],
    ids=str,
)
def test_options_do_not_change_results(model, tokenizer, method_and_expected, options):
    method, expected = method_and_expected
    assert summarize(run_method(model, tokenizer, method, **options)) == expected


@given(
    method=st.sampled_from(METHODS),
    indices=st.lists(st.integers(0, 3), min_size=2, max_size=4, unique=True),
    shared_prefix=st.sampled_from(["", "a tree is a tree. " * 2]),
    seed=st.integers(0, 10**6),
    capacity=st.integers(180, 400),
    overlap=st.booleans(),
)
def test_a_prompt_is_the_same_alone_and_in_any_batch_and_no_slot_leaks(
    model, tokenizer, method, indices, shared_prefix, seed, capacity, overlap
):
    questions = [shared_prefix + tiny.QUESTIONS[index] for index in indices]
    options = {"max_kv_tokens": capacity, "overlap": overlap, "look_ahead": True}
    with record_backends() as backends:
        together = run_method(model, tokenizer, method, questions, seed, **options)
    tree = backends[0].tree
    tree.discard_logits()
    assert not list(tree)
    assert sorted(tree.allocator._free_slots) == list(range(1, tree.allocator.num_slots))
    assert tree.allocator.num_slots <= capacity + 1
    assert tree.table_rows.num_used == 0
    assert summarize(together[-1:]) == summarize(run_method(model, tokenizer, method, questions[-1:], seed))


def test_prompts_that_outgrow_the_memory_are_recomputed(model, tokenizer):
    method = BudgetForcing(min_thinking_tokens=100, max_thinking_tokens=100, temperature=1.0)
    with record_pass_sizes(model) as sizes:
        expected = run_method(model, tokenizer, method, speculative_decoding=False)
        num_needed = sum(sizes)
        results = run_method(model, tokenizer, method, max_kv_tokens=260, speculative_decoding=False)
    assert summarize(results) == summarize(expected)
    assert sum(sizes) > 2 * num_needed


@pytest.mark.parametrize("method", [Sampling(max_thinking_tokens=20), Sage(max_steps=2, max_step_tokens=4)])
def test_a_large_vote_waits_for_memory_and_rows(model, tokenizer, method):
    vote = MajorityVote(method=method, samples=64 if isinstance(method, Sampling) else 6)
    expected = summarize(run_method(model, tokenizer, vote, ["a tree"]))
    row_counts = []
    hook = model.lm_head.register_forward_hook(lambda module, args, logits: row_counts.append(logits.shape[1]))
    with hook, record_backends() as backends:
        assert summarize(run_method(model, tokenizer, vote, ["a tree"], max_kv_tokens=80, max_rows=4)) == expected
    assert backends[0].tree.allocator.num_slots <= 81
    assert max(row_counts) == 4


def test_a_thought_that_outgrows_the_memory_is_cut_and_answered(model, tokenizer):
    with pytest.warns(UserWarning, match="KV cache holds 60 tokens"):
        [result] = run_method(model, tokenizer, BudgetForcing(min_thinking_tokens=100), ["a tree"], max_kv_tokens=60)
    assert (result.best.stop_reason, result.best.thinking_tokens > 20) == ("budget", True)
    assert result.best.answer is not None
    assert len(tiny.prompt_ids(tokenizer, "a tree") + result.best.token_ids) <= 60


def test_only_a_prompt_that_cannot_fit_alone_fails(model, tokenizer):
    method = BudgetForcing(max_thinking_tokens=5)
    with pytest.raises(MemoryError, match=r"prompts\[1\] does not fit.*max_kv_tokens \(60\)") as error:
        run_method(model, tokenizer, method, ["a", "a tree " * 10, "is"], max_kv_tokens=60)
    first, failed, last = error.value.results
    assert failed is None
    assert summarize([first, last]) == summarize(run_method(model, tokenizer, method, ["a", "is"]))


def test_look_ahead_saves_forward_passes(model, tokenizer):
    method = Sage(num_chains=2, max_steps=12, max_step_tokens=30)
    ahead, plain = (
        run_method(model, tokenizer, method, look_ahead=enabled, speculative_decoding=False)
        for enabled in (True, False)
    )
    assert summarize(ahead) == summarize(plain)
    assert sum(r.forward_passes for r in ahead) < 0.9 * sum(r.forward_passes for r in plain)
    assert sum(r.speculative_tokens for r in plain) == 0 < sum(r.speculative_tokens for r in ahead)


def test_look_ahead_resumes_after_memory_pressure(model, tokenizer):
    questions = ["a tree " * 14, "is it " * 16, "a"]
    method = Sage(num_chains=2, max_steps=8, max_step_tokens=20)
    assert run_method(model, tokenizer, method, questions, max_kv_tokens=330, look_ahead=True)[-1].speculative_tokens


def test_no_round_is_started_past_max_steps(model, tokenizer):
    results = run_method(model, tokenizer, Sage(max_steps=1, max_step_tokens=60), look_ahead=True)
    assert any(len({node.num_tokens for node in result.tree.nodes}) > 1 for result in results)
    assert [result.speculative_tokens for result in results] == [0] * len(results)


def test_no_token_is_computed_twice_and_dropped_branches_free_their_slots(model, tokenizer):
    method = Sage(max_steps=40, max_step_tokens=4, num_chains=2, top_k=8)
    with record_pass_sizes(model) as sizes, record_backends() as backends:
        [result] = run_method(model, tokenizer, method, ["a tree"], look_ahead=False, speculative_decoding=False)
    prompt_length = len(tiny.prompt_ids(tokenizer, "a tree"))
    assert sum(sizes) < prompt_length + result.generated_tokens
    assert backends[0].tree.allocator.num_slots < prompt_length + result.generated_tokens / 3


def test_long_prompts_are_prefilled_in_chunks_and_share_a_common_prefix(model, tokenizer):
    questions, method = ["a tree " * 100, "is it " * 200, "a tree " * 101], Sage(max_steps=2, max_step_tokens=3)
    expected = summarize(run_method(model, tokenizer, method, questions, executor="rows"))
    with record_pass_sizes(model) as sizes:
        assert summarize(run_method(model, tokenizer, method, questions)) == expected
    assert max(sizes) <= 3 * 512
    assert sum(size for size in sizes if size > 100) < 700 + 1200 + 100


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_k": 4}])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_sweep_shares_its_thought_and_equals_separate_runs(model, tokenizer, sampling, overlap):
    methods = [BudgetForcing(max_thinking_tokens=n, min_thinking_tokens=n, **sampling) for n in (0, 20, 40, 60)]
    methods += [BudgetForcing(num_waits=n, max_thinking_tokens=80, **sampling) for n in (0, 1, 3)]
    options = {"seed": 3, "max_answer_tokens": 3, "engine": EngineOptions(overlap=overlap, speculative_decoding=False)}
    with record_pass_sizes(model) as sizes:
        rows = sweep(model, tokenizer, tiny.QUESTIONS, methods, **options)
        sweep_cost = sum(sizes)
        for index, method in enumerate(methods):
            separate = generate(model, tokenizer, tiny.QUESTIONS, method, **options)
            assert summarize([row[index] for row in rows]) == summarize(separate)
    assert sum(sizes) - sweep_cost > 2 * sweep_cost


def test_seeds(model, tokenizer):
    def sample_twice(seed=None):
        return get_token_ids(run_method(model, tokenizer, METHODS[0], ["a tree"] * 2, seed))

    torch.manual_seed(0)
    first, second = sample_twice(), sample_twice()
    torch.manual_seed(0)
    assert sample_twice() == first != second
    state = torch.get_rng_state()
    assert sample_twice(1) == sample_twice(1) != sample_twice(2)
    assert sample_twice(1)[0] != sample_twice(1)[1]
    assert torch.equal(state, torch.get_rng_state())


def test_a_custom_method_composes_others(model, tokenizer):
    @dataclass(frozen=True, kw_only=True)
    class Both(Method):
        async def run(self, root):
            root.force("a")
            runs = await gather([SEARCH.run(root.fork()), METHODS[0].run(root.fork())])
            return [completions[0] for completions in runs]

    [result] = run_method(model, tokenizer, Both(), ["a tree"])
    assert [c.token_texts[:3] for c in result.completions] == [["<think>", "\n", "a"]] * 2


@pytest.mark.parametrize("overlap", [False, True])
def test_a_callback_on_every_token_gives_the_result_of_decode_windows(model, tokenizer, overlap):
    @dataclass(frozen=True, kw_only=True)
    class PerToken(BudgetForcing):
        async def run(self, root):
            root.sample(**self.sampling)
            root.think(self)
            for _ in range(self.max_thinking_tokens):
                await root.extend(until=lambda branch: True)
            return [await root.answer()]

    fields = {"num_waits": 2, "max_thinking_tokens": 40, "temperature": 1.0}
    expected = summarize(run_method(model, tokenizer, BudgetForcing(**fields)))
    assert summarize(run_method(model, tokenizer, PerToken(**fields), overlap=overlap)) == expected
