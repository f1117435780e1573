"""The vLLM backend on a mock server: its results, its requests, and the server's faults."""

import itertools
import json
import math
import threading
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_tts import BudgetForcing, EarlyExit, Engine, EngineOptions, TSearch, VLLMServer, generate, sweep
from hf_tts.cli import main
from hf_tts.engine.backend import DecodeRequest, SamplingParams
from hf_tts.engine.backends import create_backend
from hf_tts.engine.backends.vllm_server import sequence
from hf_tts.http_client import HttpError
from hf_tts.training import curate
from tests import test_backend_contract, tiny
from tests.engine_helpers import METHODS, SEARCH, get_settings, get_token_ids, summarize
from tests.mock_server import Response
from tests.mock_vllm import FAST_RETRIES, serve_mock_vllm

CAPPED = BudgetForcing(min_thinking_tokens=12, max_thinking_tokens=12)
PROMPT = test_backend_contract.PROMPT


@pytest.fixture
def mock(model, tokenizer):
    with serve_mock_vllm(model, tokenizer) as mock:
        yield mock


@pytest.fixture
def server(mock, tokenizer):
    """A server that has passed its checks."""
    server = mock.create_server()
    server.get_model_info(tokenizer)
    mock.requests.clear()
    mock.num_sampled_tokens = 0
    return server


@pytest.fixture
def saved_mock(saved):
    with serve_mock_vllm(AutoModelForCausalLM.from_pretrained(saved), AutoTokenizer.from_pretrained(saved)) as mock:
        mock.name = saved
        yield mock


def run_method(model, tokenizer, method=CAPPED, questions=tiny.QUESTIONS[:2], **settings):
    return generate(model, tokenizer, questions, method, seed=0, **{"max_answer_tokens": 4} | settings)


class TestVLLMBackend(test_backend_contract.BackendContract):
    @pytest.fixture
    def backend(self, server):
        with closing(create_backend(server, None, 0)) as backend:
            yield backend

    def test_a_large_ban_set_is_applied_without_being_sent(self, backend, mock, tokenizer, monkeypatch):
        monkeypatch.setattr(sequence, "MAX_SENT_TOKEN_IDS", 2)
        banned_ids = frozenset(range(len(tokenizer))) - {8, 9}
        for temperature in (0.0, 1.0):
            assert set(self.generate(backend, PROMPT, 3, temperature=temperature, banned_token_ids=banned_ids)) <= {
                8,
                9,
            }
        assert mock.get_completion_bodies()[0]["logit_bias"] is None

    def test_rejection_sampling_has_the_distribution_of_a_ban(self, backend, model):
        probabilities = model(torch.tensor([PROMPT])).logits[0, -1].div(2).softmax(-1)
        banned_id, likely_id = probabilities.topk(2).indices.tolist()
        for rng_key in range(num_samples := 100):
            request = DecodeRequest(backend.create_sequence(PROMPT), SamplingParams(2.0), rng_key, 0, 1)
            backend.submit_decode(request._replace(banned_token_ids=frozenset({banned_id})))
        counts = Counter()
        while counts.total() < num_samples:
            counts.update(output.token_ids[0] for output in backend.step(1.0).outputs)
        expected = num_samples * (probabilities[likely_id] / (1 - probabilities[banned_id])).item()
        assert counts[banned_id] == 0
        assert abs(counts[likely_id] - expected) < 3 * math.sqrt(expected)

    def test_sampling_after_a_forced_token_does_not_depend_on_what_has_arrived(self, backend):
        sampled_ids = self.generate(backend, temperature=2.0)
        backend.step(0.0)  # releases the stream
        expected = self.generate(backend, [*PROMPT, *sampled_ids[:2]], 6, temperature=2.0)
        sequence_id = backend.create_sequence(PROMPT)
        self.decode(backend, sequence_id, temperature=2.0)
        fork_id = backend.fork_sequence(sequence_id, len(PROMPT) + 1)
        backend.append_tokens(fork_id, sampled_ids[1:2])
        assert self.decode(backend, fork_id, 6, temperature=2.0)[0].token_ids == expected != sampled_ids[2:]

    def test_freeing_a_sequence_closes_its_connection(self, backend, mock):
        is_started, is_closed = threading.Event(), threading.Event()

        def send_empty_events(body, events):
            try:
                while not is_closed.wait(0.005):
                    yield {"choices": []}
                    is_started.set()
            finally:
                is_closed.set()

        mock.intercept = send_empty_events
        backend.submit_decode(DecodeRequest(sequence_id := backend.create_sequence(PROMPT), SamplingParams(), 0, 0, 9))
        backend.step(0.0)
        assert is_started.wait(30)
        backend.free_sequence(sequence_id)
        assert is_closed.wait(30)


