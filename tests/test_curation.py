"""s1K's curation."""

import json
import shutil
from collections import Counter

import pytest
from scipy.stats import chisquare

from hf_tts import BudgetForcing
from hf_tts.cli import main
from hf_tts.evaluation import Problem, Task, load_task
from hf_tts.evaluation.tasks import BENCHMARKS
from hf_tts.training import Endpoint, LocalModel, ModelJudge, ModelLabeller, Reply, curate
from hf_tts.training.curation import pipeline
from hf_tts.training.curation.filters import get_quality_issue
from hf_tts.training.curation.selection import select_indices
from hf_tts.training.traces import load_traces
from tests import tiny
from tests.mock_server import serve

BENCHMARK = [{"question": "How many positive whole-number divisors does 196 have in all?", "answer": 9}]
POOL = [
    {"question": question, "solution": solution}
    for question, solution in [
        ("What is 1+1?", "2"),
        ("what is 1 + 1?", "2"),
        ("So: HOW many   positive whole - number divisors does 196 have?", "9"),
        ("Find x. [asy] draw(A--B); [/asy]", "1"),
        ("", "1"),
        ("What is 17*23?", "391"),
        ("What is the area of a unit circle?", r"\boxed{\pi}"),
        ("Never mind", "0"),
    ]
]


def teacher(questions):
    return [Reply("hmm " * len(question), "It is so.", whole=question != "Never mind") for question in questions]


def weak(questions):
    return [Reply("", r"\boxed{2}")] * len(questions)


def labeller(questions):
    return ["Geometry" if "circle" in question else "Number theory" for question in questions]


def test_every_stage_and_why_each_row_was_dropped(tmp_path):
    curation = curate(
        POOL, size=1, benchmarks=[BENCHMARK], teacher=teacher, weak_models=[weak], labeller=labeller, out=tmp_path
    )
    assert [stage["kept"] for stage in curation.funnel] == [7, 6, 5, 4, 3, 2, 1]
    dropped = [json.loads(line) for line in (tmp_path / "dropped.jsonl").read_text().splitlines()]
    assert [(row["row"], row["reason"]) for row in dropped[:6]] == [
        (5, "has no question"),
        (2, "repeats row 1"),
        (3, "overlaps task"),
        (4, "has a figure in code"),
        (8, "has a trace that was cut short"),
        (1, "is solved by weak model 1"),
    ]
    assert {dropped[6]["row"], curation.dataset[0]["row"]} == {6, 7}
    assert load_traces(tmp_path / "data.jsonl")[0]["thinking"].startswith("hmm")


def get_reasons(curation):
    return {row["question"]: (row["stage"], row["reason"]) for row in curation.dropped}


def make_traces(**solutions):
    return [{"question": name, "thinking": "t", "attempt": "a", "solution": text} for name, text in solutions.items()]


