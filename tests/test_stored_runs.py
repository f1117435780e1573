"""Stored runs: resuming, growing, regrading, failures, and both formats."""

import ast
import errno
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

from hf_tts import Report, Sage, Sampling, TokenConditional, evaluate
from hf_tts.evaluation import Problem, Task, regrade
from hf_tts.evaluation.engine_adapter import EngineAdapter
from hf_tts.evaluation.jsonl import JsonlWriter
from tests import tiny
from tests.evaluation_setup import (
    CAPS,
    MODEL,
    TASK,
    TOKENIZER,
    assert_same_records,
    count_replies,
    evaluate_random,
    evaluate_solver,
    forbid_generation,
    read_files,
    solver,
)

STORED = tiny.ROOT / "tests/stored"
GATED_TASK = Task("gated", [Problem(f"A secret: say {n}!", str(n), columns={"why": "secret"}) for n in (1, 2, 3)], True)


def test_a_run_resumes_from_its_stored_prompts_after_an_incomplete_line(tmp_path, monkeypatch):
    expected = evaluate_random(out=tmp_path).records
    path = tmp_path / "records-0.jsonl"
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:7]) + lines[7][:30])
    assert "unfinished: 11 samples to go" in Report.load(tmp_path).text()
    render_prompt = EngineAdapter.render_prompt
    monkeypatch.setattr(EngineAdapter, "render_prompt", lambda *arguments: "Tomorrow. " + render_prompt(*arguments))
    assert_same_records(evaluate_random(out=tmp_path).records, expected)
    assert_same_records(Report.load(tmp_path).records, expected)
    assert path.read_text().startswith("".join(lines[:7]))
    assert count_replies(tmp_path) == 18


def test_a_grown_run_equals_a_fresh_run_and_computes_each_reply_once(tmp_path):
    task = [TASK[0], *TASK[:3]]  # a repeated question, whose random numbers must not depend on `samples`
    options = {"methods": CAPS[1:2], "task": task, "limit": 2, "shuffle": True}
    for change in (
        {},
        {"limit": 4},
        {"samples": 2},
        {"methods": [*CAPS, TokenConditional(tokens=2, enforce=True)]},
        {"task": [TASK[5], *task], "limit": None},
        {"task": {"first": [TASK[4]], "renamed": [TASK[5], *task]}},
    ):
        options |= change
        grown = evaluate_random(out=tmp_path, **options)
        assert count_replies(tmp_path) == len(grown.records)
    fresh = evaluate_random(**options)
    assert_same_records(grown.records, fresh.records)
    assert_same_records(Report.load(tmp_path).records, fresh.records)
    assert (
        len({record.thinking for record in fresh.records if record.gold == "1" and record.method == CAPS[2].label}) == 4
    )


def test_a_smaller_call_returns_its_own_records_and_the_directory_keeps_all(tmp_path, monkeypatch):
    whole = evaluate_random(limit=3, samples=2, out=tmp_path)
    expected = evaluate_random(CAPS[1], limit=2).records
    with forbid_generation(monkeypatch):
        assert_same_records(evaluate_random(CAPS[1], limit=2, out=tmp_path).records, expected)
    assert Report.load(tmp_path).table() == whole.table()


def test_an_edited_task_is_reported_as_it_is_now(tmp_path):
    evaluate_solver(CAPS[0], TASK[:3], out=tmp_path)
    edited = [TASK[0] | {"answer": 7}, TASK[1] | {"question": "Please say 2!"}]
    evaluate_solver(CAPS[0], edited, out=tmp_path)
    assert Report.load(tmp_path).records == evaluate_solver(CAPS[0], edited).records
    assert count_replies(tmp_path) == 4


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"seed": 1}, "seed"),
        ({"temperature": 0.5}, "temperature"),
        ({"suppress_tokens": [2]}, "processors"),
        ({"system": "Be brief."}, "system"),
        ({"task": TASK[1:]}, "problems"),
        ({"model": tiny.model("llama", TOKENIZER, seed=1)}, "weights"),
    ],
)
def test_different_settings_raise_and_change_no_file(tmp_path, change, name):
    options = {"out": tmp_path, "limit": 1, "suppress_tokens": [1]}
    evaluate_random(**options)
    files = read_files(tmp_path)
    with pytest.raises(ValueError, match=f"different settings: `{name}`"):
        evaluate_random(**options | change)
    assert read_files(tmp_path) == files


