"""Reports and their exports, in Python and through `hf-tts eval` and `hf-tts report`."""

import csv
import os
import shutil
import sys

import pytest

from hf_tts import BudgetForcing, Report
from hf_tts.cli import main, models
from tests import tiny
from tests.evaluation_setup import CAPS, TASK, count_replies, evaluate_random, evaluate_solver, read_files


def test_runs_are_compared_and_text_stays_text(tmp_path):
    markup = "=cmd|'x'<script>alert(1)</script>\x1b[2J$\\bad{$"
    task = [{"question": markup + "?", "answer": markup, "level": markup}]
    for seed in (0, 1):
        method = BudgetForcing(max_thinking_tokens=0, answer_prefix=markup)
        evaluate_random(method, task, seed=seed, max_answer_tokens=60, out=tmp_path / str(seed))
    report = Report.load(tmp_path / "0", tmp_path / "1")
    report.to_csv(tmp_path / "t.csv", by="level")
    report.to_html(tmp_path / "t.html", by="level")
    with open(tmp_path / "t.csv", newline="") as file:
        rows = [(row["group"], row["gain"]) for row in csv.DictReader(file)]
    assert rows == [("'" + markup, ""), ("'" + markup, "0.0")]
    assert "<script>alert" not in (tmp_path / "t.html").read_text() + report._repr_html_()
    assert "\x1b" not in report.text(by="level")


def test_runs_of_different_sizes_and_formats_are_paired_on_their_common_problems(tmp_path):
    evaluate_solver(CAPS[1], out=tmp_path)
    old, new = Report.load(tiny.ROOT / "tests/stored/v1", tmp_path).table()
    assert (old["problems"], new["problems"], new["gain"]) == (3, 6, pytest.approx(100 / 3))


def test_the_data_frame_has_a_row_for_each_record():
    frame = Report.load(tiny.ROOT / "tests/stored/v1").to_pandas()
    assert frame[["question", "gold", "correct", "model", "level"]].to_numpy().tolist() == [
        [f"Say {n}!", str(n), n < 3, "", 2] for n in (1, 2, 3)
    ]


def test_a_trainers_directory_gives_a_row_for_each_step(tmp_path):
    for step in (10, 2):
        shutil.copytree(tiny.ROOT / "tests/stored/v1", tmp_path / f"step-{step}")
    report = Report.load(tmp_path)
    assert [row["step"] for row in report.table()] == [2, 10]
    assert report.to_pandas()["step"].tolist() == [2] * 3 + [10] * 3


def test_the_printed_table_keeps_every_column_and_says_what_scaling_omits():
    task = [row | {"method": "algebra", "n": "many"} for row in TASK[:2]]
    report = evaluate_solver([BudgetForcing(max_thinking_tokens=0), *CAPS[:2]], task)
    for by, value in (("method", "algebra"), ("n", "many")):
        words = set(repr(report.table(by)).split())
        assert {"answer", "thinking", value, "2×1", "max_thinking_tokens=0"} <= words
    assert "omits the points with 0 thinking tokens" in report.text()


def test_a_run_whose_name_starts_with_an_underscore_is_in_the_legend(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("_base", "tuned"):
        shutil.copytree(tiny.ROOT / "tests/stored/v1", name)
    [legend] = Report.load("_base", "tuned").plot().legends
    assert [text.get_text() for text in legend.get_texts()][:2] == [
        f"{name}: {CAPS[0].label}" for name in ("_base", "tuned")
    ]


@pytest.mark.parametrize(("flag", "name"), [("--csv", "records-0.jsonl"), ("--html", "settings.json")])
def test_an_export_never_overwrites_a_run(tmp_path, capsys, flag, name):
    directory = shutil.copytree(tiny.ROOT / "tests/stored/v1", tmp_path / "run")
    files = read_files(directory)
    assert main(["report", str(directory), flag, f"{directory}/../run/{name}"]) == 2
    assert "would overwrite" in capsys.readouterr().err
    assert read_files(directory) == files


def test_eval_takes_several_tasks_and_a_grader_and_grows_its_default_directory(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "a.csv").write_text("question,answer,level\na,1,easy\nb,2,hard\n")
    (tmp_path / "b.csv").write_text(f"question,answer,level\nc,1,easy\n{'x' * 3000},2,hard\n")
    (tmp_path / "level_grader.py").write_text("def is_easy(answer, gold, level):\n    return level == 'easy'\n")
    command = ["eval", "a.csv", "b.csv", "--model", saved, "--max-thinking-tokens", "2", "--max-answer-tokens", "3"]
    command += ["--system", "Be brief.", "--no-box-on-cut"]
    assert main([*command, "--limit", "1"]) == 0
    with pytest.warns(UserWarning, match="1 samples failed"):
        assert main([*command, "--grader", "level_grader:is_easy"]) == 1
    assert "b: Problem 2 failed" in capsys.readouterr().out
    [directory] = (tmp_path / "runs").iterdir()
    assert count_replies(directory) == 3
    assert [row["accuracy"] for row in Report.load(directory).table()] == [50, 100, 75]
    assert main(["report", str(directory), "--regrade"]) == 0
    assert [row["accuracy"] for row in Report.load(directory).table()] == [0, 0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--grader absent:grade", "--grader absent:grade cannot be imported"),
        ("--grader grade", "module:name"),
        ("--out t.csv/run", "--out is not writable"),
        pytest.param("--out read_only/run", "--out is not writable", marks=pytest.mark.skipif("os.getuid() == 0")),
    ],
)
def test_eval_rejects_an_option_before_the_model_loads(saved, tmp_path, monkeypatch, capsys, options, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(models, "load_model", lambda *arguments: pytest.fail("the model was loaded"))
    (tmp_path / "t.csv").write_text("question,answer\na,1\n")
    os.mkdir("read_only", 0o555)
    assert main(["eval", "t.csv", "--model", saved, *options.split()]) == 2
    assert message in capsys.readouterr().err
