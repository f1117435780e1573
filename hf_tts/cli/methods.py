"""The options that choose methods.

Each belongs to the `--method` before it, or to all if it comes before the first. A list of numbers makes a sweep.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import MISSING, fields
from functools import cache, partial
from itertools import pairwise, product
from typing import Any

lazy from transformers import AutoConfig

from hf_tts.cli.imports import import_object
from hf_tts.cli.method_flags import Flag, get_builtin_methods, get_flags
from hf_tts.cli.models import load_model, load_tokenizer
lazy from hf_tts import methods

DEFAULT_METHOD = "budget-forcing"
_VOTES_FLAG = Flag(int, "Take the majority of this many runs of the method.", False)
_REWARD_FLAG = Flag(str, "A reward model's Hub id or directory. By default a thought's reward is its Φ.", False)


class _Collect(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        groups = namespace.methods = namespace.methods or [{}]
        if self.dest == "method":
            groups.append({})
        groups[-1].setdefault(self.dest, []).append(
            not option_string.startswith("--no-") if self.nargs == 0 else values
        )


def add_method_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(methods=None)
    group, builtins = parser.add_argument_group("method"), get_builtin_methods()
    help = f"{', '.join(builtins)}, or your own as module:Class (default: {DEFAULT_METHOD})"
    group.add_argument("--method", action=_Collect, metavar="NAME", help=help)
    owners: dict[str, dict[Flag, list[str]]] = {}
    for method_name, cls in builtins.items():
        for name, flag in _get_method_flags(cls).items():
            owners.setdefault(name, {}).setdefault(flag, []).append(method_name)
    for name, variants in owners.items():
        is_common = sum(map(len, variants.values())) == len(builtins)
        helps = [f"{', '.join(names)}: {flag.help}" for flag, names in variants.items()]
        flag = next(iter(variants))
        _add_flag(group, name, flag, flag.help if is_common else " ".join(helps))


def add_user_method_arguments(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """Add the flags of each `--method module:Class` in `argv`."""
    words = [part for word in argv for part in (word.split("=", 1) if word.startswith("--method=") else [word])]
    for reference in [value for option, value in pairwise(words) if option == "--method" and ":" in value]:
        group = parser.add_argument_group(reference)
        for name, flag in get_flags(_find_method(reference)).items():
            existing = parser._option_string_actions.get(_get_option(name))
            if existing and not isinstance(existing, _Collect):
                raise ValueError(f"the field {name!r} of {reference} has the name of the option {_get_option(name)}")
            if not existing:
                _add_flag(group, name, flag, flag.help)
            if flag.value_type is bool and _get_option(f"no_{name}") not in parser._option_string_actions:
                group.add_argument(
                    _get_option(f"no_{name}"), dest=name, action=_Collect, nargs=0, help=argparse.SUPPRESS
                )


def build_methods(args: argparse.Namespace) -> list[Any]:
    built, load_reward_model = [], cache(partial(_load_reward_model, args))
    shared, *groups = args.methods or [{}]
    for group in groups or [{}]:
        [method_name] = group.get("method", [DEFAULT_METHOD])
        cls = _find_method(method_name)
        flags, texts = _get_method_flags(cls), {k: v for k, v in (shared | group).items() if k != "method"}
        if unknown := texts.keys() - flags.keys():
            raise ValueError(f"`{min(unknown)}` is not an option of --method {method_name}")
        sweeps = {name: _parse_values(name, flags[name], values) for name, values in texts.items()}
        for values in product(*sweeps.values()):
            built.append(_build_method(cls, method_name, dict(zip(sweeps, values)), load_reward_model))
    return built


def _get_method_flags(cls: Any) -> dict[str, Flag]:
    """Its own flags, and those that wrap it in a vote."""
    vote_flags = get_flags(methods.MajorityVote)
    vote_flags = {name: vote_flags[name] for name in vote_flags.keys() - methods.Method.__dataclass_fields__.keys()}
    del vote_flags["samples"]
    reward_flags = {"reward": _REWARD_FLAG} if "reward" in cls.__dataclass_fields__ else {}
    return reward_flags | get_flags(cls) | {"votes": _VOTES_FLAG} | dict(sorted(vote_flags.items()))


def _get_option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _add_flag(group: Any, name: str, flag: Flag, help: str) -> None:
    values = {"nargs": 0} if flag.value_type is bool else {"metavar": "TEXT" if flag.value_type is str else "N"}
    help += " Repeat the option to give several." * flag.accepts_list
    group.add_argument(_get_option(name), action=_Collect, help=help.replace("%", "%%"), **values)


def _find_method(name: str) -> Any:
    if ":" not in name:
        if name not in (builtins := get_builtin_methods()):
            raise ValueError(f"`method` must be one of {', '.join(builtins)}, or module:Class, but is {name!r}")
        return builtins[name]
    cls = import_object("method", name)
    if not (isinstance(cls, type) and issubclass(cls, methods.Method)):
        raise ValueError(f"`method` {name} must be a subclass of hf_tts.Method, but is {cls!r:.80}")
    return cls


def _parse_values(name: str, flag: Flag, texts: list[Any]) -> list[Any]:
    """The values of a sweep."""
    values = texts
    if flag.value_type in (int, float):
        parts = [part for text in texts for part in text.split(",")]
        if any(part[:1] == "0" and part[1:2].isdigit() for part in parts):
            raise ValueError(f"commas separate the values of a sweep, so write `{name}` {texts[0]!r} without them")
        try:
            values = [flag.value_type(part) for part in parts]
        except ValueError:
            kind = "an integer" if flag.value_type is int else "a number"
            raise ValueError(
                f"`{name}` must be {kind}, or several between commas, but is {','.join(texts)!r}"
            ) from None
    return [values] if flag.accepts_list and (len(values) > 1 or flag.value_type is not str) else values


def _build_method(cls: Any, name: str, options: dict[str, Any], load_reward_model: Callable[[str], Any]) -> Any:
    own_names, vote_options = cls.__dataclass_fields__.keys(), {}
    if "votes" in options and "votes" not in own_names:
        vote_names = options.keys() & (
            methods.MajorityVote.__dataclass_fields__.keys() - {"temperature", "top_p", "top_k"}
        )
        vote_options = {"samples": options.pop("votes")} | {key: options.pop(key) for key in vote_names}
    if unused := options.keys() - own_names:
        raise ValueError(f"`{min(unused)}` needs `votes` with --method {name}")
    for field in fields(cls):
        if field.default is MISSING and field.default_factory is MISSING and field.name not in options:
            raise ValueError(f"--method {name} needs `{field.name}`")
    if "reward" in options and "reward" not in get_flags(cls):
        options["reward"] = load_reward_model(options["reward"])
    return methods.MajorityVote(method=cls(**options), **vote_options) if vote_options else cls(**options)


def _load_reward_model(args: argparse.Namespace, name: str) -> Any:
    architectures = AutoConfig.from_pretrained(name, trust_remote_code=args.trust_remote_code).architectures or [""]
    heads = "ForTokenClassification", "ForSequenceClassification"
    head = next((head for head in heads if head in architectures[0]), "")
    return methods.RewardModel(load_model(name, args, f"AutoModel{head}"), load_tokenizer(name, args))
