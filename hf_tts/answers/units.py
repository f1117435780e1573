"""Separates a value from the unit, percent sign or scale word that follows it."""

import re
from typing import NamedTuple

from hf_tts.answers.notation import TEXT_COMMAND
from hf_tts.answers.numbers import parse_number

PERCENT = "%"
SCALE_EXPONENTS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
SCALE_EXPONENTS |= {"lakh": 5, "crore": 7, "万亿": 12, "千万": 7, "百万": 6, "万": 4, "亿": 8}

# Each entry lists the spellings of one unit. Two answers whose known units differ are not equal.
_SPELLINGS = """
    % percent pct, mm millimeter millimetre 毫米, cm centimeter centimetre 厘米, m meter metre 米,
    km kilometer kilometre 千米 公里, nm nanometer, inch inches, ft foot feet, yd yard, mi mile, mph,
    mg milligram, g gram 克, kg kilogram 千克 公斤, lb pound, oz ounce, mL ml milliliter, L liter litre 升,
    ms millisecond, s sec second 秒, min minute 分钟, h hr hour 小时, day 天, week, month, yr year 年, am AM, pm PM,
    dollar USD, cent, euro, N newton, J joule, kJ, W watt, kW, V volt, K kelvin, C Celsius, F Fahrenheit,
    Hz hertz, Pa pascal, kPa, eV, keV, MeV, mol mole, rad radian, pc parsec, AU, north, south, east, west
"""
_KNOWN_UNITS = {
    spelling + plural: entry.split()[0]
    for entry in _SPELLINGS.split(",")
    for spelling in entry.split()
    for plural in ("", "s" if len(spelling) > 1 else "")
}
# Words that change the value before them, and letters that are variables even when set upright.
_NOT_A_UNIT = re.compile(
    r"(?i:or|and|not|no|more|less|fewer|least|most|maybe|plus|minus|negative|below|factorial|root|half|halves|thirds?"
    r"|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths?|wrong|incorrect)|[eijnxyz]|.*(?:或|半|以上|以下|不).*"
)
_UNIT_START = re.compile(r"(?<=[\w})\]!]) ?(?:\^\\circ|\\?%|\{?\\|[(\[]|[^\x00-\x7f])|(?<=[\d}]) ?[A-Za-z]|(?<=pi) \w")
_UPRIGHT = re.compile(rf"(?:{TEXT_COMMAND}\{{|\\operatorname\{{|\{{\\rm )((?:[^{{}}]|\{{[^{{}}]*\}})*)\}}")
_UNIT_SYMBOL = re.compile(r"\^?\\circ|[kM]?\\Omega\b|\\AA\b|\\mu(?= ?[\\A-Za-z])|[MLR]_\{?\\odot\}?")
_UNIT_SYNTAX = re.compile(r"\^\{[-+]?\d(?:/\d)?\}|\\(?:cdot|frac)|(?<=[a-z])[-'](?=[a-z])|\\(?=%)|[/{}()\[\]]")
_SCALE_WORD = re.compile(rf"({'|'.join(SCALE_EXPONENTS)})(?:s|(?![a-z]))", re.IGNORECASE)
_NUMBER_BASE = re.compile(r"(-?[\d.]+)_\{?(\d+)\}?")
_POWERS = {"square": r"\^\{2\}|\bsq|平方", "cubic": r"\^\{3\}|\bcub(?:ic|ed)|立方"}
_MAX_UNIT_LENGTH = 80


class Quantity(NamedTuple):
    """`units` holds the known units only, each in one spelling."""

    latex: str
    units: frozenset[str] = frozenset()


def is_known_unit(word: str) -> bool:
    return word in _KNOWN_UNITS


def split_unit(latex: str) -> Quantity:
    r"""`2.5 \text{ million km}` as `2.5 \times 10^{6}` and `km`. A letter in an expression is never a unit."""
    if match := _NUMBER_BASE.fullmatch(latex):
        return Quantity(match[1], frozenset([f"base {match[2]}"]))
    for match in _UNIT_START.finditer(latex, max(0, len(latex) - _MAX_UNIT_LENGTH)):
        value, suffix = latex[: match.start()].strip(), latex[match.start() :]
        if value.count("{") != value.count("}") or (words := _get_unit_words(value, suffix)) is None:
            continue
        exponent = 0
        while words and (scale := _SCALE_WORD.match(words[0])):
            exponent += SCALE_EXPONENTS[scale[1].lower()]
            words = words[1:]
        if exponent:
            value = rf"{value if re.fullmatch(r'-?[0-9.]+', value) else f'({value})'} \times 10^{{{exponent}}}"
        return Quantity(value, _get_known_units(words, suffix))
    return Quantity(latex)


def _get_known_units(words: list[str], suffix: str) -> frozenset[str]:
    units = {_KNOWN_UNITS[word] for word in words if word in _KNOWN_UNITS}
    if "mph" in units:
        return frozenset(["mi", "h"])
    powers = {power for power, pattern in _POWERS.items() if re.search(pattern, suffix)}
    return frozenset(units | powers if len(units) == 1 else units)


def _get_unit_words(value: str, suffix: str) -> list[str] | None:
    """The words of `suffix` if it is a unit of `value`, and None otherwise."""
    if not re.search(r"[\d\\]", value) and not _UPRIGHT.match(suffix.strip()):
        return None
    words, italic_words = _split_words(_UPRIGHT.sub(r" \1 ", suffix)), _split_words(_UPRIGHT.sub(" ", suffix))
    if not all(word.isalpha() or word == PERCENT for word in words) or any(map(_NOT_A_UNIT.fullmatch, words)):
        return None
    is_multiplier = words[:1] in (["squared"], ["cubed"]) or suffix.strip() in (r"\text{k}", r"\mathrm{k}")
    if is_multiplier or not (words or _UNIT_SYMBOL.search(suffix)):
        return None
    # Italic letters are variables, unless they follow a plain number: `5 m` and `5cm` have units, and `5m` has none.
    is_number = parse_number(value) is not None and "frac" not in value
    is_constant = not re.search(r"[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", value))
    is_separated = not suffix[0].isalpha()
    for word in italic_words:
        if word == PERCENT or not word.isascii():
            is_unit = not re.search("[α-ωΑ-Ω]", word) or word.startswith("μ")
        elif len(word) == 1:
            is_unit = is_number and is_separated and word in _KNOWN_UNITS
        else:
            is_english = len(word) > 2 and word[1:].islower() and word not in "abcdefghijklmnopqrstuvwxyz"
            is_filler = word in ("in", "of", "sq")
            is_symbol = word in _KNOWN_UNITS and (is_separated or word != "mg")  # `2mg` is a weight in mechanics
            is_unit = (is_number or is_constant) and (is_symbol or (is_separated and (is_filler or is_english)))
        if not is_unit:
            return None
    return words


def _split_words(suffix: str) -> list[str]:
    return _UNIT_SYNTAX.sub(" ", _UNIT_SYMBOL.sub(" ", suffix)).replace(".", "").split()
