"""Loading tasks."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest

from hf_tts.answers import Verdict
from hf_tts.evaluation import Problem, load_task
from hf_tts.evaluation.tasks import build_prompt, grade_problem

PROBLEMS = [Problem("Add 1, 2; then\nhalve it", "025"), Problem('Is "é" one?', "1/2")]
CSV = 'question,answer\n"Add 1, 2; then\nhalve it",025\n"Is ""é"" one?",1/2\n'
JSONL = '{"problem": "Add 1, 2; then\\nhalve it", "answer": "025"}\n{"problem": "Is \\"é\\" one?", "answer": "1/2"}\n'
SEMICOLONS = CSV.replace("n,a", "n;a").replace('",', '";')
ROWS = [{"question": problem.question, "answer": problem.answer} for problem in PROBLEMS]
FRAME = pd.DataFrame(ROWS)
OPTIONS = ["Venus", "Mars", "Io"]
CHOICE_QUESTION = "Which is red?\n\nA) Venus\nB) Mars\nC) Io\n\nAnswer with the letter of the right choice."
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Add 3 and 4."}


def load_file(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_task(tmp_path / name, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", CSV),
        ("t.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("t.csv", SEMICOLONS),
        ("t.csv", "sep=;\nMy questions;\n;\n" + SEMICOLONS + ";\n\n"),
        ("t.csv", CSV.replace("question,answer", " Question , Final Answer,")),
        ("t.tsv", SEMICOLONS.replace("n;a", "n\ta").replace('";', '"\t')),
        ("t.jsonl", JSONL),
        ("t.jsonl", "\ufeff\n" + JSONL.replace("\n", "\r\n\r\n")),
        ("t.json", "[" + JSONL.replace("\n", ",", 1) + "]"),
        ("t.json", '{"version": 1, "data": [' + JSONL.replace("\n", ",", 1) + "]}"),
        ("t.csv", CSV.replace("question,answer", "question\xa0,Final\xa0Answer")),
        ("t.csv", f"```csv\n{CSV}```\n"),
        ("t.csv", CSV.replace("025", '="025"')),
        ("t.csv", '\ufeffquestion,answer\n"Add 1, 2; then\nhalve it",025\n\ufeffanswer,question\n1/2,"Is ""é"" one?"'),
        ("t.csv", '\ufeffquestion,answer\n"Add 1, 2; then\nhalve it",025\ufeffquestion,answer\nIs "é" one?,1/2'),
        ("t.jsonl", JSONL.replace("}\n", "}\n\ufeff")),
        ("t.json", json.dumps(FRAME.to_dict("list"))),
        ("t.json", json.dumps({"questions": ROWS, "name": "quiz"}, indent=2)),
        ("t.json", json.dumps({"train": ROWS[:1], "test": ROWS})),
        *[("t.json", FRAME.to_json(orient=orient)) for orient in ("columns", "index", "split", "table", "records")],
    ],
)
def test_file_variants_give_the_same_problems(tmp_path, name, content):
    assert list(load_file(tmp_path, name, content)) == PROBLEMS


def test_datasets_parquet_and_named_columns(tmp_path):
    dataset = datasets.Dataset.from_list([{"q": p.question, "a": p.answer, "level": 3} for p in PROBLEMS])
    dataset.to_parquet(tmp_path / "t.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    for source in (
        dataset,
        datasets.DatasetDict(train=dataset.select([0]), test=dataset),
        tmp_path / "t.parquet",
        tmp_path / "saved",
    ):
        task = load_task(source, question_column="Q", answer_column="a")
        assert (list(task), task[0].metadata) == (PROBLEMS, {"level": 3})


def test_json_numbers_stay_as_written(tmp_path):
    lines = "".join(
        f'{{"question": "q", "answer": {number}}}\n' for number in ("1.50", "0", "4.5e33", "12345678901234567890")
    )
    assert [p.answer for p in load_file(tmp_path, "t.jsonl", lines)] == ["1.50", "0", "4.5e33", "12345678901234567890"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "no problems"),
        ("t.jsonl", "\n", "no problems"),
        ("t.csv", "question,notes\na,b\n", "no answer column. Set `answer_column` to one of 'question', 'notes'"),
        ("t.csv", "question,answer\na,1\nb,\n", "row 2 .* nothing under 'answer'"),
        ("t.csv", "question,answer\nAdd 1, 2,3\n", "line 2: there are 3 cells under 2 columns"),
        ("t.csv", "question,answer,answer\na,1,2\n", "two columns named 'answer'"),
        ("t.csv", "question;answer\na;1,5\n", "decimal mark"),
        ("t.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("t.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("t.jsonl", JSONL + "{oops\n", "line 3"),
        ("t.jsonl", '{"problem": "q", "solution": "' + "word " * 100 + '"}', "no boxed answer"),
        ("t.csv", "question,answer,note\nIf x=2, what is x+1?,3,\n", "line 2: there are 4 cells under 3 columns"),
        ("t.csv", "question,answer,note\nIf x=2, what is x+1?,3\n", "line 2: a comma seems to belong to a sentence"),
        ("t.csv", 'question,answer\n"Add 1,2\nb,3\n', "line 2: a quote is not closed"),
        (
            "t.tsv",
            'question\tanswer\n"a\t1\nb\t2\nc is 5"\t3\n',
            "line 2: a quote joins this row with those up to line 4",
        ),
        ("t.tsv", "question\tanswer\na\t3,5\n", "decimal mark"),
        ("t.csv", "question,answer\na,#N/A\n", r"row 1 \(line 2\) .* marks a missing value"),
        ("t.csv", "question,answer\na,#DIV/0!\n", "marks a missing value"),
        ("t.csv", "question,answer\na,(5)\n", "may be a negative number"),
        ("t.csv", "question,answer\na,5-\n", "may be a negative number"),
        ("t.csv", "question,answer\na,2-Jan\n", "converted from a fraction"),
        ("t.csv", "Problem,Text,Answer\n1,Add 3 and 4.,7\n", "only numbers under 'Problem'"),
        ("t.csv", "Problem,Question,Answer\nTwo trains,When do they meet?,7\n", "different texts"),
        ("t.jsonl", r'{"question": "q", "answer": "\frac{1}{2}"}', r"start of \\frac under 'answer'"),
        ("t.jsonl", r'{"question": "2 \times 3", "answer": "6"}', r"start of \\times under 'question'"),
        ("t.jsonl", r'{"question": "Is $a \ne b$?", "answer": "6"}', r"start of \\ne under"),
        ("t.jsonl", r'{"question": "q", "answer": "\sqrt{2}"}', "line 1: .* each backslash twice"),
        ("t.jsonl", r'{"question": "half \ud83d", "answer": "6"}', "lone surrogate"),
        ("t.jsonl", '{"question": "q", "answer": "1", "answer": "2"}', "the key 'answer' twice"),
        ("t.jsonl", '{"question": "q", "answer": [2, 3]}', "one answer or several"),
        ("t.jsonl", '{"question": ["a", "b"], "answer": "1"}\n' * 2, "a list of 2 texts"),
        ("t.jsonl", '{"question": "q", "solution": "First add 3 and 4, and that gives us 7."}', "no boxed answer"),
        ("t.json", '{"question": ["a", "b"], "answer": ["1"]}', "one length"),
        ("t.json", '{"train": [{"question": "q"}], "dev": [{"question": "q"}]}', "`split` must be one of train, dev"),
        *[
            pytest.param("t.jsonl", template % ("[" * depth + "1" + "]" * depth), "nested", id=f"depth-{depth}-{index}")
            for depth in (1000, 500_000)
            for index, template in enumerate(['{"question": "q", "answer": %s}', '{"question": %s, "answer": 1}', "%s"])
        ],
        ("t.xlsx", "", "must end in"),
    ],
)
def test_invalid_file_raises_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        load_file(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "content", "question"),
    [
        ("t.csv", "Problem #,Question,Answer\n1,Add 3 and 4.,7\n", "Add 3 and 4."),
        ("t.csv", "Problem,Question,Answer\n2024-I-3,Add 3 and 4.,7\n", "Add 3 and 4."),
        ("t.csv", "Question #,Question,Answer\nQ1,Add 3 and 4.,7\n", "Add 3 and 4."),
        ("t.csv", "| question | answer |\n|---|:-:|\n| Find \\|-7\\|, please. | 7 |\n", "Find |-7|, please."),
        ("t.csv", 'question,answer\n"Rainbow" has how many letters?,7\n', '"Rainbow" has how many letters?'),
        ("t.tsv", 'question\tanswer\n"Add 3 and 4.\t7\n', '"Add 3 and 4.'),
        ("t.csv", "question,answer\nAdd 3 and 4., 7,\n", "Add 3 and 4."),
        ("t.json", json.dumps({"question": "Add.", "answer": 7, "examples": ROWS}), "Add."),
        ("t.jsonl", '{"question": "Pick:\\ne) $x$\\n\\tto $y$", "answer": 7}', "Pick:\ne) $x$\n\tto $y$"),
    ],
)
def test_file_with_one_problem(tmp_path, name, content, question):
    assert list(load_file(tmp_path, name, content)) == [Problem(question, "7")]


@pytest.mark.parametrize(
    ("row", "question"),
    [
        ({"context": "Ann has 7.", "question": "How many?"}, "Ann has 7.\n\nHow many?"),
        ({"Passage": ["One.", "Two."], "question": "How many?"}, "One.\n\nTwo.\n\nHow many?"),
        ({"Body": "Ann has 7.", "Question": "How many?"}, "Ann has 7.\n\nHow many?"),
        ({"context": "Ann has 7.", "question": "Ann has 7. How many?"}, "Ann has 7. How many?"),
        ({"context": None, "question": "How many?"}, "How many?"),
        ({"instruction": "Add them.", "input": "3, 4"}, "Add them.\n\n3, 4"),
        ({"instruction": "Add 3 and 4.", "input": ""}, "Add 3 and 4."),
        ({"question": [{"type": "text", "text": "Add"}, {"type": "text", "text": "3 and 4."}]}, "Add\n3 and 4."),
        ({"prompt": [{"role": "user", "content": [{"type": "text", "text": "Add."}]}]}, "Add."),
    ],
)
def test_question_includes_its_context(row, question):
    assert list(load_task([row | {"answer": 7}])) == [Problem(question, "7")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [SYSTEM, USER], "answer": "7"},
        {"prompt": json.dumps([SYSTEM, USER]), "answer": "7"},
        {"system": "Be brief.", "question": USER["content"], "answer": "7"},
        {"messages": [SYSTEM, USER, {"role": "assistant", "content": r"It is \boxed{7}."}]},
        {
            "conversations": [{"from": "system", "value": "Be brief."}, {"from": "human", "value": USER["content"]}],
            "gold": 7,
        },
    ],
)
def test_system_message_is_kept(row):
    (problem,) = load_task([row])
    assert (build_prompt(problem), problem.answer) == ([SYSTEM, USER], "7")


def test_build_prompt():
    assert build_prompt(Problem("Add.", "7"), "Box it.") == "Add.\n\nBox it."
    assert build_prompt(Problem(USER["content"], "7"), system="Be brief.") == [SYSTEM, USER]
    history = [USER, {"role": "assistant", "content": "7"}]
    (problem,) = load_task([{"prompt": [SYSTEM, *history, {"role": "user", "content": "Double it."}], "answer": 14}])
    assert build_prompt(problem, "Box it.", system="Think.") == [
        {"role": "system", "content": "Think.\n\nBe brief."},
        *history,
        {"role": "user", "content": "Double it.\n\nBox it."},
    ]
    assert problem.messages[0] == SYSTEM


@pytest.mark.parametrize(
    "row",
    [
        *[
            {"choices": OPTIONS, "answer": answer}
            for answer in (1, "1", 1.0, "B", "b", "(B)", "Mars", "B. Mars", ["B"])
        ],
        {"options": ["A)Venus", "B)Mars", "C)Io"], "answer": "B"},
        {"options": "a ) Venus , b ) Mars , c ) Io", "answer": "b"},
        {"choices": str(OPTIONS), "answer": "1"},
        {"choices": dict(zip("ABC", OPTIONS)), "answer": "B"},
        {"choices": {"label": list("ABC"), "text": OPTIONS}, "answerKey": "B"},
        {"choices": [{"label": label, "text": text} for label, text in zip("ABC", OPTIONS)], "answerKey": "B"},
        dict(zip("ABCD", [*OPTIONS, ""])) | {"answer": "B"},
        dict(zip(["Option A", "Option B", "Option C"], OPTIONS)) | {"answer": "Mars"},
        dict(zip(["option1", "option2", "option3"], OPTIONS)) | {"answer": "2"},
    ],
)
def test_options_are_asked(row):
    assert list(load_task([{"question": "Which is red?"} | row])) == [Problem(CHOICE_QUESTION, "B")]


@pytest.mark.parametrize(
    ("options", "answers", "letters"),
    [
        (OPTIONS, [0, 2], "AC"),
        (OPTIONS, [1, 3], "AC"),
        (OPTIONS, [0, "B", "Io"], "ABC"),
        (["2", "4", "1"], ["1", "4"], "CB"),
        (["2", "4", "1"], [1, 0], "BA"),
    ],
)
def test_one_reading_of_numeric_answers_applies_to_all_rows(options, answers, letters):
    task = load_task([{"question": "Which?", "choices": options, "answer": answer} for answer in answers])
    assert "".join(problem.answer for problem in task) == letters


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"choices": OPTIONS, "answer": "D"}, "names none of its 3 options"),
        ({"choices": OPTIONS, "answer": 9}, "names none of its 3 options"),
        ({"choices": ["1", "2", "3"], "answer": "2"}, "may be an index from 0 or an option's text"),
        (dict(zip("ABC", OPTIONS)) | {"answer": "1"}, "may be an index from 0 or an index from 1"),
        ({"choices": OPTIONS, "answer": ["A", "B"]}, "2 correct options"),
        ({"choices": "Venus|Mars", "answer": "B"}, "Write the options as a list"),
        ({"choices": list("abcdefghijk"), "answer": 0}, "11 options"),
        ({"image": "a.png", "answer": 1}, "has an image under 'image'"),
        ({"question": [{"type": "image", "url": "a.png"}], "answer": 1}, "a part of type 'image'"),
        ({"question": [USER, {"role": "assistant", "content": "It is"}], "answer": 1}, "does not end with the user's"),
    ],
)
def test_row_that_cannot_be_asked_whole_raises(row, message):
    with pytest.raises(ValueError, match=message):
        load_task([{"question": "Which?"} | row])


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("So \\boxed{7}.\n\n#### Check\nIt fits.", ["7"]),
        ("So \\boxed{7}.\n\n#### Check", ["7"]),
        ("3 * 400 = 1,200\n#### 1,200", ["1200"]),
        ("#### (1,200)", ["(1,200)"]),
        ("First add 3 and 4. The answer is 7.", ["7"]),
        ("The capital of France", ["The capital of France"]),
        ([[1, 2], [3, 4]], ["[[1,2],[3,4]]"]),
        (["USA", "United States"], ["USA", "United States"]),
        ('["USA", "United States"]', ["USA", "United States"]),
        ({"text": ["USA", "America"], "answer_start": [3, 9]}, ["USA", "America"]),
        ({"style": "rule", "ground_truth": "7"}, ["7"]),
        ("[1, 2]", ["[1, 2]"]),
    ],
)
def test_gold_answers(cell, expected):
    (problem,) = load_task([{"question": "q", "answer": cell}])
    assert (problem.answer, list(problem.accepted_answers)) == (expected[0], expected)


def test_grade_problem():
    problem = Problem("q", "USA", accepted_answers=["America"])
    assert [grade_problem(problem, answer) for answer in (r"\boxed{America}", r"\boxed{Peru}", None)] == [
        Verdict(True),
        Verdict(False),
        Verdict(False),
    ]
    assert grade_problem(problem, "x", lambda answer, gold: np.bool_(gold == "America")) == Verdict(True)
    assert grade_problem(problem, "x", lambda answer, gold: Verdict(False, gold == "USA")) == Verdict(False, True)
    with pytest.raises(ValueError, match=r"returned 0\.5"):
        grade_problem(problem, "x", lambda answer, gold: 0.5)


def test_other_columns_are_json_safe():
    row = {"question": "q", "answer": 1, "tests": ({"n": np.int64(3)},), "score": float("nan"), "level": 2}
    (problem,) = load_task([row])
    assert json.dumps(problem.columns) == '{"tests": [{"n": 3}], "score": null, "level": 2}'
    assert problem.metadata == {"level": 2}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "question,answer\nb,\nc, d,3\na,1\n"),
        ("t.jsonl", '\n{"question": "b"}\n{"question": "c",\n{"question": "a", "answer": 1}\n'),
    ],
)
def test_skip_bad_rows(tmp_path, caplog, name, content):
    task = load_file(tmp_path, name, content, skip_bad_rows=True)
    assert list(task) == [Problem("a", "1")]
    assert [row.location for row in task.subset(1).skipped_rows] == ["line 2", "line 3"]
    assert "Skipped 2 of the 3 rows of 't':\n  line 2: it has nothing under 'answer'" in caplog.text
    with pytest.raises(ValueError, match="every row was skipped"):
        load_task([{"question": "q", "answer": ""}], skip_bad_rows=True)


def test_mappings_and_data_frames(tmp_path):
    assert list(load_task(FRAME)) == list(load_task(FRAME.to_dict("list"))) == PROBLEMS
    splits = json.dumps({"train": ROWS[:1], "test": ROWS})
    assert list(load_file(tmp_path, "t.json", splits, split="train")) == PROBLEMS[:1]


def test_file_name_alone_does_not_make_a_task_gated(tmp_path):
    assert not load_file(tmp_path, "not_gpqa.csv", CSV).gated
    assert load_file(tmp_path, "gpqa.csv", "Question,Correct Answer,Incorrect Answer 1\nq,a,b\n").gated
    assert load_file(tmp_path, "copy.csv", "Question,Answer,Canary String\nq,a,b\n").gated


def test_unknown_sources_raise(monkeypatch):
    def raise_connection_error(*arguments, **options):
        raise ConnectionError("Couldn't reach the Hub\nand much more")

    monkeypatch.setattr(datasets, "load_dataset", raise_connection_error)
    with pytest.raises(OSError, match=r"^cannot load the dataset 'HuggingFaceH4/MATH-500': Couldn't reach the Hub$"):
        load_task("MATH-500")
    with pytest.raises(ValueError, match=r"unknown task 'math5000'.*math500"):
        load_task("math5000")
    with pytest.raises(FileNotFoundError, match=r"data/missing\.jsonl"):
        load_task("data/missing.jsonl")


def test_gpqa_choices_are_shuffled_by_seed(monkeypatch):
    incorrect = {f"Incorrect Answer {n}": f"wrong {n}" for n in (1, 2, 3)}
    rows = [{"Question": f"q{i}", "Correct Answer": "right\n", "Subdomain": "Optics"} | incorrect for i in range(40)]
    calls = []
    monkeypatch.setattr(datasets, "load_dataset", lambda *arguments, split: calls.append((*arguments, split)) or rows)
    task = load_task("gpqa_diamond")
    assert calls == [("Idavidrein/gpqa", "gpqa_diamond", "train")]
    assert {problem.answer for problem in task} == set("ABCD")
    assert all(f"{problem.answer}) right\n" in problem.question for problem in task)
    assert (task.gated, task[0].metadata) == (True, {"Subdomain": "Optics"})
    assert load_task("gpqa_diamond") == task != load_task("gpqa_diamond", seed=1)


@pytest.mark.parametrize(
    ("name", "count", "sample_answer"),
    [
        ("math500", 500, r"\frac{14}{3}"),
        ("aime24", 30, "025"),
        ("aime25", 30, r"336^\circ"),
        ("amc23", 40, "27.0"),
        ("minerva_math", 272, "4.5e33"),
        ("olympiadbench", 675, "$2^{1009}$"),
        ("gsm8k_test", 1319, "1450000"),
        ("gsm8k_train", 7473, "72"),
    ],
)
def test_real_benchmarks(data, name, count, sample_answer):
    task = load_task(data / f"benchmarks/{name}.jsonl")
    assert len(task) == count
    assert sample_answer in {problem.answer for problem in task}
