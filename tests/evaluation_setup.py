"""A tiny model, a task and a scripted solver for the tests of `evaluate`."""

from contextlib import contextmanager
from dataclasses import replace

import pytest

from hf_tts import BudgetForcing, evaluate
from tests import tiny

TOKENIZER = tiny.tokenizer(all_bytes=True)
MODEL = tiny.model("llama", TOKENIZER)
TASK = [{"question": f"Say {n}!", "answer": n, "level": 10 if n > 4 else 2} for n in range(1, 7)]
CAPS = [BudgetForcing(max_thinking_tokens=n) for n in (2, 4, 8)]
OPTIONS = {"max_answer_tokens": 3, "temperature": 1.0, "instruction": ""}


def solver(ids, scores):
    """Never ends its thought, and answers "Say n!" correctly once it has thought for n tokens."""
    question, _, reply = TOKENIZER.decode(ids[0]).partition("<think>\n")
    thought, closed, answer = reply.partition("\n</think>\n\n")
    gold = question.partition("!")[0][-1]
    text = TOKENIZER.eos_token if answer else gold if not closed or len(thought) >= int(gold) else "0"
    return scores.new_full(scores.shape, -1e4).index_fill(1, ids.new_tensor(TOKENIZER.encode(text)), 0)


def evaluate_random(methods=CAPS, task=TASK, model=MODEL, **options):
    return evaluate(model, TOKENIZER, task, methods, **OPTIONS | options)


def evaluate_solver(methods=CAPS, task=TASK, **options):
    return evaluate_random(methods, task, logits_processor=[solver], **options)


def assert_same_records(actual, expected):
    """Φ can differ by rounding when the batches differ."""
    assert [replace(record, phi=0) for record in actual] == [replace(record, phi=0) for record in expected]
    assert [record.phi for record in actual] == pytest.approx([record.phi for record in expected], abs=2e-4)


def count_replies(directory):
    return sum(path.read_bytes().count(b"\n") for path in directory.glob("records-*.jsonl"))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


@contextmanager
def forbid_generation(monkeypatch):
    with monkeypatch.context() as patch:
        target = "hf_tts.evaluation.engine_adapter.EngineAdapter.run_requests"
        patch.setattr(target, lambda *args, **kwargs: pytest.fail("the model was run"))
        yield
