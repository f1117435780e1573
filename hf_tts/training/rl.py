"""SAGE-RL's recipe and data, on TRL's `GRPOTrainer`."""

import re
from typing import Any

from transformers import PreTrainedTokenizerBase

from hf_tts.answers import last_box, require_grader
from hf_tts.checks import check_choice, check_count, import_optional
from hf_tts.evaluation import Problem, Task, load_task
from hf_tts.evaluation.runner import INSTRUCTION
from hf_tts.evaluation.sources import read_rows
from hf_tts.evaluation.tasks import build_prompt, get_cell_text
from hf_tts.thinking.delimiters import to_messages
from hf_tts.thinking.formats import resolve_format
from hf_tts.training.recipes import create_config, create_trainer
from hf_tts.training.rollouts import SageRollouts, check_generation_backend, correctness_reward

PAPER_DATA = "dapo-math"
_DAPO, _MATH = "BytedTsinghua-SIA/DAPO-Math-17k", "DigitalLearningGmbH/MATH-lighteval"
_DAPO_WRAPPER = re.compile(r"\ASolve the following math problem[^\n]*\n\n|\n\nRemember to put your answer[^\n]*\Z")
_CHINESE = re.compile("[\u4e00-\u9fff]")

# TRL counts updates, and there are two for each of the paper's 600 batches and 50 warm-up batches.
RECIPE = {
    "num_generations": 8,
    "num_iterations": 2,
    "max_steps": 1200,
    "warmup_steps": 100,
    "learning_rate": 1e-6,
    "lr_scheduler_type": "constant_with_warmup",
    "loss_type": "grpo",
    "beta": 0.001,
    "use_bias_correction_kl": False,
    "entropy_coef": 0.001,
    "max_completion_length": 8192,
    "temperature": 1.0,
    "disable_dropout": True,
    "save_steps": 100,
}
ALGORITHMS = {
    "grpo": {"importance_sampling_level": "token", "epsilon": 0.2},
    "gspo": {"importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
}


def rl_trainer(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    task: Any = PAPER_DATA,
    *,
    algorithm: str = "grpo",
    rollouts: SageRollouts | None = None,
    batch_size: int = 32,
    lora_rank: int | None = None,
    instruction: str = INSTRUCTION,
    **config: Any,
) -> Any:
    """A `GRPOTrainer` set up for SAGE-GRPO or SAGE-GSPO. Call its `train`.

    Trainable weights in half precision are converted to float32, in place.

    Args:
        task: `dapo-math`, the paper's data, or anything that `load_task` takes.
        rollouts: By default, two of each group come from SAGE(2, 2).
        batch_size: Problems in a batch, over all processes.
        **config: `GRPOConfig` options, which replace the paper's.
    """
    trl, rollouts = import_optional("trl", "train"), rollouts or SageRollouts()
    check_choice("algorithm", algorithm, ALGORITHMS)
    check_count("batch_size", batch_size, minimum=1)
    check_generation_backend(config)
    require_grader()
    resolve_format(tokenizer, rollouts.format).save_to(tokenizer)
    settings: dict[str, Any] = RECIPE | ALGORITHMS[algorithm] | config
    args = create_config(trl.GRPOConfig, batch_size * settings["num_generations"], settings)
    dataset = rl_dataset(task, instruction)
    if len(dataset) < (problems_per_batch := args.generation_batch_size // args.num_generations):
        raise ValueError(f"`batch_size` is {problems_per_batch}, but the task has only {len(dataset)} problems")
    return create_trainer(
        trl.GRPOTrainer,
        model,
        lora_rank,
        reward_funcs=correctness_reward,
        args=args,
        train_dataset=dataset,
        processing_class=tokenizer,
        rollout_func=rollouts,
    )


def rl_dataset(task: Any = PAPER_DATA, instruction: str = INSTRUCTION) -> Any:
    """A task as a `Dataset` with the columns `prompt`, `answer` and `accepted_answers`, for `correctness_reward`."""
    rows = [
        {
            "prompt": to_messages(build_prompt(problem, instruction)),
            "answer": problem.answer,
            "accepted_answers": list(problem.accepted_answers),
        }
        for problem in load_training_task(task)
    ]
    return import_optional("datasets", "train").Dataset.from_list(rows)


def load_training_task(task: Any, **options: Any) -> Task:
    """As `load_task`, and `dapo-math` is DAPO's English problems and MATH's levels 3 to 5, each once."""
    if not (isinstance(task, str) and task == PAPER_DATA):
        return load_task(task, **options)
    answers = {}
    for row in read_rows(_DAPO, split="train"):
        if not _CHINESE.search(question := _DAPO_WRAPPER.sub("", get_cell_text(row["prompt"])).strip()):
            answers[question] = get_cell_text(row["reward_model"])
    for row in read_rows(_MATH, split="train"):
        if str(row["level"])[-1] in "345" and (answer := last_box(row["solution"])):
            answers[row["problem"].strip()] = answer
    return Task(PAPER_DATA, [Problem(question, answer) for question, answer in answers.items()])