def test_an_interrupted_curation_resumes(tmp_path):
    batches = []

    def interrupted_teacher(questions):
        batches.append(questions)
        if len(batches) == 2:
            raise KeyboardInterrupt
        return teacher(questions)

    options = {"benchmarks": [BENCHMARK], "teacher": interrupted_teacher, "batch_size": 2, "out": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        curate(POOL, **options)
    assert curate(POOL, **options).rows == curate(POOL, benchmarks=[BENCHMARK], teacher=teacher).rows
    assert len(batches) == 3
    assert batches[0] != batches[1] == batches[2]


def test_another_teachers_replies_are_not_reused(tmp_path):
    def make_teacher(thinking):
        return lambda questions: [Reply(thinking, "a")] * len(questions)

    teachers = [make_teacher("1"), make_teacher("2"), lambda q: [Reply("3", "a")], lambda q: [Reply("4", "a")]]
    curations = [curate(POOL[:1], benchmarks=[], teacher=teacher, out=tmp_path) for teacher in teachers]
    assert [curation.rows[0]["thinking"] for curation in curations] == ["1", "2", "3", "4"]


def test_a_local_models_replies_are_reused_only_for_the_same_model(tmp_path):
    tokenizer, line_counts = tiny.tokenizer(), []
    for options in ({}, {}, {"seed": 1}, {"rms_norm_eps": 0.1}):
        model = LocalModel(tiny.model("llama", tokenizer, **options), tokenizer, max_new_tokens=12)
        curate(POOL[:1], benchmarks=[], teacher=model, out=tmp_path)
        line_counts.append(len((tmp_path / "replies.jsonl").read_text().splitlines()))
    assert line_counts == [1, 1, 2, 3]


def test_a_directory_of_version_1_resumes_completely_and_only_for_one_teacher(tmp_path):
    stored, tokenizer = tiny.ROOT / "tests/stored/curation_v1", tiny.tokenizer()
    output_directory = shutil.copytree(stored, tmp_path / "out")
    model = tiny.model("llama", tokenizer)
    model.forward = lambda *arguments, **options: pytest.fail("the local model ran")
    local_model = LocalModel(model, tokenizer, BudgetForcing(max_thinking_tokens=4), max_answer_tokens=4)
    with serve(lambda body: {}) as server:
        options = {
            "weak_models": [Endpoint("weak", server.url, options={"max_tokens": 64}), local_model],
            "judge": ModelJudge(Endpoint("judge", server.url)),
            "labeller": ModelLabeller(Endpoint("labeller", server.url)),
            "benchmarks": [BENCHMARK],
            "out": output_directory,
        }
        with pytest.warns(UserWarning, match="by name only"):
            curate(POOL, teacher=teacher, **options)
        curate(POOL, teacher=teacher, **options)
        assert not server.requests
    for name in ("data.jsonl", "dropped.jsonl"):
        assert (output_directory / name).read_text() == (stored / name).read_text()
    assert (output_directory / "replies.jsonl").read_text().count("hmm") == (
        stored / "replies.jsonl"
    ).read_text().count("hmm")

    def other_teacher(questions):
        return [Reply("other", "a")] * len(questions)

    other_teacher.__qualname__ = "teacher"
    curation = curate(POOL, teacher=other_teacher, benchmarks=[BENCHMARK], out=output_directory)
    assert {row["thinking"] for row in curation.rows} == {"other"}


def test_the_difficulty_stage_counts_only_solved_rows():
    def weak_model(questions):
        truncated = Reply(r"maybe \boxed{2}, but", "", whole=False)
        return [truncated if question.startswith("truncated") else Reply("", r"\boxed{2}") for question in questions]

    rows = make_traces(easy="2", hard="3", truncated="2", unknown="", proof="Suppose not. " * 50)
    rows.append(make_traces(worked="Side 7, perimeter 28.")[0] | {"answer": "2"})
    curation = curate(rows, benchmarks=[], weak_models=[weak_model])
    stages = {question: stage for question, (stage, _) in get_reasons(curation).items()}
    assert stages == {"easy": "difficulty", "worked": "difficulty", "unknown": "reference", "proof": "reference"}
    assert curation.stages[-2] == {"stage": "difficulty", "kept": 2, "dropped": 2, "note": "1 attempts were cut short"}


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (Reply("", "No doubt: yes"), True),
        (Reply("no", "Yes. It has no errors."), True),
        (Reply("", "Yes, it tries.\n\n**No**."), False),
        (Reply("", r"The answer is \boxed{\text{No}}"), False),
        (Reply("", "I cannot tell."), None),
        (Reply("", "There are no units, so I", whole=False), None),
        (Reply("Maybe: no", "", whole=False), None),
    ],
)
def test_a_model_judges_verdict(reply, expected):
    [verdict] = ModelJudge(lambda prompts: [reply])(["question"], ["attempt"], ["solution"])
    assert (verdict if isinstance(verdict, bool) else None) is expected


def test_a_row_with_no_verdict_is_not_counted_as_hard_and_is_judged_again(tmp_path):
    prompts = []

    def judge_model(batch):
        prompts.extend(batch)
        return [Reply("", "Hard to say." if "unclear" in prompt and len(prompts) == 2 else "No") for prompt in batch]

    options = {"benchmarks": [], "weak_models": [weak], "judge": ModelJudge(judge_model), "out": tmp_path}
    rows = make_traces(clear="1", unclear="1")
    expected = {"unclear": ("failed", "has no result from the judge: its reply has no verdict")}
    assert get_reasons(curate(rows, **options)) == expected
    assert len(curate(rows, **options).rows) == 2
    assert len(prompts) == 3


def test_unusable_traces_are_dropped_or_replaced_by_the_teacher():
    rows = [{"question": "good", "trace": "<think>a</think>4"}, {"question": "cut", "trace": r"<think>\boxed{4}"}]
    assert get_reasons(curate(rows, benchmarks=[])) == {"cut": ("distil", "has a trace that was cut short")}
    assert {row["attempt"] for row in curate(rows, benchmarks=[], teacher=teacher).rows} == {"4", "It is so."}


def test_every_built_in_task_is_a_default_benchmark_and_the_gated_one_is_named(monkeypatch):
    monkeypatch.setattr(pipeline, "load_task", lambda name: Task(name, [Problem(name, "1")], gated="gpqa" in name))
    curation = curate(make_traces(other="1", **dict.fromkeys(BENCHMARKS, "1")))
    assert [row["question"] for row in curation.rows] == ["other"]
    assert "gpqa_diamond" not in get_reasons(curation)

    def load_public_task(name):
        if name == "gpqa_diamond":
            raise OSError("401")
        return Task(name, [])

    monkeypatch.setattr(pipeline, "load_task", load_public_task)
    with pytest.raises(OSError, match=r"gpqa_diamond. It is gated.*set `benchmarks` to math500"):
        curate(make_traces(other="1"))


