"""The Jinja environment. All HTML comes from `templates/`, where every value is escaped."""

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup


@cache
def get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("hf_tts.views"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters["thousands"] = "{:,}".format
    return environment


def render_macro(name: str, *args: Any) -> Markup:
    """Call the macro `name` of `macros.html.jinja`."""
    return getattr(get_environment().get_template("macros.html.jinja").module, name)(*args)


def render_fragment(name: str, *args: Any) -> str:
    """The output of the macro `name` with the style sheet, for a notebook cell."""
    return str(render_macro("render_fragment", render_macro(name, *args)))
