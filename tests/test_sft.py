"""Supervised fine-tuning."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from hf_tts import BudgetForcing, ThinkingFormat, generate, parse
from hf_tts.cli import main
from hf_tts.thinking.formats import PRESETS
from hf_tts.training import curate, sft_dataset, sft_trainer
from hf_tts.training.traces import load_traces, split_reply
from tests import tiny
from tests.test_formats import FAMILIES, load_family_tokenizer

ROW = {"question": "q", "deepseek_thinking_trajectory": "one\n\ntwo\n\nthree", "deepseek_attempt": "4"}
TOKENIZER = tiny.tokenizer(all_bytes=True)


def decode_prompt_and_labels(tokenizer, example):
    learned = [label for label in example["labels"] if label != -100]
    assert example["input_ids"][-len(learned) :] == learned
    return tokenizer.decode(example["input_ids"][: -len(learned)]), tokenizer.decode(learned)


@pytest.mark.parametrize(("template", "preset", "tags", "header"), FAMILIES, ids=[family[0] for family in FAMILIES])
def test_the_labels_hold_the_thought_whatever_the_template_strips(template, preset, tags, header):
    tokenizer = load_family_tokenizer(template, tags)
    [example] = sft_dataset([ROW], tokenizer)
    assert decode_prompt_and_labels(tokenizer, example)[1].endswith(
        f"one\n\ntwo\n\nthree{PRESETS[preset].closer}4<|im_end|>"
    )
    [completion] = parse(tokenizer, example["input_ids"])
    assert (completion.thinking, completion.answer) == ("one\n\ntwo\n\nthree", "4")


def test_s1s_format_and_the_conditional_variants():
    def example(**options):
        return decode_prompt_and_labels(TOKENIZER, sft_dataset([ROW], TOKENIZER, format="s1", **options)[0])

    assert example() == (
        "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>think\none\n\ntwo\n\nthree\n<|im_start|>answer\n4<|im_end|>",
    )
    assert "q\n\nThink for up to 16 tokens." in example(control="tokens")[0]
    prompt, reply = example(control="steps")
    assert "q\n\nThink for up to 4 steps." in prompt
    assert "4 steps left\none\n\n3 steps left\ntwo\n\n2 steps left\nthree" in reply


def test_an_answer_is_never_silently_cut(tmp_path):
    rows = [ROW, ROW | {"deepseek_thinking_trajectory": "x" * 1500}]
    with pytest.raises(ValueError, match="1 of 2 rows are longer than `max_length`"):
        sft_dataset(rows, TOKENIZER, max_length=100)
    with pytest.warns(UserWarning, match="left out"):
        assert len(sft_dataset(rows, TOKENIZER, max_length=100, drop_long=True)) == 1
    with pytest.raises(ValueError, match="row 2 has no 'attempt'"):
        sft_dataset([ROW, ROW | {"deepseek_attempt": None}], TOKENIZER)

    trainer = sft_trainer(tiny.model("llama", TOKENIZER), tiny.tokenizer(all_bytes=True), rows, output_dir=tmp_path)
    labels = trainer.data_collator([trainer.train_dataset[1]])["labels"][0]
    assert TOKENIZER.decode(labels[labels >= 0]) == f"<think>\n{'x' * 1500}\n</think>\n\n4<|im_end|>"
    args = trainer.args
    assert (args.gradient_accumulation_steps, args.get_warmup_steps(200), args.adam_beta2) == (16, 10, 0.95)


@pytest.mark.parametrize(
    "extra", [[], ["--lora-rank", "2"], ["--lora-rank", "2", "--load-in-4bit"]], ids=["full", "lora", "qlora"]
)
def test_the_recipe_at_toy_size_saves_a_model_that_carries_its_format(saved, tmp_path, capsys, extra):
    (tmp_path / "data.json").write_text(json.dumps([ROW] * 4))
    out = str(tmp_path / "out")
    toy = ["--model", saved, "--data", str(tmp_path / "data.json"), "--batch-size", "2", "--set", "learning_rate=1e-2"]
    assert main(["sft", f"@{tiny.ROOT}/recipes/s1.args", *toy, "--out", out, "--set", "logging_steps=1", *extra]) == 0
    losses = [
        entry["loss"] for entry in json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"][:-1]
    ]
    assert len(losses) == 10
    assert losses[-1] < losses[0] - 0.3
    capsys.readouterr()
    assert main(["run", "q", "--model", out, "--max-thinking-tokens", "0", "--max-answer-tokens", "6"]) == 0
    assert capsys.readouterr().out.startswith("⟦<|im_start|>think\n\n<|im_start|>answer\nFinal Answer:⟧")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("trainable", ["all", "one layer", "adapter"])
def test_half_precision_weights_train(tmp_path, dtype, trainable):
    model = tiny.model("llama", TOKENIZER)
    if trainable == "adapter":
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    if trainable == "one layer":
        model.requires_grad_(False).model.layers[1].requires_grad_(True)
    options = {"batch_size": 1, "max_steps": 2, "save_strategy": "no", "output_dir": tmp_path}
    trainer = sft_trainer(model.to(dtype), tiny.tokenizer(all_bytes=True), [ROW], **options)
    assert tiny.train_and_get_changed_fraction(trainer) > 0.99


def test_a_quantized_models_adapter_stays_in_float32(saved, tmp_path):
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(saved, dtype=torch.bfloat16, quantization_config=quantization)
    trainer = sft_trainer(model, tiny.tokenizer(all_bytes=True), [ROW], lora_rank=2, bf16=True, output_dir=tmp_path)
    assert {weight.dtype for weight in trainer.model.parameters() if weight.requires_grad} == {torch.float32}


def test_resume_checks_the_run_and_skips_an_incomplete_checkpoint(saved, tmp_path, capsys):
    rows = [ROW | {"question": question} for question in "abc"]
    for name, data in {"data": rows, "moved": rows, "other": rows[::-1]}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(data))
    out = tmp_path / "out"
    command = f"sft --model {saved} --data {tmp_path}/data.json --out {out} --batch-size 1 --set max_steps=5"
    command += " --set save_strategy=steps --set save_steps=1 --set save_total_limit=5"
    assert main(command.split()) == 0
    expected = {name: tensor.clone() for name, tensor in load_file(out / "model.safetensors").items()}

    other_model = shutil.copytree(out / "checkpoint-4", tmp_path / "other_model")
    changes = {
        f"--data {tmp_path}/other.json": "--data",
        "--control tokens": "--data",
        f"--model {other_model}": "--model",
        "--set learning_rate=1": "`learning_rate`",
        "--batch-size 2": "--batch-size",
        "--set max_steps=3": "`max_steps`",
    }
    for change, name in changes.items():
        assert main(f"{command} --resume {change}".split()) == 2
        assert f"{name} has changed" in capsys.readouterr().err

    (out / "model.safetensors").unlink()
    (out / "checkpoint-5/trainer_state.json").unlink()
    (out / "checkpoint-4/optimizer.pt").unlink()
    for path in (out / "checkpoint-3/optimizer.pt", out / "checkpoint-2/model.safetensors"):
        path.write_bytes(path.read_bytes()[:1000])
    with pytest.warns(UserWarning, match="is incomplete"):
        assert main(f"{command} --resume --data {tmp_path}/moved.json --set logging_steps=1".split()) == 0
    torch.testing.assert_close(load_file(out / "model.safetensors"), expected, atol=0, rtol=0)


@pytest.mark.slow
def test_the_whole_s1_path_on_real_data(data, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    traces, math500 = data / "traces/gsm8k_r1_distill_qwen_32b.json", data / "benchmarks/math500.jsonl"
    # For a CPU's sake, only short thoughts, and of each answer only its last lines.
    short = [row for row in load_traces(traces) if len(row["thinking"]) < 330]
    short = [row | {"attempt": split_reply(row["attempt"])[1]} for row in short]
    curation = curate(short, size=16, selection="random", benchmarks=[math500])
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    options = {
        "batch_size": 1,
        "num_train_epochs": 2,
        "learning_rate": 5e-4,
        "activation_checkpointing": False,
        "save_strategy": "no",
    }
    trainer = sft_trainer(model, AutoTokenizer.from_pretrained(name), curation.dataset, output_dir=tmp_path, **options)
    trainer.train()
    trainer.save_model()

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tmp_path),
        AutoTokenizer.from_pretrained(tmp_path, padding_side="left"),
    )
    assert ThinkingFormat.from_tokenizer(tokenizer) == PRESETS["s1"]
    questions = [row["question"] for row in short if row["question"] not in curation.dataset["question"]][:6]
    unaided = parse(tokenizer, model.generate(**tiny.inputs(tokenizer, questions), max_new_tokens=128, use_cache=True))
    assert all(completion.thinking for completion in unaided)
    assert sum(bool(completion.answer) for completion in unaided) >= 2
    for result in generate(model, tokenizer, questions, BudgetForcing(max_thinking_tokens=8), max_answer_tokens=8):
        assert (result.best.thinking_tokens, result.best.answer[:13]) == (8, "Final Answer:")
