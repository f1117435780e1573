"""Notebook displays, tables, labels and plots."""

import io
import pickle
import shutil
from dataclasses import dataclass, replace

import pytest
import torch
from matplotlib.figure import Figure
from rich.cells import cell_len

from hf_tts import BudgetForcing, MajorityVote, Method, Report, Sage, generate, parse, sweep
from hf_tts.thinking.records import Probe
from hf_tts.views import plot_phi
from hf_tts.views.labels import shorten_labels
from hf_tts.views.plots import find_pareto_frontier
from hf_tts.views.terminal import TerminalStreamer
from tests import tiny
from tests.evaluation_setup import CAPS, MODEL, TASK, TOKENIZER, evaluate_solver

MARKUP = '<img src=x onerror="window.ran=1"></div></details><script>window.ran=1</script>'


@pytest.fixture(scope="module")
def search():
    options = {"seed": 0, "max_answer_tokens": 2, "suppress_tokens": TOKENIZER.encode("</think><|im_end|>")}
    return generate(MODEL, TOKENIZER, "q", Sage(max_steps=45, max_step_tokens=1), **options)[0]


@pytest.fixture(scope="module")
def report():
    methods = [replace(method, answer_prefix="") for method in CAPS]
    return evaluate_solver([*methods, Sage(max_thinking_tokens=4, answer_prefix="")], {"a": TASK, "b": TASK[:3]})


def test_reprs_are_short(search):
    assert all(len(repr(value)) < 260 for value in (search, search.best, search.tree))


def test_tokens_are_shaded_by_confidence_and_forced_ones_marked():
    [completion] = parse(TOKENIZER, tiny.prompt_ids(TOKENIZER, "q") + TOKENIZER.encode("<think>abc</think>d<|im_end|>"))
    completion = replace(completion, logprobs=[0, -0.01, -0.7, -5, 0, -5, 0], forced=[True] + [False] * 6)
    html = completion._repr_html_()
    assert '<span class="forced">&lt;think&gt;</span>a<span class="u2">b</span><span class="u4">c</span>' in html
    assert '<div class="answer text">d' in html
    assert "Unfinished" not in html
    assert "Unfinished" in replace(completion, finished=False)._repr_html_()


def test_probes_are_marked_at_their_positions_with_answer_and_confidence(page):
    [completion] = parse(TOKENIZER, tiny.prompt_ids(TOKENIZER, "q") + TOKENIZER.encode("<think>abc</think>d"))
    markup = '"><img src=x>'
    page.set_content(replace(completion, probes=[Probe(2, None, None), Probe(4, markup, 0.974)])._repr_html_())
    nodes = page.locator(".thought").evaluate("e => [...e.childNodes].map(node => node.dataset?.label ?? node.data)")
    assert nodes == ["<think>a", "no answer", "bc", f"{markup} · 97%", "</think>"]
    assert all(marker.bounding_box()["width"] > 0 for marker in page.locator(".probe").all())


def test_an_unpickled_result_displays_with_no_setup(search, tmp_path):
    (path := tmp_path / "result.pickle").write_bytes(pickle.dumps(search))
    code = f"import pickle; print(pickle.load(open({str(path)!r}, 'rb'))._repr_html_())"
    assert "max_steps=45, max_step_tokens=1" in tiny.python("-c", code)


def test_a_sweep_displays_each_question_with_its_methods_side_by_side(page):
    results = sweep(MODEL, TOKENIZER, ["first?", "second?"], CAPS[:2], max_answer_tokens=2)
    assert isinstance(results, list)
    page.set_content(results._repr_html_())
    assert page.locator(".question").all_text_contents() == ["first?", "second?"]
    assert page.locator(".method:visible").all_inner_texts() == [method.label for method in CAPS[:2]]
    assert len({label.bounding_box()["y"] for label in page.locator(".method:visible").all()}) == 1
    results.append("not a result")
    assert results._repr_html_() is None


def test_a_vote_displays_its_tally(page):
    answers = iter([r"\boxed{2}", r"\boxed{0.5}", None, r"\boxed{\frac{1}{2}}"])

    class Scripted(Method):
        async def run(self, root):
            return [replace(root.completion(), answer=next(answers))]

    page.set_content(generate(MODEL, TOKENIZER, "q", MajorityVote(method=Scripted(), samples=4))._repr_html_())
    expected = ["0.5", "2 of 4", "2", "1 of 4", "no answer", "1 of 4"]
    assert page.locator(".tally > :not(meter)").all_inner_texts() == expected


def test_a_long_search_collapses_into_groups_of_steps(page, search):
    page.set_content(search._repr_html_())
    assert page.locator("summary:visible").count() == 1 + 3
    page.get_by_text("Steps 21 to 40").click()
    assert page.locator("summary:visible").count() == 1 + 3 + 20
    assert page.locator(".node:visible").count() == 0
    page.get_by_text("Step 25", exact=True).click()
    counts = [page.locator(f".node{selector}:visible").count() for selector in ("", ".kept", ".pruned", ".winning")]
    assert counts == [8, 2, 6, 1]


