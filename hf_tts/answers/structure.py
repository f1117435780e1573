"""Parses an answer into a tree: lists, tuples, intervals and unions, with scalars as leaves.

math-verify reads each scalar. It cannot be given the whole answer, as it drops repeated values from a list, reads
`(2,500)` as a number, and compares the entries of a tuple with an absolute tolerance.
"""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise, product

from hf_tts.answers.notation import TEXT_COMMAND, normalize_notation, remove_text_commands
from hf_tts.answers.units import split_unit

SCALAR, LIST, SET, UNION = "scalar", "list", "set", "union"  # other kinds are a pair of brackets, such as "[)"
RELATION = re.compile(r"[=<>]|\\(?:le|ge|neq?|in|notin)(?![A-Za-z])")

_MAX_DEPTH = 8
_MAX_PLUS_MINUS_COUNT = 3
_SYMBOL = r"(?:[A-Za-z]|\\(?!pi|infty|emptyset)[A-Za-z]+)(?:_(?:\w|\{[^=]{1,20}?\}))?"
_NAME = re.compile(rf"(?:\\angle )?(?:{_SYMBOL}|[A-Z][A-Za-z]+|[a-z ]{{4,}})(?:\([\w, ]+\))?|\((?:{_SYMBOL},? ?)+\)")
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")
_SET_BUILDER = re.compile(
    rf"\\?\{{ ?{_SYMBOL} ?(?:\\in ?\\mathbb ?\{{?R\}}? ?)?(?:\\mid|\\vert|\\colon|[|:])(.+?)\\?\}}"
)
_VALUE_PREFIX = re.compile(
    rf"^(?:\\approx|\\sim(?:eq)?(?![a-z])|=|约|第|(?:{TEXT_COMMAND}\{{ ?)?"
    r"(?i:(?:approximately|approx|about|(?:the )?(?:final )?answer(?: is|(?=:)))\b[.:]?)(?: ?\})?) ?"
)
_COMMA = r"(?:, ?)?(?<![A-Za-z\\])(?:and|or)(?![A-Za-z])|,|或者?|和"
_INEQUALITY = r"[<>]|\\[lg]e(?![A-Za-z])"
_MATRIX = re.compile(r"\\begin\{([pb])matrix\}((?:(?!\\begin).)*)\\end\{\1matrix\}")


@dataclass(frozen=True)
class Node:
    """A part of an answer.

    Attributes:
        source: The part as it was written, in standard notation.
        latex: A scalar's value, without its name and its unit.
        name: The variable of `x = 3` or of `x < 3`.
        rounded: The right side of `a \\approx b`.
    """

    kind: str
    source: str
    items: tuple["Node", ...] = ()
    latex: str = ""
    name: str = ""
    units: frozenset[str] = frozenset()
    rounded: "Node | None" = None


@lru_cache(maxsize=4096)
def parse_answer(text: str, *, commas_separate: bool = False) -> Node:
    """`120,240` is one number, unless `commas_separate` is set."""
    return _parse(normalize_notation(text), 0, commas_separate)


def get_base_name(name: str) -> str:
    return name.partition("_")[0]


def _parse(text: str, depth: int, commas_separate: bool = False) -> Node:
    text = _VALUE_PREFIX.sub("", _unwrap(text))
    if depth > _MAX_DEPTH:
        return Node(SCALAR, text, latex=text)
    depth += 1
    if match := _SET_BUILDER.fullmatch(text):
        return replace(_parse(match[1], depth), name="")
    if len(parts := _split(text, ";")) > 1:
        return _make_list(text, [_parse(part, depth) for part in parts])
    if len(parts := _split_values(text, commas_separate)) > 1:
        return _make_list(text, [_parse(part, depth) for part in parts])
    if 0 < text.count(r"\pm") <= _MAX_PLUS_MINUS_COUNT and _get_brackets(text) != "{}":
        return _make_list(text, [_parse(variant, depth) for variant in _expand_plus_minus(text)])
    sides = _split(text, r"(?<![<>!])=|\\in(?![A-Za-z])|\\approx")
    if len(sides) > 1 and _NAME.fullmatch(name := remove_text_commands(sides[0]).strip()):
        value = _parse(re.sub(r"^ ?(?:=|\\in|\\approx)", "", text[len(sides[0]) :]), depth, commas_separate)
        return replace(value, source=text, name=name.replace(" ", "").replace("{", "").replace("}", ""))
    if len(sides := _split(text, r"\\approx")) == 2:
        return replace(_parse(sides[0], depth), rounded=_parse(sides[1], depth))
    if len(parts := _split(text, r"\\cup|(?<=[)\]]) ?U ?(?=[(\[])")) > 1:
        return Node(UNION, text, tuple(_parse(part, depth) for part in parts))
    return _parse_inequality(text, depth) or _parse_brackets(text, depth) or _parse_scalar(text)


def _parse_scalar(text: str) -> Node:
    latex, units = split_unit(_THOUSANDS.sub(lambda match: match[0].replace(",", ""), text))
    return Node(SCALAR, text, latex=latex, units=units)


