"""Answer one question, showing the thought as it grows, or turn a file of prompts into JSONL.

With --prompts, standard output gets a line for each prompt, in order. The line of a prompt that fails has its `error`,
the other prompts still run, and the exit status is 1.
"""

import argparse
import json
import secrets
import sys
import time
from dataclasses import asdict
from typing import Any

from hf_tts.cli.methods import add_method_arguments, build_methods
from hf_tts.cli.models import (
    add_generation_arguments,
    add_model_arguments,
    get_generation_options,
    load_model_and_tokenizer,
)
from hf_tts.thinking.records import Result
lazy from hf_tts.cli.prompt_files import STDIN, PromptRow, read_prompt_rows, read_text
lazy from hf_tts.engine.batch import run_requests
lazy from hf_tts.engine.collection import get_occurrence_indices
lazy from hf_tts.engine.input_processor import InputProcessor
lazy from hf_tts.engine.request import RequestInput
lazy from hf_tts.evaluation.tasks.cells import add_system_message
lazy from hf_tts.generation import generate
lazy from hf_tts.methods.base import Method
lazy from hf_tts.thinking.vocabulary import Vocabulary
lazy from hf_tts.views.terminal import TerminalStreamer, escape_control_characters

_MAX_RANDOM_SEED = 1_000_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("question", nargs="?", help="(default: all of standard input, as with -)")
    source.add_argument(
        "--prompts",
        metavar="FILE",
        help="a text file with a question on each line (- is standard input), or JSONL, JSON, CSV, TSV or Parquet",
    )
    parser.add_argument("--question-column", metavar="NAME", help="of --prompts (default: question, prompt, ...)")
    parser.add_argument("--system", metavar="TEXT", help="the system message")
    parser.add_argument("--seed", type=int, help="(default: a new one each time)")
    parser.add_argument("--json", action="store_true", help="print the result as JSON, and nothing else")
    add_model_arguments(parser)
    add_method_arguments(parser)
    add_generation_arguments(parser)


def main(args: argparse.Namespace) -> int:
    """Returns the exit status, which is 1 if any prompt of a file failed."""
    if args.seed is None:
        args.seed = secrets.randbelow(_MAX_RANDOM_SEED)
    rows = [_read_question(args)] if args.prompts is None else read_prompt_rows(args.prompts, args.question_column)
    (method, *other_methods), options = build_methods(args), get_generation_options(args)
    if other_methods:
        raise ValueError("`run` takes one method, with one value for each option. To compare several, use `eval`")
    if args.prompts is None:
        _answer_question(args, rows[0], method, options)
        return 0
    failure_count = _answer_file(args, rows, method, options)
    if failure_count:
        print(f"hf-tts: {failure_count} of {len(rows)} prompts failed. Their lines have `error`", file=sys.stderr)
    return int(failure_count > 0)


def _read_question(args: argparse.Namespace) -> PromptRow:
    if args.question_column:
        raise ValueError("`question_column` needs `prompts`")
    if args.question is None and sys.stdin.isatty():
        raise ValueError("give a question as an argument or on standard input, or a file as `prompts`")
    question = read_text(STDIN).strip() if args.question in (None, STDIN) else args.question
    if not question.strip():
        raise ValueError("the question is empty")
    return PromptRow(question, [], {})


def _build_chat(row: PromptRow, system: str | None) -> list[dict[str, Any]]:
    return [*add_system_message(row.messages, system), {"role": "user", "content": row.question}]


def _answer_question(args: argparse.Namespace, row: PromptRow, method: Method, options: dict[str, Any]) -> None:
    model, tokenizer = load_model_and_tokenizer(args)
    streamer = None if args.json else TerminalStreamer(Vocabulary.from_tokenizer(tokenizer), sys.stdout)
    start_time = time.perf_counter()
    [result] = generate(model, tokenizer, [_build_chat(row, args.system)], method, streamer=streamer, **options)
    seconds, best = time.perf_counter() - start_time, result.best
    if args.json:
        _print_json(_get_result_fields(args, method, result) | {"seconds": seconds})
        return
    print(f"\nAnswer{'' if best.finished else ' (cut short)'}: {escape_control_characters(best.answer or '')}")
    print(
        f"{best.thinking_tokens} thinking tokens, {best.answer_tokens} answer tokens, {result.generated_tokens} "
        f"generated in all, {seconds:.1f} seconds, seed {args.seed}"
    )


def _answer_file(args: argparse.Namespace, rows: list[PromptRow], method: Method, options: dict[str, Any]) -> int:
    """Print each line as soon as all earlier ones are printed, and return the number of failed prompts."""
    seed, engine_options = options.pop("seed"), options.pop("engine")
    processor = InputProcessor(*load_model_and_tokenizer(args), **options)
    pending_lines: dict[int, dict[str, Any]] = {}
    next_index = failure_count = 0

    def add_outcome(index: int, outcome: Result | Exception | str) -> None:
        nonlocal next_index, failure_count
        line = {"index": index, "question": rows[index].question, "columns": rows[index].columns}
        if isinstance(outcome, Result):
            pending_lines[index] = line | _get_result_fields(args, method, outcome) | {"error": None}
        else:
            error = outcome if isinstance(outcome, str) else f"{type(outcome).__name__}: {outcome}"
            pending_lines[index] = line | {"answer": None, "error": error}
            failure_count += 1
        while next_index in pending_lines:
            _print_json(pending_lines.pop(next_index))
            next_index += 1

    states = {}
    for index, row in enumerate(rows):
        if row.error:
            add_outcome(index, row.error)
            continue
        try:
            chat = _build_chat(row, args.system)
            states[index] = processor.build_prompt_state(chat, processor.render_prompt(chat, method.instruction))
        except Exception as error:  # a chat template can raise any type
            add_outcome(index, error)
    row_indices, sample_indices = list(states), get_occurrence_indices(s.token_ids.tobytes() for s in states.values())
    try:
        run_requests(
            processor.model,
            (RequestInput(state, [(method.run, sample)]) for state, sample in zip(states.values(), sample_indices)),
            seed,
            engine_options,
            on_result=lambda request_index, _, outcome: add_outcome(row_indices[request_index], outcome),
            total=len(states),
            progress=not sys.stdout.isatty(),  # the bar would overwrite the lines
        )
    finally:  # after an interruption, keep the results that were waiting for an earlier one
        for index in sorted(pending_lines):
            _print_json(pending_lines[index])
    return failure_count


def _get_result_fields(args: argparse.Namespace, method: Method, result: Result) -> dict[str, Any]:
    """The method's `details` come last, and replace no other field."""
    cost_names = "generated_tokens", "speculative_tokens", "forward_passes", "seconds"
    values = {"model": args.model, "method": method.label, "seed": args.seed} | asdict(result.best)
    values |= {"answer_tokens": result.best.answer_tokens} | {name: getattr(result, name) for name in cost_names}
    reserved_names = {*values, "index", "question", "columns", "error"}
    return values | {name: value for name, value in result.details.items() if name not in reserved_names}


def _print_json(values: dict[str, Any]) -> None:
    text = json.dumps(values, default=lambda value: value.tolist() if hasattr(value, "tolist") else repr(value))
    print(text, flush=True)