@pytest.mark.parametrize(
    "method",
    [
        BudgetForcing(num_waits=2, max_thinking_tokens=20),
        METHODS[2],
        EarlyExit(temperature=0, probe_interval=6, max_thinking_tokens=14),
    ],
)
@pytest.mark.parametrize(
    "settings", [{}, {"repetition_penalty": 1.3, "sequence_bias": [[[9], 2.0]], "suppress_tokens": [10]}], ids=str
)
def test_greedy_results_equal_the_local_backend(server, model, tokenizer, method, settings):
    actual, expected = (run_method(each, tokenizer, method, tiny.QUESTIONS[:1], **settings) for each in (server, model))
    assert summarize(actual) == summarize(expected)
    assert actual[0].best.logprobs == pytest.approx(expected[0].best.logprobs, abs=1e-4)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0}, {"temperature": 1.0, "top_p": 0.9}], ids=str)
def test_waits_follow_the_argmax_after_biases(server, tokenizer, sampling):
    bias = [[[tokenizer.convert_tokens_to_ids("</think>")], 30.0]]
    method = BudgetForcing(num_waits=2, max_thinking_tokens=20)
    assert [each.best.num_waits for each in run_method(server, tokenizer, method, sequence_bias=bias, **sampling)] == [
        2,
        2,
    ]


@pytest.mark.parametrize("method", [METHODS[0], replace(SEARCH, max_steps=2, max_step_tokens=4)])
def test_a_seed_gives_the_same_result_at_any_concurrency(server, tokenizer, method):
    options = EngineOptions(look_ahead=True, max_rows=16), EngineOptions(max_rows=1)
    first, second = (run_method(server, tokenizer, method, tiny.QUESTIONS[:1], engine=each) for each in options)
    assert summarize(first) == summarize(second)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_p": 0.9}], ids=str)
def test_a_sweep_thinks_once_in_one_request(server, mock, tokenizer, sampling):
    methods = [BudgetForcing(max_thinking_tokens=count) for count in (8, 16, 32)]
    suppressed_ids = tokenizer.convert_tokens_to_ids(["</think>", "<|im_end|>", "<think>"])
    settings = get_settings(tokenizer) | {"suppress_tokens": suppressed_ids} | sampling
    [results] = sweep(server, tokenizer, ["a tree"], methods, seed=0, **settings)
    assert [result.best.thinking_tokens for result in results] == [8, 16, 32]
    assert results[0].best.token_ids[:8] == results[2].best.token_ids[:8]
    assert [body["max_tokens"] for body in mock.get_completion_bodies() if body["max_tokens"] > 4] == [32]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("presence_penalty", {"presence_penalty": 1.0}),
        ("no_repeat_ngram_size", {"no_repeat_ngram_size": 2}),
        ("min_new_tokens", {"min_new_tokens": 2}),
        ("bad_words_ids", {"bad_words_ids": [[8, 9]]}),
        ("sequence_bias", {"sequence_bias": [[[8], 500.0]]}),
        ("logits_processor", {"logits_processor": [lambda input_ids, scores: scores]}),
        ("answer_processors", {"answer_processors": [lambda input_ids, scores: scores]}),
        ("temperature", {"temperature": 3.0}),
    ],
)
def test_submit_rejects_an_unsupported_setting_by_name(server, mock, tokenizer, name, settings):
    with Engine(server, tokenizer) as engine, pytest.raises(ValueError, match=f"`{name}`"):
        engine.submit("a tree", CAPPED, **settings)
    assert not mock.requests


def test_local_engine_options_and_too_many_top_tokens_are_rejected(server, tokenizer):
    with pytest.raises(ValueError, match="`executor`"):
        Engine(server, tokenizer, options=EngineOptions(executor="rows"))
    with pytest.raises(ValueError, match="max_top_logprobs"):
        run_method(server, tokenizer, TSearch(width=11))


def test_another_vocabulary_is_rejected(mock):
    with pytest.raises(ValueError, match="vocabulary differs"):
        run_method(mock.create_server(), tiny.tokenizer(tags=("</think>", "<think>")))


@pytest.mark.parametrize("mode", ["processed_logprobs", "raw_logits", "zeros"])
def test_other_than_raw_logprobs_are_rejected(mock, tokenizer, mode):
    mock.logprobs_mode = mode
    with pytest.raises(ValueError, match="raw log-probabilities"):
        run_method(mock.create_server(), tokenizer)


def test_a_server_without_token_ids_or_the_model_is_rejected(mock, tokenizer):
    mock.intercept = lambda body, events: [{"choices": [{"text": "a", "finish_reason": "length"}]}]
    with pytest.raises(ValueError, match="did not return token ids"):
        run_method(mock.create_server(), tokenizer)
    with pytest.raises(ValueError, match=r"`model` must be one of .*\['tiny'\]"):
        run_method(mock.create_server(model="other"), tokenizer)


