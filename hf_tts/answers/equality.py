"""Whether two answers are equal. Their structure and plain numbers are compared here, and the rest in the worker."""

import re
from collections.abc import Sequence
from dataclasses import replace

from hf_tts.answers.notation import remove_text_commands
from hf_tts.answers.numbers import are_numbers_equal, parse_number
from hf_tts.answers.structure import LIST, RELATION, SCALAR, SET, UNION, Node, get_base_name, parse_answer
from hf_tts.answers.units import PERCENT
from hf_tts.answers.worker_client import TimeBudget

MAX_ANSWER_LENGTH = 2000  # characters

_ROUNDING_TOLERANCE = 0.05  # relative, between the sides of `a \approx b`
# Words, a sequence of capitals, a time of day or spaced digits: none of them is a product or a quotient.
_TEXT = re.compile(
    r"(?=.*[^\W\d_]{3})[^\W\d_]+(?:[ '-][^\W\d_]+)*|[A-Z]{2}|no|on|[^\x00-\x7f]{2}|\d\d?:[0-5]\d|[\d.]+(?: [\d.]+)+"
)
_SET_OR_MATRIX = re.compile(r"[<>]|\\(?:le|ge|neq?|cup|cap|setminus|backslash|mathbb|begin)(?![A-Za-z])")


def are_answers_equal(predicted: str, expected: str, budget: TimeBudget) -> bool:
    """Whether two bare answers are equal. A comparison that exceeds `budget` sets `budget.timed_out`."""
    if predicted == expected:
        return True
    if max(len(predicted), len(expected)) > MAX_ANSWER_LENGTH:
        return False
    left, right = parse_answer(predicted), parse_answer(expected)
    if left.kind == SCALAR and right.kind in (LIST, SET):  # `120,240` is a list if the other answer is one
        left = parse_answer(predicted, commas_separate=True)
    elif right.kind == SCALAR and left.kind in (LIST, SET):
        right = parse_answer(expected, commas_separate=True)
    return _are_nodes_equal(left, right, budget)


def get_text_key(latex: str) -> str:
    """`latex` without spaces and text commands. A word may differ in case, but a variable may not."""
    text = re.sub(r"(?<!\d) | (?!\d)", "", remove_text_commands(latex))
    return text.casefold() if is_text(latex) else text


def is_text(latex: str) -> bool:
    return bool(_TEXT.fullmatch(remove_text_commands(latex).strip()))


def _are_nodes_equal(predicted: Node, expected: Node, budget: TimeBudget) -> bool:
    if get_text_key(predicted.source) == get_text_key(expected.source):
        return True
    if predicted.rounded and _is_rounding(predicted, budget) and _are_nodes_equal(predicted.rounded, expected, budget):
        return True
    if not _are_names_compatible(predicted.name, expected.name):  # `y = 2x` may still equal `x = y/2`
        return predicted.kind == expected.kind == SCALAR and budget.compare(predicted.source, expected.source)
    if predicted.kind == expected.kind == SCALAR:
        return _are_scalars_equal(predicted, expected, budget)
    if _are_collections_equal(predicted, expected, budget):
        return True
    # Equal sets and matrices can differ in structure, as `x \ne 0` and a union of two intervals do.
    sources = predicted.source, expected.source
    return (
        LIST not in (predicted.kind, expected.kind)
        and any(map(_SET_OR_MATRIX.search, sources))
        and budget.compare(*sources)
    )


def _are_names_compatible(predicted: str, expected: str) -> bool:
    """Either name may be missing, or may lack the other's subscript."""
    return predicted in ("", expected, get_base_name(expected)) or expected in ("", get_base_name(predicted))


