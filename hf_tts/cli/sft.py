"""Fine-tune a model on reasoning traces, with s1's recipe."""

import argparse

from hf_tts.checks import import_optional
from hf_tts.cli.models import add_model_arguments, load_tokenizer
from hf_tts.cli.tasks import SOURCES, add_task_arguments, task_options
from hf_tts.cli.training import (
    add_trace_arguments,
    add_training_arguments,
    get_trainer_options,
    load_model_for_training,
    run_training,
)
lazy from hf_tts.training.sft import get_training_format, sft_trainer
lazy from hf_tts.training.traces import load_traces


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", default="s1k", help=f"s1k (the default), s1k-1.1, {SOURCES}")
    parser.add_argument("--control", choices=("tokens", "steps"), help="train for that conditional baseline")
    parser.add_argument("--max-length", type=int, metavar="N", help="(default: 32768, or the model's context)")
    parser.add_argument("--drop-long", action="store_true", help="leave out longer rows, which are otherwise an error")
    add_training_arguments(parser, batch_size_help="sequences in an update (default: 16)")
    add_trace_arguments(parser)
    add_task_arguments(parser)
    add_model_arguments(parser)


def main(args: argparse.Namespace) -> None:
    import_optional("trl", "train")
    options = {name: getattr(args, name) for name in ("control", "max_length", "drop_long", "skip_bad_rows")}
    options |= get_trainer_options(args)
    traces = load_traces(args.data, trace_column=args.trace_column, **task_options(args))
    tokenizer = load_tokenizer(args.model, args)
    format = get_training_format(tokenizer, args.format)
    trainer = sft_trainer(load_model_for_training(args), tokenizer, traces, format=format, **options)
    examples = [[trace[name] for name in ("history", "question", "thinking", "attempt")] for trace in traces]
    run_training(trainer, args, [format.opener, format.closer, args.control, len(trainer.train_dataset), *examples])