def _parse_brackets(text: str, depth: int) -> Node | None:
    """A tuple, an interval, a set or a matrix. A column vector is a tuple."""
    if match := _MATRIX.fullmatch(text):
        rows = [row.split("&") for row in match[2].split("\\\\") if row.strip()]
        if all(len(row) == 1 for row in rows):
            return Node("()", text, tuple(_parse(row[0], depth) for row in rows))
        return Node("[]", text, tuple(_parse(f"[{', '.join(row)}]", depth) for row in rows))
    if not (brackets := _get_brackets(text)):
        return None
    content = text[2:-2] if text.startswith("\\") else text[1:-1]
    items = [_parse(part, depth) for part in _split_values(content, commas_separate=", " not in content)]
    if brackets == "{}":
        return Node(SET, text, _flatten(items))
    return Node(brackets, text, tuple(items)) if len(items) > 1 else None


def _parse_inequality(text: str, depth: int) -> Node | None:
    """`a < x <= b`, `x < b` or `a < x` as an interval."""
    sides, operators = _split(text, _INEQUALITY), re.findall(_INEQUALITY, text)
    if len(sides) not in (2, 3) or len(operators) != len(sides) - 1:
        return None
    if set(operators) <= {">", r"\ge"}:
        sides, operators = sides[::-1], operators[::-1]
    elif not set(operators) <= {"<", r"\le"}:
        return None
    if len(sides) == 2:
        is_variable = [bool(re.fullmatch(_SYMBOL, side)) for side in sides]
        if is_variable == [True, False]:
            sides, operators = [r"-\infty", *sides], ["<", *operators]
        elif is_variable == [False, True]:
            sides, operators = [*sides, r"\infty"], [*operators, "<"]
    if len(sides) != 3 or not re.fullmatch(_SYMBOL, sides[1]):
        return None
    brackets = ("(" if operators[0] in "<>" else "[") + (")" if operators[1] in "<>" else "]")
    return Node(brackets, text, (_parse(sides[0], depth), _parse(sides[2], depth)), name=sides[1])


def _make_list(source: str, items: list[Node]) -> Node:
    """`x < 1 or x > 2` is a union, `x > 1 and x < 2` an interval, and `a=1, b=2, a=3, b=4` two solutions."""
    names = [get_base_name(item.name) for item in items]
    if len(set(names)) == 1 and " and " not in source and re.search(_INEQUALITY, source) and names[0]:
        members = [Node(SET, item.source, (item,)) if item.kind == SCALAR else item for item in items]
        return Node(UNION, source, tuple(members))
    if len(items) == 2 and names[0] == names[1] != "" and " and " in source and all(item.items for item in items):
        lower, upper = sorted(items, key=lambda item: item.items[-1].latex != r"\infty")
        if (lower.items[-1].latex, upper.items[0].latex) == (r"\infty", r"-\infty"):
            return Node(lower.kind[0] + upper.kind[1], source, (lower.items[0], upper.items[-1]), name=lower.name)
    size = len(set(names))
    if all(names) and 1 < size < len(items):
        starts = range(0, len(items), size)
        if all(set(names[start : start + size]) == set(names) for start in starts):
            groups = [tuple(items[start : start + size]) for start in starts]
            items = [Node(LIST, ", ".join(item.source for item in group), group) for group in groups]
    return Node(LIST, source, _flatten(items))


def _flatten(items: list[Node]) -> tuple[Node, ...]:
    r"""Replaces each item that has `\pm` by its values."""
    return tuple(
        value for item in items for value in (item.items if item.kind == LIST and r"\pm" in item.source else [item])
    )


def _expand_plus_minus(text: str) -> list[str]:
    if r"\mp" in text:
        return [text.replace(r"\pm", first).replace(r"\mp", second) for first, second in ("+-", "-+")]
    pieces = text.split(r"\pm")
    return [
        "".join(piece + sign for piece, sign in zip(pieces, (*signs, "")))
        for signs in product("+-", repeat=len(pieces) - 1)
    ]


def _unwrap(text: str) -> str:
    """Without a text command or a box around the whole."""
    text = text.strip()
    while (match := re.match(rf"(?:{TEXT_COMMAND}|\\boxed)(?=\{{)", text)) and _get_brackets(text[match.end() :]):
        text = text[match.end() + 1 : -1].strip()
    return text


def _get_brackets(text: str) -> str | None:
    """The first and the last character, if they are brackets that enclose the whole of `text`."""
    text = text.removeprefix("\\")
    if len(text) < 2 or text[0] not in "([{" or text[-1] not in ")]}" or 0 in _get_depths(text)[1:]:
        return None
    return text[0] + text[-1]


def _get_depths(text: str) -> list[int]:
    """The number of open brackets before each character."""
    depths, depth = [], 0
    for character in text:
        depths.append(depth)
        depth += (character in "([{") - (character in ")]}")
    return depths


def _split(text: str, separator: str) -> list[str]:
    """Splits at each separator outside brackets."""
    if not (matches := list(re.finditer(separator, text))):
        return [text]
    depths = _get_depths(text)
    spans = [(0, 0), *(match.span() for match in matches if not depths[match.start()]), (len(text), 0)]
    return [text[previous[1] : following[0]].strip() for previous, following in pairwise(spans)]


def _split_values(text: str, commas_separate: bool) -> list[str]:
    """Splits at commas, "and" and "or". A comma before a group such as `000` never separates."""
    depths = _get_depths(text) if "," in text else []

    def join_groups(match: re.Match[str]) -> str:
        is_number = not depths[match.start()] and (not commas_separate or ",0" in match[0])
        return match[0].replace(",", "") if is_number else match[0]

    return [part for part in _split(_THOUSANDS.sub(join_groups, text), _COMMA) if part]
