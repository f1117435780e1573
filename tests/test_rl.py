"""SAGE-RL."""

import copy
import json
from dataclasses import dataclass, field

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM, TrainerCallback

from hf_tts import Sage
from hf_tts.cli import main
from hf_tts.evaluation import Problem
from hf_tts.training import SageRollouts, correctness_reward, rl_dataset, rl_trainer, rollouts
from tests import tiny

TASK = [{"question": question, "answer": "1"} for question in ("a", "tree", "nut", "is it")]
SHORT = SageRollouts(Sage(num_chains=2, max_step_tokens=3), max_answer_tokens=3)


@dataclass
class Recorded:
    """Keeps each batch of rollouts."""

    inner: SageRollouts
    outputs: list = field(default_factory=list)
    format = None

    def __call__(self, prompts, trainer):
        self.outputs.append(self.inner(prompts, trainer))
        return self.outputs[-1]


def make(output_directory, model=None, **options):
    tokenizer = tiny.tokenizer()
    defaults = {
        "rollouts": SHORT,
        "batch_size": 2,
        "num_generations": 4,
        "per_device_train_batch_size": 8,
        "max_completion_length": 16,
    }
    defaults |= {
        "beta": 0.0,
        "warmup_steps": 0,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "disable_tqdm": True,
        "use_cpu": True,
    }
    return rl_trainer(
        model or tiny.model("llama", tokenizer),
        tokenizer,
        TASK,
        instruction="",
        output_dir=str(output_directory),
        **defaults | options,
    )


@pytest.fixture(autouse=True)
def varied_rewards(monkeypatch):
    """A random model is never right, and equal rewards would give no gradient."""
    monkeypatch.setattr(rollouts, "grade", lambda answer, gold: len(answer) % 2)


def logprobs(model, prompt, completion):
    distributions = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return distributions[range(len(completion)), completion], -(distributions.exp() * distributions).sum(-1)


@pytest.mark.parametrize("algorithm", ["grpo", "gspo"])
def test_the_second_updates_gradient_is_that_of_the_papers_objective(tmp_path, algorithm):
    tiny.model("llama", tiny.tokenizer()).save_pretrained(tmp_path / "model")
    recorded, seen = Recorded(SHORT), []

    class Spy(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
            seen.append((copy.deepcopy(model.state_dict()), [p.grad.clone() for p in model.parameters()]))

    options = {"algorithm": algorithm, "beta": 0.001, "max_steps": 2, "max_grad_norm": 1e9, "rollouts": recorded}
    trainer = make(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path / "model"), **options)
    trainer.add_callback(Spy())
    trainer.train()
    [batch], (weights, gradients) = recorded.outputs, seen[1]
    old, new = (AutoModelForCausalLM.from_pretrained(tmp_path / "model") for _ in range(2))
    new.load_state_dict(weights)

    rewards = torch.tensor([len(answer) % 2 for answer in batch["rollout_answer"]], dtype=torch.float).view(2, 4)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).flatten()
    low, high = (0.2, 0.2) if algorithm == "grpo" else (3e-4, 4e-4)
    objectives, entropies, clipped = [], [], 0
    for prompt, completion, mask, advantage in zip(
        batch["prompt_ids"], batch["completion_ids"], batch["env_mask"], advantages
    ):
        chosen = torch.tensor(mask).bool()
        assert not chosen[:2].any()  # the forced opener
        now, entropy = (values[chosen] for values in logprobs(new, prompt, completion))
        before = logprobs(old, prompt, completion)[0][chosen].detach()
        ratio = (now - before).exp() if algorithm == "grpo" else (now - before).mean().exp()
        surrogate = torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)
        clipped += int((surrogate != ratio * advantage).sum())
        divergence = (before - now).exp() - (before - now) - 1
        objectives.append((surrogate - 0.001 * divergence).mean())
        entropies.append(entropy)
    (-torch.stack(objectives).mean() - 0.001 * torch.cat(entropies).mean()).backward()
    assert clipped
    for parameter, gradient in zip(new.parameters(), gradients):
        torch.testing.assert_close(gradient, parameter.grad, atol=2e-6, rtol=1e-3)


def test_rollouts_are_hybrid_and_come_from_the_current_weights(tmp_path):
    trainer, prompts = make(tmp_path, max_steps=2), [[{"role": "user", "content": "a"}]] * 4
    trainer.model.train()
    before = SHORT(prompts, trainer)
    assert before["rollout_source"] == ["sage", "sage", "sampled", "sampled"]
    assert all(len(ids) == len(mask) <= 16 for ids, mask in zip(before["completion_ids"], before["env_mask"]))
    assert SHORT(prompts, trainer) == before
    other = make(tmp_path, tiny.model("llama", tiny.tokenizer(), seed=1))
    trainer.model.load_state_dict(other.model.train().state_dict())
    assert before != SHORT(prompts, trainer) == SHORT(prompts, other)
    trainer.model.eval()
    assert set(SHORT(prompts, trainer)["rollout_source"]) == {"sampled"}


