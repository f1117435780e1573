"""A batch of hybrid rollouts (G=8, r=2) against TRL's own generation of 8 plain samples, on SmolLM2-135M."""

import argparse
import tempfile
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.cpu import MODEL
from benchmarks.timing import compare, describe_machine
from benchmarks.workload import UNIFORM, create_questions, create_tokenizer, rank_at_random
from hf_tts.training import SageRollouts, rl_trainer

GROUP_SIZE, PROMPT_LENGTH = 8, 128


def generate_group(trainer: Any, question: str, rollouts: SageRollouts | None) -> int:
    """Returns the number of completion tokens. With None, TRL generates them."""
    trainer.rollout_func = rollouts
    return sum(map(len, trainer._generate([[{"role": "user", "content": question}]] * GROUP_SIZE)[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=128, help="tokens of a completion")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    describe_machine()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer, [question] = create_tokenizer(model), create_questions([PROMPT_LENGTH])
    options = {
        "max_completion_length": args.length,
        "temperature": UNIFORM["temperature"],
        "beta": 0.0,
        "batch_size": 1,
        "generation_kwargs": {"suppress_tokens": tokenizer.convert_tokens_to_ids(["<eos>", "</think>"])},
    }
    with tempfile.TemporaryDirectory() as output_directory, rank_at_random():
        task = [{"question": question, "answer": "1"}]
        trainer = rl_trainer(model.train(), tokenizer, task, output_dir=output_directory, **options)
        contenders = {
            "hybrid rollouts": partial(generate_group, trainer, question, SageRollouts(max_answer_tokens=16)),
            "TRL's generation": partial(generate_group, trainer, question, None),
        }
        for dtype in (torch.float32, torch.bfloat16):  # that of trained weights, and that of LoRA's frozen ones
            model.to(dtype)
            title = f"{GROUP_SIZE} completions of {args.length} tokens to a prompt of {PROMPT_LENGTH}, in {dtype}"
            compare(title, contenders, repeats=args.repeats)


if __name__ == "__main__":
    main()