def _are_collections_equal(predicted: Node, expected: Node, budget: TimeBudget) -> bool:
    kinds = {predicted.kind, expected.kind}
    if predicted.kind in (LIST, SET) and expected.kind not in (LIST, SET, UNION):
        # One value in several forms, such as "1/2 or 0.5", is that value.
        is_restated = len({item.source for item in predicted.items}) == len(predicted.items) > 0
        if is_restated and all(_are_nodes_equal(item, expected, budget) for item in predicted.items):
            return True
    if expected.kind == SET and len(expected.items) == 1 and predicted.kind not in (LIST, SET):
        return _are_nodes_equal(predicted, expected.items[0], budget)
    if len(predicted.items) != len(expected.items) or SCALAR in kinds:
        return False
    if kinds <= {LIST, SET} or kinds == {UNION}:
        if not _has_distinct_names(expected) or any(item.name for item in predicted.items):
            return _are_multisets_equal(predicted.items, expected.items, budget)
    elif len(kinds) > 1:
        # Brackets are optional around a tuple, but they define an interval.
        is_interval = any(re.search(r"[<>]|\\(?:le|ge|infty)\b", node.source) for node in (predicted, expected))
        if is_interval or not kinds <= ({LIST, "()", "[]"} if len(expected.items) > 2 else {LIST, "()"}):
            return False
    pairs = zip(_get_ordered_items(predicted), _get_ordered_items(expected))
    return all(_are_nodes_equal(left, right, budget) for left, right in pairs)


def _are_multisets_equal(predicted: Sequence[Node], expected: Sequence[Node], budget: TimeBudget) -> bool:
    remaining = list(expected)
    for item in predicted:
        match = next((other for other in remaining if _are_nodes_equal(item, other, budget)), None)
        if match is None:
            return False
        remaining.remove(match)
    return True


def _has_distinct_names(node: Node) -> bool:
    return len({get_base_name(item.name) for item in node.items} - {""}) == len(node.items)


def _get_ordered_items(node: Node) -> Sequence[Node]:
    """The items as written, except that `y = 2, x = 1` is the point (1, 2)."""
    names = {item.name for item in node.items}
    is_point = names <= set("xyz") or names <= set("abcd")
    return sorted(node.items, key=lambda item: item.name) if is_point else node.items


def _are_scalars_equal(predicted: Node, expected: Node, budget: TimeBudget) -> bool:
    if predicted.units and expected.units and predicted.units != expected.units:
        return False
    if RELATION.search(expected.latex) and not expected.name:  # `y = 2x` may equal `2x - y = 0`
        return budget.compare(predicted.source, expected.source)
    if RELATION.search(predicted.latex) and expected.name and not predicted.name:
        return budget.compare(predicted.source, expected.source)
    if _are_values_equal(predicted.latex, expected.latex, budget):
        return True
    # 10% equals 0.1 as well as 10.
    if (PERCENT in predicted.units) == (PERCENT in expected.units):
        return False
    return _are_values_equal(_apply_percent(predicted).latex, _apply_percent(expected).latex, budget)


def _apply_percent(node: Node) -> Node:
    if PERCENT not in node.units:
        return node
    is_decimal = re.fullmatch(r"-?[\d.]+", node.latex)
    return replace(node, latex=rf"{node.latex if is_decimal else f'({node.latex})'} \times 10^{{-2}}")


def _are_values_equal(predicted: str, expected: str, budget: TimeBudget) -> bool:
    if get_text_key(predicted) == get_text_key(expected):
        return bool(expected)
    left, right = parse_number(predicted), parse_number(expected)
    if left and right:
        return are_numbers_equal(left, right)
    if is_text(predicted) and is_text(expected):
        return False
    if any(is_text(text) and not re.search("[A-Za-z:]", text) for text in (predicted, expected)):
        return False
    return budget.compare(predicted, expected)


def _is_rounding(node: Node, budget: TimeBudget) -> bool:
    """Whether the sides of `a \\approx b` are close, so that it states one answer and not two."""
    assert node.rounded
    exact, rounded = budget.evaluate(node.latex), budget.evaluate(node.rounded.latex)
    return exact is not None and rounded is not None and abs(exact - rounded) <= _ROUNDING_TOLERANCE * abs(exact)
