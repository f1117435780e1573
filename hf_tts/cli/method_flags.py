"""Derives command-line flags from a method's dataclass fields and the `Args:` sections of its docstrings."""

import importlib
import inspect
import re
import sys
import typing
from annotationlib import Format, get_annotations
from collections.abc import Iterator
from dataclasses import MISSING, dataclass, fields
from functools import cache
from typing import Any

lazy from hf_tts.thinking.budget import Budget


@dataclass(frozen=True)
class Flag:
    value_type: type  # bool, int, float or str
    help: str
    accepts_list: bool  # repeating the flag builds a list, not a sweep


@cache
def get_builtin_methods() -> dict[str, Any]:
    """The classes that `hf_tts.methods` exports and `--method` can build, by their names on the command line."""
    mode, import_filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
    try:  # their imports of torch are deferred, so that `--help` is quick
        sys.set_lazy_imports_filter(lambda importer, *_: importer.startswith("hf_tts."))
        sys.set_lazy_imports("all")
        methods = importlib.import_module("hf_tts.methods")
        exports = [getattr(methods, name) for name in methods.__all__]
    finally:
        sys.set_lazy_imports(mode)
        sys.set_lazy_imports_filter(import_filter)
    classes = (cls for cls in exports if issubclass(cls, methods.Method) and cls is not methods.Method)
    # A method that wraps another, as a vote does, has a flag of its own.
    return {get_command_name(cls): cls for cls in classes if "method" not in cls.__dataclass_fields__}


def get_command_name(cls: type) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__).lower()


def get_flags(cls: Any) -> dict[str, Flag]:
    """A flag for each field that can be a boolean, a number or a string."""
    annotations: dict[str, Any] = {}
    descriptions = parse_args_section(Budget.__doc__ or "")  # for the fields that a method passes on to its budget
    for base in reversed(cls.__mro__[:-1]):
        annotations |= get_annotations(base, format=Format.FORWARDREF)
        descriptions |= parse_args_section(base.__doc__ or "")
    flags = {}
    for field in fields(cls):
        annotation = annotations[field.name]
        types = list(
            _iterate_types(typing.get_type_hints(cls)[field.name] if isinstance(annotation, str) else annotation)
        )
        if value_type := next((each for each in (float, int, bool, str) if each in types), None):
            has_default = field.default not in (MISSING, None, "", False)
            help = descriptions.get(field.name, "") + (f" (default: {field.default})" if has_default else "")
            flags[field.name] = Flag(value_type, help.strip(), accepts_list=list in types)
    return flags


def parse_args_section(docstring: str) -> dict[str, str]:
    section = re.search(r"^Args:\n((?: .*\n?)+)", inspect.cleandoc(docstring), re.MULTILINE)
    entries = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", section[1], re.MULTILINE) if section else []
    return {name: " ".join(text.split()) for name, text in entries}


def _iterate_types(annotation: Any) -> Iterator[Any]:
    """The members of a union, the types of a literal's values, and `list` for any sequence."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        yield from map(type, arguments)
    elif origin is typing.Union:
        for argument in arguments:
            yield from _iterate_types(argument)
    elif isinstance(origin, type) and issubclass(origin, typing.Sequence):
        yield list
        yield from _iterate_types(arguments[0])
    else:
        yield annotation
