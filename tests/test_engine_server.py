"""`hf_tts.Engine`: requests from threads and event loops, streaming, cancellation and the prefix cache."""

import asyncio
import gc
import random
import threading
import tracemalloc
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from hf_tts import BudgetForcing, Engine, EngineOptions, Method, Sage, generate
from hf_tts.engine import run_in_thread
from hf_tts.engine.backends.local import ngram_proposer
from tests import tiny
from tests.engine_helpers import METHODS, get_settings, record_backends, record_pass_sizes, run_method, summarize

SHORT, LONG = BudgetForcing(max_thinking_tokens=4), BudgetForcing(min_thinking_tokens=1500, temperature=1.0)


@pytest.fixture
def engine(model, tokenizer):
    with record_backends() as backends, Engine(model, tokenizer) as engine:
        engine.backend = backends[0]
        yield engine


def get_used_slots(engine):
    """Once the engine is idle: the slots that neither are free nor belong to a cached prompt."""
    engine.submit("a", SHORT, max_answer_tokens=1).result()
    backend = engine.backend
    backend.tree.discard_logits()
    while backend._prefix_cache.evict_oldest():
        pass
    return backend.tree.allocator.num_used


def join_chunks(chunks):
    return ["".join(chunk.text for chunk in chunks if chunk.phase == phase) for phase in ("thinking", "answer")]


def test_a_short_request_overtakes_a_long_one_which_can_be_cancelled(engine):
    long_request = engine.submit("a tree", LONG, max_answer_tokens=4)
    assert next(iter(long_request)).phase == "thinking"
    assert engine.submit("is it", SHORT, max_answer_tokens=4).result().best.answer is not None
    assert not long_request.done()
    assert long_request.cancel()
    assert long_request.done()
    with pytest.raises(CancelledError):
        long_request.result()
    assert get_used_slots(engine) == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_concurrent_requests_equal_separate_calls_while_the_model_is_in_use(model, tokenizer, overlap):
    cases = [(question, method) for question in tiny.QUESTIONS for method in (SHORT, *METHODS[:2], METHODS[2])]
    expected = [summarize(run_method(model, tokenizer, method, [question])) for question, method in cases]
    input_ids, finished = torch.tensor([[3, 4, 5, 6]]), threading.Event()
    expected_logits = model(input_ids).logits.detach()

    def run_client(seed):
        generator, requests = random.Random(seed), []
        for _ in range(25):
            index = generator.randrange(len(cases))
            request = engine.submit(*cases[index], seed=0, **get_settings(tokenizer))
            requests.append((index, request, generator.random() < 1 / 3))
            for _, other, is_cancelled in generator.sample(requests, 1):
                if is_cancelled:
                    other.cancel()
        kept = [
            (index, request) for index, request, is_cancelled in requests if not is_cancelled or not request.cancel()
        ]
        return [summarize([request.result()]) == expected[index] for index, request in kept]

    def use_model():
        errors = []
        while not finished.wait(0.02):
            errors.append(float((model(input_ids).logits.detach() - expected_logits).abs().max()))
        return errors

    options = EngineOptions(overlap=overlap, max_rows=64)
    with (
        record_backends() as backends,
        Engine(model, tokenizer, options=options) as engine,
        ThreadPoolExecutor(9) as pool,
    ):
        engine.backend, errors = backends[0], pool.submit(use_model)
        try:
            matches = [match for client in pool.map(run_client, range(8)) for match in client]
        finally:
            finished.set()
        assert get_used_slots(engine) == 0
    assert 100 < len(matches) < 200
    assert all(matches)
    assert max(errors.result()) < 1e-5


@pytest.mark.parametrize("method", [METHODS[0], METHODS[1]], ids=lambda method: type(method).__name__)
@pytest.mark.parametrize("all_bytes", [False, True])
def test_chunks_add_up_to_the_thought_and_the_answer(method, all_bytes):
    tokenizer = tiny.tokenizer(all_bytes=all_bytes, tags=() if all_bytes else ("<think>", "</think>"))
    with Engine(tiny.model("llama", tokenizer), tokenizer) as engine:
        for seed in range(5):
            request = engine.submit("a tree", method, seed=seed, max_answer_tokens=12)
            chunks, best = list(request), request.result().best
            assert join_chunks(chunks) == join_chunks(list(request)) == [best.thinking, best.answer]
            assert [chunk.phase for chunk in chunks] == sorted((chunk.phase for chunk in chunks), reverse=True)


