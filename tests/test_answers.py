"""Grading. data/grading.jsonl holds replies, gold answers and model-labelled verdicts, grouped by kind."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from hf_tts.answers import (
    Verdict,
    compare_answer,
    extract_answer,
    first_correct_step,
    grade,
    group_answers,
    grouping,
    is_box_closed,
    last_box,
)
from hf_tts.answers.worker_client import WORKER, TimeBudget

CASES = [json.loads(line) for line in (Path(__file__).parent / "data/grading.jsonl").read_text("utf-8").splitlines()]
POWER_TOWER = "9^{9^{9^9}}"
CORRECT = [
    (r"\boxed{4}, that is, \boxed{4}", "4"),
    (r"\boxed{3}. No: it is \boxed{4}", "4"),
    (r"\boxed{004}", "4"),
    (r"\boxed{\frac{50}{2}}", "025"),
    (r"\boxed{27}", "27.0"),
    ("2+3=5, 5*2=10. The final answer is **12** apples (from 3 boxes).", "12"),
    ("We get **12** apples, as 3*4 = 12 and 7+1=8", "12"),
    ("She makes $18 a day, not $5.\n\nAnswer: $18", "18"),
    ("So she has 1,200 left.", "1200"),
    (r"\boxed{\$1,200}", "1200"),
    (r"\boxed{18 \text{ dollars}}", "18"),
    (r"\boxed{4.5\times10^{33}}", "4.5e33"),
    (r"\boxed{\frac{1}{2^{99}}}", r"2^{-99}"),
    (r"\sqrt{8}", r"2\sqrt{2}"),
    (r"\boxed{0.333333}", r"\frac13"),
    (r"\boxed{336}", r"336^\circ"),
    (r"\boxed{1}, \boxed{2}", "$2,1$"),
    (r"\boxed{x=3}", "3"),
    (r"\boxed{(x+1)^2}", "x^2+2x+1"),
    (r"\boxed{East}", r"\text{east}"),
    ("A guess would be (C), but the answer is (B).", "B"),
    (r"\boxed{\text{B}}", "B"),
]
INCORRECT = [
    (None, "4"),
    ("", "4"),
    (r"\boxed{\frac{1}{2^{99}}}", r"\frac{1}{2^{98}}"),
    (r"\boxed{1/2^99}", "1/2^98"),
    (r"\boxed{10^{30}+1}", "10^{30}"),
    (r"\boxed{1000001}", "1000000.0"),
    (r"\boxed{4.5}", "4.5e33"),
    (r"\boxed{1.2 \times 10^{-7}}", "1.3e-7"),
    (r"\boxed{0.333}", r"\frac13"),
    (r"\boxed{2}", r"2\sqrt{2}"),
    (r"\boxed{1} or \boxed{2}", "2"),
    (r"\boxed{(1,2)}", "(2,1)"),
    (r"\boxed{(1,\frac{1}{2^{99}})}", r"(1,\frac{1}{2^{98}})"),
    (r"\boxed{[1,2)}", "[1,2]"),
    (r"\boxed{-5}", "5"),
    ("Answer: A cat", "A"),
]


@pytest.mark.parametrize(
    ("answer", "gold", "expected"), [(*case, True) for case in CORRECT] + [(*case, False) for case in INCORRECT]
)
def test_verdicts(answer, gold, expected):
    assert grade(answer, gold) is expected


@pytest.mark.parametrize("kind", dict.fromkeys(case["kind"] for case in CASES))
def test_verdicts_by_kind(kind):
    cases = [case for case in CASES if case["kind"] == kind]
    assert [case for case in cases if compare_answer(case["answer"], case["gold"]) != Verdict(case["equal"])] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\boxed{4}", True),
        (r"\boxed{}", True),
        (r"{ \boxed{\{1\}} and \boxed{", True),
        (r"\boxed{\frac{1}{2}", False),
        (r"\boxed{\{1\}", False),
        (r"\frac{1}{2}", False),
    ],
)
def test_is_box_closed(text, expected):
    assert is_box_closed(text) is expected


@pytest.fixture
def short_timeout(monkeypatch):
    for module in ("grading", "steps"):
        monkeypatch.setattr(f"hf_tts.answers.{module}.TimeBudget", lambda: TimeBudget(1.0))


def test_timeout_is_reported_from_a_thread_and_grading_continues(short_timeout):
    with ThreadPoolExecutor(2) as pool:
        verdicts = pool.map(compare_answer, [rf"\boxed{{{POWER_TOWER}}}", r"\boxed{\sqrt{16}}"], ["4", "4"])
        assert list(verdicts) == [Verdict(False, timed_out=True), Verdict(True)]
    assert grade(r"\boxed{\sqrt{25}}", "5")


def test_first_correct_step_times_out_once_per_thought(short_timeout, monkeypatch):
    requests, send_request = [], WORKER.request
    monkeypatch.setattr(WORKER, "request", lambda *arguments: requests.append(arguments) or send_request(*arguments))
    thought = "".join(f"Try ${POWER_TOWER}+{index}$.\n\n" for index in range(5)) + "It is 12."
    assert first_correct_step(thought, "12") == 6
    assert len(requests) == 1


def test_killed_worker_gives_no_verdict(monkeypatch):
    assert grade(r"\boxed{\sqrt{36}}", "6")
    WORKER.process.kill()
    assert compare_answer(r"\boxed{\sqrt{49}}", "7") == Verdict(True)

    WORKER.stop()
    with monkeypatch.context() as patch:
        patch.setattr(WORKER, "_start", lambda: None)
        with pytest.raises(RuntimeError, match="exited 3 times in a row"):
            grade(r"\boxed{\sqrt{64}}", "8")
    assert grade(r"\boxed{\sqrt{64}}", "8")


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="needs a limit on the address space")
def test_worker_memory_is_limited():
    assert grade(r"\boxed{\sqrt{81}}", "9")
    process = psutil.Process(WORKER.process.pid)
    assert 0 < process.rlimit(psutil.RLIMIT_AS)[1] - process.memory_info().vms <= 300 * 2**20


def test_package_imports_without_math_verify():
    program = (
        "import sys; sys.modules['math_verify'] = sys.modules['sympy'] = sys.modules['torch'] = None\n"
        "from hf_tts.answers import grade; assert grade('It is 1/2.', '0.5')"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_vote_groups_equal_answers():
    groups = [
        ["1/2", r"\frac{1}{2}", "0.5", r"50\%", r"\frac{\sqrt{4}}{4}"],
        ["0.333333", r"\frac13"],
        ["x^2+2x+1", "(x+1)^2"],
        ["1, 2", "2, 1"],
        ["(2, 1)"],
        ["B", r"\text{(B)}", r"\textbf{(B)}\ 47"],
        ["East", r"\text{east}"],
        ["0", "0.0", "x = 0"],
        ["-0.5"],
        ["x + y = 1", "2x + 2y = 2"],
    ]
    replies = [rf"\boxed{{{answer}}}" for group in groups for answer in group]
    answers = [[last_box(replies[index]) for index in group] for group in group_answers([*replies, None, r"\boxed{1"])]
    assert answers == groups


def test_vote_does_not_compare_every_pair(monkeypatch):
    comparisons = []
    monkeypatch.setattr(grouping, "are_answers_equal", lambda *arguments: comparisons.append(arguments))
    replies = [rf"\boxed{{{index} + \sqrt{{2}}}}" for index in range(30)] + [str(index) for index in range(1000)]
    assert len(group_answers(replies)) == len(replies)
    assert len(comparisons) < 30


@pytest.mark.parametrize("piece", ["\\boxed{", "{", "$", "1,", "**", "\\(", "answer is ", " ", "\\boxed{1}. No. "])
def test_long_repetitive_replies_are_read(piece):
    assert extract_answer(piece * 50_000 + r" so \boxed{7}") == "7"


def test_many_adjacent_boxes_are_one_answer():
    assert last_box(r"\boxed{1} \boxed{2} " * 50_000) == "1, 2"


def test_model_text_is_never_executed(tmp_path):
    target = tmp_path / "executed"
    for code in (f"__import__('pathlib').Path('{target}').touch()", f"open('{target}','w')"):
        for answer in (code, rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}}+1}}", rf"\boxed{{x_{{{code}}}}}"):
            assert not grade(answer, "x+1")
    assert not target.exists()


def test_step_holds_the_answer_only_as_a_whole_value():
    thought = "Take 120, 1.12, x^12 and 12x.\n\n\n\nThen $\\frac{12}{5}$.\n\nSo $x = \\frac{24}{2}$.\n\nYes, 12."
    assert first_correct_step(thought, "12") == 3
    assert first_correct_step(thought, r"\frac{12}{5}") == 2
    assert first_correct_step(thought, "13") is None


def test_accuracy_metric(tmp_path):
    metric = pytest.importorskip("hf_tts.evaluation").accuracy_metric(cache_dir=str(tmp_path))
    assert metric.compute(predictions=[r"\boxed{1/2}", "3"], references=["0.5", "4"]) == {"accuracy": 0.5}


def test_real_traces_and_solutions(data):
    traces = [row for path in data.glob("traces/math_*.json") for row in json.loads(path.read_text())]
    assert sum(grade(row["model_answer"], row["answer"]) == (row["eval_result"] == 1) for row in traces) >= 155
    rows = [json.loads(line) for line in (data / "benchmarks/math500.jsonl").read_text().splitlines()]
    assert sum(grade(row["solution"], row["answer"]) for row in rows) == 500
    others = [(row, other["answer"]) for row, other in zip(rows, rows[1:] + rows[:1])]
    assert not [
        row
        for row, gold in others
        if gold.removeprefix("x=") != row["answer"].removeprefix("x=") and grade(row["solution"], gold)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["math500", "minerva_math", "olympiadbench", "aime24", "aime25", "amc23", "gsm8k_test"]
)
def test_gold_answers_equal_themselves_and_no_near_miss(data, name):
    task = pytest.importorskip("hf_tts.evaluation").load_task(data / f"benchmarks/{name}.jsonl")
    for gold in {problem.answer for problem in task}:
        latex = re.sub(r"(?<!\\)\$", "", gold).rstrip(".")
        assert grade(rf"So $\boxed{{{latex}}}$.", gold), gold
        assert grade(f"The final answer is ${latex}$.", gold), gold
        for digit in list(re.finditer(r"\d", latex))[:4]:
            near_miss = f"{latex[: digit.start()]}{(int(digit[0]) + 1) % 10}{latex[digit.end() :]}"
            assert not grade(rf"\boxed{{{near_miss}}}", gold), near_miss