def test_existing_columns_skip_their_stage_and_trusted_rows_come_first():
    def never(*columns):
        pytest.fail("a model was asked")

    rows = [
        {
            "question": f"q{n}",
            "thinking_trajectories": ["t " * n],
            "attempt": "a",
            "domain": "d",
            "solved": n == 9,
            "seed": n == 1,
        }
        for n in range(1, 10)
    ]
    curation = curate(rows, size=2, benchmarks=[], teacher=never, weak_models=[never], labeller=never, trusted="seed")
    assert curation.rows[0]["question"] == "q1"
    assert curation.dropped[0]["reason"] == "is marked as solved"
    assert [row["question"] for row in curate(rows, size=2, benchmarks=[], selection="longest").rows] == ["q9", "q8"]


@pytest.mark.parametrize("name", ["data.jsonl", "dropped.jsonl", "replies.jsonl"])
def test_a_file_of_the_users_is_not_overwritten(tmp_path, name):
    (tmp_path / "replies.jsonl").touch()
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match="no curation wrote"):
        curate(POOL, benchmarks=[], teacher=teacher, out=tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_the_source_is_not_overwritten(tmp_path):
    curate(POOL, benchmarks=[], teacher=teacher, out=tmp_path / "out")
    (tmp_path / "link.jsonl").symlink_to(tmp_path / "out/data.jsonl")
    original = (tmp_path / "link.jsonl").read_text()
    for source in ("out/data.jsonl", "link.jsonl", "out"):
        with pytest.raises(ValueError, match="would overwrite"):
            curate(tmp_path / source, size=1, benchmarks=[], out=tmp_path / "out")
    assert (tmp_path / "link.jsonl").read_text() == original


@pytest.mark.parametrize(
    ("question", "reason"),
    [
        ("See ![plot](a.png)", "refers to an image"),
        ("In the diagram below, find x.", "refers to an image"),
        ("Count:\n+--+\n|  |\n+--+", "has an ASCII figure"),
        ("(a) First\n(c) Third", "has broken numbering"),
        ("3. Use the result above.", "has broken numbering"),
        ("1. One\n(a) this\n(b) that\n2. Two\n(a) this", None),
        ("Figure out |x| - |y|, given that\nx - y = 3", None),
    ],
)
def test_quality(question, reason):
    assert get_quality_issue(question) == reason


def test_the_sampler_picks_domains_evenly_and_ranks_by_powers_of_two():
    domains, lengths = ["big"] * 4 + ["small"], [10, 40, 30, 20, 1]
    for selection, weights in {"s1": [1, 8, 4, 2, 15], "diverse": [1, 1, 1, 1, 4], "random": [1] * 5}.items():
        counts = Counter(select_indices(selection, 1, domains, lengths, seed)[0] for seed in range(6000))
        assert (
            chisquare([counts[row] for row in range(5)], [6000 * weight / sum(weights) for weight in weights]).pvalue
            > 0.001
        )
    assert sorted(select_indices("s1", 99, domains, lengths, 0)) == list(range(5))


def test_planted_math500_questions_are_found_in_gsm8k(data):
    math500 = load_task(data / "benchmarks/math500.jsonl")
    planted = [p.question.upper().replace(" ", "  \n").replace("+", " + ") for p in math500]
    questions = [*(p.question for p in load_task(data / "benchmarks/gsm8k_train.jsonl")), *planted]
    curation = curate([{"question": q, "thinking": "t", "attempt": "a"} for q in questions], benchmarks=[math500])
    found = {row["row"] for row in curation.dropped if row["stage"] == "decontaminate"}
    assert found >= set(range(7474, 7974))
    assert len(found) < 520


def test_a_local_model():
    tokenizer = tiny.tokenizer(all_bytes=True)
    script = tiny.reciting(tokenizer, "<think>\nhm\n</think>\n\n4")
    replies = [
        LocalModel(
            tiny.model("llama", tokenizer), tokenizer, BudgetForcing(max_thinking_tokens=cap), logits_processor=[script]
        )(["q"])
        for cap in (9, 1)
    ]
    assert replies[0] == [Reply("hm", "4")]
    assert not replies[1][0].whole


def test_a_prompt_that_is_too_long_for_a_local_model_fails_alone():
    tokenizer = tiny.tokenizer(all_bytes=True)
    model = LocalModel(tiny.model("llama", tokenizer), tokenizer, max_new_tokens=16)
    replies = model(["q", "x" * 3000, "y" * 4000])
    assert replies[0] == model(["q"])[0]
    assert str(len(tiny.prompt_ids(tokenizer, "x" * 3000))) in replies[1].error
    assert replies[2].error not in (None, replies[1].error)


def test_the_command_reuses_a_local_models_replies(saved, tmp_path):
    (tmp_path / "pool.json").write_text(json.dumps(POOL[:1]))
    command = f"curate {tmp_path}/pool.json --out {tmp_path}/out --benchmarks --teacher {saved} --max-new-tokens 16"
    assert [main(command.split()), main(command.split())] == [0, 0]
    assert len((tmp_path / "out/replies.jsonl").read_text().splitlines()) == 1
