"""Rewrites the notations that models use, and that math-verify misreads, as standard LaTeX."""

import re
import unicodedata

TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|bm)\s?"
FUNCTION_NAME = r"(?:sqrt|pi|(?:arc)?(?:sin|cos|tan)h?|cot|csc|log|ln|exp)"

_SYMBOLS = str.maketrans(
    dict.fromkeys("−–‐‑‒﹣", "-")
    | dict.fromkeys("，、", ", ")
    | dict.fromkeys("\u200b\u2060\ufeff", "")
    | {"°": r"^\circ ", "℃": r"^\circ C", "℉": r"^\circ F", "√": r"\sqrt ", "∛": r"\sqrt[3]", "⁄": "/"}
    | {
        symbol: f"\\{name} "
        for symbol, name in zip(
            "×÷·⋅π∞≤≥⩽⩾≠≈±∓∪∈∅Ω",
            re.findall(r"\w+", "times div cdot cdot pi infty le ge le ge ne approx pm mp cup in emptyset Omega"),
            strict=True,
        )
    }
)
_SUPERSCRIPT = re.compile("[⁰¹²³⁴-⁹⁺⁻]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_DIGIT_GROUPS = re.compile(
    r"(?<![\d.^_/])[1-9]\d{0,2}(?:(?:\{,\}|,\\!|\\[,;: ]|\\thinspace|[~ ]) ?\d{3}(?![\d/])){1,30}"
)
_PLAIN_ROOT = re.compile(r"(?:\\|(?<![A-Za-z]))sqrt(\[\d\])?\s*(?:\(((?:[^()]|\([^()]*\))*)\)|(\d+(?:\.\d+)?))")
_MIXED_NUMBER = re.compile(
    r"(?<![\w.^/}])(\d{1,30})(?: (?:and )?(\d{1,30})/(\d{1,30})(?![\d.^])| ?\\frac\{(\d{1,30})\}\{(\d{1,30})\})"
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle)(?![A-Za-z])\.?": "",
        r"\(\\?\$\)|\\?\$|[€£¥₹]|\\(?:euro|pounds)\b|(?<!\\)\\[()\[\]!]": "",  # math delimiters and currency signs
        r"(?<=\.\d{3})(?:\\,| )(?=\d)": "",  # digit groups after the decimal point
        r"(?<!\\)\\[,;: ]|\\q?quad(?![A-Za-z])|~": " ",
        r"(?<=\d)\{,\}(?=\d)": ".",  # digit groups are already joined, so this is a decimal comma
        r"\\[dtc]frac": r"\\frac",
        r"\\frac ?(\d) ?": r"\\frac{\1}",
        r"(\\frac\{\d+\}) ?(\d)": r"\1{\2}",
        r"\\(le|ge)q(?:slant)?(?![A-Za-z])": r"\\\1 ",
        r"<=": r"\\le ",
        r">=": r"\\ge ",
        r"\\lt(?![A-Za-z])": "<",
        r"\\gt(?![A-Za-z])": ">",
        r"\\langle": "(",
        r"\\rangle": ")",
        r"\\varnothing|\\\{ ?\\\}": r"\\emptyset",
        r"(?<=[\w)])\*\*(?=[\w(-])": "^",
        r"\^\{ ?\\circ ?\}|\\degree\b": r"^\\circ ",
        r"\^(-?\d+(?:\.\d+)?)": r"^{\1}",
        rf"(?<=\d)(?:\^\{{?)?(?:{TEXT_COMMAND}\{{)?(?:st|nd|rd|th)\b\}}*$": "",  # an ordinal
        rf"{TEXT_COMMAND}\{{ *(,?) *(and|or|,) *\}}": r"\1 \2 ",
        rf"{TEXT_COMMAND}\{{ *(-?[\d.,/]*) *\}}": r"\1",
        rf"(?<![\\A-Za-z])(?={FUNCTION_NAME}(?![A-Za-z]))": r"\\",
        r"^(\d\d?):00\b": r"\1",  # a time on the hour
        r"\s+": " ",
    }.items()
]


def convert_unicode(text: str) -> str:
    """Unicode mathematics as LaTeX, and full-width characters as ASCII."""
    if text.isascii():
        return text
    text = _SUPERSCRIPT.sub(lambda match: f"^{{{unicodedata.normalize('NFKC', match[0])}}}", text)
    text = _VULGAR_FRACTION.sub(
        lambda match: r"\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", match[0]).split("⁄")), text
    )
    return unicodedata.normalize("NFKC", text.translate(_SYMBOLS)).translate(_SYMBOLS)


def join_digit_groups(text: str) -> str:
    r"""`12\,500`, `12 500` and `12{,}500` as `12500`. A bare comma may separate values, so it stays."""
    return _DIGIT_GROUPS.sub(lambda match: re.sub(r"\D", "", match[0]), text)


def normalize_notation(text: str) -> str:
    """An answer as standard LaTeX, with single spaces and with no math delimiters or final period."""
    text = join_digit_groups(convert_unicode(text))
    replacement_count = 1
    while replacement_count:  # once for each level of nested roots
        text, replacement_count = _PLAIN_ROOT.subn(
            lambda match: rf"\sqrt{match[1] or ''}{{{match[2] or match[3]}}}", text
        )
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return _MIXED_NUMBER.sub(_convert_mixed_number, text).strip().rstrip(".。").strip()


def remove_text_commands(text: str) -> str:
    return re.sub(rf"{TEXT_COMMAND}\{{([^{{}}]*)\}}", r"\1", text)


def _convert_mixed_number(match: re.Match[str]) -> str:
    whole, numerator, denominator = (int(group) for group in match.groups() if group)
    return rf"\frac{{{whole * denominator + numerator}}}{{{denominator}}}" if numerator < denominator else match[0]