def test_markup_in_a_notebook_stays_text(page):
    script = tiny.reciting(TOKENIZER, f"<think>\n{MARKUP}\n</think>\n\n{MARKUP}")
    results = generate(MODEL, TOKENIZER, MARKUP, Sage(name=MARKUP), logits_processor=[script], top_k=1)
    page.set_content(results._repr_html_())
    assert all(MARKUP in page.locator(each).inner_text() for each in (".question", ".method", ".thought", ".answer"))
    assert (page.evaluate("window.ran"), page.locator("img").count()) == (None, 0)


@pytest.mark.parametrize(
    ("labels", "expected", "caption"),
    [
        (["A(n=1, s='x, y')", "A(n=2, s='x, y')"], ["n=1", "n=2"], "All methods are A(s='x, y')."),
        (["A(s=0)", "A(n=2, s=0)"], ["A()", "A(n=2)"], "All methods have s=0."),
        (["A(n=1, s=0)", "A(n=2, s=0)", "B(s=1)"], ["A(n=1)", "A(n=2)", "B(s=1)"], "Every A has s=0."),
        (["A(n=1)", "my <label>"], ["A(n=1)", "my <label>"], ""),
        (["A(n=1)"], ["A(n=1)"], ""),
    ],
)
def test_short_labels_keep_only_what_differs(labels, expected, caption):
    assert shorten_labels(labels) == (dict(zip(labels, expected)), caption)


def test_tables_fit_a_terminal_and_a_page_and_lose_no_cell(page, report):
    methods = [BudgetForcing(max_thinking_tokens=2, name="很长的名字[bold]" * 20), *CAPS]
    for table in (report.table("level"), evaluate_solver(methods, samples=2, limit=2).table(), report.curves()):
        text = repr(table)
        assert max(map(cell_len, text.splitlines())) <= 100
        assert all(cell in text for column in table.get_columns() if not column.is_key for cell in column.cells)
        page.set_content(f'<body style="font-family: system-ui; margin: 2em">{table._repr_html_()}')
        assert page.locator(".scroll").evaluate("element => element.scrollWidth <= element.clientWidth")


def test_the_default_plot_has_each_cost_for_each_task(report):
    axes = report.plot().axes
    costs = ["mean thinking tokens", "mean generated tokens", "mean seconds"]
    assert [(ax.get_title(), ax.get_xlabel()) for ax in axes] == [(t, c) for t in ("a", "b", "mean") for c in costs]
    [frontier] = [line for line in axes[1].lines if line.get_label() == "Pareto frontier"]
    budget_rows = report.table()[:3]  # SAGE has the accuracy of the second budget, for more tokens
    assert frontier.get_xydata().tolist() == [[row["generated_tokens"], row["accuracy"]] for row in budget_rows]


def test_the_frontier_omits_dominated_points():
    assert find_pareto_frontier([(2, 5), (1, 5), (1, 4), (3, 9), (4, 8)]) == [(1, 5), (3, 9)]


def test_plot_draws_any_column_on_the_callers_axes(report):
    _, ax = (figure := Figure()).subplots(1, 2)
    assert report.plot("seconds", "thinking_tokens", ax=ax, task="a") is figure
    rows = sorted(report.table()[:3], key=lambda row: row["seconds"])
    assert ax.lines[0].get_xydata().tolist() == [[row["seconds"] / 6, row["thinking_tokens"]] for row in rows]
    with pytest.raises(ValueError, match="`y` must be one of"):
        report.plot(y="score")


def test_a_trainers_evaluations_are_plotted_by_step(tmp_path):
    for step in (10, 2):
        shutil.copytree(tiny.ROOT / "tests/stored/v1", tmp_path / f"step-{step}")
    report = Report.load(tmp_path)
    [ax] = report.plot("step").axes
    assert ax.lines[0].get_xdata().tolist() == [2, 10]
    assert repr(report.table()).splitlines()[1].startswith("step-2: ")


@dataclass(frozen=True, kw_only=True)
class Hinted(Method):
    hint: str = "1"
    repeat_count: int = 1

    async def run(self, root):
        root.force(self.hint * self.repeat_count)
        return [await root.answer()]


@pytest.mark.parametrize(
    ("name", "values", "point_labels"),
    [
        ("hint", ["1", "22"], ["default", "'22'"]),
        ("repeat_count", [2, 3], ["2", "3"]),
        ("temperature", [0.5, 1.0], ["0.5", "1.0"]),
    ],
)
def test_a_sweep_of_any_field_of_a_users_method_is_one_curve(name, values, point_labels):
    report = evaluate_solver([Hinted(**{name: value}) for value in values], limit=1)
    assert [(curve["curve"], curve["points"]) for curve in report.curves()] == [("Hinted()", 2)]
    assert [text.get_text() for text in report.plot().axes[0].texts] == point_labels


def test_the_plot_of_phi_ends_at_phi(search):
    figure = plot_phi(search)
    assert figure.axes[0].lines[0].get_ydata()[-1] == pytest.approx(search.best.phi)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_color_terminal_highlights_forced_text_and_reads_no_markup(monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    streamer = TerminalStreamer({0: b"[bold]\t\x1b", 1: b"Wait"}, output := io.StringIO())
    streamer.put(torch.tensor([0]))
    streamer.put_forced(torch.tensor([1]))
    streamer.end()
    assert output.getvalue() == "[bold]\t\\x1b\x1b[1;33mWait\x1b[0m\n"
