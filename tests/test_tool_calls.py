"""Agent turns: tool calls, tool results and prefilled thinking, in the rule, the processor, `parse` and the engine."""

import json
from functools import cache

import pytest
import torch

from hf_tts import Budget, BudgetForcing, BudgetForcingLogitsProcessor, generate, parse
from hf_tts.thinking.budget import BudgetRule
from hf_tts.thinking.delimiters import Delimiters
from tests import tiny
from tests.test_formats import load_family_tokenizer

CASES = [json.loads(line) for line in (tiny.ROOT / "tests/replies.jsonl").read_text().splitlines()]
QWEN_TOKENS = "<think> </think> <tool_call> </tool_call>"
FAMILIES = {
    "qwen3": ("qwen3", QWEN_TOKENS),
    "qwen3.5": ("qwen3_5_think", QWEN_TOKENS),
    "gpt-oss": ("gptoss", "<|channel|> <|message|> <|end|> <|start|> <|constrain|> <|call|> <|return|>"),
    "gemma4": (
        "gemma4_v10",
        '<|channel> <channel|> <|turn> <turn|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>',
    ),
}
QUESTION = [{"role": "user", "content": "q"}]
ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['family']}-{case['kind']}")


@cache
def load_family(family):
    template, added_tokens = FAMILIES[family]
    tokenizer = load_family_tokenizer(template, added_tokens.split())
    return tiny.model("llama", tokenizer, max_position_embeddings=4096), tokenizer


def create_script(tokenizer, prompt_length, reply):
    """Return a processor that writes `reply`, and continues it after forced tokens."""
    reply_ids = tokenizer.encode(reply)

    def process(input_ids, scores):
        scores = torch.full_like(scores, -30.0)
        scores[:, tokenizer.encode("a")[0]] = -3
        scores[:, reply_ids[min(input_ids.shape[1] - prompt_length, len(reply_ids) - 1)]] = 0
        return scores

    return process


def run_engine(family, messages, reply, **budget):
    model, tokenizer = load_family(family)
    script = create_script(tokenizer, len(Delimiters(tokenizer).encode_prompt(messages)), reply)
    method = BudgetForcing(**budget)
    return generate(model, tokenizer, [messages], method, logits_processor=[script], max_answer_tokens=99)[0].best


def generate_with_processor(family, messages, reply, **budget):
    model, tokenizer = load_family(family)
    input_ids = torch.tensor([Delimiters(tokenizer).encode_prompt(messages)])
    processor = BudgetForcingLogitsProcessor(tokenizer, **budget)
    processors = [create_script(tokenizer, input_ids.shape[1], reply), processor]
    return processor, model.generate(input_ids, logits_processor=processors, max_new_tokens=200)


def run_processor(family, messages, reply, **budget):
    processor, output_ids = generate_with_processor(family, messages, reply, **budget)
    return processor.parse(output_ids)[0]


@pytest.fixture(params=[run_engine, run_processor])
def run(request):
    return request.param


@each_case
def test_a_case_is_generated_unchanged_and_split(run, case):
    if run is run_engine and case["kind"] == "final_without_thought":
        assert "".join(run(case["family"], case["messages"], case["reply"]).token_texts).startswith(ANALYSIS)
        return
    completion = run(case["family"], case["messages"], case["reply"])
    assert "".join(completion.token_texts) == case["reply"]
    assert (completion.thinking, completion.answer, completion.finished) == (case["thinking"], case["answer"], True)
    assert "".join(completion.token_texts[completion.answer_start : -1]).strip() in case["answer"]


@each_case
def test_a_case_is_parsed_from_ids_and_from_text(case):
    _, tokenizer = load_family(case["family"])
    text = Delimiters(tokenizer).render_prompt(case["messages"]) + case["reply"]
    for output in (tokenizer.encode(text), text):
        [completion] = parse(tokenizer, output)
        assert (completion.thinking, completion.answer, completion.finished) == (case["thinking"], case["answer"], True)


@pytest.mark.parametrize("case", [case for case in CASES if case["kind"].startswith("tool_call")])
def test_a_limit_never_cuts_into_a_tool_call(run, case):
    arguments = case["family"], case["messages"], case["reply"]
    expected = run(*arguments)
    completion = run(*arguments, max_thinking_tokens=expected.thinking_tokens + 4)
    assert (completion.token_ids, completion.stop_reason) == (expected.token_ids, "stop")


def test_a_turn_after_a_tool_result_has_its_own_budget(run):
    completion = run("gemma4", CASES[0]["messages"], "xxxxxx<turn|>", max_thinking_tokens=3)
    assert (completion.thinking, completion.thinking_tokens, completion.stop_reason) == ("xxx", 3, "budget")


def test_a_tool_call_gets_a_wait_like_any_other_end_of_thinking(run):
    completion = run("qwen3.5", QUESTION, "x<tool_call>y<tool_call>f<|im_end|>", num_waits=1)
    assert (completion.thinking, completion.answer, completion.num_waits) == ("xWaity", "<tool_call>f", 1)


def test_gpt_oss_cannot_think_twice(run):
    completion = run("gpt-oss", QUESTION, f"{ANALYSIS}x<|end|><|start|>assistant{ANALYSIS}{'y' * 22}<|return|>")
    assert "".join(completion.token_texts).startswith(f"{ANALYSIS}x<|end|><|start|>assistant{ANALYSIS}{FINAL}")
    assert (completion.thinking, completion.thinking_tokens, set(completion.answer)) == ("x", 1, {"y"})


def test_gpt_oss_may_write_a_preamble_before_a_tool_call(run):
    answer = "<|channel|>commentary<|message|>Wait<|end|><|start|>assistant to=f<|channel|>commentary<|message|>{}"
    completion = run("gpt-oss", QUESTION, f"{ANALYSIS}x<|end|><|start|>assistant{answer}<|call|>")
    assert (completion.thinking, completion.answer) == ("x", answer)


def test_parse_joins_the_thinking_spans_of_gpt_oss():
    reply = f"{ANALYSIS}x<|end|><|start|>assistant{ANALYSIS}y{FINAL}4<|return|>"
    _, tokenizer = load_family("gpt-oss")
    [completion] = parse(tokenizer, Delimiters(tokenizer).render_prompt("q") + reply)
    assert (completion.thinking, completion.answer) == ("x\n\ny", "4")


def test_the_processor_stops_generate_at_an_end_of_turn_that_the_model_does_not_list():
    _, tokenizer = load_family("gemma4")
    _, output_ids = generate_with_processor("gemma4", QUESTION, "4<turn|>xxx")
    assert tokenizer.decode(output_ids[0]).endswith("4<turn|><|im_end|>")


def test_a_tool_call_token_is_a_stop_token_of_the_decode_window():
    delimiters = Delimiters(load_family("qwen3")[1])
    rule = BudgetRule(delimiters, Budget())
    state = rule.advance(rule.get_initial_state(), delimiters.start_ids[0])
    assert delimiters.encode("<tool_call>")[0] in rule.get_decode_window(state).stop_token_ids


def test_tools_reach_the_template():
    tool = {"type": "function", "function": {"name": "count_mugs", "description": "d", "parameters": {}}}
    assert "count_mugs" in Delimiters(load_family("qwen3")[1]).render_prompt("q", tools=[tool])
