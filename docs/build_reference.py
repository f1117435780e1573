"""Writes docs/reference.md from the docstrings of the public names. Run it as `python -m docs.build_reference`."""

import annotationlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

from hf_tts.methods.base import get_stable_repr

PATH = Path(__file__).with_name("reference.md")
MODULES = ("hf_tts", "hf_tts.engine", "hf_tts.evaluation", "hf_tts.views", "hf_tts.training")
HEADER = """\
# API reference

`python -m docs.build_reference` generates this page from the docstrings. Terms are in the [glossary](glossary.md).
"""
_SECTION = re.compile(r"^(Args|Keyword Args|Attributes|Returns|Raises|Example):\n((?:(?: .*)?\n)+)", re.MULTILINE)


def build_reference() -> str:
    """A name that several modules export is listed under the first."""
    parts, seen_names = [HEADER], set()
    for module in map(import_module, MODULES):
        members = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
        names = [name for name, value in members.items() if (name, id(value)) not in seen_names]
        seen_names |= {(name, id(members[name])) for name in names}
        parts += [f"## {module.__name__}", " · ".join(f"[{name}](#{name.lower()})" for name in names)]
        for name in names:
            value = members[name]
            parts += [f"### {name}", f"```text\n{format_signature(name, value)}\n```", format_docstring(value)]
            parts += iterate_members(value) if inspect.isclass(value) else ()
    return "\n\n".join(part.strip() for part in parts if part.strip()) + "\n"


def iterate_members(cls: type) -> Iterator[str]:
    """The documented methods and properties that `cls` defines itself."""
    for name, value in vars(cls).items():
        is_property = isinstance(value, property | cached_property)
        if not name.startswith("_") and (is_property or inspect.isroutine(value)) and value.__doc__:
            qualified_name = f"{cls.__name__}.{name}"
            signature = qualified_name if is_property else format_signature(qualified_name, getattr(cls, name))
            yield f"**`{' '.join(signature.split())}`**\n\n{format_docstring(value)}"


def format_signature(name: str, value: Any) -> str:
    """Parameters and defaults. Annotations are omitted, because their text depends on library versions."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_Default(parameter.default))
        if parameter.default is not parameter.empty
        else parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value, annotation_format=annotationlib.Format.STRING).parameters.values()
        if parameter.name != "self"
    ]
    prefix = "await " if inspect.iscoroutinefunction(value) else ""
    text = f"{prefix}{name}{inspect.Signature(parameters)}"
    return textwrap.fill(text, 100, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False)


def format_docstring(value: Any) -> str:
    """Google-style sections as Markdown. The signature that `dataclass` writes for a docstring is omitted."""
    docstring = inspect.cleandoc(value.__doc__ or "")
    if docstring.startswith(f"{getattr(value, '__name__', '')}("):
        return ""
    return re.sub(r"\n{3,}", "\n\n", _SECTION.sub(_format_section, docstring + "\n"))


def _format_section(match: re.Match[str]) -> str:
    title, body = match[1], textwrap.dedent(match[2]).strip()
    if title == "Example":
        return f"```text\n{body}\n```\n\n"
    entries = (re.sub(r"^([\w*, ]+):", r"`\1`:", " ".join(entry.split())) for entry in re.split(r"\n(?=\S)", body))
    return f"{title}:\n\n" + "".join(f"- {entry}\n" for entry in entries) + "\n"


class _Default:
    """A default value whose `repr` is the same in every process."""

    def __init__(self, value: Any) -> None:
        self._text = "()" if value == () else get_stable_repr(value)

    def __repr__(self) -> str:
        return self._text


if __name__ == "__main__":
    PATH.write_text(build_reference(), encoding="utf-8")