def test_a_processor_that_counts_its_calls_and_other_library_versions_do_not_block_a_resume(tmp_path, monkeypatch):
    calls = []
    options = {"out": tmp_path, "logits_processor": [lambda ids, scores: calls.append(1) or scores]}
    evaluate_random(limit=1, **options)
    monkeypatch.setattr("hf_tts.evaluation.request.version", lambda name: "99.0")
    assert len(evaluate_random(limit=2, **options).records) == 6


def make_method(failing_question, error=FloatingPointError):
    @dataclass(frozen=True, kw_only=True)
    class Fragile(Sampling):
        async def run(self, root):
            if Path("fail").exists() and failing_question in root.question:
                raise error("the logits are NaN")
            return await Sampling.run(self, root)

    return Fragile(max_thinking_tokens=2)


def test_a_failure_is_recorded_and_retried_and_the_rest_go_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"methods": [CAPS[0], make_method("2")], "task": [*TASK[:3], {"question": "x" * 3000, "answer": 1}]}
    Path("fail").touch()
    with pytest.warns(UserWarning, match="3 samples failed"):
        evaluate_solver(out="run", **options)
    report = Report.load("run")
    assert [(f.problem, f.error.partition(":")[0]) for f in report.failures] == [
        (1, "FloatingPointError"),
        *[(3, "ValueError")] * 2,
    ]
    assert [(row["problems"], row["failed"]) for row in report.table()] == [(2, 1), (2, 2)]
    assert "Problem 2 failed: FloatingPointError: the logits are NaN" in report.text()
    Path("fail").unlink()
    with pytest.warns(UserWarning, match="2 samples failed"):
        assert [row["problems"] for row in evaluate_solver(out="run", **options).table()] == [3, 3]


def test_an_edited_method_raises_unless_it_has_no_replies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fail").touch()
    with pytest.raises(FloatingPointError):
        evaluate_random(make_method("Say"), limit=1, out="run")
    evaluate_random(make_method("never"), limit=1, out="run")
    with pytest.raises(ValueError, match=r"the method Fragile.* has changed"):
        evaluate_random(make_method("other"), limit=1, out="run")


def test_an_unfinished_report_compares_methods_on_the_problems_that_all_have_finished(tmp_path):
    evaluate_solver([*CAPS[:2], Sage(max_thinking_tokens=2)], samples=2, limit=4, out=tmp_path)
    report, path = Report.load(tmp_path), tmp_path / "records-0.jsonl"
    lost = {
        r.key
        for r in report.records
        if "Sage" in r.method or ((r.thinking_tokens, r.sample) == (4, 1) and r.problem > 1)
    }
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    kept = [row for row in rows if (row["method"], row["problem_id"], row["sample"]) not in lost]
    path.write_text("".join(json.dumps(row) + "\n" for row in kept))
    report = Report.load(tmp_path)
    assert [(row["problems"], row["samples"], row["accuracy"]) for row in report.table()] == [(2, 2, 100)] * 2
    for note in ("unfinished: 10 samples to go", "only the 2 of 4 problems", "=2) has finished no problem"):
        assert note in report.text()


def test_a_changed_grader_regrades_without_the_model(tmp_path, monkeypatch):
    def make_grader(expected):
        return lambda answer, gold: answer == expected

    def get_verdicts():
        return [record.correct for record in Report.load(tmp_path).records]

    with pytest.raises(ZeroDivisionError):
        evaluate_solver(CAPS[0], limit=1, out=tmp_path, grader=lambda answer, gold: 1 / 0)
    assert count_replies(tmp_path) == 1
    evaluate_solver(CAPS[0], limit=3, out=tmp_path, grader=make_grader("1"))
    assert get_verdicts() == [True, False, False]
    with forbid_generation(monkeypatch):
        evaluate_solver(CAPS[0], limit=1, out=tmp_path, grader=make_grader("2"))
        assert get_verdicts() == [False, True, False]
        with pytest.raises(ZeroDivisionError):
            evaluate_solver(CAPS[0], limit=1, out=tmp_path, grader=lambda answer, gold: 1 / 0)
        assert get_verdicts() == [False, True, False]
    regrade(tmp_path)
    assert get_verdicts() == [True, True, False]


