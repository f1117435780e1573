"""Shortens the labels of methods to the parts that differ between them."""

import ast
import os
from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple


class ShortLabels(NamedTuple):
    """`labels` maps each label to its short form, and `caption` states what was omitted."""

    labels: dict[str, str]
    caption: str


def shorten_labels(labels: Iterable[str]) -> ShortLabels:
    """Omit the arguments that all labels, or all of one class, share. A class name that all share is omitted too."""
    calls = {label: parse_label(label) for label in labels}
    unchanged = ShortLabels({label: label for label in calls}, "")
    if len(calls) < 2:
        return unchanged
    by_class = defaultdict(list)
    for class_name, arguments in calls.values():
        by_class[class_name].append(arguments or [])
    shared_by_all = _get_shared_arguments([arguments or [] for _, arguments in calls.values()])
    shared = {name: _get_shared_arguments(each) if len(each) > 1 else shared_by_all for name, each in by_class.items()}
    remaining = {
        label: ", ".join(argument for argument in arguments or () if argument not in shared[class_name])
        for label, (class_name, arguments) in calls.items()
    }
    if len(by_class) == 1 and all(remaining.values()):
        [(class_name, arguments)] = shared.items()
        return ShortLabels(remaining, f"All methods are {class_name}({', '.join(arguments)}).")
    short = {label: label if each is None else f"{name}({remaining[label]})" for label, (name, each) in calls.items()}
    if len(set(short.values())) < len(short):
        return unchanged
    sentences = [f"All methods have {', '.join(shared_by_all)}."] if shared_by_all else []
    for class_name, arguments in shared.items():
        if own := [argument for argument in arguments if argument not in shared_by_all]:
            sentences.append(f"Every {class_name} has {', '.join(own)}.")
    return ShortLabels(short, " ".join(sentences))


def get_differing_arguments(labels: list[str]) -> list[str]:
    """For each point of one curve, the arguments that distinguish it, without their name if there is only one name."""
    calls = [parse_label(label)[1] for label in labels]
    shared = _get_shared_arguments([arguments or [] for arguments in calls])
    differing = [[argument for argument in arguments or () if argument not in shared] for arguments in calls]
    if len({argument.partition("=")[0] for arguments in differing for argument in arguments}) == 1:
        differing = [[argument.partition("=")[2] for argument in arguments] for arguments in differing]
    return [
        label if call is None else ", ".join(arguments) or "default"
        for label, call, arguments in zip(labels, calls, differing)
    ]


def shorten_paths(paths: Iterable[str]) -> dict[str, str]:
    """Omit the leading directories that all of `paths` share."""
    parts = {path: path.split(os.sep) for path in paths}
    directories_by_depth = zip(*(each[:-1] for each in parts.values()))
    start = len(list(takewhile(lambda names: len(set(names)) == 1, directories_by_depth)))
    return {path: os.sep.join(each[start:]) for path, each in parts.items()}


def parse_label(label: str) -> tuple[str, list[str] | None]:
    """The class name and the text of each keyword argument, or `(label, None)` if `label` is not such a call."""
    try:
        call = ast.parse(label, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return label, None
    if not (isinstance(call, ast.Call) and isinstance(call.func, ast.Name)) or call.args:
        return label, None
    return call.func.id, [ast.get_source_segment(label, keyword) or "" for keyword in call.keywords]


def _get_shared_arguments(argument_lists: list[list[str]]) -> list[str]:
    return [argument for argument in argument_lists[0] if all(argument in other for other in argument_lists)]
