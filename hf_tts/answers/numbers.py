"""Plain numbers, which most answers are, compared without a computer algebra system."""

import re
from fractions import Fraction
from typing import NamedTuple

RELATIVE_TOLERANCE = 1e-5  # for a decimal; exact values compare exactly

_DECIMAL = r"(?:\d{1,100}(?:\.\d{0,100})?|\.\d{1,100})"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<mantissa>{_DECIMAL})"
    r"(?:[eE](?P<exponent>[-+]?\d{1,3})| ?(?:\\times|\\cdot|[*x]) ?10\^\{(?P<power>[-+]?\d{1,3})\})?"
    r"|(?:(?P<latex>\\frac\{)|)(?P<numerator>-?\d{1,100})"
    r"(?(latex)\}\{| ?/ ?)(?P<denominator>[1-9]\d{0,100})(?(latex)\}))"
)


class Number(NamedTuple):
    value: Fraction
    is_exact: bool


def parse_number(latex: str) -> Number | None:
    """An integer, a decimal, scientific notation or a fraction of integers. None for anything else."""
    if not (match := _NUMBER.fullmatch(latex)):
        return None
    sign = -1 if match["sign"] == "-" else 1
    if match["numerator"]:
        return Number(sign * Fraction(int(match["numerator"]), int(match["denominator"])), True)
    mantissa, exponent = Fraction(match["mantissa"]), int(match["exponent"] or match["power"] or 0)
    return Number(sign * mantissa * Fraction(10) ** exponent, mantissa.denominator == 1 and not match["exponent"])


def are_numbers_equal(predicted: Number, expected: Number) -> bool:
    tolerance = 0 if predicted.is_exact and expected.is_exact else Fraction(RELATIVE_TOLERANCE)
    return abs(predicted.value - expected.value) <= tolerance * abs(expected.value)
