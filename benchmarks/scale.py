"""Everything around the model, on small and on large inputs."""

import itertools
import random
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.timing import describe_machine, measure_seconds
from benchmarks.workload import create_questions, create_random_model, create_tokenizer, encode
from hf_tts import BudgetForcing, BudgetForcingLogitsProcessor, evaluate
from hf_tts.evaluation import regrade
from hf_tts.evaluation.storage import RunWriter, read_run
from hf_tts.training import curate

MODEL = create_random_model("toy", "cpu")
TOKENIZER = create_tokenizer(MODEL)


def command(*arguments: object) -> float:
    line = [sys.executable, "-m", "hf_tts.cli", *map(str, arguments)]
    return measure_seconds(partial(subprocess.run, line, check=True, stdout=subprocess.DEVNULL))[0]


def processor(length: int) -> None:
    budget = BudgetForcingLogitsProcessor(TOKENIZER, min_thinking_tokens=10**6)
    prompt = encode(TOKENIZER, create_questions([8]), MODEL.device)["input_ids"]
    ids, scores = torch.cat([prompt, torch.randint(10, 999, (1, length))], dim=1), torch.randn(1, len(TOKENIZER))
    calls = [measure_seconds(partial(budget, ids[:, :end], scores))[0] for end in range(length - 200, length)]
    print(f"the processor at {length:,} tokens: {1e6 * sorted(calls)[100]:.0f} µs a call")


def report(samples: int) -> None:
    """Copies of 100 replies, each with a thought of 8,000 characters."""
    task = [{"question": question, "answer": 1, "level": 1} for question in create_questions([8] * 100)]
    with tempfile.TemporaryDirectory() as name:
        directory, method = Path(name), BudgetForcing(max_thinking_tokens=0)
        evaluate(MODEL, TOKENIZER, task, method, instruction="", max_answer_tokens=1, out=directory, progress=False)
        with closing(RunWriter(directory)) as writer:
            writer.open()
            for reply, sample in itertools.product(read_run(directory).replies.values(), range(1, samples // 100)):
                writer.append(replace(reply, sample=sample, thinking="1 < 2.\n\n" * 1000))
        regrade(directory)
        seconds = command("report", name, "--by", "level", "--csv", f"{name}/t.csv", "--html", f"{name}/t.html")
    print(f"hf-tts report on {samples:,} samples, with CSV and HTML: {seconds:.1f} s")


def curation(count: int) -> None:
    """Questions of 60 words in 50 domains, against 700 benchmark questions."""
    asked = create_questions([64] * (count + 700))
    rows = [{"question": q, "thinking": q, "attempt": "a", "domain": random.randrange(50)} for q in asked[700:]]
    seconds, _ = measure_seconds(lambda: curate(rows, benchmarks=[[{"question": q, "answer": 1} for q in asked[:700]]]))
    print(f"curate on {count:,} questions, without models: {seconds:.1f} s")


if __name__ == "__main__":
    describe_machine()
    print(f"hf-tts --help: {command('--help'):.2f} s")
    for measure, sizes in ((processor, (1024, 32768)), (report, (100, 10_000)), (curation, (5900, 59_000))):
        for size in sizes:
            measure(size)