FAULTS = {
    "429": lambda events: Response("busy", 429),
    "503": lambda events: Response("restarting", 503),
    "no event": lambda events: [],
    "truncated stream": lambda events: itertools.islice(events, 1),
    "truncated event": lambda events: [*itertools.islice(events, 2), '{"choices": [{"tok'],
    "error event": lambda events: [*itertools.islice(events, 2), {"error": {"message": "engine died", "code": 500}}],
    "aborted": lambda events: [{"choices": [{"text": "", "token_ids": [], "finish_reason": "abort"}]}],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_retry_loses_and_repeats_no_token(server, mock, model, tokenizer, fault):
    is_faulty = itertools.cycle([True, True, False])
    mock.intercept = lambda body, events: FAULTS[fault](events) if next(is_faulty) else events
    actual, expected = (run_method(each, tokenizer, CAPPED, tiny.QUESTIONS[:1]) for each in (server, model))
    assert get_token_ids(actual) == get_token_ids(expected)


def test_a_stalled_stream_times_out_and_continues(mock, model, tokenizer):
    server, is_done = (
        mock.create_server(http=replace(FAST_RETRIES, read_timeout=0.3, max_retries=100)),
        threading.Event(),
    )
    server.get_model_info(tokenizer)

    def stall_once(body, events):
        mock.intercept = lambda body, events: events
        yield next(events)
        is_done.wait()

    mock.intercept = stall_once
    actual, expected = (run_method(each, tokenizer, CAPPED, tiny.QUESTIONS[:1]) for each in (server, model))
    is_done.set()
    assert get_token_ids(actual) == get_token_ids(expected)


def test_a_rejected_request_fails_only_its_prompt(server, mock, tokenizer):
    prompt_ids = tiny.prompt_ids(tokenizer, tiny.QUESTIONS[0])
    mock.intercept = lambda body, events: (
        Response("no", 400) if body["prompt"][: len(prompt_ids)] == prompt_ids else events
    )
    with pytest.raises(HttpError, match="HTTP 400") as raised:
        run_method(server, tokenizer)
    assert [result is None for result in raised.value.results] == [True, False]


def test_an_engine_survives_a_server_that_was_down(server, mock, tokenizer):
    with Engine(server, tokenizer) as engine:
        mock.intercept = lambda body, events: Response("down", 502)
        with pytest.raises(HttpError, match=f"{mock.url} returned HTTP 502"):
            engine.submit("a tree", CAPPED, max_answer_tokens=2).result()
        mock.intercept = lambda body, events: events
        assert engine.submit("a tree", CAPPED, max_answer_tokens=2).result().best.thinking_tokens == 12


def test_the_api_key_goes_only_where_it_was_given(mock, tokenizer, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-other")
    mock.create_server().get_model_info(tokenizer)
    assert {request.headers["Authorization"] for request in mock.requests} == {None}
    assert {request.path for request in mock.requests} == {"/v1/models", "/detokenize", "/v1/completions"}

    mock.intercept = lambda body, events: Response("sk-secret is wrong", 401)
    server = VLLMServer(mock.url.removesuffix("/v1"), api_key="sk-secret")
    with pytest.raises(HttpError, match="HTTP 401") as raised:
        run_method(server, tokenizer)
    assert mock.requests[-1].headers["Authorization"] == "Bearer sk-secret"
    assert "sk-secret" not in f"{raised.value} {server!r}"


def test_eval_resumes_after_an_outage_and_stores_no_key(saved_mock, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SERVER_KEY", "sk-secret")
    rows = [json.dumps({"question": f"What is {n}+{n}?", "answer": str(2 * n)}) for n in range(3)]
    (task := tmp_path / "task.jsonl").write_text("\n".join(rows))
    model, run_directory = f"{saved_mock.name}@{saved_mock.url}#SERVER_KEY", tmp_path / "run"
    arguments = ["eval", str(task), "--model", model, "--out", str(run_directory)]
    arguments += ["--max-thinking-tokens", "4", "--max-answer-tokens", "4"]

    def fail_last_problem(body, events):
        is_last = "2+2" in saved_mock.tokenizer.decode(body["prompt"])
        return Response("sk-secret has expired", 401) if is_last else events

    saved_mock.intercept = fail_last_problem
    assert main(arguments)
    saved_mock.intercept = lambda body, events: events
    assert not main(arguments)
    output = str(capsys.readouterr())
    assert "HTTP 401" in output
    assert len((run_directory / "records-0.jsonl").read_text().splitlines()) == 3
    assert "sk-secret" not in output + "".join(path.read_text() for path in run_directory.iterdir())


def test_curation_takes_a_server_as_a_weak_model(saved_mock, tmp_path):
    def end_early(body, events):
        return saved_mock.generate_events(body | {"logit_bias": {saved_mock.tokenizer.eos_token_id: 50.0}})

    rows = [{"question": "What is 2+2?", "solution": "4", "thinking": "Add them.", "attempt": "4"}]
    saved_mock.intercept = end_early
    request_counts = []
    for _ in range(2):
        saved_mock.requests.clear()
        curation = curate(rows, size=1, weak_models=[saved_mock.create_server()], benchmarks=[], out=tmp_path / "out")
        request_counts.append(len(saved_mock.get_completion_bodies()))
    assert len(curation.rows) == 1
    assert request_counts[0] > request_counts[1] == 2  # the second call only checks the server
