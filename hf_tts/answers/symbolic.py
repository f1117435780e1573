"""Compares LaTeX expressions with math-verify. It can run without end, so only `worker` imports it."""

import math
import re
import zlib
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, latex2sympy
from math_verify import LatexNormalizationConfig, verify
from math_verify.grader import should_treat_as_complex

from hf_tts.answers.numbers import RELATIVE_TOLERANCE

# math-verify's default settings read `1 + 6m` as 7, with `m` as a unit, and `M/m` as 1.
_NORMALIZATION = LatexNormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
_CONVERSION = ConversionConfig(lowercase_symbols=False)
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d+)\b")
_WHOLE_DECIMAL = re.compile(r"(?<=\d)\.0*(?![\d\s]*(?:\d|[eE]|\\times|\\cdot|\\overline))")
_REPEATING_DECIMAL = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar)\{(\d+)\}")
# The parser adds these, as if they were mixed numbers: `2(3)` gives 5. Real mixed numbers are already fractions.
_NUMERIC_PRODUCT = re.compile(
    r"((?<![\d.^_])\d++|\(\d+\))(?= ?(?:[(\[{][\d/ ]+[)\]}]|\(?\\frac\{\d+\}\{\d+\}|\\binom)| \d)"
)
_RESERVED_SYMBOL = re.compile(r"\\(gamma)(?![A-Za-z])|(?<![A-Za-z])(E)(?=_)")  # else read as a function or an exponent
_DIGITS = 30  # of precision in numerical evaluation


def compare_expressions(predicted_latex: str, expected_latex: str) -> bool:
    is_real = not should_treat_as_complex(f"{predicted_latex} {expected_latex}")
    return _are_equal(_parse(predicted_latex, is_real), _parse(expected_latex, is_real))


def evaluate_expression(latex: str) -> float | None:
    """A number that equal expressions share: the value at a fixed point, or for a relation a ratio of two values."""
    expression = _parse(latex, True)
    if isinstance(expression, sympy.Rel) and expression.free_symbols:
        difference = expression.lhs - expression.rhs
        value = _evaluate_at_point(difference, seed=0) / _evaluate_at_point(difference, seed=1)
    else:
        value = _evaluate_at_point(_get_last_side(expression), seed=0)
    number = complex(value)
    result = number.real + math.e * number.imag
    return result if math.isfinite(result) else None


@lru_cache(maxsize=4096)
def _parse(latex: str, is_real: bool) -> Any:
    """Only as LaTeX: math-verify's other parser passes text to `eval`."""
    latex = _REPEATING_DECIMAL.sub(_convert_repeating_decimal, latex)
    latex = _SCIENTIFIC.sub(r"\1 \\times 10^{\2}", _WHOLE_DECIMAL.sub("", latex))
    latex = _RESERVED_SYMBOL.sub(r"\\text{\1\2}", _NUMERIC_PRODUCT.sub(r"\1 \\cdot ", latex))
    expression = latex2sympy(latex, is_real=is_real, normalization_config=_NORMALIZATION, conversion_config=_CONVERSION)
    if isinstance(expression, sympy.Expr) and {str(symbol) for symbol in expression.free_symbols} == {"i"}:
        return expression.subs(*expression.free_symbols, sympy.I)
    return expression.doit() if isinstance(expression, sympy.MatrixExpr) else expression


def _convert_repeating_decimal(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    numerator = int(whole + fixed + period) - int(whole + fixed or 0)
    return rf"(\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}})"


def _are_equal(predicted: Any, expected: Any) -> bool:
    if isinstance(predicted, sympy.MatrixBase) and isinstance(expected, sympy.MatrixBase):
        return predicted.shape == expected.shape and all(map(_are_equal, predicted, expected))
    if isinstance(predicted, sympy.Set) or isinstance(expected, sympy.Set):
        return _convert_to_set(predicted).symmetric_difference(_convert_to_set(expected)).is_empty is True
    if isinstance(expected, sympy.Expr):
        predicted = _get_last_side(predicted)
    if isinstance(predicted, sympy.Expr) and isinstance(expected, sympy.Expr):
        is_equal = _compare_numerically(predicted, expected)
        if is_equal is not None:
            return is_equal
    return bool(verify(expected, predicted, timeout_seconds=None, raise_on_error=True))


def _compare_numerically(predicted: Any, expected: Any) -> bool | None:
    """The verdict by a relative tolerance, where math-verify has an absolute one. None if values cannot decide."""
    if any(side.has(sympy.oo, -sympy.oo, sympy.UnevaluatedExpr) for side in (predicted, expected)):
        return None
    left, right = _evaluate_at_point(predicted, seed=0), _evaluate_at_point(expected, seed=0)
    if not (left.is_number and right.is_number and left.is_finite and right.is_finite):
        return None
    is_exact = not predicted.has(sympy.Float) and not expected.has(sympy.Float)
    if abs(left - right) > (1e-20 * abs(right) + 1e-100 if is_exact else RELATIVE_TOLERANCE * abs(right)):
        return False
    if predicted.free_symbols or expected.free_symbols:
        return True if sympy.expand((predicted - expected).doit()) == 0 else None
    return not is_exact or (predicted - expected).doit().equals(0) is not False


def _evaluate_at_point(expression: Any, seed: int) -> Any:
    """The value when each variable is a pseudorandom number from 1 to 2 that depends on its name and `seed`."""
    point = {
        symbol: 1 + sympy.Rational(zlib.crc32(f"{symbol}{seed}".encode()) ** 2 % 10007, 10007)
        for symbol in expression.free_symbols
    }
    return sympy.N(expression, _DIGITS, subs=point or None, maxn=1000)


def _get_last_side(expression: Any) -> Any:
    """The value that `2 + 3 = 5` or a longer chain of equations ends with."""
    relations = getattr(expression, "_unsorted_args", [expression])
    return relations[-1].rhs if all(isinstance(relation, sympy.Eq) for relation in relations) else expression


def _convert_to_set(expression: Any) -> Any:
    expression = _get_last_side(expression)
    if isinstance(expression, sympy.Rel | sympy.And):
        return expression.as_set()
    return expression.doit() if isinstance(expression, sympy.Set) else sympy.FiniteSet(expression)
