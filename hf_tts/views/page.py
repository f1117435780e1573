"""A report as one HTML file that loads nothing from outside.

Each reply is rendered here and stored compressed. The page's script decompresses a reply only to show or search it, so
the size of the DOM does not depend on the number of records.
"""

import base64
import hashlib
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, TypedDict

from markupsafe import Markup

from hf_tts.views.rendering import get_environment, render_macro
from hf_tts.views.tables import Table


class Overview(NamedTuple):
    notes: list[str]
    tables: list[Table]
    plot_url: str


class PageReply(TypedDict):
    """`method` is an index into the page's methods, and `body` comes from `compress_macro`."""

    method: int
    sample: int
    outcomes: list[str]  # values of the page's outcome filter: right, wrong or failed, then any others
    final_answer: str
    body: str


class PageProblem(TypedDict):
    number: int
    tasks: list[str]
    question: str
    gold: str
    metadata: str
    replies: list[PageReply]


def compress_macro(name: str, *args: Any) -> str:
    """The output of the macro `name`, as Base64 of zlib data."""
    return base64.b64encode(zlib.compress(render_macro(name, *args).encode(errors="replace"), level=4)).decode()


def render_page(overview: Overview, methods: list[str], problems: list[PageProblem]) -> Iterator[str]:
    """The page, in chunks."""
    environment = get_environment()
    script = environment.get_template("page.js").render()
    return environment.get_template("page.html.jinja").generate(
        overview=overview,
        methods=methods,
        tasks=list(dict.fromkeys(task for problem in problems for task in problem["tasks"])),
        problems=problems,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
