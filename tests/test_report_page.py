"""The HTML report, in Chromium."""

import os
import signal
import sys
from dataclasses import replace

import pytest

from hf_tts import BudgetForcing, Report, Sage, evaluate
from hf_tts.cli import main
from tests import tiny
from tests.evaluation_setup import CAPS, MODEL, TASK, TOKENIZER, assert_same_records, count_replies, evaluate_solver
from tests.test_interruptions import interrupt
from tests.test_views import MARKUP

expect = pytest.importorskip("playwright.sync_api").expect

USER_METHOD = """\
from dataclasses import dataclass

import hf_tts
from hf_tts.engine import best, gather


@dataclass(frozen=True, kw_only=True)
class MostConfident(hf_tts.Method):
    thoughts: int = 4

    async def run(self, root):
        root.think(hf_tts.Budget(max_thinking_tokens=24))
        branches = [root.fork() for _ in range(self.thoughts)]
        await gather(branch.finish_thinking() for branch in branches)
        return [await branch.answer() for branch in best(branches, 1)]
"""


@pytest.fixture
def open_report(page, tmp_path):
    def open_page(report):
        report.to_html(tmp_path / "report.html")
        page.goto((tmp_path / "report.html").as_uri())

    return open_page


def select_filters(page, **labels):
    for name, label in labels.items():
        page.locator(f"select[name={name}]").select_option(label=label)


def expect_questions(page, numbers):
    expect(page.locator(".problem .title")).to_have_text([f"Say {number}!" for number in numbers])


def test_find_what_one_method_solved_and_another_missed_and_open_its_tree(page, open_report):
    open_report(evaluate_solver([CAPS[0], CAPS[2], Sage(max_thinking_tokens=4, max_step_tokens=2, name="search")]))
    expect_questions(page, range(1, 7))
    select_filters(page, solvedBy="C: search", missedBy=f"A: {CAPS[0].label}")
    expect_questions(page, [3, 4])
    page.get_by_text("Say 4!").click()
    expect(page.locator(".verdict")).to_have_text(["✓ right, cut: 4", "✗ wrong, cut: 0"])
    assert len({card.bounding_box()["y"] for card in page.locator("section").all()}) == 1
    page.locator(".tree > summary").click()
    page.get_by_text("Step 2", exact=True).click()
    expect(page.locator(".node.winning:visible")).to_contain_text("44")
    assert page.locator(".node:visible").count() == 8
    assert page.evaluate("document.documentElement.scrollWidth") <= 1200


def test_filters_and_search(page, open_report):
    task = [*TASK, {"question": "x" * 5000, "answer": 1}]
    with pytest.warns(UserWarning, match="samples failed"):
        open_report(evaluate_solver(CAPS, {"small": task[:3], "large": task[3:]}, samples=2))
    select_filters(page, method="B: max_thinking_tokens=4", outcome="wrong")
    expect_questions(page, [5, 6])
    select_filters(page, task="large", outcome="right")
    expect_questions(page, [4])
    select_filters(page, outcome="failed")
    page.locator(".problem > summary").click()
    expect(page.locator(".answer")).to_contain_text("too long")
    page.get_by_text("Clear").click()
    expect(page.locator("#status")).to_have_text("7 of 7 problems")
    for query, numbers in (("SAY  2", [2]), ("level: 10", [5, 6]), ("33333", [3]), ("thinking tokens", [])):
        page.get_by_label("Search").fill(query)
        expect(page.locator("#status")).to_have_text(f"{len(numbers)} of 7 problems")
        expect_questions(page, numbers)


def test_markup_in_a_question_a_reply_or_a_label_stays_text(page, open_report):
    script = tiny.reciting(TOKENIZER, f"<think>\n{MARKUP}&amp;\n</think>\n\n{MARKUP}")
    task = {MARKUP: [{"question": f"<!--{MARKUP}", "answer": MARKUP, "level": MARKUP}], "other": TASK[:1]}
    open_report(evaluate(MODEL, TOKENIZER, task, Sage(name=MARKUP), logits_processor=[script], top_k=1))
    page.get_by_label("Search").fill("</script>&amp;")
    expect(page.locator("#status")).to_have_text("2 of 2 problems")
    page.locator(".problem > summary").first.click()
    for selector in (".question", "section .method", ".thought", ".answer", ".node .text", "td.key"):
        expect(page.locator(selector).first).to_contain_text(MARKUP)
    assert page.evaluate("[window.ran, document.images.length, document.images[0].naturalWidth > 0]") == [None, 1, True]


@pytest.mark.parametrize("name", ["v1", "v1_defaults", "v1_gated", "v2"])
def test_a_stored_run_opens_with_its_thoughts_and_answers(page, open_report, name):
    open_report(report := Report.load(tiny.ROOT / "tests/stored" / name))
    record = report.records[0]
    page.locator(".problem > summary").first.click()
    expect(page.locator(".question")).to_have_text(record.question)
    expect(page.locator(".thought").first).to_contain_text(record.thinking)
    expect(page.locator(".answer").first).to_contain_text(record.answer)


@pytest.mark.slow
def test_the_dom_of_10000_records_is_one_page_of_problems(page, open_report):
    [run] = evaluate_solver([BudgetForcing(max_thinking_tokens=8)], limit=1, keep_results=False).runs
    problems = [replace(run.problems[0], id=f"{n}-0", question=f"Say {n}!") for n in range(10_000)]
    records = [
        replace(run.records[0], problem=n, problem_id=problem.id, thinking="1 < 2.\n\n" * 500 + f"marker {n}.")
        for n, problem in enumerate(problems)
    ]
    open_report(Report([replace(run, problems=problems, records=records)]))
    page.get_by_text("Next").click()
    expect_questions(page, range(50, 100))
    assert page.evaluate("document.querySelectorAll('*').length") < 1000
    page.get_by_label("Search").fill("marker 9876.")
    expect(page.locator(".problem .title")).to_have_text(["Say 9876!"], timeout=120_000)


@pytest.mark.slow
def test_a_users_method_runs_on_two_tasks_beside_sage_is_killed_resumes_and_is_plotted(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "most_confident.py").write_text(USER_METHOD)
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("question,answer\n" + "".join(f"{name}{n}?,{n}\n" for n in range(8)))
    command = f"eval a.csv b.csv --model {saved} --max-answer-tokens 3 --temperature 1"
    command += " --method most_confident:MostConfident --thoughts 2,8 --method sage --max-thinking-tokens 24"
    arguments, options = ["-m", "hf_tts.cli", *command.split()], {"env": os.environ | {"PYTHONPATH": str(tiny.ROOT)}}
    assert interrupt(arguments, tmp_path / "run", 5, signal.SIGKILL, **options) == -signal.SIGKILL
    assert 5 <= count_replies(tmp_path / "run") < 48
    for directory in ("run", "fresh"):
        assert main([*command.split(), "--out", directory]) == 0
    assert count_replies(tmp_path / "run") == 48
    assert_same_records(Report.load("run").records, Report.load("fresh").records)

    assert main(["report", "run", "--plot", "plot.png", "--x", "generated_tokens"]) == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    figure = Report.load("run").plot()
    assert figure.legends[0].get_texts()[0].get_text() == "MostConfident(temperature=1.0)"
    assert [text.get_text() for text in figure.axes[1].texts] == ["2", "8"]
