"""The options that say how to read a task."""

import argparse
from typing import Any

SOURCES = "a Hub id, or a JSONL, JSON, CSV, TSV or Parquet file"


def add_task_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("task")
    group.add_argument("--question-column", metavar="NAME", help="(default: problem, question, ...)")
    group.add_argument("--answer-column", metavar="NAME", help="(default: answer, final_answer, solution, ...)")
    group.add_argument("--config", metavar="NAME", help="of a Hub dataset")
    group.add_argument(
        "--split", metavar="NAME", help="of a Hub dataset or a JSON file (default: test, or the only one)"
    )
    group.add_argument("--skip-bad-rows", action="store_true", help="skip and report rows that cannot be read")


def task_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in ("question_column", "answer_column", "config", "split")}
    return options | ({"skip_bad_rows": True} if args.skip_bad_rows else {})
