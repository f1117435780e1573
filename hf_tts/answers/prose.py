"""Finds the values in a sentence, and selects the one that the sentence states as its result."""

import re
from typing import NamedTuple

from hf_tts.answers.notation import FUNCTION_NAME
from hf_tts.answers.units import SCALE_EXPONENTS, is_known_unit

# A dollar sign that is a currency sign opens no formula: the next one follows a space or precedes a digit.
MATH = re.compile(
    r"\$\$(.{1,500}?)\$\$|\\[(\[](.{1,500}?)\\[)\]]"
    r"|(?<!\\)\$( (?:\\.|[^$\\\n]){1,500}+|(?:\\.|[^$\\\n]){1,500}+(?<! ))\$(?!\d)",
    re.DOTALL,
)
_BRACES = r"\{(?:[^{}\n]|\{(?:[^{}\n]|\{[^{}\n]{0,80}+\}){0,80}+\}){0,80}+\}"
_OPERAND = (
    rf"(?:\\?[$€£¥])?(?:\d++(?:,\d{{3}}(?!\d))*+(?:\.\d++)?|\.\d++)(?:[eE][-+]?\d++|:\d++|[a-z]{{1,2}}(?![A-Za-z]))?"
    rf"|\\(?!(?:times|cdot|div|approx|pm|le|ge|cup|in)\b)[A-Za-z]++(?:\[\d\])?|{_BRACES}|{FUNCTION_NAME}(?![A-Za-z])"
    r"|(?<![A-Za-z'])[A-Za-z](?![A-Za-z'])|(?<![A-Za-z])[a-z]{2}(?= ?[+^])"
    r"|[(\[](?:[^A-Za-z()\[\]\n\x80-\uffff]|\\[A-Za-z]++|sqrt|pi|[A-Za-z](?![A-Za-z])|\([^()\n]{0,40}+\)){1,80}+[)\]]"
)
_OPERATOR = r" {0,2}(?:[-+*/^_=<>]|[<>]=|\\(?:times|cdot|div|approx|pm|le|ge|cup|in)\b|(?<= )x(?= \d)) {0,2}-?"
# Operands are joined by an operator, by nothing, or by a space that is next to a command or inside a mixed number.
_JOINT = rf"{_OPERATOR}|(?<=\d) (?:and )?(?=\d++/\d)| (?=\\|sqrt|pi\b)|(?:(?<=\\sqrt)|(?<=\\pi)|(?<=log_\d)) |"
_FORMULA = re.compile(
    rf"(?:(?<![A-Za-z0-9)}}])-|\\pm ?)?(?<![A-Za-z0-9.])(?:{_OPERAND})"
    rf"(?:(?:{_JOINT})(?:{_OPERAND})){{0,200}}+(?: ?\\?%|!(?= ?[=.]| [a-z]))?"
)
_FOLLOWING_WORD = re.compile(rf" ?({'|'.join(word for word in SCALE_EXPONENTS if not word.isascii())}|[A-Za-z]+\b)")
_NEGATIVE = re.compile(r"(?:\bnegative |(?<![\w] )\bminus |\bis minus |负|零下)$", re.IGNORECASE)
_LABEL = re.compile(r"\b(?:step|case|part|problem|question) $|[A-Za-z]-$", re.IGNORECASE)
_NEGATION = re.compile(
    r"(?:\bnot|n't|\bnever|\brather than|\binstead of|不是)(?: be| equal(?: to)?)? ?\**$", re.IGNORECASE
)
_PREMISE_END = re.compile(
    r"\b(?:so|thus|therefore|hence|then)\b|所以|因此|^\W*(?:if|since|because|when|after|given|to)\b.*?, ", re.IGNORECASE
)
_REASON = re.compile(r"\b(?:because|since)\b|因为", re.IGNORECASE)
_EXPLANATION = re.compile(
    r"\b(?:when|if|where|given|assuming|(?:after|before|by) \w+ing|to (?!be\b)(?!a\b)(?!the\b)[a-z]{2,})\b|, as\b|\(",
    re.IGNORECASE,
)
_CIRCUMSTANCE = re.compile(
    r"\b(?:(?P<strong>after|before|over|within|during|across|among|the|these|those|all|each|per|every|first|last|next"
    r"|her|his|their|its|(?:out|each|all) of|day|week|month|year)"
    r"|in|for|on|at|from|with|by|than|(?-i:(?<=[a-z*] |\*\*)[A-Z]\w+))"
    r" (?:\d+ \w+ and )?\**$|[第#]$",
    re.IGNORECASE,
)
_LIST_GAP = re.compile(
    r"\**(?:, |(?: [a-z]+)?,? (?:and|or)(?: maybe| possibly| perhaps)? |\W?\w?(?:或者?|和) ?)\**", re.IGNORECASE
)
_LEADING_VALUE_END = re.compile(r"\**(?: [a-z]+){0,2}(?:[,;:]| (?:is|are|which|because|since)\b| - [a-z])")
_CONTEXT_LENGTH = 32  # characters before a value that are searched for a preposition or a negation


