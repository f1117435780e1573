"""Every family's format: found from its template, forced exactly, and read back."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from hf_tts import BudgetForcing, BudgetForcingLogitsProcessor, ThinkingFormat, generate, parse
from hf_tts.thinking.formats import PRESETS
from hf_tts.thinking.vocabulary import Vocabulary, decode_pieces
from tests import tiny

THINK = ("<think>", "</think>")
# chat template in TRL, preset, added tokens, the end of the assistant's header
FAMILIES = [
    *(
        (name, "think", THINK, "assistant\n")
        for name in ("qwen3", "qwen3_thinking_2507", "qwen3_5_nothink", "smollm3", "nemotron_3_nano")
    ),
    ("deepseek_r1_distill", "think", THINK, "<｜Assistant｜>"),
    ("deepseekv3_v5", "think", THINK, "<｜Assistant｜>"),
    ("phi4_mini_reasoning", "think", (), "<|assistant|>"),
    ("glm4moe", "think", THINK, "<|assistant|>"),
    ("glm4_7", "think", THINK, "<|assistant|>"),
    ("olmo3_think", "think", (), "assistant\n"),
    ("gptoss", "gpt-oss", ("<|channel|>", "<|message|>", "<|end|>", "<|start|>"), "assistant"),
    ("mistral_medium_3_5", "mistral", ("[THINK]", "[/THINK]"), "[/INST]"),
    ("gemma4_v10", "gemma4", ("<|channel>", "<channel|>"), "model\n"),
    ("qwen2_5", "seed-oss", ("<seed:think>", "</seed:think>"), "assistant\n"),
]


def load_family_tokenizer(template, tags):
    if not (trl := find_spec("trl")):
        pytest.skip("the chat templates come with TRL")
    tokenizer = tiny.tokenizer(
        all_bytes=True, template=(Path(trl.origin).parent / f"chat_templates/{template}.jinja").read_text(), tags=tags
    )
    tokenizer.bos_token = "<|im_start|>"
    return tokenizer


def create_script(tokenizer, get_next_text):
    """A script that sees the whole text, for templates with their own names for the roles."""

    def process(input_ids, scores):
        scores = scores.new_full(scores.shape, -30.0)
        scores[:, tokenizer.encode("a")[0]] = -3
        scores[0, tokenizer.encode(get_next_text(tokenizer.decode(input_ids[0])))[0]] = 0
        return scores

    return process


@pytest.mark.parametrize(("template", "preset", "tags", "header"), FAMILIES, ids=[family[0] for family in FAMILIES])
def test_a_family_is_found_waited_on_cut_and_parsed(template, preset, tags, header):
    tokenizer, format = load_family_tokenizer(template, tags), PRESETS[preset]
    assert ThinkingFormat.from_tokenizer(tokenizer) == format
    model, request = tiny.model("llama", tokenizer, max_position_embeddings=4096), format.closer.lstrip("\n")
    question = f"Do {format.opener} and {format.closer} count?"

    def get_next_text(text):
        reply = text.rpartition("count?")[2]
        if format.closer.strip() in reply:
            return tokenizer.eos_token if reply.endswith("4") else "4"
        return request if reply.endswith("x\n") else "\n" if reply.endswith("x") else "x"

    script = create_script(tokenizer, get_next_text)
    for budget, thinking, reason in [
        ({"num_waits": 1}, "x\nWaitx", "stop"),
        ({"max_thinking_tokens": 1, "min_thinking_tokens": 1}, "x", "budget"),
    ]:
        [result] = generate(model, tokenizer, [question], BudgetForcing(**budget), logits_processor=[script])
        processor = BudgetForcingLogitsProcessor(tokenizer, **budget)
        inputs = tiny.inputs(tokenizer, [question], **format.template_kwargs, thinking=True)
        ids = model.generate(**inputs, logits_processor=[script, processor], max_new_tokens=60)
        assert (
            tokenizer.decode(inputs["input_ids"][0]).removesuffix("<think>\n").removesuffix("<think>").endswith(header)
        )
        assert ids[0, inputs["input_ids"].shape[1] :].tolist() == result.best.token_ids
        for completion in (result.best, *processor.parse(ids), *parse(tokenizer, ids)):
            assert (completion.thinking, completion.answer) == (thinking, "4")
            assert completion.thinking_tokens == (4 if reason == "stop" else 1)
            assert completion.stop_reason in (reason, None)
            assert "".join(completion.token_texts).count(format.closer.strip()) == 1


def run(tokenizer, script, method, **options):
    model = tiny.model("llama", tokenizer)
    return generate(model, tokenizer, ["q"], method, logits_processor=[script], max_answer_tokens=20, **options)[0].best


def test_a_end_delimiter_of_ordinary_pieces_allows_html_and_cannot_bypass_a_wait():
    tokenizer = tiny.tokenizer(all_bytes=True, tags=())
    best = run(tokenizer, tiny.reciting(tokenizer, "<think>\nb</div>.</think>\n\nok"), BudgetForcing())
    assert (best.thinking, best.answer, best.thinking_tokens) == ("b</div>.", "ok", 7)
    best = run(
        tokenizer,
        tiny.reciting(tokenizer, "<think>\nb.</think>\n\nok"),
        BudgetForcing(num_waits=1, max_thinking_tokens=6),
    )
    assert best.thinking.startswith("b.</thinka")


@pytest.mark.parametrize("format", ["s1", "plain", ThinkingFormat("[r]", "\n[done]\n")], ids=str)
def test_formats_that_have_to_be_named(format):
    tokenizer = tiny.tokenizer(all_bytes=True, tags=(), template=tiny.CHATML.replace("think", "x"))
    with pytest.raises(ValueError, match=r"`format`.*s1.*plain"):
        BudgetForcingLogitsProcessor(tokenizer, max_thinking_tokens=4)
    resolved = PRESETS.get(format, format)
    best = run(
        tokenizer, tiny.Script(tokenizer, lambda reply: "x"), BudgetForcing(max_thinking_tokens=3), format=format
    )
    assert "".join(best.token_texts).startswith(f"{resolved.opener}xxx{resolved.closer}{resolved.answer_prefix}x")
    assert (best.thinking, best.thinking_tokens, best.answer_tokens) == ("xxx", 3, 20)

    eos_script = tiny.Script(tokenizer, lambda reply: tokenizer.eos_token)
    best = run(tokenizer, eos_script, BudgetForcing(num_waits=2), format=format)
    answer = "a" if format == "plain" else ""  # only `plain` bans EOS in a blank answer
    assert "".join(best.token_texts) == f"{resolved.opener}WaitaWaita{resolved.closer}{answer}{tokenizer.eos_token}"


def test_an_unknown_preset_is_an_error(tokenizer):
    with pytest.raises(ValueError, match=r"`format` must be one of think, .* but is 'r1'"):
        parse(tokenizer, [1], format="r1")


def test_a_saved_format_is_found_again(tmp_path):
    tokenizer, format = tiny.tokenizer(), ThinkingFormat("[a]", "[b]", answer_prefix="So")
    format.save_to(tokenizer)
    tokenizer.save_pretrained(tmp_path)
    assert ThinkingFormat.from_tokenizer(AutoTokenizer.from_pretrained(tmp_path)) == format


@pytest.mark.parametrize(
    ("reply", "thinking", "count", "answer"),
    [
        ("<think>\nab\n</think>\n\nc<|im_end|><pad>", "ab", 2, "c"),
        ("<think>ab</think>c", "ab", 2, "c"),
        ("\n<think>\n\n</think>\n\nc", "", 0, "c"),
        ("just an answer", "", 0, "just an answer"),
        ("<think>\n\\boxed{4}<pad><pad>", "\\boxed{4}", 9, None),
        ("<think>\né<|im_end|>", "é", 2, None),
    ],
)
def test_parse(reply, thinking, count, answer):
    tokenizer = tiny.tokenizer(all_bytes=True)
    prompt = tiny.prompt_ids(tokenizer, "<think> in a question")
    ids = [tokenizer.pad_token_id, *prompt, *tokenizer.encode(reply)]
    [completion] = parse(tokenizer, ids)
    assert (completion.thinking, completion.thinking_tokens, completion.answer) == (thinking, count, answer)
    assert completion.stop_reason == ("truncated" if answer is None else None)
    assert completion.logprobs is completion.forced is completion.num_waits is completion.phi is None
    assert parse(tokenizer, [ids], prompt_length=len(prompt) + 1) == [completion]


def test_parse_asks_for_the_prompts_length_when_nothing_shows_it(tokenizer):
    with pytest.raises(ValueError, match="`prompt_length`"):
        parse(tokenizer, tokenizer.encode("a tree"))


def test_real_qwen_tokenizers(data):
    qwen3 = AutoTokenizer.from_pretrained(data / "tokenizers/qwen3")
    vocabulary, text = Vocabulary.from_tokenizer(qwen3), "naïve 数学 🧮𝔸.\n\n"
    assert sum(b"\n\n" in piece for piece in vocabulary.values()) == 565
    assert (
        vocabulary.decode(qwen3.encode(text))
        == "".join(decode_pieces([vocabulary[token_id] for token_id in qwen3.encode(text)]))
        == text
    )
    assert ThinkingFormat.from_tokenizer(qwen3) == PRESETS["think"]

    s1 = AutoTokenizer.from_pretrained(data / "tokenizers/qwen2.5", eos_token="<|im_end|>")
    best = run(s1, tiny.Script(s1, lambda reply: "<|im_start|>", else_=" so"), BudgetForcing(num_waits=1), format="s1")
    assert "".join(best.token_texts).startswith("<|im_start|>think\nWait so<|im_start|>answer\n so")
