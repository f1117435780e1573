"""Plots. Each is a matplotlib figure with no background and gray text, to suit light and dark themes."""

import base64
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from hf_tts.checks import import_optional
from hf_tts.thinking.records import Completion, Result

Row = Mapping[str, Any]
Curves = Mapping[str, Sequence[Row]]

COST_LABELS = {
    "thinking_tokens": "mean thinking tokens",
    "answer_tokens": "mean answer tokens",
    "response_tokens": "mean response tokens",
    "generated_tokens": "mean generated tokens",
    "seconds": "mean seconds",
}
SCORE_LABELS = {"accuracy": "accuracy (%)", "pass_at_k": "pass@k (%)", "gain": "accuracy against the first (points)"}
AXIS_LABELS = (
    COST_LABELS
    | SCORE_LABELS
    | {"token_efficiency": "token efficiency", "cut": "cut (%)", "truncated": "truncated (%)", "rfcs": "RFCS"}
    | {"step": "training step"}
)
_INTERVAL_COLUMNS = {"accuracy": ("low", "high"), "gain": ("gain_low", "gain_high")}
_GRAY = "#808080"
_MARKERS = "osD^vPX"
_COLOR_COUNT = 10


def plot_scaling(curves: Curves, x: str = "thinking_tokens", y: str = "accuracy", ax: Any = None) -> Any:
    """The column `y` against the column `x`, with a line for each list of a report's rows.

    Args:
        ax: Matplotlib axes to draw on. By default, those of a new figure.
    """
    return plot_scaling_grid({"": curves}, [x], y, None if ax is None else [ax])


