"""Prompts: chat templates as checkpoints ship them, base models, mistral-common, and `parse` on text."""

import base64
import json

import pytest
import torch
from transformers import AutoTokenizer, pipeline

from hf_tts import BudgetForcing, BudgetForcingLogitsProcessor, ThinkingFormat, generate, parse
from hf_tts.thinking.delimiters import Delimiters
from hf_tts.thinking.formats import PRESETS
from tests import tiny
from tests.test_formats import THINK, load_family_tokenizer

TOKENIZER = tiny.tokenizer(all_bytes=True)


def repeat_token(token_id):
    return lambda input_ids, scores: torch.full_like(scores, -30).index_fill(1, torch.tensor([token_id]), 0)


@pytest.mark.parametrize(
    ("template", "end_of_turn"),
    [("qwen3_5_think", "<|im_end|>"), ("phi4_mini_reasoning", "<|end|>"), ("glm4_7", "<|user|>")],
)
def test_the_end_of_turn_is_added_to_the_eos_ids(template, end_of_turn):
    tokenizer = load_family_tokenizer(template, (*THINK, "<|end|>", "<|user|>"))
    end_id = tokenizer.convert_tokens_to_ids(end_of_turn)
    assert Delimiters(tokenizer, eos_token_id=5).eos_token_ids == {5, end_id}
    model, script = tiny.model("llama", tokenizer), repeat_token(end_id)
    [result] = generate(model, tokenizer, ["q"], BudgetForcing(), eos_token_id=5, logits_processor=[script])
    assert (result.best.token_ids[-1], result.best.answer_tokens, result.best.finished) == (end_id, 1, True)


def test_the_thinking_switch_of_deepseek_v3_1():
    render_prompt = Delimiters(load_family_tokenizer("deepseekv3_v5", THINK)).render_prompt
    assert render_prompt("q").endswith("<think>")
    assert render_prompt("q", enable_thinking=False) == render_prompt("q", thinking=False)
    assert render_prompt("q", thinking=False).endswith("</think>")


@pytest.mark.parametrize("template", ["qwen3", "smolvlm", "llava_next"])
def test_text_parts_equal_a_string(template):
    render_prompt = Delimiters(load_family_tokenizer(template, THINK)).render_prompt
    parts = [{"type": "text", "text": "Is 91 "}, {"type": "text", "text": "prime?"}]
    assert "Is 91 prime?" in render_prompt("Is 91 prime?") == render_prompt([{"role": "user", "content": parts}])


@pytest.mark.parametrize(
    ("message", "template_kwargs", "error"),
    [
        ({"role": "user", "content": [{"type": "image", "path": "a.png"}]}, {}, "message 1 .* type 'image'"),
        ({"role": "tool", "content": [{"type": "image_url", "image_url": {}}]}, {}, "type 'image_url'"),
        ({"role": "assistant", "content": None, "tool_calls": [{"type": "function"}]}, {}, "`tool_calls`"),
        ({"role": "assistant", "reasoning_content": "So"}, {"enable_thinking": False}, "switched thinking off"),
    ],
)
def test_a_message_that_cannot_be_used_is_named(message, template_kwargs, error):
    with pytest.raises(ValueError, match=error):
        Delimiters(TOKENIZER).render_prompt([{"role": "user", "content": "q"}, message], **template_kwargs)


def test_a_format_saved_by_version_0_1_loads(tmp_path):
    TOKENIZER.save_pretrained(tmp_path)
    path = tmp_path / "tokenizer_config.json"
    saved = {"opener": "<think>\n", "closer": "\n</think>\n\n", "answer_prefix": ""}
    saved["template_kwargs"] = {"enable_thinking": True}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"thinking_format": saved | {"answer_prefix": "So"}}))
    format = ThinkingFormat.from_tokenizer(AutoTokenizer.from_pretrained(tmp_path))
    assert (format.answer_prefix, ThinkingFormat(**saved)) == ("So", PRESETS["think"])


@pytest.mark.parametrize("format", ["think", "plain"])
def test_a_base_model_has_no_chat_template(format):
    tokenizer = tiny.tokenizer(all_bytes=True, template=None)
    model, script = tiny.model("llama", tokenizer), repeat_token(tokenizer.encode("x")[0])
    options = {"format": format, "max_answer_tokens": 2, "logits_processor": [script]}
    [result] = generate(model, tokenizer, ["Q: 1+1?"], BudgetForcing(max_thinking_tokens=3), **options)
    assert (result.best.thinking, result.best.answer) == ("xxx", "xx")

    render_prompt = Delimiters(tokenizer, format).render_prompt
    assert render_prompt("Q: 1+1?") == "Q: 1+1?"
    chat = [{"role": "system", "content": "Add."}, {"role": "user", "content": "1+1?"}]
    assert render_prompt(chat) == "System: Add.\n\nUser: 1+1?\n\nAssistant:"
    with pytest.raises(ValueError, match="no chat template, so it cannot use `tools`"):
        render_prompt(chat, tools=[])
    if format == "think":
        [completion] = parse(tokenizer, tokenizer.encode("Q: 1+1?") + result.best.token_ids)
        assert completion.token_ids == result.best.token_ids