def test_a_second_writer_raises(tmp_path):
    writer = JsonlWriter(tmp_path / "records-0.jsonl")
    with pytest.raises(ValueError, match="another process is writing"):
        evaluate_solver(out=tmp_path)
    writer.close()
    assert len(evaluate_solver(out=tmp_path, limit=1).records) == 3


def test_a_failed_write_names_its_path_and_releases_the_lock(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    expected = evaluate_random().records
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"records-0\.jsonl") as error:
            evaluate_random(out=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG
    assert_same_records(evaluate_random(out=tmp_path).records, expected)


def test_a_deleted_directory_raises(tmp_path):
    def delete_directory(ids, scores):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        return scores

    with pytest.raises(FileNotFoundError, match="run"):
        evaluate_random(out=tmp_path / "run", limit=1, logits_processor=[delete_directory])


def test_a_gated_tasks_questions_are_not_written(tmp_path):
    evaluate_random(task=GATED_TASK, limit=2, out=tmp_path)
    report = evaluate_random(task=GATED_TASK, out=tmp_path)
    report.to_html(tmp_path / "report.html")
    assert not any(b"secret" in content for content in read_files(tmp_path).values())
    assert_same_records(report.records, evaluate_random(task=GATED_TASK).records)


@pytest.mark.parametrize("name", ["v1", "v1_defaults", "v1_gated"])
def test_a_run_of_format_1_opens_with_every_stored_value(name):
    rows = [json.loads(line) for line in (STORED / name / "records-0.jsonl").read_text().splitlines()]
    records = {(record.method, record.problem, record.sample): record for record in Report.load(STORED / name).records}
    assert len(records) == len(rows)
    for row in rows:
        assert vars(records[row["method"], row["problem"], row["sample"]]).items() >= row.items()


def test_a_run_of_format_2_opens():
    report = Report.load(STORED / "v2")
    assert [(row["task"], row["accuracy"]) for row in report.table()][::2] == [("easy", 100), ("hard", 0), ("mean", 50)]
    assert report.records[-1].result.tree.winning_path
    assert [(failure.task, failure.problem) for failure in report.failures] == [("hard", 1)] * 2


@pytest.mark.parametrize(("name", "task"), [("v1", TASK), ("v1_gated", GATED_TASK)])
def test_a_run_of_format_1_resumes_and_grows(tmp_path, name, task):
    directory = shutil.copytree(STORED / name, tmp_path / "run")
    stored_count = count_replies(directory)
    with pytest.raises(ValueError, match="`seed` was 0"):
        evaluate_solver(CAPS[:2], task, top_k=50, seed=1, out=directory)
    for _ in range(2):
        report = evaluate_solver(CAPS[:2], task, top_k=50, out=directory)
    assert count_replies(directory) == len(report.records) > stored_count
    expected = evaluate_solver(CAPS[:2], task, top_k=50).records
    assert [(r.key, r.answer, r.correct) for r in Report.load(directory).records] == [
        (r.key, r.answer, r.correct) for r in expected
    ]


def test_a_run_of_format_1_is_regraded_and_still_resumes(tmp_path, monkeypatch):
    directory = shutil.copytree(STORED / "v1", tmp_path / "run")
    regrade(directory, lambda answer, gold, level: answer == "0")
    assert [record.correct for record in Report.load(directory).records] == [False, False, True]
    with forbid_generation(monkeypatch):
        report = evaluate_solver(CAPS[0], limit=3, top_k=50, out=directory)
    assert [record.correct for record in report.records] == [True, True, False]


def test_a_run_of_format_1_whose_defaults_changed_raises_with_the_options_that_continue_it(tmp_path):
    directory = shutil.copytree(STORED / "v1_defaults", tmp_path / "run")
    files, arguments = read_files(directory), (MODEL, TOKENIZER, TASK[:3], CAPS[:2])
    options = {"temperature": 1.0, "logits_processor": [solver], "out": directory}
    with pytest.raises(ValueError, match=r"pass top_k=50, max_answer_tokens=\d+, box_on_cut=False \(") as error:
        evaluate(*arguments, **options)
    assert read_files(directory) == files
    keywords = {name: ast.literal_eval(value) for name, value in re.findall(r"(\w+)=(\w+)", str(error.value))}
    report = evaluate(*arguments, **options, **keywords)
    assert [record.correct for record in report.records] == [True, True, False, True, True, True]
    assert count_replies(directory) == 6
