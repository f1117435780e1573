"""Finds what a reply gives as its final answer, in time linear in its length."""

import re

from hf_tts.answers.boxes import find_boxes, is_last_box_open, last_box
from hf_tts.answers.notation import convert_unicode, join_digit_groups, remove_text_commands
from hf_tts.answers.prose import MATH, find_values, select_value

TAIL_LENGTH = 4000  # an answer with no box is searched for in this many final characters

_MAX_PHRASE_LENGTH = 40  # of a reply that has no value and is its own answer
_ANNOUNCEMENT = re.compile(
    r"\banswers?\b(?: to (?:the|this) (?:question|problem))?"
    r"[* ]{0,8}(?:(?:is|are|(?:would|should|must) be)\b[* ]{0,4}:?|:)"
    r"|^[#* ]{0,8}(?:final )?answer[* ]{0,4}$|答案[* ]{0,4}(?:[是为為]:?|:)|答えは?:?|答:|정답은?:?"
    # GSM8K's marker, unless it is a Markdown heading such as "#### Step 2" or "#### 2. Check"
    r"|####(?= {0,4}(?:[-$\\(\[.]{0,3}\d(?!\d*[.):] +[^\d\s])|[$\\]|(?-i:[a-z]+|[A-J]|Yes|No)\s*\Z))",
    re.IGNORECASE | re.MULTILINE,
)
_BOLD = re.compile(r"\*\*([^*\n]{1,200})\*\*")
_HEADING = re.compile(r"\s*(?:step|case|part)\b|\s*\d+\.\s|.*:\s*$", re.IGNORECASE)
_CONTINUATION = re.compile(r"=|\\\[|\$\$|\b(?:so|thus|therefore|hence)\b.*\d", re.IGNORECASE)
_HEADING_LINE = re.compile(r"^ {0,3}#{1,6} .*|^ {0,8}(?:[-*]|\d+\.) (?=\S)", re.MULTILINE)
_CHECK_SECTION = re.compile(r"\n(?:#{1,6} |\*\*)(?:\d\. )?(?:check|verif|sanity|double.check)[^#]*\Z", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\bM[rs]\.)(?<!\bMrs\.)(?<!\bDr\.)(?<!approx\.)\s+(?![a-z])|[。\n]")
_WORD = re.compile(r"(?<![\\A-Za-z])(?!sqrt|pi\b)[A-Za-z]{2,}|[^\x00-\x7f]")


def extract_answer(reply: str) -> str | None:
    """The reply's final answer, or None if it has none or was truncated inside it.

    In order of preference: `<answer>` tags, the last box, what follows "the answer is", the last bold value, and the
    result of the last sentence that has a value.
    """
    reply, is_tagged = select_tagged_text(reply)
    if (boxed := last_box(reply)) is not None or is_last_box_open(reply):
        return boxed
    text = join_digit_groups(convert_unicode(reply[-TAIL_LENGTH:])).strip()
    statement = find_announcement(text) or (text if is_tagged and "\n" not in text else None)
    if statement:
        statement = _split_sentences(statement)[0]
        return _read_statement(statement, is_announced=True) or statement.strip(" .*") or None
    text = _CHECK_SECTION.sub("", text)
    for sentence in _find_bold_result(text) or reversed(_split_sentences(_HEADING_LINE.sub("", text))):
        if re.search(r"[\d\\$]", sentence) and (value := _read_statement(sentence, is_announced=False)):
            return value
    return (text.strip(" .*") or None) if len(text) <= _MAX_PHRASE_LENGTH else None


def select_tagged_text(reply: str) -> tuple[str, bool]:
    """The content of the last `<answer>` tags, unless a box follows them. It is empty if they are not closed."""
    _, tag, rest = reply.rpartition("<answer>")
    content, closing_tag, following = rest.partition("</answer>")
    if not tag or find_boxes(following if closing_tag else content):
        return reply, False
    return content if closing_tag else "", True


def find_announcement(text: str) -> str | None:
    """The formula or the line that follows the last "the answer is"."""
    matches = list(_ANNOUNCEMENT.finditer(text))
    rest = text[matches[-1].end() :].lstrip("*: \n") if matches else ""
    math = MATH.match(rest)
    line_end = rest.find("\n", math.end() if math else 0)
    line = (rest if line_end < 0 else rest[:line_end]).strip()
    later_lines = rest[len(line) :].strip()
    if line.rstrip("*").endswith(":"):  # "The answer is as follows:" introduces one line or a whole solution
        return later_lines if len(_split_sentences(later_lines)) == 1 else None
    is_heading = bool(matches) and "\n" in text[matches[-1].end() : len(text) - len(rest)]
    if is_heading and len(line) > _MAX_PHRASE_LENGTH and not math and _CONTINUATION.search(later_lines):
        return None  # "Answer" is the heading of a whole solution
    return line or None


def _find_bold_result(text: str) -> list[str]:
    """The last bold value, unless it is a heading or the solution continues on a later line."""
    matches = [match for match in _BOLD.finditer(text) if not _HEADING.match(match[1]) and find_values(match[1])]
    later_lines = text[matches[-1].end() :].partition("\n")[2] if matches else ""
    return [] if _CONTINUATION.search(later_lines) else [match[1] for match in matches[-1:]]


def _split_sentences(text: str) -> list[str]:
    text = MATH.sub(lambda match: " ".join(match[0].split()), text)
    return _SENTENCE_END.split(text)


def _read_statement(sentence: str, *, is_announced: bool) -> str | None:
    """The sentence itself if it is one formula, else its bold value, else the value that it states."""
    bare = sentence.strip(" *").rstrip(".!").strip(" *") if not re.fullmatch(r"\d+!", sentence) else sentence
    if (
        bare
        and not _WORD.search(re.sub(r"\\(?:begin|end)\{\w+\}", "", bare))
        and not re.search(r"\$|\*\*|\\[(\[]", bare)
    ):
        return bare
    bold_texts = [bold for bold in _BOLD.findall(sentence) if re.search(r"\d", remove_text_commands(bold))]
    if len(bold_texts) == 1 and not re.search(r"\bor\b", sentence):
        return _read_statement(bold_texts[0], is_announced=True)
    return select_value(sentence, is_announced=is_announced)
