"""What `sft` and `rl` have in common: the trainer's options, and a run that resumes."""

import argparse
import json
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

lazy from transformers import set_seed

from hf_tts.cli.models import load_model
lazy from hf_tts.training.checkpoints import (
    SETTINGS_FILE,
    check_run_settings,
    find_last_checkpoint,
    get_run_settings,
    save_run_settings,
)


def add_training_arguments(parser: argparse.ArgumentParser, batch_size_help: str) -> None:
    parser.fromfile_prefix_chars = "@"
    parser.convert_arg_line_to_args = lambda arg_line: shlex.split(arg_line, comments=True)  # type: ignore[method-assign]
    group = parser.add_argument_group("training", "@FILE reads options from a file, as in recipes/.")
    group.add_argument("--out", required=True, metavar="DIRECTORY", help="for the checkpoints and the trained model")
    group.add_argument("--resume", action="store_true", help="continue from the last complete checkpoint in --out")
    group.add_argument("--batch-size", type=int, metavar="N", help=batch_size_help)
    group.add_argument("--lora-rank", type=int, metavar="N", help="train a LoRA adapter; with --load-in-4bit, QLoRA")
    group.add_argument("--seed", type=int, default=0)
    group.add_argument(
        "--set",
        type=_parse_setting,
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an option of TRL's config, such as learning_rate=1e-5",
    )


def add_trace_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trace-column", metavar="NAME", help="holds each whole reply (default: found by name)")


def get_trainer_options(args: argparse.Namespace) -> dict[str, Any]:
    output_directory = Path(args.out).expanduser()
    names = {path.name for path in output_directory.iterdir()} if output_directory.exists() else set()
    if args.resume and SETTINGS_FILE not in names and not any(output_directory.glob("checkpoint-*")):
        raise ValueError(f"`resume` is set, but {output_directory} holds no checkpoint")
    if not args.resume and any(SETTINGS_FILE not in name for name in names):
        raise ValueError(f"{output_directory} is not empty. Set `resume`, or choose another `out`")
    options = {"output_dir": str(output_directory), "seed": args.seed, "lora_rank": args.lora_rank}
    options |= {"batch_size": args.batch_size} if args.batch_size is not None else {}
    return options | ({"use_cpu": True} if args.device == "cpu" else {}) | dict(args.set)


def load_model_for_training(args: argparse.Namespace) -> Any:
    """The trainer moves the model to its device. Weights that will be trained in float32 are loaded in it."""
    if args.device not in (None, "cpu", "cuda"):
        raise ValueError("`device` must be cpu or cuda for training. Choose GPUs with `accelerate launch`")
    set_seed(args.seed)  # an adapter is initialized before the trainer sets the seed
    device_options: dict[str, Any] = {} if args.load_in_4bit or args.load_in_8bit else {"device_map": None}
    dtype = "float32" if args.dtype == "auto" and not args.lora_rank else args.dtype
    return load_model(args.model, args, dtype=dtype, **device_options)


def run_training(trainer: Any, args: argparse.Namespace, data: Iterable[Any]) -> None:
    """Train, or resume, and save the model. `data` identifies the examples, as in `get_run_settings`."""
    output_directory, settings = Path(trainer.args.output_dir), get_run_settings(trainer, data)
    checkpoint = find_last_checkpoint(output_directory, trainer.args.save_only_model) if args.resume else None
    if args.resume:
        check_run_settings(output_directory, settings)
    trainer.accelerator.wait_for_everyone()
    if trainer.args.should_save:
        save_run_settings(output_directory, settings)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    if trainer.is_fsdp_enabled:
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model()
    trainer.save_state()
    if trainer.is_world_process_zero():
        print(f"Saved. Try it: hf-tts run --model {shlex.quote(str(output_directory))} QUESTION")


def _parse_setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name.replace("-", "_"), json.loads({"True": "true", "False": "false", "None": "null"}.get(value, value))
    except ValueError:
        return name.replace("-", "_"), value
