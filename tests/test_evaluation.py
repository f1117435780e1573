"""`evaluate`: its scores, records, graders, tasks and argument checks."""

import threading
from dataclasses import dataclass, replace

import numpy as np
import pytest

from hf_tts import BudgetForcing, MajorityVote, Report, Sage, Sampling, TokenConditional, TSearch, evaluate, generate
from hf_tts.answers import Verdict
from hf_tts.evaluation import Problem, Task
from tests import tiny
from tests.evaluation_setup import CAPS, MODEL, TASK, TOKENIZER, assert_same_records, evaluate_random, evaluate_solver


def test_the_table_has_the_values_computed_by_hand():
    report = evaluate_solver(samples=2)
    rows = report.table()
    assert [row["accuracy"] for row in rows] == pytest.approx([100 / 3, 200 / 3, 100])
    assert [row["gain"] for row in rows] == pytest.approx([None, 100 / 3, 200 / 3])
    expected = {"problems": 6, "samples": 2, "seed": 0, "high": 100, "cut": 100, "truncated": 0, "pass_at_k": 100}
    assert rows[2].items() >= (expected | {"thinking_tokens": 8, "answer_tokens": 2, "response_tokens": 15}).items()
    assert rows[2]["low"] == pytest.approx(60.97, abs=0.01)
    assert rows[2]["token_efficiency"] == pytest.approx(1000 * 100 / 15)
    assert report.curves() == [
        pytest.approx({"curve": "BudgetForcing()", "points": 3, "control": 100, "scaling": 100 / 3, "performance": 100})
    ]
    assert report.generated_tokens == 12 * (2 + 8 + 3 * 5)
    assert [(row["group"], row["accuracy"]) for row in report.table(by="Level")][:2] == [("2", 50), ("10", 0)]
    with pytest.raises(ValueError, match=r"`by`.*level"):
        report.table(by="difficulty")


def test_an_unclosed_thought_is_not_graded():
    def stop_early(ids, scores):
        return ids.new_tensor([TOKENIZER.decode(ids[0]).endswith("<think>\n1")]).bool()

    [record] = evaluate_solver(CAPS[2], limit=1, stopping_criteria=[stop_early]).records
    assert (record.thinking, record.answer, record.correct, record.stop_reason) == ("1", None, False, "truncated")


def test_records_do_not_depend_on_the_other_methods():
    methods = [*CAPS[1:], Sage(max_thinking_tokens=6), TokenConditional(tokens=4, enforce=True)]
    together = evaluate_random(methods, limit=2, samples=2).records
    apart = [record for method in methods for record in evaluate_random(method, limit=2, samples=2).records]
    assert_same_records([replace(record, shared_tokens=0) for record in together], apart)


def test_forced_text_is_recorded():
    script = tiny.Script(TOKENIZER, lambda reply: "</think>")
    [record] = evaluate_random(BudgetForcing(num_waits=2), limit=1, logits_processor=[script], temperature=0).records
    assert (record.thinking, record.forced) == ("WaitaWaita", [[0, 4], [5, 9]])


def test_a_record_keeps_the_whole_result_unless_that_is_switched_off(tmp_path):
    methods = [Sage(max_thinking_tokens=6, num_chains=2), MajorityVote(method=CAPS[1], samples=3)]
    evaluate_random(methods, limit=1, out=tmp_path / "whole")
    for method, record in zip(methods, Report.load(tmp_path / "whole").records, strict=True):
        [expected] = generate(MODEL, TOKENIZER, "Say 1!", method, seed=0, max_answer_tokens=3, temperature=1.0)
        result = record.result
        assert (result.tree, result.details) == (expected.tree, expected.details)
        assert [c.token_texts for c in result.completions] == [c.token_texts for c in expected.completions]
        assert result.best.logprobs == pytest.approx(expected.best.logprobs, abs=1e-3)
    evaluate_random(methods, limit=1, out=tmp_path / "small", keep_results=False)
    assert [record.result for record in Report.load(tmp_path / "small").records] == [None, None]


