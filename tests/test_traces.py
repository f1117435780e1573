"""Reading published trace datasets."""

import csv
import json

import datasets
import pandas
import pytest

from hf_tts import parse
from hf_tts.training import Reply, curate, load_traces, sft_dataset
from hf_tts.training.traces import get_trace_issue, split_reply
from tests import tiny

CASES = [json.loads(line) for line in (tiny.ROOT / "tests/cases/traces.jsonl").read_text().splitlines()]
TOKENIZER = tiny.tokenizer(all_bytes=True)
USER = {"role": "user", "content": "q"}


def get_example(trace):
    return trace["question"], trace["thinking"], trace["attempt"]


def make_chat(content, **fields):
    return {"messages": [USER, {"role": "assistant", "content": content, **fields}]}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_curation_and_sft_read_each_layout(case, tmp_path):
    expected = case["question"], case["thinking"], case["answer"]
    dataset = datasets.Dataset.from_list([case["row"]])
    dataset.to_parquet(tmp_path / "rows.parquet")
    (tmp_path / "rows.jsonl").write_text(json.dumps(case["row"]))
    (tmp_path / "rows.json").write_text(json.dumps([case["row"]]))
    pandas.DataFrame([case["row"]]).to_csv(tmp_path / "rows.csv")
    for source in (dataset, load_traces(dataset), *tmp_path.iterdir()):
        assert get_example(curate(source, benchmarks=[]).rows[0]) == expected
    [example] = sft_dataset(dataset, TOKENIZER)
    prompt_ids = tiny.prompt_ids(TOKENIZER, case["question"])
    assert example["input_ids"][: len(prompt_ids)] == prompt_ids
    [completion] = parse(TOKENIZER, example["input_ids"])
    assert (completion.thinking, completion.answer) == expected[1:]


def test_layouts_can_be_mixed():
    expected = [(case["question"], case["thinking"], case["answer"]) for case in CASES]
    assert list(map(get_example, load_traces([case["row"] for case in CASES]))) == expected


@pytest.mark.parametrize(
    "row",
    [
        make_chat("t</think>a"),
        make_chat("<think>t</think><answer>a</answer>"),
        make_chat("a", thinking="t"),
        make_chat([{"type": "thinking", "thinking": [{"type": "text", "text": "t"}]}, {"type": "text", "text": "a"}]),
        {"prompt": [USER], "completion": [{"role": "assistant", "content": "<think>t</think>a"}]},
        {"prompt": "q", "response": "<think>t</think>a"},
        {"input": [USER], "output": "<think>t</think>a", "reasoning": "on"},
        {"question": "q", "reasoning": "<think>t</think>", "answer": "a"},
        {"problem": "q", "deepseek_reasoning": "t", "deepseek_solution": "a", "ground_truth_solution": "s"},
        {"question": "q", "trace": "think\nt\nanswer\na"},
        {"question": "q", "trace": "analysistassistantfinala"},
        {
            "problem": "q",
            "generations": ["<think>wrong</think>b", "<think>t</think>a"],
            "correctness_math_verify": [False, False],
            "correctness_llama": [False, True],
        },
    ],
    ids=str,
)
def test_variants_of_the_layouts(row):
    assert get_example(load_traces([row])[0]) == ("q", "t", "a")


def test_a_chat_in_a_csv_cell(tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["id", "messages"], [1, json.dumps(make_chat("<think>t</think>a")["messages"])]])
    assert get_example(load_traces(tmp_path / "rows.csv")[0]) == ("q", "t", "a")