class Value(NamedTuple):
    start: int
    end: int
    text: str


def find_values(text: str) -> list[Value]:
    """The formulas between math delimiters, and the numbers and formulas outside them, in order."""
    values = [Value(*match.span(), match[match.lastindex or 0].strip()) for match in MATH.finditer(text)]
    prose = MATH.sub(lambda match: "\n" * len(match[0]), text)
    values += [
        Value(*match.span(), match[0]) for match in _FORMULA.finditer(prose) if re.search(r"[\d\\]|pi", match[0])
    ]
    return [_extend_value(text, value) for value in sorted(values) if not _LABEL.search(_get_context(text, value))]


def select_value(sentence: str, *, is_announced: bool = False) -> str | None:
    """The last value that is neither negated, part of an explanation nor the object of a preposition.

    Values that are listed together, as in "3 or 4", are returned together. If `is_announced`, the sentence follows
    "the answer is", so a value that opens it as a phrase of its own is the result.
    """
    values = [value for value in find_values(sentence) if not _NEGATION.search(_get_context(sentence, value))]
    candidates = [value for value in values if re.search(r"\d|\\(?:pi|infty)", value.text)] or values
    if not candidates:
        return None
    first = candidates[0]
    if is_announced and not sentence[: first.start].strip("* ") and _LEADING_VALUE_END.match(sentence, first.end):
        candidates = [first]
    masked = MATH.sub(lambda match: " " * len(match[0]), sentence)
    if conclusions := [match.end() for match in _PREMISE_END.finditer(masked, 0, candidates[-1].start)]:
        candidates = [value for value in candidates if value.start >= conclusions[-1]]
    main_value = max(candidates, key=lambda value: _get_rank(sentence, value))
    first_reason = _REASON.search(masked, candidates[0].end)
    if explanation := first_reason or _EXPLANATION.search(masked, main_value.end):
        candidates = [value for value in candidates if value.start < explanation.start()]
    selected = max(reversed(candidates), key=lambda value: _get_rank(sentence, value))
    return _join_listed_values(sentence, values, values.index(selected))


def _get_context(text: str, value: Value) -> str:
    return text[max(0, value.start - _CONTEXT_LENGTH) : value.start]


def _get_rank(sentence: str, value: Value) -> int:
    """0 for the 6 of "after 6 weeks", 1 for that of "for 6 dollars", 3 for a calculation's result, and otherwise 2."""
    context = _get_context(sentence, value)
    is_in_parentheses = sentence.rfind("(", 0, value.start) > sentence.rfind(")", 0, value.start)
    if not is_in_parentheses and (re.match(r"[^=(]*\d[^=]*=", value.text) or context.rstrip().endswith("=")):
        return 3
    match = _CIRCUMSTANCE.search(context)
    return 2 if not match else 0 if match["strong"] else 1


def _extend_value(text: str, value: Value) -> Value:
    """Includes a sign that is written as a word, and the scale words and known unit that follow."""
    start, end, latex = value
    if _NEGATIVE.search(_get_context(text, value)):
        latex = f"-{latex}"
    while (match := _FOLLOWING_WORD.match(text, end)) and match[1].lower() in (*SCALE_EXPONENTS, "squared", "cubed"):
        end, latex = match.end(), f"{latex} {match[1]}"
    if (
        match
        and is_known_unit(match[1])
        and not re.match(r"[/^]| (?:per|an?|squared|cubed)\b", text[match.end() :][:9])
    ):
        end, latex = match.end(), rf"{latex} \text{{{match[1]}}}"
    return Value(start, end, latex)


def _join_listed_values(sentence: str, values: list[Value], index: int) -> str:
    def is_joined(left_index: int) -> bool:
        left, right = values[left_index : left_index + 2]
        gap = sentence[left.end : right.start]
        ranks = _get_rank(sentence, left), _get_rank(sentence, right)
        return bool(_LIST_GAP.fullmatch(gap)) and (bool(re.search(r"\bor\b", gap)) or ranks == (2, 2))

    first = last = index
    while first > 0 and is_joined(first - 1):
        first -= 1
    while last + 1 < len(values) and is_joined(last):
        last += 1
    return ", ".join(value.text for value in values[first : last + 1])
