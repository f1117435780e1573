"""Reasoning evaluation inside a trainer."""

import sys
from itertools import count
from types import SimpleNamespace

import datasets
import pandas
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file
from transformers.utils.notebook import NotebookProgressCallback

from hf_tts import BudgetForcing, EngineOptions, Report, Sage
from hf_tts.engine import backends
from hf_tts.training import add_reasoning_eval, sft_trainer
from tests import tiny

TOKENIZER = tiny.tokenizer(all_bytes=True)
TASK = [{"question": "a", "answer": "1"}, {"question": "b", "answer": "2"}]
METHOD = BudgetForcing(max_thinking_tokens=4, temperature=1.0)
TOKENS = datasets.Dataset.from_list([{"input_ids": [n, 5, 6, 7], "labels": [n, 5, 6, 7]} for n in range(8)])


def make(kind, output_directory, lora=False, eval_dataset=TOKENS, **options):
    model = tiny.model("llama", TOKENIZER, attention_dropout=0.2)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
    options = {
        "max_steps": 3,
        "eval_strategy": "steps",
        "eval_steps": 1,
        "logging_steps": 1,
        "save_strategy": "no",
    } | options
    options = {
        "output_dir": output_directory,
        "use_cpu": True,
        "bf16": False,
        "learning_rate": 1e-2,
        "disable_tqdm": True,
    } | options
    common = {"train_dataset": TOKENS, "eval_dataset": eval_dataset, "processing_class": TOKENIZER}
    if kind == "grpo":
        prompts = datasets.Dataset.from_list([{"prompt": [{"role": "user", "content": c}]} for c in "abcd"])
        args = trl.GRPOConfig(num_generations=2, max_completion_length=4, **options)
        common |= {"train_dataset": prompts, "eval_dataset": prompts}
        return trl.GRPOTrainer(
            model, lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids], args, **common
        )
    trainer, config = {
        "plain": (transformers.Trainer, transformers.TrainingArguments),
        "seq2seq": (transformers.Seq2SeqTrainer, transformers.Seq2SeqTrainingArguments),
        "sft": (trl.SFTTrainer, trl.SFTConfig),
    }[kind]
    return trainer(model, args=config(**options), **common)


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("plain", {}),
        ("plain", {"lora": True, "bf16": True, "activation_checkpointing": True}),
        ("seq2seq", {}),
        ("sft", {"bf16": True}),
        ("grpo", {}),
    ],
    ids=str,
)
def test_training_is_the_same_with_and_without_it(tmp_path, kind, options):
    without = make(kind, tmp_path, **options)
    without.train()
    trainer = make(kind, tmp_path, **options)
    add_reasoning_eval(trainer, TASK, [METHOD, Sage(max_thinking_tokens=3)], max_answer_tokens=2, every=3)
    trainer.train()
    assert logged(trainer, "loss") == logged(without, "loss")
    assert all(map(torch.equal, trainer.model.parameters(), without.model.parameters()))
    for name in ("accuracy", "thinking_tokens", "token_efficiency", "sage_max_thinking_tokens_3_accuracy"):
        assert get_evaluated_steps(trainer, f"eval_reasoning_{name}") == [1, 2, 3]


def test_it_picks_the_best_checkpoint_stops_early_and_frees_its_memory(tmp_path):
    best = {"load_best_model_at_end": True, "metric_for_best_model": "reasoning_accuracy"}
    trainer, calls = make("plain", tmp_path, max_steps=9, save_strategy="steps", save_steps=1, **best), count()
    trainer.add_callback(transformers.EarlyStoppingCallback(2))
    options = {"grader": lambda answer, gold: next(calls) in (2, 3, 4), "engine": EngineOptions()}
    add_reasoning_eval(trainer, TASK, METHOD, max_answer_tokens=2, **options)
    trainer.train()
    assert logged(trainer, "eval_reasoning_accuracy") == [0, 100, 50, 0]
    assert torch.equal(
        trainer.model.lm_head.weight, load_file(tmp_path / "checkpoint-2/model.safetensors")["lm_head.weight"]
    )
    assert trainer.model not in backends._IDLE_WORKERS


def test_it_runs_once_for_several_evaluation_sets(tmp_path):
    trainer = make("plain", tmp_path)
    trainer.eval_dataset = {"a": TOKENS, "b": TOKENS}
    add_reasoning_eval(trainer, TASK, METHOD, max_answer_tokens=2)
    assert "eval_reasoning_accuracy" in trainer.evaluate()
    assert len(logged(trainer, "eval_reasoning_accuracy")) == 1


