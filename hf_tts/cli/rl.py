"""Train a reasoning model with SAGE-RL: GRPO or GSPO, in which some rollouts come from a search."""

import argparse

from hf_tts.checks import import_optional
from hf_tts.cli.models import add_model_arguments, load_tokenizer
from hf_tts.cli.tasks import SOURCES, add_task_arguments, task_options
from hf_tts.cli.training import add_training_arguments, get_trainer_options, load_model_for_training, run_training
lazy from hf_tts.methods import Sage
lazy from hf_tts.thinking.formats import resolve_format
lazy from hf_tts.training.rl import load_training_task, rl_trainer
lazy from hf_tts.training.rollouts import SageRollouts, check_generation_backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", default="dapo-math", help=f"dapo-math (the paper's), a benchmark's name, {SOURCES}")
    parser.add_argument("--algorithm", choices=("grpo", "gspo"), default="grpo")
    parser.add_argument("--width", type=int, default=2, metavar="N", help="the search's beams (default: 2)")
    parser.add_argument(
        "--num-chains",
        type=int,
        default=2,
        metavar="N",
        help="rollouts in a group that come from it; 0 is plain GRPO (default: 2)",
    )
    parser.add_argument("--max-answer-tokens", type=int, metavar="N", help="(default: up to 1024)")
    add_training_arguments(parser, batch_size_help="problems in a batch (default: 32)")
    add_task_arguments(parser)
    add_model_arguments(parser)


def main(args: argparse.Namespace) -> None:
    import_optional("trl", "train")
    search = Sage(width=args.width, num_chains=args.num_chains) if args.num_chains else None
    options = get_trainer_options(args)
    check_generation_backend(options)
    task, tokenizer = load_training_task(args.data, **task_options(args)), load_tokenizer(args.model, args)
    rollouts = SageRollouts(search, args.max_answer_tokens, resolve_format(tokenizer, args.format))
    model = load_model_for_training(args)
    trainer = rl_trainer(model, tokenizer, task, algorithm=args.algorithm, rollouts=rollouts, **options)
    run_training(trainer, args, trainer.train_dataset)