@pytest.mark.parametrize(
    ("row", "issue"),
    [
        (make_chat("<think>So\n\n\\boxed{3}"), "cut short"),
        (make_chat("<think>t</think>"), "cut short"),
        (make_chat("<think>t</think>\\boxed{3"), "cut short"),
        (make_chat(None, reasoning_content="t"), "cut short"),
        (make_chat("<|begin_of_thought|>t<|end_of_thought|><|begin_of_solution|>The sum"), "cut short"),
        (make_chat("t\n\nSo \\boxed{3}.\n\nWait, let me check the"), "cut short"),
        (make_chat("t\n\n**Final Answer**"), "cut short"),
        (make_chat("<think>t</think>The") | {"finish_reason": "length"}, "cut short"),
        (make_chat("<think></think>a"), "no 'thinking'"),
        (make_chat("", tool_calls=[{"name": "f"}]), "tool call"),
        (make_chat([{"type": "image"}]), "unsupported type 'image'"),
        ({"messages": "[{'role'"}, "not a list of messages"),
        ({"problem": "q", "generations": ["<think>t</think>a"], "correctness_math_verify": [False]}, "correct"),
    ],
    ids=str,
)
def test_an_unusable_trace_is_never_trained_on(row, issue):
    rows = [make_chat("<think>t</think>a"), row]
    assert issue in get_trace_issue(load_traces(rows)[1])
    with pytest.raises(ValueError, match=f"row 2 .*{issue}.*skip_bad_rows"):
        sft_dataset(rows, TOKENIZER)
    with pytest.warns(UserWarning, match="1 of 2 rows"):
        assert len(sft_dataset(rows, TOKENIZER, skip_bad_rows=True)) == 1


def test_earlier_turns_survive_curation_and_are_in_the_prompt(tmp_path):
    system, earlier = {"role": "system", "content": "Be brief."}, make_chat("<think>old</think>b")["messages"]
    row = {"messages": [system, *earlier, *make_chat("<think>t</think>a")["messages"]]}
    curate([row], benchmarks=[], out=tmp_path)
    [example] = sft_dataset(tmp_path / "data.jsonl", TOKENIZER)
    prompt_ids = tiny.prompt_ids(TOKENIZER, [system, USER, {"role": "assistant", "content": "b"}, USER])
    assert example["input_ids"][: example["labels"].count(-100)] == prompt_ids


@pytest.mark.parametrize(
    ("columns", "question"),
    [
        ({"question": "q", "context": "c"}, "c\n\nq"),
        ({"instruction": "i", "input": "x"}, "i\n\nx"),
        ({"Problem": "1", "Question": "What?"}, "What?"),
        ({"question": "q", "choices": ["x", "y"]}, "q\n\nA) x\nB) y\n\nAnswer with the letter of the right choice."),
    ],
)
def test_a_question_is_read_whole(columns, question):
    traces = load_traces([columns | {"output": "<think>t</think>a"}])
    assert get_example(traces[0]) == (question, "t", "a")
    assert load_traces(traces) == traces


def test_multiple_choice_is_judged_by_letter_and_its_instruction_is_no_overlap():
    rows = [
        {"question": question, "choices": ["x", "y"], "answer": answer, "trace": "<think>t</think>a"}
        for question, answer in [("first", "x"), ("second", "y")]
    ]
    benchmark = [{"question": "other", "choices": ["v", "w"], "answer": "v"}]
    curation = curate(rows, benchmarks=[benchmark], weak_models=[lambda prompts: [Reply("", "A")] * len(prompts)])
    assert [row["solution"] for row in curation.rows] == ["B"]


def test_an_unreadable_line_is_reported_or_skipped(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(json.dumps(make_chat("<think>t</think>a")) + '\n{"messages": [\n')
    with pytest.raises(ValueError, match="line 2"):
        load_traces(path)
    curation = curate(path, benchmarks=[], skip_bad_rows=True)
    assert len(curation.rows) == 1
    assert "line 2" in curation.dropped[0]["reason"]


def test_a_reference_solution_is_a_trace_only_on_request():
    rows = [{"problem": "q", "solution": "Add.\n\nSo \\boxed{2}.", "answer": "2", "level": 1}]
    assert load_traces(rows)[0]["thinking"] == ""
    assert get_example(load_traces(rows, trace_column="solution")[0]) == ("q", "Add.", "So \\boxed{2}.")


@pytest.mark.parametrize("name", ["math_qwq_32b", "math_s1.1_32b", "gsm8k_r1_distill_qwen_32b"])
def test_real_traces_split_at_their_delimiter(data, name):
    for row in json.loads((data / f"traces/{name}.json").read_text()):
        reply = row["model_answer"]
        assert split_reply(reply)[1] == reply.partition("\nanswer\n" if "s1.1" in name else "</think>")[2].strip()