def get_evaluated_steps(trainer, name="eval_reasoning_accuracy"):
    return [entry["step"] for entry in trainer.state.log_history if name in entry]


def make_without_evaluation(output_directory, **options):
    return make("plain", output_directory, eval_dataset=None, eval_strategy="no", eval_steps=None, **options)


@pytest.mark.parametrize("kind", ["plain", "sft_trainer"])
def test_reasoning_accuracy_alone_selects_the_best_checkpoint_and_stops_early(tmp_path, kind):
    options = {"load_best_model_at_end": True, "metric_for_best_model": "reasoning_accuracy", "max_steps": 20}
    if kind == "plain":
        trainer = make_without_evaluation(tmp_path, save_strategy="best", **options)
    else:  # it saves once an epoch, and keeps one checkpoint
        rows = [{"question": "q", "thinking": "t", "attempt": "a"}] * 3
        model, tokenizer = tiny.model("llama", TOKENIZER), tiny.tokenizer(all_bytes=True)
        trainer = sft_trainer(model, tokenizer, rows, output_dir=str(tmp_path), batch_size=1, **options)
    trainer.add_callback(transformers.EarlyStoppingCallback(2))
    weights_by_step = {}

    class Grader(transformers.TrainerCallback):
        """Only the weights of step 4 are correct."""

        def on_optimizer_step(self, args, state, control, model, **kwargs):
            weights_by_step[state.global_step + 1] = model.lm_head.weight.clone()

        def __call__(self, answer, gold):
            return 4 in weights_by_step and torch.equal(trainer.model.lm_head.weight, weights_by_step[4])

        def get_fingerprint_state(self):
            return "step 4"

    trainer.add_callback(grader := Grader())
    add_reasoning_eval(trainer, TASK, METHOD, every=2, max_answer_tokens=2, grader=grader, out=tmp_path / "eval")
    trainer.train()
    assert logged(trainer, "eval_reasoning_accuracy") == [0, 100, 0, 0]
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-4")
    assert trainer.evaluate()["eval_reasoning_accuracy"] == 100
    table = Report.load(tmp_path / "eval").table()
    assert [(row["step"], row["accuracy"]) for row in table] == [(2, 0), (4, 100), (6, 0), (8, 0)]
    assert [row["thinking_tokens"] for row in table] == logged(trainer, "eval_reasoning_thinking_tokens")[:4]


@pytest.mark.parametrize(
    ("options", "expected_steps"), [({"save_strategy": "steps", "save_steps": 2}, [2, 4, 5]), ({}, [4, 5])], ids=str
)
def test_with_no_schedule_it_runs_at_checkpoints_or_epochs(tmp_path, options, expected_steps):
    trainer = make_without_evaluation(tmp_path, max_steps=5, per_device_train_batch_size=2, **options)
    add_reasoning_eval(trainer, TASK, METHOD, max_answer_tokens=2)
    trainer.train()
    assert get_evaluated_steps(trainer) == expected_steps