def test_details_of_any_type_are_stored(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Detailed(Sampling):
        async def run(self, root):
            root.details.update(score=np.float32(0.5), counts=np.arange(2), steps="many", tries=None)
            return await Sampling.run(self, root)

    report = evaluate_random(Detailed(max_thinking_tokens=2), limit=1, out=tmp_path)
    assert report.records == Report.load(tmp_path).records
    assert report.records[0].details == {"score": 0.5, "counts": [0, 1], "steps": "many", "tries": None}
    assert report.curves()[0]["control"] == 100


def test_a_grader_runs_in_a_thread_and_its_errors_are_raised():
    threads = set()
    report = evaluate_solver(grader=lambda answer, gold: threads.add(threading.current_thread()) or answer == "0")
    assert report.table()[2]["accuracy"] == 0
    assert threading.current_thread() not in threads
    with pytest.raises(ZeroDivisionError):
        evaluate_solver(limit=1, grader=lambda answer, gold: 1 / 0)
    with pytest.raises(ValueError, match=r"returned 0\.5"):
        evaluate_solver(limit=1, grader=lambda answer, gold: 0.5)


@pytest.mark.parametrize(
    "grader",
    [
        lambda answer, gold, level: level == 10,
        lambda answer, gold, *, question, absent=None: question in ("Say 5!", "Say 6!"),
        lambda answer, gold, **columns: columns["level"] == 10,
    ],
)
def test_a_grader_takes_columns_by_name(grader):
    assert [record.correct for record in evaluate_solver(CAPS[0], grader=grader).records] == [False] * 4 + [True] * 2


def test_a_grading_timeout_is_in_the_record_and_the_report(tmp_path):
    evaluate_solver(CAPS[0], limit=2, grader=lambda answer, gold: Verdict(False, gold == "2"), out=tmp_path)
    report = Report.load(tmp_path)
    assert [record.timed_out for record in report.records] == [False, True]
    assert report.table()[0]["timed_out"] == 1
    assert "Grading timed out for 1 replies" in report.text()


def test_several_tasks_have_their_own_records_and_an_unweighted_mean(tmp_path):
    tasks = {"easy": TASK[:2], "mixed": TASK[1:5]}
    report = evaluate_solver(CAPS[:2], tasks, out=tmp_path)
    assert [(row["task"], row["accuracy"], row["gain"]) for row in report.table()] == [
        *[("easy", 100, None), ("easy", 100, 0)],
        *[("mixed", 25, None), ("mixed", 75, 50)],
        *[("mean", 62.5, None), ("mean", 87.5, 25)],
    ]
    assert [row["accuracy"] for row in report.metrics.values()] == [62.5, 87.5]
    assert report.table() == Report.load(tmp_path).table()
    assert report.records == [record for task in tasks.values() for record in evaluate_solver(CAPS[:2], task).records]
    listed = [Task("a", [Problem("Say 1!", "1")]), Task("b", [Problem("Say 1!", "2")])]
    assert [(record.task, record.correct) for record in evaluate_solver(CAPS[0], listed).records] == [
        ("a", True),
        ("b", False),
    ]


def test_the_system_message_reaches_the_model():
    prompts = set()
    processor = lambda ids, scores: prompts.add(TOKENIZER.decode(ids[0]).partition("assistant")[0]) or scores  # noqa: E731
    evaluate_random(CAPS[0], limit=1, system="Be brief.", logits_processor=[processor])
    assert prompts == {"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nSay 1!<|im_end|>\n<|im_start|>"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 2, "temperature": 0}, "decodes greedily"),
        ({"samples": 2, "top_k": 1}, "decodes greedily"),
        ({"samples": 2, "methods": TSearch(max_thinking_tokens=2)}, "decodes greedily"),
        ({"task": [{"question": "x" * 3000, "answer": 1}]}, "prompt"),
        ({"methods": BudgetForcing(max_thinking_tokens=4096)}, "`max_thinking_tokens` .4096. cannot be met"),
        ({"methods": BudgetForcing(min_thinking_tokens=500), "max_new_tokens": 100}, "`min_thinking_tokens`"),
        ({"methods": BudgetForcing(num_waits=1), "chat_template_kwargs": {"enable_thinking": False}}, "`num_waits`"),
        ({"task": [TASK, TASK]}, "distinct names"),
        ({"grader": lambda answer, gold, tests: True}, "parameter 'tests'.*level"),
        ({"max_answer_token": 3}, "`max_answer_token` is neither"),
        ({"system": ["Be brief."]}, "`system` must be"),
    ],
)
def test_an_invalid_call_raises_before_anything_is_stored(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        evaluate_random(out=tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_the_report_states_each_methods_sampling_settings():
    methods = [CAPS[0], Sampling(max_thinking_tokens=2), replace(CAPS[0], temperature=0.6, top_p=0.95)]
    report = evaluate(MODEL, TOKENIZER, TASK[:1], methods, max_answer_tokens=2, instruction="", repetition_penalty=1.1)
    expected = ["greedy", "temperature=1.0, top_k=0, top_p=1.0", "temperature=0.6, top_k=0, top_p=0.95"]
    for row, sampling in zip(report.table(), expected, strict=True):
        assert row["sampling"].startswith(sampling)
        assert sampling in report.text()
    assert "penalty=1.1" in report.text()


def test_a_cut_opens_a_box_and_the_answer_ends_with_it_unless_that_is_switched_off():
    def write_on(reply):
        """Never ends its thought, and goes on solving after its first box."""
        answer = reply.partition("</think>\n\n")[2].removeprefix("**Final Answer:** $\\boxed{")
        return ("1}$ or \\boxed{2}"[len(answer) :] or TOKENIZER.eos_token) if "</think>" in reply else "a"

    def get_record(**options):
        script = tiny.Script(TOKENIZER, write_on)
        return evaluate(MODEL, TOKENIZER, TASK[:1], CAPS[0], logits_processor=[script], **options).records[0]

    record = get_record()
    assert (record.answer, record.correct, record.finished) == ("**Final Answer:** $\\boxed{1}", True, True)
    for options in ({"box_on_cut": False}, {"instruction": "Answer briefly."}):
        assert get_record(**options).answer == "1}$ or \\boxed{2}"


def test_a_sweep_of_votes_is_one_curve_over_generated_tokens():
    report = evaluate_solver([MajorityVote(method=CAPS[0], samples=n) for n in (1, 4)], limit=1)
    [curve] = report.curves()
    assert (curve["points"], curve["scaling"]) == (2, 0)
    assert report.plot().axes[0].get_xlabel() == "mean generated tokens"


def test_a_checkpoints_length_limit_lowers_no_cap():
    model = tiny.model("llama", TOKENIZER)
    model.generation_config.max_new_tokens = 12
    [record] = evaluate_solver(BudgetForcing(max_thinking_tokens=20), limit=1, model=model).records
    assert record.thinking_tokens == 20
