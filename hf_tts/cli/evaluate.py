"""Evaluate methods on tasks, and store the run.

Repeat --method to compare several; each option belongs to the --method before it, or to all if it comes first. A list
such as --max-thinking-tokens 0,256,1024 is a sweep. The same command resumes, and with more problems, samples or
methods it computes only what is missing. For several GPUs, put `accelerate launch -m hf_tts.cli` in place of `hf-tts`.
"""

import argparse
import sys
from pathlib import Path

from hf_tts.cli.imports import import_object
from hf_tts.cli.methods import add_method_arguments, build_methods
from hf_tts.cli.models import (
    add_generation_arguments,
    add_model_arguments,
    get_generation_options,
    load_model_and_tokenizer,
)
from hf_tts.cli.tasks import SOURCES, add_task_arguments, task_options
lazy from hf_tts.evaluation.digest import compute_digest
lazy from hf_tts.evaluation.distributed import DistributedContext
lazy from hf_tts.evaluation.grading import bind_columns
lazy from hf_tts.evaluation.runner import check_evaluation, evaluate
lazy from hf_tts.evaluation.storage import check_output_directory
lazy from hf_tts.evaluation.task_sets import load_tasks
lazy from hf_tts.views.terminal import format_single_line

TASKS = "math500, aime24, aime25, amc23, minerva, olympiadbench, gsm8k, gpqa_diamond"
# A run can be resumed with other values of these, so they are not part of the default directory's name.
_UNNAMED_OPTIONS = {
    *("main", "flags", "device", "fused", "compile", "verbose"),
    *("limit", "samples", "grader", "keep_results"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tasks", nargs="+", metavar="TASK", help=f"{TASKS}, {SOURCES}")
    parser.add_argument("--out", metavar="DIRECTORY", help="(default: under runs/, named for these options)")
    parser.add_argument("--limit", type=int, metavar="N", help="take only the first N problems of each task")
    parser.add_argument("--shuffle", action="store_true", help="take those at random, by --seed")
    parser.add_argument("--samples", type=int, default=1, metavar="N", help="replies to each problem (default: 1)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--instruction", metavar="TEXT", help="follows each question (default: asks for a box)")
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.add_argument("--grader", metavar="MODULE:FUNCTION", help="your own, imported from the working directory")
    parser.add_argument(
        "--box-on-cut",
        action=argparse.BooleanOptionalAction,
        help="after a cut, open a box and end the answer with it (default: if the instruction asks for a box)",
    )
    parser.add_argument(
        "--keep-results",
        action=argparse.BooleanOptionalAction,
        help="store log-probabilities, other chains and search trees (default: yes)",
    )
    parser.add_argument(
        "--default-top-k", type=int, metavar="N", help="sample with this top-k in every method that sets no --top-k"
    )
    add_task_arguments(parser)
    add_model_arguments(parser)
    add_method_arguments(parser)
    add_generation_arguments(parser)


def main(args: argparse.Namespace) -> int:
    """Returns the exit status, which is 1 if any sample failed."""
    names = ("limit", "shuffle", "samples", "instruction", "system", "box_on_cut", "keep_results")
    given = {name: getattr(args, name) for name in names} | {"top_k": args.default_top_k}
    given["grader"] = None if args.grader is None else import_object("grader", args.grader)
    options = get_generation_options(args) | {name: value for name, value in given.items() if value is not None}
    tasks = load_tasks(args.tasks, args.seed, **task_options(args))
    methods = check_evaluation(build_methods(args), options)
    subsets = [task.subset(args.limit, shuffle=args.shuffle, seed=args.seed) for task in tasks.values()]
    for problem in (problem for task in subsets for problem in task) if "grader" in options else ():
        bind_columns(options["grader"], problem)
    output_directory = Path(args.out or _get_default_directory(args, list(tasks))).expanduser()
    check_output_directory(output_directory)

    is_main_process = DistributedContext().rank == 0
    if is_main_process:
        summary = f"{sum(map(len, subsets))} problems, {len(methods)} methods, stored in {output_directory}"
        print(format_single_line(summary), file=sys.stderr)
    report = evaluate(*load_model_and_tokenizer(args), tasks, methods, out=output_directory, **options)
    if is_main_process:
        print(report)
    return int(is_main_process and bool(report.failures))


def _get_default_directory(args: argparse.Namespace, task_names: list[str]) -> str:
    named = {name: value for name, value in vars(args).items() if name not in _UNNAMED_OPTIONS and value is not None}
    return f"runs/{'+'.join(Path(name).name for name in task_names):.100}-{compute_digest(named)[:8]}"