def plot_scaling_grid(tasks: Mapping[str, Curves], xs: Sequence[str], y: str, axes: Sequence[Any] | None = None) -> Any:
    """A row of panels for each task, and a column for each of `xs`. `axes` has the panels in row-major order."""
    figure = None
    if axes is None:
        figure, axes = _create_figure(len(tasks), len(xs))
    names = list(dict.fromkeys(name for curves in tasks.values() for name in curves))
    styles = {
        name: {"color": f"C{index % _COLOR_COUNT}", "marker": _MARKERS[index // _COLOR_COUNT % len(_MARKERS)]}
        for index, name in enumerate(names)
    }
    handles: dict[str, Any] = {}
    for ax, (title, curves, x) in zip(axes, [(*task, x) for task in tasks.items() for x in xs], strict=True):
        handles |= _draw_panel(ax, curves, x, y, styles)
        if figure is not None and x != xs[0]:
            ax.set_ylabel("")
        if title:
            ax.set_title(title, color=_GRAY, fontsize=10, parse_math=False)
    ordered_handles = sorted(handles.values(), key=lambda handle: handle.get_label() not in styles)
    if figure is None:
        _add_legend(axes[0], ordered_handles)
        return axes[0].get_figure(root=True)
    return _add_figure_legend(figure, ordered_handles)


def find_pareto_frontier(points: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """The `(cost, score)` points that no other point matches in score at a lower cost, or beats at the same cost."""
    frontier: list[tuple[float, float]] = []
    for cost, score in sorted(points, key=lambda point: (point[0], -point[1])):
        if not frontier or score > frontier[-1][1]:
            frontier.append((cost, score))
    return frontier


def plot_phi(*chains: Completion | Result, labels: Sequence[str] = ()) -> Any:
    """Φ along each thought. For a search's `Result`, the pruned candidates are dots."""
    figure, [ax] = _create_figure()
    ax.set(xlabel="tokens into the reply", ylabel="Φ")
    for chain_index, chain in enumerate(chains):
        completion = chain.best if isinstance(chain, Result) else chain
        if completion.logprobs is None or completion.forced is None:
            raise ValueError("`chains` must come from the engine: ids alone hold no log-probabilities")
        sampled_indices = [index for index in range(completion.answer_start) if not completion.forced[index]]
        sums = accumulate(completion.logprobs[index] for index in sampled_indices)
        phis = [total / count for count, total in enumerate(sums, 1)]
        label = labels[chain_index] if labels else f"chain {chain_index + 1}"
        [line] = ax.plot([index + 1 for index in sampled_indices], phis, label=label)
        if isinstance(chain, Result) and chain.tree:
            end_offsets: dict[int | None, int] = {None: 0}
            pruned_offsets, pruned_phis = [], []
            for index, node in enumerate(chain.tree.nodes):
                end_offsets[index] = end_offsets[node.parent] + node.num_tokens
                if node.fate == "pruned" and node.phi is not None:
                    pruned_offsets.append(end_offsets[index])
                    pruned_phis.append(node.phi)
            ax.scatter(pruned_offsets, pruned_phis, s=10, alpha=0.4, color=line.get_color())
    return _add_figure_legend(figure, ax.lines)


def plot_first_correct_step(ratios: Mapping[str, Iterable[float]]) -> Any:
    """For each method, the share of correct replies that held the answer by each point of their thought."""
    figure, [ax] = _create_figure()
    for name, values in ratios.items():
        if values := sorted(values):
            shares = [count / len(values) for count in range(len(values) + 1)]
            ax.step([0, *values, 1], [*shares, 1], where="post", label=name)
    ax.set(xlabel="first correct step / all steps (RFCS)", ylabel="share of correct replies")
    ax.set(xlim=(0, 1.02), ylim=(0, 1.02))
    return _add_figure_legend(figure, ax.lines)


def encode_data_url(figure: Any) -> str:
    return f"data:image/png;base64,{base64.b64encode(figure._repr_png_()).decode()}"


def _get_value(row: Row, column: str) -> float | None:
    """A row's `seconds` is a total, and its other costs are means over replies."""
    return row[column] / (row["problems"] * row["samples"]) if column == "seconds" else row.get(column)


def _draw_panel(ax: Any, curves: Curves, x: str, y: str, styles: Mapping[str, dict[str, str]]) -> dict[str, Any]:
    """Return the legend's handles by their labels. A row's `point_label`, if it has one, is written at its point."""
    ax.set(xlabel=AXIS_LABELS.get(x, x), ylabel=AXIS_LABELS.get(y, y))
    handles = {}
    all_points: list[tuple[float, float]] = []
    for name, rows in curves.items():
        triples = [(_get_value(row, x), _get_value(row, y), row) for row in rows]
        points = [(cost, score, row) for cost, score, row in triples if cost is not None and score is not None]
        points.sort(key=lambda point: point[0])
        if not points:
            continue
        errors = None
        if y in _INTERVAL_COLUMNS:
            low, high = _INTERVAL_COLUMNS[y]
            errors = [[max(0, r[y] - r[low]) for *_, r in points], [max(0, r[high] - r[y]) for *_, r in points]]
        costs, scores, _ = zip(*points)
        handles[name] = ax.errorbar(costs, scores, errors, capsize=3, elinewidth=0.6, label=name, **styles[name])
        for cost, score, row in points:
            if text := row.get("point_label"):
                options = {"fontsize": 7, "color": styles[name]["color"], "parse_math": False, "in_layout": False}
                ax.annotate(f"{text:.24}", (cost, score), xytext=(7, -10), textcoords="offset points", **options)
        all_points += zip(costs, scores)
    if x in COST_LABELS and y in SCORE_LABELS and len(all_points) > 1:
        style = {"linestyle": ":", "marker": "o", "markersize": 12, "fillstyle": "none", "color": _GRAY, "zorder": 1}
        frontier = zip(*find_pareto_frontier(all_points))
        [handles[""]] = ax.plot(*frontier, drawstyle="steps-post", label="Pareto frontier", **style)
    positive_costs = [cost for cost, _ in all_points if cost > 0]
    if x in COST_LABELS and positive_costs and max(positive_costs) > 4 * min(positive_costs):
        ax.set_xscale("symlog", base=2, linthresh=2 ** math.floor(math.log2(min(positive_costs))), linscale=0.5)
        ax.xaxis.get_major_locator().set_params(numticks=8)
        ax.xaxis.set_major_formatter(lambda value, _: f"{value:,.0f}" if value >= 1 else f"{value:.2g}")
    return handles


def _create_figure(row_count: int = 1, column_count: int = 1) -> tuple[Any, list[Any]]:
    """A figure that does not use pyplot's global state, and still displays itself in a notebook."""
    size = (7.2, 4.2 * row_count) if column_count == 1 else (3.7 * column_count, 0.6 + 3.1 * row_count)
    figure = import_optional("matplotlib.figure", "eval").Figure(size, dpi=130, facecolor="none", layout="constrained")

    def render_png() -> bytes:
        figure.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()

    figure._repr_png_ = render_png
    axes = list(figure.subplots(row_count, column_count, squeeze=False, sharey="row").flat)
    for ax in axes:
        ax.set_facecolor("none")
        ax.xaxis.label.set_color(_GRAY)
        ax.yaxis.label.set_color(_GRAY)
        ax.tick_params(colors=_GRAY, which="both")
        ax.grid(color=_GRAY, alpha=0.2)
        ax.spines[:].set_visible(False)
    return figure, axes


def _add_figure_legend(figure: Any, handles: Sequence[Any]) -> Any:
    """The figure grows by the legend's height, so that many curves do not shrink the panels."""
    longest_label = max((len(handle.get_label()) for handle in handles), default=0)
    column_count = max(1, int(figure.get_figwidth() / (0.6 + 0.07 * longest_label)))
    figure.set_figheight(figure.get_figheight() + 0.17 * (len(handles) // column_count))
    _add_legend(figure, handles, loc="outside upper left", labelcolor=_GRAY, ncols=column_count)
    return figure


def _add_legend(parent: Any, handles: Sequence[Any], **options: Any) -> None:
    # Explicit handles, because matplotlib's own selection omits a label that starts with an underscore.
    if handles:
        for text in parent.legend(handles=list(handles), frameon=False, fontsize=8, **options).get_texts():
            text.set_parse_math(False)  # a label may hold a user's dollar signs
