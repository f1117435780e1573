"""Multiple choice: the letter that a reply selects, and the label in front of a value."""

import re
from typing import NamedTuple

from hf_tts.answers.boxes import find_boxes, is_last_box_open, last_box
from hf_tts.answers.extraction import TAIL_LENGTH, find_announcement, select_tagged_text
from hf_tts.answers.notation import TEXT_COMMAND, convert_unicode, remove_text_commands

_BARE_LETTER = re.compile(r"\(?([A-Ja-e])[).]?")
_SPACE = r"(?:\s|\\[,;: ]|\\q?quad|~)"
_LABEL = re.compile(
    rf"\$?(?P<command>{TEXT_COMMAND}\{{\s*)?(?:Option |Choice )?"
    r"(?:\((?P<enclosed>[A-J])\)|(?P<letter>[A-J])(?:[.:)](?=[\s}\\])|[.)](?=[-\d$])))"
    rf"{_SPACE}*(?P<closed>\}})?{_SPACE}*(?P<value>[^\s}}^*/+=].*)",
    re.DOTALL,
)
_MARKUP = re.compile(rf"{TEXT_COMMAND}|\\boxed|\\left|\\right|\\[()\[\]]|\*\*|[${{}}`\"“”]")
_FILLER = (
    r"(?:(?i:option|choice|letter|answer|the|is|clearly|definitely|obviously|certainly|therefore|thus|indeed|probably"
    r"|of course|most|likely|actually|simply|then|also|maybe|perhaps|possibly)\b[\s,:]*|选项)*+"
)
_LETTER = re.compile(
    rf"[\s*:,]*{_FILLER}(?:[(\[]\s*(?P<enclosed>[A-Ja-j])\s*[)\]]|(?P<letter>[A-Ja-j])(?![A-Za-z0-9]))"
)
_OPERATOR = re.compile(r"[(\[_'′]| [a-z]\s*$|\s*(?:[+*/^=<>]\s*\S|-\s*(?![A-Za-z]{3})\S|\\[a-z])")
_LETTER_END = re.compile(
    r"\s*(?:$|[^\sA-Za-z]|(?:as|because|since|is|which|and|or|here|given|due|for|with|by)\b)|\s*\n"
)
_SEPARATOR = re.compile(r"[\s.)]*(?:[,;(]?\s*(?P<alternative>(?i:or)\b|/|或者?)|,?\s*and\b|[,;&+和]|)")
_LATER_LABEL = re.compile(r"(?:\bor|,|\band)\s*(?:\([A-J]\)|[A-J][.)]\s)(?!\s*(?:is|are|was|were|and)\b)")
_SELECTION = re.compile(
    r"\b(?:(?:must|should|would|has to|to) be"
    r"|(?:it|option|choice|one|that|(?:correct|right|best) \w+)(?: is|'s)|choose|select|pick|go(?:ing)? with"
    r"|leav(?:es|ing)(?: only)?|corresponds to|matches|only)\s|(?<!不)选择?(?!项)|正解は"
    r"|(?=(?:\(|\b)[A-J]\)? is (?:the )?(?:only )?(?:correct|right|best|answer)\b)",
    re.IGNORECASE,
)
_MARKED_LETTER = re.compile(r"(?<![\w)])\(([A-J])\)|\*\*\(?([A-J])[.:)*]|\b(?i:option|choice) \(?([A-J])\b")
_REJECTION = re.compile(r"\b(?:not|wrong|incorrect|false|fails?|eliminat\w+|rul\w+ out|neither|cannot)\b|n't")


class Choice(NamedTuple):
    """A letter in upper case, and the text of its option if that is given."""

    letter: str
    value: str = ""


def parse_choice(text: str) -> Choice | None:
    r"""`B`, `\text{(B)}`, `B. 47` or `\textbf{(B)}\ 47` as a `Choice`. None for any other text."""
    text = convert_unicode(re.sub(r"^([A-J])、(?![A-J])", r"\1. ", text.strip()))
    if match := _BARE_LETTER.fullmatch(remove_text_commands(text).strip("$ ")):
        return Choice(match[1].upper())
    if not (match := _LABEL.fullmatch(text)):
        return None
    is_inside_command = match["command"] and not match["closed"]
    value = (match["command"] if is_inside_command else "") + match["value"]
    return Choice(match["enclosed"] or match["letter"], value)