def test_an_interrupted_training_resumes_with_its_schedule_and_best_metric(tmp_path):
    options = {"max_steps": 6, "save_strategy": "best", "metric_for_best_model": "reasoning_accuracy"}
    trainer, interruptions = make_without_evaluation(tmp_path, **options), [KeyboardInterrupt]

    class Interrupt(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 3 and interruptions:
                raise interruptions.pop()

    trainer.add_callback(Interrupt())
    add_reasoning_eval(trainer, TASK, METHOD, every=2, max_answer_tokens=2, grader=lambda answer, gold: True)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.train(resume_from_checkpoint=True)
    assert get_evaluated_steps(trainer) == [2, 4, 6]
    assert (trainer.state.best_global_step, trainer.args.eval_strategy) == (2, "no")


def test_a_cut_opens_the_box_as_in_evaluate(tmp_path):
    callback = add_reasoning_eval(make("plain", tmp_path), TASK, METHOD, max_answer_tokens=32)
    callback.measure()
    assert all("\\boxed{" in record.answer for record in callback.report.records)


def test_several_calls_keep_their_own_metrics_schedules_and_directories(tmp_path):
    trainer = make_without_evaluation(tmp_path, max_steps=4, metric_for_best_model="reasoning_task_accuracy")
    options = {"max_answer_tokens": 2, "out": tmp_path / "eval"}
    add_reasoning_eval(trainer, TASK, METHOD, every=3, grader=lambda answer, gold: False, **options)
    add_reasoning_eval(trainer, TASK, METHOD, every=2, grader=lambda answer, gold: True, **options)
    with pytest.raises(ValueError, match="`name` is 'task'"):
        add_reasoning_eval(trainer, TASK, METHOD, name="task")
    trainer.train()
    assert get_evaluated_steps(trainer) == [3]
    assert get_evaluated_steps(trainer, "eval_reasoning_task_accuracy") == [2, 4]
    metrics = trainer.evaluate(metric_key_prefix="test")
    assert (metrics["test_reasoning_accuracy"], metrics["test_reasoning_task_accuracy"]) == (0, 100)
    assert all(name.startswith("test_") for name in metrics)
    assert [row["accuracy"] for row in Report.load(tmp_path / "eval").table()] == [0, 0]


def test_several_tasks_give_their_mean_and_their_own_metrics(tmp_path):
    trainer = make("plain", tmp_path)
    tasks = {"Easy set": TASK[:1], "hard": [TASK[1], {"question": "c", "answer": "3"}]}
    method = BudgetForcing(max_thinking_tokens=0, temperature=1.0)
    add_reasoning_eval(trainer, tasks, method, samples=2, max_answer_tokens=2, grader=lambda answer, gold: gold == "1")
    metrics = {name.removeprefix("eval_reasoning_"): value for name, value in trainer.evaluate().items()}
    assert [metrics[f"{stem}accuracy"] for stem in ("", "easy_set_", "hard_")] == [50, 100, 0]
    assert (metrics["pass_at_k"], metrics["cut"]) == (50, 100)
    assert metrics["accuracy_low"] < 50 < metrics["accuracy_high"]


@pytest.mark.parametrize("option", [{"max_answer_token": 2}, {"max_answer_tokens": -1}, {"samples": 2}], ids=str)
def test_a_bad_option_raises_before_training(tmp_path, option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
        add_reasoning_eval(make("plain", tmp_path), TASK, BudgetForcing(), **option)


def test_an_evaluation_of_other_weights_at_the_same_step_is_kept(tmp_path):
    trainer = make("plain", tmp_path)
    add_reasoning_eval(trainer, TASK, METHOD, max_answer_tokens=2, out=tmp_path / "eval")
    trainer.evaluate()
    first_records = Report.load(tmp_path / "eval").records
    trainer.model.load_state_dict(tiny.model("llama", TOKENIZER, seed=1).state_dict())
    with pytest.warns(UserWarning, match="other weights"):
        trainer.evaluate()
    assert Report.load(tmp_path / "eval/superseded/step-0.1").records == first_records
    assert Report.load(tmp_path / "eval").records != first_records


def test_completions_reach_the_console_a_file_and_the_tracker(tmp_path, capsys, monkeypatch):
    tables, trainer = [], make_without_evaluation(tmp_path, max_steps=1)
    monkeypatch.setitem(sys.modules, "trackio", SimpleNamespace(log=tables.append, Table=lambda dataframe: dataframe))
    trainer.args.report_to = ["trackio"]
    task = [{"question": "[/b]\x1b[2J", "answer": "1"}, *TASK]
    callback = add_reasoning_eval(trainer, task, METHOD, max_answer_tokens=2, log_completions=True)
    trainer.train()
    assert "[/b]\\x1b[2J" in capsys.readouterr().out
    frame = pandas.read_parquet(tmp_path / "completions/eval_reasoning_completions_00001.parquet")
    assert list(frame["thinking"]) == [record.thinking for record in callback.report.records]
    assert list(tables[0]["eval_reasoning_completions"]["question"]) == [row["question"] for row in task]


@pytest.mark.parametrize(
    "options",
    [
        {"eval_strategy": "no"},
        {"eval_strategy": "no", "metric_for_best_model": "reasoning_accuracy"},
        {"eval_strategy": "steps", "eval_steps": 2},
        {"eval_strategy": "epoch"},
    ],
    ids=str,
)
def test_jupyters_training_table_has_the_metrics(tmp_path, options):
    trainer, trackers = make("plain", tmp_path, max_steps=2, per_device_train_batch_size=4, **options), []

    class Notebook(NotebookProgressCallback):
        def on_train_end(self, *arguments, **kwargs):
            trackers.append(self.training_tracker)

    trainer.add_callback(Notebook())
    add_reasoning_eval(trainer, TASK, METHOD, every=1, max_answer_tokens=2, grader=lambda answer, gold: True)
    trainer.train()
    header, *rows = trackers[0].inner_table
    assert {"Reasoning Pass At K", "Reasoning Cut", "Reasoning Accuracy Low"} <= set(header)
    assert [row[header.index("Reasoning Accuracy")] for row in rows] == [100, 100]


def test_two_processes_with_ddp_fsdp_and_straddling_groups(tmp_path):
    assert tiny.python("-m", "tests.two_processes", tmp_path, processes=2).count("all checks passed") == 2
