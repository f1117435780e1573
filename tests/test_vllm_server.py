"""A real `vllm serve` with SmolLM2 in float32, which these tests start from the directory in HF_TTS_TEST_VLLM."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from urllib.request import urlopen

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_tts import BudgetForcing, Sage, TSearch, VLLMServer, generate, sweep
from hf_tts.engine.backend import DecodeRequest, SamplingParams
from hf_tts.engine.backends import create_backend
from tests import test_backend_contract, tiny
from tests.engine_helpers import summarize

pytestmark = pytest.mark.skipif(not os.environ.get("HF_TTS_TEST_VLLM"), reason="HF_TTS_TEST_VLLM is not set")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Say hello.", "What is the capital of France?"]
SETTINGS = {"format": "plain", "max_answer_tokens": 6, "seed": 0, "progress": False}
TIMEOUT_SECONDS = 600


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


class ServerProcess:
    def __init__(self, log_path):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.url, self.log_path = f"http://127.0.0.1:{self.port}", log_path

    def start(self):
        command = [tiny.ROOT / ".ci/serve-vllm", os.environ["HF_TTS_TEST_VLLM"], str(self.port)]
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        wait_until(self.is_ready)

    def is_ready(self):
        assert self.process.poll() is None, self.log_path.read_text()[-5000:]
        with suppress(OSError), urlopen(f"{self.url}/health", timeout=10):
            return True
        return False

    def get_metric(self, name):
        with urlopen(f"{self.url}/metrics") as response:
            lines = response.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture(scope="module")
def server_process(tmp_path_factory):
    server_process = ServerProcess(tmp_path_factory.mktemp("vllm") / "server.log")
    try:
        server_process.start()
        yield server_process
    finally:
        server_process.kill()


@pytest.fixture(scope="module")
def server(server_process):
    return VLLMServer(server_process.url)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


class TestVLLMServer(test_backend_contract.BackendContract):
    @pytest.fixture
    def backend(self, server):
        with closing(create_backend(server, None, 0)) as backend:
            yield backend

    def test_the_server_aborts_a_freed_sequence(self, backend, server_process):
        wait_until(lambda: not server_process.get_metric("num_requests_running"))
        num_tokens = server_process.get_metric("generation_tokens_total")
        sequence_id = backend.create_sequence(test_backend_contract.PROMPT)
        backend.submit_decode(DecodeRequest(sequence_id, SamplingParams(), 0, 0, 2000, report_token_ids=None))
        wait_until(lambda: backend.step(1.0).outputs)
        backend.free_sequence(sequence_id)
        wait_until(lambda: not server_process.get_metric("num_requests_running"))
        assert server_process.get_metric("generation_tokens_total") - num_tokens < 1000


@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.2, "suppress_tokens": [30]}], ids=str)
def test_caps_and_waits_give_the_local_tokens(server, model, tokenizer, settings):
    methods = [BudgetForcing(max_thinking_tokens=5), BudgetForcing(max_thinking_tokens=48, num_waits=2)]
    actual, expected = (sweep(each, tokenizer, QUESTIONS, methods, **SETTINGS | settings) for each in (server, model))
    assert list(map(summarize, actual)) == list(map(summarize, expected))
    assert settings or any(results[1].best.num_waits for results in actual)


def test_tsearch_gives_the_local_tokens(server, model, tokenizer):
    method = TSearch(width=2, max_thinking_tokens=8)
    actual, expected = (generate(each, tokenizer, QUESTIONS, method, **SETTINGS) for each in (server, model))
    assert summarize(actual) == summarize(expected)


def test_a_sage_chain_has_the_logprobs_of_a_forward_pass(server, model, tokenizer):
    prompt_ids = tiny.prompt_ids(tokenizer, "Explain how to add 17 and 25.")
    method = Sage(max_steps=2, max_step_tokens=12, temperature=0.7, top_p=0.9)
    best = generate(server, tokenizer, [prompt_ids], method, **SETTINGS)[0].best
    with torch.no_grad():
        logits = model(torch.tensor([prompt_ids + best.token_ids])).logits[0, len(prompt_ids) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(logits)), best.token_ids].masked_fill(torch.tensor(best.forced), 0)
    assert best.logprobs == pytest.approx(expected.tolist(), abs=2e-3)


def test_another_vocabulary_is_rejected(server):
    with pytest.raises(ValueError, match="vocabulary differs"):
        generate(server, tiny.tokenizer(), ["a tree"], BudgetForcing())


def test_eval_has_every_record_once_after_the_server_is_killed(server_process, tmp_path):
    rows = [json.dumps({"question": f"What is {n}+{n}?", "answer": str(2 * n)}) for n in range(3)]
    (tmp_path / "task.jsonl").write_text("\n".join(rows))
    (tmp_path / "run").mkdir()
    command = [sys.executable, "-m", "hf_tts.cli", "eval", tmp_path / "task.jsonl", "--out", tmp_path / "run"]
    command += ["--model", f"{MODEL}@{server_process.url}", "--format", "plain", "--max-answer-tokens", "12"]
    command += ["--num-waits", "100", "--max-thinking-tokens", "2,80"]

    def read_records():
        return [line for path in tmp_path.glob("run/records-*.jsonl") for line in path.read_text().splitlines()]

    with subprocess.Popen(command) as evaluation:
        wait_until(lambda: read_records() or evaluation.poll() is not None)
        server_process.kill()
        assert 0 < len(read_records()) < 6
        server_process.start()
    if evaluation.returncode:  # the restart took longer than the retries
        subprocess.run(command, check=True)
    keys = [(record["method"], record["problem_id"]) for record in map(json.loads, read_records())]
    assert len(keys) == len(set(keys)) == 6