def extract_choice(reply: str) -> str | None:
    """The letter that a reply selects. None if it selects none, or several."""
    reply, _ = select_tagged_text(reply)
    if is_last_box_open(reply):
        return None
    boxes = find_boxes(reply)
    after_boxes = convert_unicode(reply[boxes[-1].end if boxes else 0 :][-TAIL_LENGTH:])
    text = convert_unicode(reply[-TAIL_LENGTH:])
    boxed = last_box(reply) or ""
    is_factorial = boxed.endswith("!")
    for statement in (find_announcement(after_boxes), None if is_factorial else boxed, find_announcement(text)):
        if statement and (letters := _read_letters(statement)):
            return _get_only_letter(letters)
    return _get_only_letter(_infer_letters(after_boxes if boxes else text))


def _get_only_letter(letters: set[str]) -> str | None:
    return next(iter(letters)) if len(letters) == 1 else None


def _remove_markup(text: str) -> str:
    return re.sub(r"\\[,;: ]|\\q?quad|~", " ", _MARKUP.sub("", convert_unicode(text[:TAIL_LENGTH])))


def _read_letters(statement: str) -> set[str]:
    """The letters at the start of `statement`: none for "a bit" or `C + 1`, and two for "B or D"."""
    text, letters, position = _remove_markup(statement), set[str](), 0
    is_alternative = True
    while match := _LETTER.match(text, position):
        letter, rest = match["enclosed"] or match["letter"], text[match.end() :]
        is_word = match["letter"] and letter in "AIabcdefghij" and not _LETTER_END.match(rest)
        is_remark = not is_alternative and re.match(r"\s+(?!or\b|and\b)[a-z]{2}", rest)  # "B, and A is wrong"
        if is_word or is_remark:
            break
        if _OPERATOR.match(rest) and (match["letter"] or re.match(r"\s*[+*/^=]", rest)):
            return {letter.upper(), rest[1]} if re.match(r"/[A-J]\b", rest) else set()
        letters.add(letter.upper())
        separator = _SEPARATOR.match(text, match.end())
        assert separator
        position, is_alternative = separator.end(), bool(separator["alternative"])
        if re.fullmatch(r"\s*[.)]\s*", separator[0]) or (
            match["enclosed"] and not separator[0].strip() and rest[:2] != " ("
        ):
            break  # the option's text or the next sentence follows
    first_sentence = re.split(r"[.!?]\s+[A-Z][a-z]|\n|\b(?:because|since|as|not)\b", text[position:])[0]
    if letters and not re.match(r"\W*(?i:both|all|neither)\b", first_sentence):
        letters |= {re.findall("[A-J]", label)[-1] for label in _LATER_LABEL.findall(first_sentence)}
    return letters


def _infer_letters(text: str) -> set[str]:
    """With no box or announcement: the last selection ("it must be B"), a leading letter, or the marked letters."""
    plain = _remove_markup(text)
    for match in reversed(list(_SELECTION.finditer(plain))):
        is_qualified = re.search(r"(?:\bnot|n't|\bor|\band|\bif|\bwhether|\bnor)\s*\(?$", plain[: match.start()][-12:])
        if not is_qualified and (letters := _read_letters(plain[match.end() :][:200])):
            return letters
    lines = plain.strip().splitlines() or [""]
    labels = [line for line in lines if re.match(r"\s*\(?[A-Ja-j](?:[.:)]|\s*$)", line)]
    if len(lines) == 1 or labels in (lines[:1], lines[-1:]):
        line = (labels or lines)[0]
        if not _REJECTION.search(line) and (letters := _read_letters(line)):
            return letters
    clauses = [clause for clause in re.split(r"[.;\n]\s|,? (?:but|so)\b", text) if not _REJECTION.search(clause)]
    return {
        letter
        for clause in clauses
        for match in _MARKED_LETTER.finditer(clause)
        for letter in _read_letters(clause[match.start() :][:200])
    }
