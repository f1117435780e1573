"""Random workloads under memory pressure, with the prefix tree's invariants checked at every step."""

import random
from concurrent.futures import CancelledError
from contextlib import nullcontext, suppress
from unittest.mock import patch

import pytest
import torch

from hf_tts import BudgetForcing, Engine, EngineOptions, MajorityVote, Rebase, Sage, Sampling, TSearch, generate
from hf_tts.engine.backends.local.backend import LocalBackend
from tests import tiny
from tests.engine_helpers import summarize
from tests.mock_gpu import MockGpu

METHODS = [
    BudgetForcing(num_waits=2, max_thinking_tokens=30, temperature=0.5),
    BudgetForcing(min_thinking_tokens=25, max_thinking_tokens=25),  # greedy, so it repeats and drafts are accepted
    Sage(num_chains=2, max_steps=4, max_step_tokens=6, temperature=0.5),
    TSearch(max_thinking_tokens=5),
    Rebase(width=3, max_step_tokens=4, max_thinking_tokens=12),
    MajorityVote(method=Sampling(max_thinking_tokens=10), samples=4),
]
PREFIXES = ["", "a tree is a tree. " * 2, "a tree is a tree. " * 3]


def check_tree(tree):
    """Each used slot holds one token path, and is held by a sequence or a draft. Neighbors share what they claim to."""
    paths_by_slot = {}
    for sequence in tree:
        common, previous = sequence.common_prefix_len, sequence.previous
        assert sequence.refs
        assert common <= min(len(sequence.token_ids), len(previous.token_ids))
        assert sequence.token_ids[:common] == previous.token_ids[:common]
        assert len(sequence.slots) <= len(sequence.token_ids)
        for index, slot in enumerate(sequence.slots):
            path = sequence.token_ids[: index + 1]
            assert paths_by_slot.setdefault(slot, path) == path
    allocator = tree.allocator
    all_slots = [*paths_by_slot, *tree._draft_slots, *allocator._free_slots]
    assert sorted(all_slots) == list(range(1, allocator.num_slots))
    assert allocator.num_used <= allocator.capacity


def run_workload(tokenizer, seed, device):
    rng, step = random.Random(seed), LocalBackend.step
    name = rng.choice(["llama", "qwen3_window"])
    switches = {name: rng.choice([None, True, False]) for name in ("overlap", "look_ahead", "speculative_decoding")}
    options = EngineOptions(max_kv_tokens=rng.choice([130, 200, 400]), max_rows=rng.choice([2, 5, None]), **switches)
    questions = [rng.choice(PREFIXES) + rng.choice(tiny.QUESTIONS[:3]) for _ in range(6)]
    jobs = [
        (question, rng.choice(METHODS), {"seed": rng.randrange(2), "max_answer_tokens": 4}) for question in questions
    ]
    requests, cancellations = [], {rng.randrange(40): index for index in rng.sample(range(len(jobs)), 2)}
    step_indices = iter(range(10**9))

    def check_step(backend, timeout):
        output = step(backend, timeout)
        check_tree(backend.tree)
        if (index := cancellations.get(next(step_indices), len(jobs))) < len(requests):
            requests[index].cancel()
        return output

    results = {}
    with (
        patch.object(LocalBackend, "step", check_step),
        Engine(tiny.model(name, tokenizer).to(device), tokenizer, options=options) as engine,
    ):
        for batch in (jobs[:4], jobs[4:]):  # the second finds the first's prompts in the cache
            requests += [engine.submit(question, method, **settings) for question, method, settings in batch]
            for index, request in enumerate(requests):
                with suppress(CancelledError):
                    results[index] = request.result(timeout=120)
    assert len(results) >= len(jobs) - 2
    model, reference_options = tiny.model(name, tokenizer), EngineOptions(executor="rows")
    for index, result in results.items():
        question, method, settings = jobs[index]
        expected = generate(model, tokenizer, question, method, engine=reference_options, **settings)
        assert summarize([result]) == summarize(expected), (options, jobs[index])


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 40))])
def test_a_random_workload_equals_separate_calls_on_the_row_executor(tokenizer, seed):
    device = "cuda" if seed % 2 else "cpu"
    if device == "cuda":
        pytest.importorskip("triton")
    with MockGpu() if device == "cuda" and not torch.cuda.is_available() else nullcontext():
        run_workload(tokenizer, seed, device)
