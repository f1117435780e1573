"""Choose a small, hard and diverse set of reasoning traces, as s1K was chosen.

A MODEL is a Hub id, a directory, or NAME@URL for an OpenAI-compatible endpoint. NAME@URL#VARIABLE takes that
endpoint's API key from an environment variable. The same command resumes.
"""

import argparse
import re
from typing import Any, ClassVar
from urllib.parse import urlsplit

from hf_tts.cli.models import SERVED_MODEL, add_model_arguments, get_api_key, load_model, load_tokenizer
from hf_tts.cli.tasks import SOURCES, add_task_arguments, task_options
from hf_tts.cli.training import add_trace_arguments
lazy from hf_tts.training import Endpoint, LocalModel, ModelJudge, ModelLabeller, Reply, curate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help=SOURCES)
    parser.add_argument("--out", required=True, metavar="DIRECTORY", help="for data.jsonl and dropped.jsonl")
    parser.add_argument("--size", type=int, default=1000, metavar="N", help="rows to choose (default: 1000)")
    parser.add_argument("--selection", choices=("s1", "random", "diverse", "longest"), default="s1")
    parser.add_argument(
        "--benchmarks",
        nargs="*",
        metavar="TASK",
        help="to decontaminate against (default: all built-in tasks; the gated gpqa_diamond needs `hf auth login`)",
    )
    parser.add_argument("--teacher", metavar="MODEL", help="writes the traces that the source lacks")
    parser.add_argument(
        "--weak-model", action="append", default=[], metavar="MODEL", help="drop what it solves; repeatable"
    )
    parser.add_argument("--judge", metavar="MODEL", help="judges the weak models' attempts (default: the grader)")
    parser.add_argument("--labeller", metavar="MODEL", help="names each question's domain")
    parser.add_argument("--trusted", metavar="COLUMN", help="start the selection with the rows where this is true")
    parser.add_argument("--tokenizer", metavar="NAME", help="measure traces in its tokens (default: in words)")
    parser.add_argument("--api-key-env", metavar="NAME", help="the environment variable that holds the endpoints' key")
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help="for each model's reply")
    parser.add_argument("--batch-size", type=int, default=64, metavar="N", help="rows for each call of a model")
    parser.add_argument("--seed", type=int, default=0)
    add_trace_arguments(parser)
    add_task_arguments(parser)
    add_model_arguments(parser, default=None)


def main(args: argparse.Namespace) -> None:
    model_names = {args.teacher, *args.weak_model, args.judge, args.labeller} - {None}
    served = {name: match for name in model_names if (match := SERVED_MODEL.fullmatch(name))}
    shared_key_hosts = {urlsplit(match["url"]).hostname for match in served.values() if not match["variable"]}
    if args.api_key_env and len(shared_key_hosts) > 1:
        raise ValueError("`api_key_env` would send one key to several hosts. Write each MODEL as NAME@URL#VARIABLE")
    models: dict[str, Any] = {name: _create_endpoint(match, args) for name, match in served.items()}
    models |= {name: LazyModel(name, args) for name in model_names - served.keys()}
    options = {name: getattr(args, name) for name in ("size", "selection", "trusted", "seed", "batch_size", "out")}
    options |= {} if args.benchmarks is None else {"benchmarks": args.benchmarks}
    options |= {"judge": ModelJudge(models[args.judge])} if args.judge else {}
    curation = curate(
        args.source,
        teacher=models.get(args.teacher),
        weak_models=[models[name] for name in args.weak_model],
        labeller=args.labeller and ModelLabeller(models[args.labeller]),
        tokenizer=args.tokenizer and load_tokenizer(args.tokenizer, args),
        trace_column=args.trace_column,
        **options | task_options(args),
    )
    print(curation)


def _create_endpoint(match: re.Match[str], args: argparse.Namespace) -> Endpoint:
    api_key = get_api_key(match["variable"] or args.api_key_env, match["name"])
    options = {"max_tokens": args.max_new_tokens} if args.max_new_tokens else None
    return Endpoint(match["name"], match["url"], api_key, options=options)


class LazyModel:
    """A local model that is loaded on first use, after the previous one has been freed."""

    _loaded: ClassVar[dict[LazyModel, LocalModel]] = {}

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self._name, self._args, self._tokenizer = name, args, load_tokenizer(name, args)
        options = {option: getattr(args, option) for option in ("format", "seed", "max_new_tokens")}
        self._options = {option: value for option, value in options.items() if value is not None}

    def __call__(self, prompts: list[str]) -> list[Reply]:
        return self._load()(prompts)

    def __repr__(self) -> str:
        """Also the name in the cache keys of hf_tts 0.1, so it must not change."""
        return f"{self._name} {self._options} {self._args.dtype} {self._args.load_in_4bit} {self._args.load_in_8bit}"

    def get_fingerprint_state(self) -> Any:
        return self._load().get_fingerprint_state()

    def _load(self) -> LocalModel:
        if self not in self._loaded:
            self._loaded.clear()
            self._loaded[self] = LocalModel(load_model(self._name, self._args), self._tokenizer, **self._options)
        return self._loaded[self]
