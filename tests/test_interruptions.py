"""`kill -9`, Ctrl-C and several processes, against the records of an uninterrupted run."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_tts import BudgetForcing, Report, Sage, evaluate
from hf_tts.evaluation import regrade
from tests import tiny
from tests.evaluation_setup import (
    CAPS,
    MODEL,
    TASK,
    TOKENIZER,
    assert_same_records,
    count_replies,
    solver,
)

METHODS = [*(BudgetForcing(max_thinking_tokens=n, temperature=1.0) for n in (4, 8, 64)), Sage(max_thinking_tokens=24)]
METHOD_FLAGS = "--method budget-forcing --max-thinking-tokens 4,8,64 --temperature 1 --method sage"
METHOD_FLAGS += " --max-thinking-tokens 24"


@pytest.fixture
def command(saved, tmp_path):
    path = tmp_path / "task.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in TASK))
    options = f"--max-answer-tokens 3 --no-box-on-cut {METHOD_FLAGS}"
    return ["-m", "hf_tts.cli", "eval", str(path), "--model", saved, *options.split()]


@pytest.fixture
def run_in_process(saved):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(saved), AutoTokenizer.from_pretrained(saved)
    return lambda methods=METHODS, **options: evaluate(
        model, tokenizer, TASK, methods, max_answer_tokens=3, box_on_cut=False, **options
    )


def interrupt(arguments, directory, reply_count, signal_number, **options):
    """Send the signal once `reply_count` replies are stored, and return the exit status."""
    # A shell's background job ignores SIGINT, and a child process would inherit that.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([sys.executable, *arguments, "--out", directory], **options) as process:
        try:
            while process.poll() is None and count_replies(directory) < reply_count:
                time.sleep(0.002)
            process.send_signal(signal_number)
            return process.wait(timeout=30)
        finally:
            process.kill()


def test_a_sweeps_short_budgets_are_stored_before_its_long_one_ends_and_before_they_are_graded(tmp_path):
    finished = threading.Event()

    def interrupt_long_thoughts(ids, scores):
        if TOKENIZER.decode(ids[0]).endswith("1" * 30):
            raise KeyboardInterrupt
        return solver(ids, scores)

    methods = [*CAPS, BudgetForcing(max_thinking_tokens=40)]
    options = {"max_answer_tokens": 3, "instruction": "", "logits_processor": [interrupt_long_thoughts]}
    with pytest.raises(KeyboardInterrupt):
        evaluate(MODEL, TOKENIZER, TASK[:1], methods, grader=lambda *_: finished.wait(), out=tmp_path, **options)
    finished.set()
    assert count_replies(tmp_path) == 3
    assert not Report.load(tmp_path).records
    regrade(tmp_path)
    assert [record.correct for record in Report.load(tmp_path).records] == [True] * 3


@pytest.mark.slow
def test_a_run_that_grows_and_is_killed_repeatedly_ends_with_the_records_of_a_fresh_run(
    command, run_in_process, tmp_path
):
    directory, expected = tmp_path / "run", run_in_process(samples=6).records
    run_in_process(METHODS[1], limit=2, samples=2, out=directory)
    for reply_count in (5, 50, 110):
        assert interrupt([*command, "--samples", "6"], directory, reply_count, signal.SIGKILL) == -signal.SIGKILL
        assert "unfinished" in Report.load(directory).text()
    stored_lines = (directory / "records-0.jsonl").read_bytes().rpartition(b"\n")[0]
    shutil.copytree(directory, tmp_path / "two")

    tiny.python(*command, "--samples", "6", "--out", directory)
    tiny.python(*command, "--samples", "6", "--out", tmp_path / "two", processes=2)
    assert (tmp_path / "two/records-1.jsonl").stat().st_size
    for path in (directory, tmp_path / "two"):
        assert_same_records(Report.load(path).records, expected)
        assert (path / "records-0.jsonl").read_bytes().startswith(stored_lines)
        assert count_replies(path) == len(expected)


@pytest.mark.slow
@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_a_signal_ends_a_run_of_a_million_samples_without_waiting_for_the_grader(
    command, run_in_process, tmp_path, signal_number, status
):
    (tmp_path / "stuck.py").write_text("import time\ndef grade(answer, gold):\n    time.sleep(3600)\n")
    arguments = [*command, "--samples", "1000000", "--grader", "stuck:grade"]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tiny.ROOT)}}
    assert interrupt(arguments, tmp_path / "run", 10, signal_number, **options) == status
    assert count_replies(tmp_path / "run") >= 10
    resumed = run_in_process(limit=1, samples=2, out=tmp_path / "run")
    assert_same_records(resumed.records, run_in_process(limit=1, samples=2).records)
