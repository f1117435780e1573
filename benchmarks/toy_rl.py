"""GRPO, SAGE-GRPO and SAGE-GSPO on a toy: a two-layer reasoner that adds three digits, and overthinks.

It is first taught on traces that work the sum out, sometimes wrongly, and then go over it again any number of times.
The answer repeats the last result. Each RL run then starts from that model, with the 0/1 reward alone.
"""

import argparse
import contextlib
import io
import json
import random
import tempfile
from itertools import product
from pathlib import Path
from statistics import fmean

import datasets
from matplotlib.figure import Figure
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, set_seed

from hf_tts import Sage, Sampling
from hf_tts.evaluation import Problem, Task
from hf_tts.training import SageRollouts, add_reasoning_eval, rl_trainer, sft_trainer

SLIP, AGAIN = 0.3, 0.6  # how often a trace gets a sum wrong, and how often it then starts over
METHODS = {"GRPO": ("grpo", None), "SAGE-GRPO": ("grpo", Sage(num_chains=2)), "SAGE-GSPO": ("gspo", Sage(num_chains=2))}
QUIET = {"disable_tqdm": True, "save_strategy": "no", "activation_checkpointing": False, "use_cpu": True}
LENGTHS = {"max_answer_tokens": 3}
MAX_TOKENS = 64

Curve = list[tuple[int, float, float]]  # batches, accuracy, thinking tokens


def make_tokenizer() -> PreTrainedTokenizerFast:
    words = [
        "<eos>",
        "<pad>",
        "<think>",
        "</think>",
        "Q",
        "A",
        "Wait",
        "+",
        "=",
        "\n",
        "\n\n",
        "a",
        *map(str, range(20)),
    ]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="a"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"</?\w+>|Wait|\d+|\n\n|[\s\S]"), "isolated")
    backend.decoder = decoders.Fuse()
    template = "Q{{ messages[0].content }}{% if add_generation_prompt %}A<think>\n{% endif %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", pad_token="<pad>", chat_template=template
    )


def trace(question: str, generator: random.Random) -> dict[str, str]:
    a, b, c = map(int, question.split("+"))
    steps = []
    while not steps or (generator.random() < AGAIN and len(steps) < 5):
        total = a + b + c + (generator.choice([1, 2]) if generator.random() < SLIP else 0)
        steps.append(f"{a}+{b}={a + b}+{c}={total}")
    return {"question": question, "thinking": "\n\nWait".join(steps), "attempt": str(total)}


def teach(train: Task, output_directory: str) -> None:
    set_seed(0)
    tokenizer, generator = make_tokenizer(), random.Random(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = AutoModelForCausalLM.from_config(
        LlamaConfig(vocab_size=len(tokenizer), eos_token_id=0, pad_token_id=1, **sizes)
    )
    traces = [trace(problem.question, generator) for problem in train for _ in range(40)]
    options = {"batch_size": 32, "per_device_train_batch_size": 32, "learning_rate": 3e-3, "num_train_epochs": 5}
    trainer = sft_trainer(model, tokenizer, traces, output_dir=output_directory, **options | QUIET)
    trainer.train()
    trainer.save_model()


def reinforce(name: str, seed: int, batches: int, train: Task, held_out: Task, output_directory: str) -> Curve:
    algorithm, search = METHODS[name]
    trainer = rl_trainer(
        AutoModelForCausalLM.from_pretrained(output_directory),
        make_tokenizer(),
        train,
        algorithm=algorithm,
        rollouts=SageRollouts(search, **LENGTHS),
        instruction="",
        batch_size=8,
        per_device_train_batch_size=64,
        max_steps=2 * batches,
        warmup_steps=4,
        learning_rate=2e-4,
        max_completion_length=MAX_TOKENS,
        seed=seed,
        output_dir=output_directory,
        **QUIET,
    )
    options = {"samples": 8, "seed": seed, "instruction": "", "max_new_tokens": MAX_TOKENS} | LENGTHS
    evaluation = add_reasoning_eval(trainer, held_out, Sampling(), every=2 * batches // 4, **options)
    evaluation.measure()
    history = list(trainer.state.log_history)
    trainer.train()
    entries = [entry for entry in history + trainer.state.log_history if "eval_reasoning_accuracy" in entry]
    return [(e["step"] // 2, e["eval_reasoning_accuracy"], e["eval_reasoning_thinking_tokens"]) for e in entries]


def plot(curves: dict[str, list[Curve]], path: Path) -> None:
    figure = Figure((9, 3.4), dpi=130, layout="constrained")
    for column, (axes, label) in enumerate(
        zip(figure.subplots(1, 2), ("held-out accuracy (%)", "thinking tokens")), start=1
    ):
        for number, (name, runs) in enumerate(curves.items()):
            batches, values = [point[0] for point in runs[0]], [[point[column] for point in run] for run in runs]
            axes.plot(batches, list(map(fmean, zip(*values))), f"C{number}o-", label=name)
            for own in values:
                axes.plot(batches, own, f"C{number}", alpha=0.25, linewidth=1)
        axes.set(xlabel="batches", ylabel=label)
    axes.legend(frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--batches", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("runs/toy-rl"))
    args = parser.parse_args()
    datasets.disable_progress_bars()
    problems = [Problem("+".join(map(str, digits)), str(sum(digits))) for digits in product(range(6), repeat=3)]
    task = Task("sums", problems).subset(None, shuffle=True)
    held_out, train = task[:36], task[36:]

    curves: dict[str, list[Curve]] = {name: [] for name in METHODS}
    with tempfile.TemporaryDirectory() as output_directory:
        with contextlib.redirect_stdout(io.StringIO()):
            teach(train, output_directory)
        for seed, name in product(range(args.seeds), METHODS):
            with contextlib.redirect_stdout(io.StringIO()):
                curves[name].append(curve := reinforce(name, seed, args.batches, train, held_out, output_directory))
            print(
                name,
                f"seed {seed}:",
                "  ".join(f"{accuracy:.0f}% at {tokens:.0f}" for _, accuracy, tokens in curve),
                flush=True,
            )
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "curves.json").write_text(json.dumps(curves))
    plot(curves, args.out / "curves.png")


if __name__ == "__main__":
    main()