def test_an_event_loop_can_stream_await_and_cancel(engine):
    async def consume(request):
        return [chunk async for chunk in request]

    async def main():
        long_request = engine.submit("a tree", LONG, max_answer_tokens=4)
        consumer = asyncio.create_task(consume(long_request))
        request = engine.submit("a tree", Sage(max_steps=4, max_step_tokens=8), seed=0, max_answer_tokens=4)
        chunks, result = await asyncio.gather(consume(request), request)
        assert join_chunks(chunks) == [result.best.thinking, result.best.answer]
        consumer.cancel()
        await asyncio.wait([consumer])
        assert long_request.cancelled()

    asyncio.run(main())


def test_a_chats_next_turn_reuses_the_cached_prefix_until_the_weights_change(tokenizer):
    model, chat = tiny.model("llama", tokenizer), [{"role": "user", "content": "a tree " * 40}]
    next_turn = [*chat, {"role": "assistant", "content": "a"}, {"role": "user", "content": "is it"}]
    with record_pass_sizes(model) as sizes, Engine(model, tokenizer) as engine:
        engine.submit(chat, SHORT, max_answer_tokens=4).result()
        for is_changed in (False, True):
            model.model.layers[0].self_attn.v_proj.weight.data *= 1 - 2 * is_changed
            sizes.clear()
            result = engine.submit(next_turn, SHORT, max_answer_tokens=4).result()
            assert (max(sizes) > 280) == is_changed
            [expected] = generate(model, tokenizer, next_turn, SHORT, max_answer_tokens=4)
            assert result.best.logprobs == pytest.approx(expected.best.logprobs, abs=1e-4)


def test_errors_reach_only_their_request(engine, model):
    @dataclass(frozen=True, kw_only=True)
    class Failing(Method):
        async def run(self, root):
            await run_in_thread(lambda: 1 / 0)

    with pytest.raises(ValueError, match="too long"):
        engine.submit("a" * 3000, SHORT)
    with pytest.raises(ValueError, match="`method`"):
        engine.submit("a", Sage)
    with pytest.raises(ZeroDivisionError):
        list(engine.submit("a", Failing()))
    with model.lm_head.register_forward_hook(lambda *_: [][0]), pytest.raises(IndexError):
        engine.submit("a", SHORT).result()
    assert get_used_slots(engine) == 0


def test_closing_cancels_requests_and_stops_the_thread(model, tokenizer):
    with Engine(model, tokenizer) as engine:
        request = engine.submit("a tree", LONG, max_answer_tokens=4)
    assert request.cancelled()
    with pytest.raises(RuntimeError, match="closed"):
        engine.submit("a", SHORT)
    assert Engine(model, tokenizer).submit("a", SHORT, max_answer_tokens=1).result().best.thinking_tokens <= 4
    gc.collect()
    for thread in threading.enumerate():
        if thread.name == "hf_tts.Engine":
            thread.join(30)
            assert not thread.is_alive()


@pytest.mark.slow
def test_memory_is_flat_over_10000_requests(engine, monkeypatch):
    monkeypatch.setattr(ngram_proposer, "MAX_CONTEXTS", 500)  # so that the draft table reaches its limit early

    def run_batch(start):
        prompts = [f"{index:b}".replace("0", "a").replace("1", "e") for index in range(start, start + 100)]
        for request in [engine.submit(prompt, SHORT, max_answer_tokens=1) for prompt in prompts]:
            request.result()

    def count_objects():
        gc.collect()
        return len(gc.get_objects()), engine.backend.tree.allocator.num_slots

    for start in range(0, 9000, 100):
        run_batch(start)
        if start == 1000:
            num_objects, _ = count_objects()
    tracemalloc.start()
    for start in range(9000, 10000, 100):
        run_batch(start)
    final_objects, num_slots = count_objects()
    traced_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert final_objects < num_objects + 3000
    assert num_slots < (100 + 64) * 50
    assert traced_bytes < 1 << 20