@pytest.mark.parametrize(
    ("template", "text", "thinking", "answer"),
    [
        ("qwen3", "<think>\nab\n</think>\n\nc", "ab", "c"),
        ("qwen3", "user\nq\nassistant\n<think>\nab\n</think>\n\nc", "ab", "c"),
        ("qwen3", "c", "", "c"),
        ("qwen3", "", "", ""),
        ("qwen3_5_think", "ab\n</think>\n\nc", "ab", "c"),
        ("qwen3_5_think", "ab", "ab", None),
    ],
)
def test_parse_takes_text(template, text, thinking, answer):
    tokenizer = load_family_tokenizer(template, THINK)
    [completion] = parse(tokenizer, text)
    assert (completion.thinking, completion.answer) == (thinking, answer)
    assert parse(tokenizer, [text, text]) == [completion] * 2


@pytest.mark.parametrize("options", [{}, {"return_full_text": False}, {"return_tensors": True}])
def test_parse_takes_the_output_of_a_pipeline(options):
    generator = pipeline("text-generation", model=tiny.model("llama", TOKENIZER), tokenizer=TOKENIZER, device="cpu")
    script, chat = tiny.reciting(TOKENIZER, "<think>\nab\n</think>\n\nc"), [{"role": "user", "content": "q"}]
    for prompts, count in ((chat, 1), ([chat, chat], 2), (Delimiters(TOKENIZER).render_prompt("q"), 1)):
        outputs = generator(prompts, logits_processor=[script], do_sample=False, **options)
        assert [(c.thinking, c.answer) for c in parse(TOKENIZER, outputs)] == [("ab", "c")] * count


def test_parse_names_an_input_that_it_cannot_read():
    with pytest.raises(ValueError, match="`ids` must be token ids, text or a pipeline's output"):
        parse(TOKENIZER, [{"text": "a"}])


@pytest.fixture(scope="module")
def mistral_tokenizer(tmp_path_factory):
    """A `MistralCommonBackend` with a byte vocabulary."""
    special_tokens = pytest.importorskip("mistral_common.tokens.tokenizers.base").SpecialTokens
    from transformers import MistralCommonBackend

    config = {"pattern": r"\S+|\s", "default_vocab_size": 320, "default_num_special_tokens": 64, "version": "v13"}
    vocab = [{"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)]
    special = [{"rank": n, "token_str": token.value, "is_control": True} for n, token in enumerate(special_tokens)]
    path = tmp_path_factory.mktemp("mistral") / "tekken.json"
    path.write_text(json.dumps({"config": config, "vocab": vocab, "special_tokens": special}))
    return MistralCommonBackend(path)


def test_mistral_common_in_the_processor(mistral_tokenizer):
    tokenizer, chat = mistral_tokenizer, [{"role": "user", "content": "Is [THINK] a tag, é?"}]
    delimiters, inputs = Delimiters(tokenizer), tokenizer.apply_chat_template(chat, return_tensors="pt")
    assert delimiters.encode_prompt(chat) == inputs["input_ids"][0].tolist()
    assert delimiters.render_prompt(chat) == "<s>[INST]Is [THINK] a tag, é?[/INST]"
    processor = BudgetForcingLogitsProcessor(tokenizer, max_thinking_tokens=3)
    processors = [repeat_token(delimiters.encode("x")[0]), processor]
    ids = tiny.model("llama", tokenizer).generate(**inputs, logits_processor=processors, max_new_tokens=7)
    for completion in (*processor.parse(ids), *parse(tokenizer, ids)):
        assert completion.token_texts == ["[THINK]", "x", "x", "x", "[/THINK]", "x", "x"]
        assert (completion.thinking, completion.answer) == ("xxx", "xx")


def test_mistral_common_in_the_engine(mistral_tokenizer):
    tokenizer, prompts = mistral_tokenizer, []

    def record_prompt(input_ids, scores):
        prompts.append(input_ids[0].tolist())
        return repeat_token(tokenizer.encode("x")[-1])(input_ids, scores)

    options = {"max_answer_tokens": 2, "logits_processor": [record_prompt]}
    method = BudgetForcing(max_thinking_tokens=3)
    [result] = generate(tiny.model("llama", tokenizer), tokenizer, ["[THINK]?"], method, **options)
    expected = tokenizer.apply_chat_template([{"role": "user", "content": "[THINK]?"}], return_dict=False)
    assert prompts[0][:-1] == expected
    assert (result.best.thinking, result.best.answer) == ("xxx", "xx")


def test_mistral_common_starts_a_turn_after_a_tool_result(mistral_tokenizer):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    chat = [
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": "12"},
        {"role": "assistant", "reasoning_content": "So"},
    ]
    delimiters = Delimiters(mistral_tokenizer)
    token_ids = delimiters.encode_prompt(
        chat, tools=[{"type": "function", "function": {"name": "f", "parameters": {}}}]
    )
    assert delimiters.vocabulary.decode(token_ids[delimiters.find_turn_start(token_ids) :]) == "[THINK]So"
