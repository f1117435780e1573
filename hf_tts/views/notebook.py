"""HTML for completions, results and lists of results. It needs no script: `<details>` elements collapse it."""

from typing import Any

from hf_tts.thinking.records import Completion, Result
from hf_tts.views.rendering import render_fragment
from hf_tts.views.traces import build_result_view, build_trace

MAX_DISPLAYED_PROMPTS = 20


def render_html(value: Completion | Result | list[Any]) -> str | None:
    """None for a list that holds anything but results, so that the notebook shows its `repr`."""
    if isinstance(value, Completion):
        return render_fragment("render_completion", build_trace(value))
    if isinstance(value, Result):
        return render_fragment("render_result_rows", [[build_result_view(value)]], 0)
    rows = [item if isinstance(item, list) else [item] for item in value[:MAX_DISPLAYED_PROMPTS]]
    if not rows or not all(row and all(isinstance(item, Result) for item in row) for row in rows):
        return None
    views = [[build_result_view(result) for result in row] for row in rows]
    return render_fragment("render_result_rows", views, len(value) - len(rows))
