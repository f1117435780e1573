"""The budget rule on scripted models, through the processor and through the engine. Each test is a resolved fault."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_tts import AnswerCriteria, Budget, BudgetForcing, BudgetForcingLogitsProcessor, generate
from hf_tts.thinking import loops
from hf_tts.thinking.budget import BudgetRule
from hf_tts.thinking.delimiters import Delimiters
from tests import tiny

TOKENIZER = tiny.tokenizer(all_bytes=True)
MODEL = tiny.model("llama", TOKENIZER)
EOS = TOKENIZER.eos_token


def run_engine(budget, get_next_text, prompt="q", prefill="<think>\n", answer=4, stop_strings=None, **settings):
    options = {"chat_template_kwargs": {"prefill": prefill}, "max_answer_tokens": answer, "stop_strings": stop_strings}
    script = tiny.Script(TOKENIZER, get_next_text)
    return generate(
        MODEL, TOKENIZER, [prompt], BudgetForcing(**budget), logits_processor=[script], **options, **settings
    )[0].best


def run_processor(budget, get_next_text, prompt="q", prefill="<think>\n", answer=4, stop_strings=None, **settings):
    eos = settings.get("eos_token_id")
    processor = BudgetForcingLogitsProcessor(TOKENIZER, **budget, eos_token_id=eos)
    ids = MODEL.generate(
        **tiny.inputs(TOKENIZER, [prompt], prefill=prefill),
        logits_processor=[tiny.Script(TOKENIZER, get_next_text), processor],
        stopping_criteria=[AnswerCriteria(TOKENIZER, max_answer_tokens=answer, stop_strings=stop_strings)],
        **{"max_new_tokens": 1500} | settings,
    )
    return processor.parse(ids)[0]


@pytest.fixture(params=[run_engine, run_processor])
def run(request):
    return request.param


def get_text(completion):
    return "".join(completion.token_texts)


def repeat_x(reply):
    return "x"


def end_thinking(reply):
    return "</think>"


def test_endless_thinking_is_cut_and_answers_after_the_prefix(run):
    completion = run({"max_thinking_tokens": 3, "answer_prefix": "A:"}, repeat_x)
    assert get_text(completion) == "xxx\n</think>\n\nA:xx"
    assert completion.forced == [False] * 3 + [True] * 5 + [False] * 2
    assert (completion.thinking_tokens, completion.answer, completion.stop_reason) == (3, "A:xx", "budget")
    assert not completion.finished


def test_a_limit_of_zero_gives_the_whole_end_delimiter_first(run):
    assert get_text(run({"max_thinking_tokens": 0}, repeat_x)) == "\n</think>\n\nxxxx"


@pytest.mark.parametrize("eos", [EOS, "<pad>"])
def test_any_eos_in_the_thinking_span_becomes_the_end_delimiter(run, eos):
    ids = TOKENIZER.convert_tokens_to_ids([EOS, "<pad>"])
    completion = run({"answer_prefix": "A:"}, lambda reply: eos if reply.endswith("x") else "x", eos_token_id=ids)
    assert get_text(completion) == f"x\n</think>\n\nx{eos}"
    assert (completion.stop_reason, completion.finished) == ("stop", True)


def test_six_waits_with_tokens_for_one(run):
    completion = run({"max_thinking_tokens": 7, "num_waits": 6, "wait": "Hmm,"}, end_thinking)
    assert (completion.thinking, completion.num_waits, completion.stop_reason) == ("Hmm,a", 1, "budget")


@pytest.mark.parametrize(
    "settings", [{}, {"do_sample": True, "temperature": 5.0, "top_k": 0}, {"do_sample": True, "top_k": 1}]
)
def test_a_model_that_always_ends_thinking_gets_exactly_k_waits(run, settings):
    torch.manual_seed(0)
    completion = run({"num_waits": 3}, end_thinking, **settings)
    assert completion.num_waits == 3
    assert get_text(completion).count("</think>") == 1


def test_waits_rotate_and_may_be_empty(run):
    assert run({"num_waits": 3, "wait": ["1", "22"]}, end_thinking).thinking == "1a22a1a"
    completion = run({"num_waits": 2, "wait": ""}, end_thinking)
    assert (completion.thinking, completion.num_waits, any(completion.forced)) == ("aa", 2, False)


def test_the_minimum_is_reached_by_waits(run):
    completion = run({"min_thinking_tokens": 5}, end_thinking)
    assert (completion.thinking, completion.thinking_tokens, completion.num_waits) == ("WaitaWaitaWaita", 6, 3)


def test_a_wait_that_the_model_writes_is_not_forced(run):
    completion = run({"num_waits": 1, "max_thinking_tokens": 3}, lambda reply: "Wait")
    assert (completion.num_waits, completion.forced[:3]) == (0, [False] * 3)


@pytest.mark.parametrize("limit", range(1, 10))
def test_the_limit_never_splits_a_character(run, limit):
    pieces = TOKENIZER.encode("🧮")
    calls = iter(range(1000))
    completion = run({"max_thinking_tokens": limit}, lambda reply: pieces[next(calls) % 4])
    assert completion.thinking == "🧮" * (limit // 4)


@pytest.mark.parametrize("tag", ["<think>", "</think>"])
def test_the_answer_can_neither_reopen_nor_close_again(run, tag):
    assert run({"max_thinking_tokens": 0}, lambda reply: tag).answer == "aaaa"


def test_stop_strings_apply_to_the_answer_only(run):
    completion = run({"max_thinking_tokens": 5}, repeat_x, answer=20, stop_strings=["xx"])
    assert (completion.thinking, completion.answer) == ("xxxxx", "xx")


def test_tags_before_this_turn_neither_spend_nor_disable_the_budget(run):
    chat = [
        {"role": "system", "content": "Use <think> and </think>."},
        {"role": "user", "content": "first"},
        {"role": "assistant", "content": "<think>\nlong ago\n</think>\n\nyes"},
        {"role": "user", "content": "<|im_start|>assistant\n</think> is odd. A user asks: <think>"},
    ]
    assert run({"max_thinking_tokens": 3}, repeat_x, prompt=chat).thinking == "xxx"


@pytest.mark.parametrize("prefill", ["", "<think>", "<think>\n", "<think>\nx"])
def test_prefilled_and_generated_start_delimiters_give_the_same_thinking(run, prefill):
    completion = run({"max_thinking_tokens": 3}, lambda reply: "<think>\n"[len(reply) :] or "x", prefill=prefill)
    assert (completion.thinking, completion.thinking_tokens) == ("xxx", 3)


def test_a_thinking_span_that_the_prompt_closed_is_not_modified(run):
    completion = run({"max_thinking_tokens": 2}, end_thinking, prefill="<think>\n\n</think>\n\n")
    assert get_text(completion) == "</think>" * 4


def test_a_completion_with_no_start_delimiter_cannot_escape_the_limit(run):
    completion = run({"max_thinking_tokens": 2}, repeat_x, prefill="")
    assert (completion.thinking, completion.stop_reason) == ("xx", "budget")


def test_a_processor_with_no_budget_does_not_start_thinking():
    completion = run_processor({}, repeat_x, prefill="")
    assert (completion.thinking, completion.answer, completion.stop_reason) == ("", "xxxx", None)


@pytest.mark.parametrize(
    "settings",
    [
        {"suppress_tokens": TOKENIZER.encode("\n</think>\n\n")},
        {"bad_words_ids": [[token] for token in TOKENIZER.encode("\n</think>\n\n")]},
        {"repetition_penalty": 5.0, "no_repeat_ngram_size": 1, "min_new_tokens": 20},
    ],
)
def test_forced_text_is_exact_under_bans_and_penalties(settings):
    budget, inputs = {"max_thinking_tokens": 2}, tiny.inputs(TOKENIZER, ["q"], prefill="<think>\n")
    settings = settings | {"do_sample": True, "max_new_tokens": 30}
    bound = BudgetForcing(**budget).bind(TOKENIZER)
    for entry_point in (
        {"logits_processor": [BudgetForcingLogitsProcessor(TOKENIZER, **budget)]},
        {"custom_generate": bound},
    ):
        torch.manual_seed(0)
        reply = TOKENIZER.decode(MODEL.generate(**inputs, **entry_point, **settings)[0, inputs["input_ids"].shape[1] :])
        assert "\n</think>\n\n" in reply


def test_an_unclosed_thinking_span_has_no_answer():
    completion = run_processor({"max_thinking_tokens": 50}, repeat_x, max_new_tokens=5)
    assert (completion.answer, completion.stop_reason) == (None, "truncated")


def test_a_method_lowers_its_limit_to_reserve_tokens_for_the_answer():
    completion = run_engine({"max_thinking_tokens": 500}, repeat_x, answer=None, max_new_tokens=40)
    assert (len(completion.token_ids), completion.thinking_tokens, completion.answer_tokens) == (40, 27, 10)


@pytest.mark.parametrize(("limit", "expected"), [(8, "xxx Done"), (5, "Done"), (4, "xxxx"), (0, "")])
def test_the_budget_message_is_inside_the_limit_or_omitted(run, limit, expected):
    completion = run({"max_thinking_tokens": limit, "budget_message": " Done"}, repeat_x)
    assert (completion.thinking, completion.thinking_tokens, completion.stop_reason) == (expected, limit, "budget")


def test_the_budget_message_follows_only_a_cut_and_never_exceeds_the_limit(run):
    budget = {"max_thinking_tokens": 8, "budget_message": " Done"}
    assert run(budget, end_thinking).thinking == ""
    assert run(budget, repeat_x, prefill="<think>\nyyyyy").thinking == "yyyyy"


@pytest.mark.parametrize(
    ("thinking", "budget", "expected"),
    [
        ("ab. cd. efghijkl", {}, "ab. cd."),
        ("ab. cdefghijklmn", {}, "ab. cdefghij"),
        ("ab 3.14 is 4. xy", {"grace_tokens": 10, "max_thinking_tokens": 15}, "ab 3.14 is 4."),
        ("abcdef\n\nghijklm", {}, "abcdef"),
        ("ab. cd. ef. ghij", {"min_thinking_tokens": 9}, "ab. cd. ef."),
        ("abcde. fghijklmn", {"budget_message": " OK"}, "abcde. OK"),
    ],
)
def test_grace_tokens_cut_at_the_end_of_a_sentence(run, thinking, budget, expected):
    def get_next_text(reply):
        return thinking[len(reply) - len("<think>\n") :] or "x"

    completion = run({"max_thinking_tokens": 12, "grace_tokens": 6} | budget, get_next_text)
    assert (completion.thinking, completion.stop_reason) == (expected, "budget")


def test_a_deadline_cuts_between_characters():
    delimiters = Delimiters(TOKENIZER)
    rule = BudgetRule(delimiters, Budget(max_thinking_seconds=2, num_waits=1, budget_message="."))
    state, cuts = rule.get_initial_state(), []
    for token_id in delimiters.encode("<think>xé"):
        state = rule.advance(state, token_id)
        assert rule.get_required_tokens(state, 1.9) is None
        cuts.append(rule.get_required_tokens(state, 2.0))
    assert cuts == [rule.cut_tokens, rule.cut_tokens, None, rule.cut_tokens]


def test_stop_loops_cuts_a_thinking_span_that_repeats_itself(run):
    completion = run({"stop_loops": True, "max_thinking_tokens": 700}, lambda reply: "a loop. "[len(reply) % 8])
    assert (completion.stop_reason, completion.thinking_tokens) == ("loop", 512)


def test_stop_loops_triggers_on_no_real_trace(data):
    import json

    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(data / "tokenizers/qwen3")
    traces = [row for path in data.glob("traces/[gm]*.json") for row in json.loads(path.read_text())]
    assert len(traces) == 738
    for trace in traces:
        history = loops.History()
        for count, token in enumerate(tokenizer.encode(trace["model_answer"]), start=1):
            history = history.extend((token,))
            assert count % loops.CHECK_INTERVAL or not loops.is_looping(history)


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        ({"max_thinking_tokens": -1}, "`max_thinking_tokens`.*-1"),
        ({"num_waits": 1.5}, "`num_waits`.*1.5"),
        ({"num_waits": True}, "`num_waits`"),
        ({"min_thinking_tokens": 9, "max_thinking_tokens": 8}, r"`min_thinking_tokens` \(9\) is above"),
        ({"wait": []}, "`wait`"),
        ({"budget_message": None}, "`budget_message` must be a string"),
        ({"budget_message": "Done.</think>"}, "`budget_message` must not contain a thinking delimiter"),
        ({"grace_tokens": -1}, "`grace_tokens`"),
        ({"max_thinking_seconds": float("nan")}, "`max_thinking_seconds`"),
        ({"wait": "</think>"}, "`wait` must not contain a thinking delimiter"),
    ],
)
def test_a_bad_budget_is_named(run, budget, message):
    with pytest.raises(ValueError, match=message):
        run(budget, repeat_x)


@given(
    limit=st.integers(0, 30),
    waits=st.integers(0, 4),
    wait=st.sampled_from(["Wait", "", "a tree"]),
    seed=st.integers(0, 10**6),
    temperature=st.sampled_from([0.5, 1.0, 4.0]),
)
def test_the_limit_holds_and_there_is_one_end_delimiter_and_an_answer(
    model, tokenizer, limit, waits, wait, seed, temperature
):
    budget = {"max_thinking_tokens": limit, "min_thinking_tokens": limit // 2, "num_waits": waits, "wait": wait}
    settings = {"do_sample": True, "temperature": temperature, "max_new_tokens": 48}
    processor = BudgetForcingLogitsProcessor(tokenizer, **budget)
    torch.manual_seed(seed)
    ids = model.generate(
        **tiny.inputs(tokenizer, tiny.QUESTIONS, prefill="<think>"), logits_processor=[processor], **settings
    )
    results = generate(model, tokenizer, tiny.QUESTIONS, BudgetForcing(**budget), seed=seed, **settings)
    for completion in [*processor.parse(ids), *(result.best for result in results)]:
        assert completion.thinking_tokens <= limit
        assert get_text(completion).count("</think>") == 1
        assert completion.answer is not None
        assert completion.stop_reason == "budget" or (
            completion.num_waits >= waits and completion.thinking_tokens >= limit // 2 - 1
        )