def test_a_resumed_run_ends_with_the_same_weights(tmp_path):
    whole = make(tmp_path, max_steps=4, save_steps=2)
    whole.train()
    resumed = make(tmp_path, max_steps=4, save_steps=2)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    for actual, expected in zip(resumed.model.parameters(), whole.model.parameters()):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_the_reward_is_of_the_answer_alone_and_is_logged_by_source(monkeypatch):
    monkeypatch.undo()
    logs = {}
    columns = {
        "rollout_source": ["sage", "sampled", "sampled"],
        "rollout_thinking_tokens": [2, 10, 20],
        "rollout_answer_tokens": [1, 2, 4],
    }
    rewards = correctness_reward(
        answer=["4"] * 3, rollout_answer=[r"\boxed{4}", None, "4"], log_metric=logs.__setitem__, **columns
    )
    assert rewards == [1, 0, 1]
    assert list(logs.items()) == [
        *(("sage/reward", 1), ("sage/thinking_tokens", 2), ("sage/answer_tokens", 1)),
        *(("sampled/reward", 0.5), ("sampled/thinking_tokens", 15), ("sampled/answer_tokens", 3)),
    ]


def test_bfloat16_weights_train_at_the_recipes_learning_rate(tmp_path):
    model = tiny.model("llama", tiny.tokenizer()).bfloat16()
    assert tiny.train_and_get_changed_fraction(make(tmp_path, model, learning_rate=1e-6, max_steps=2)) > 0.99


def test_use_vllm_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="`use_vllm` must be False"):
        make(tmp_path, use_vllm=True)
    trainer = make(tmp_path)
    trainer.args.use_vllm = True  # as in a user's own GRPOTrainer
    with pytest.raises(ValueError, match="`use_vllm` must be False"):
        SHORT(["a"] * 4, trainer)


def test_system_messages_and_accepted_answers_reach_training(monkeypatch):
    monkeypatch.undo()
    system = {"role": "system", "content": "Be brief."}
    [row] = rl_dataset([Problem("q", "1", messages=[system], accepted_answers=["2"])], instruction="")
    assert row["prompt"] == [system, {"role": "user", "content": "q"}]
    columns = {name: [value] for name, value in row.items()} | {"rollout_source": ["sage"]}
    lengths = {"rollout_thinking_tokens": [1], "rollout_answer_tokens": [1]}
    assert correctness_reward(rollout_answer=["2"], log_metric={}.__setitem__, **columns, **lengths) == [1]


def test_the_papers_data(monkeypatch):
    def dapo(question):
        wrapped = f"Solve the following math problem step by step.\n\n{question}\n\nRemember to put your answer last."
        return {"prompt": [{"role": "user", "content": wrapped}], "reward_model": {"ground_truth": "34"}}

    math = [{"problem": f"m{level}", "level": f"Level {level}", "solution": r"So \boxed{1}"} for level in "23?"]
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, *_, **__: [dapo("d"), dapo("d"), dapo("求")] if "DAPO" in name else math
    )
    assert [(row["prompt"][0]["content"], row["answer"]) for row in rl_dataset(instruction="")] == [
        ("d", "34"),
        ("m3", "1"),
    ]


@pytest.mark.parametrize("extra", [["--algorithm", "gspo"], ["--lora-rank", "2", "--num-chains", "0"]], ids=str)
def test_the_recipe_at_toy_size(saved, tmp_path, extra):
    (tmp_path / "task.json").write_text(json.dumps(TASK))
    toy = f"--model {saved} --data {tmp_path}/task.json --out {tmp_path}/out"
    toy += " --batch-size 1 --set max_completion_length=16"
    toy += " --set logging_steps=1 --set save_steps=2 --set per_device_train_batch_size=8"
    command = ["rl", f"@{tiny.ROOT}/recipes/sage-rl.args", *toy.split(), *extra]
    assert main([*command, "--set", "max_steps=2"]) == 0
    assert main([*command, "--set", "max_steps=4", "--resume"]) == 0
    history = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in history if "sampled/thinking_tokens" in entry] == [1, 3]
    assert ("sage/reward" in history[0]) == ("gspo" in extra)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["s1", "sage-rl"])
def test_the_recipes_under_accelerate_launch(saved, tmp_path, recipe):
    """On CPUs accelerate reads the FSDP config, but runs the two processes as DDP."""
    (tmp_path / "data.json").write_text(json.dumps([row | {"thinking": "hm", "attempt": "1"} for row in TASK]))
    launch = "-m accelerate.commands.launch --config_file recipes/fsdp.yaml --num_processes 2"
    launch += " --mixed_precision no -m hf_tts.cli"
    toy = f"@recipes/{recipe}.args --model {saved} --data {tmp_path}/data.json --out {tmp_path}/out"
    toy += " --batch-size 2 --set max_steps=2"
    command = f"sft {toy}" if recipe == "s1" else f"rl {toy} --set max_completion_length=16"
    tiny.python(*launch.split(), *command.split())
    assert (tmp_path / "out/model.safetensors").exists()
