"""Converts completions and results to the values that the templates show."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

from hf_tts.answers import extract_answer, group_answers
from hf_tts.thinking.records import Completion, Node, Probe, Result, SearchTree

_SURPRISAL_THRESHOLDS = [-math.log(probability) for probability in (0.9, 0.6, 0.3, 0.1)]
_CSS_CLASSES = ("", "u1", "u2", "u3", "u4")  # by the number of thresholds that a token's surprisal exceeds


class Span(NamedTuple):
    """A run of text, or the marker of `probe`."""

    css_class: str
    text: str
    probe: Probe | None = None


class Trace(NamedTuple):
    """One completion. `source` has its lengths, `phi`, `stop_reason` and `finished`, as `Completion` does."""

    source: Any
    thinking: list[Span]
    answer: list[Span] | None


class Candidate(NamedTuple):
    name: str
    parent_name: str
    node: Node
    is_winner: bool


class ResultView(NamedTuple):
    """`steps` has the candidates of each round of a search, and `tally` each answer of a vote with its count."""

    result: Result
    traces: list[Trace]
    steps: list[list[Candidate]]
    tally: list[tuple[str | None, int]]


def build_result_view(result: Result) -> ResultView:
    steps = _group_candidates(result.tree) if result.tree else []
    return ResultView(result, [build_trace(each) for each in result.completions], steps, _count_votes(result))


def build_trace(completion: Completion) -> Trace:
    texts, start = completion.token_texts, completion.answer_start
    forced, logprobs = completion.forced or [False] * len(texts), completion.logprobs or [0.0] * len(texts)
    css_classes = [
        "forced" if is_forced else _CSS_CLASSES[bisect(_SURPRISAL_THRESHOLDS, -logprob)]
        for is_forced, logprob in zip(forced[:start], logprobs)
    ]
    answer_classes = ("forced" if is_forced else "" for is_forced in forced[start:])
    answer = None if completion.answer is None else _merge_spans(zip(answer_classes, texts[start:]))
    thinking, offset = [], 0
    for probe in completion.probes:
        thinking += _merge_spans(zip(css_classes[offset : probe.position], texts[offset : probe.position]))
        thinking.append(Span("probe", "", probe))
        offset = probe.position
    return Trace(completion, thinking + _merge_spans(zip(css_classes[offset:], texts[offset:])), answer)


def build_text_trace(source: Any, forced_ranges: Sequence[Sequence[int]]) -> Trace:
    """The trace of a record that has text but no tokens. `forced_ranges` are offsets into `source.thinking`."""
    offsets = [0, *(offset for each in forced_ranges for offset in each), len(source.thinking)]
    thinking = [
        Span("forced" if index % 2 else "", source.thinking[start:end])
        for index, (start, end) in enumerate(pairwise(offsets))
    ]
    return Trace(source, thinking, None if source.answer is None else [Span("", source.answer)])


def _merge_spans(tokens: Iterable[tuple[str, str]]) -> list[Span]:
    return [Span(css_class, "".join(map(itemgetter(1), run))) for css_class, run in groupby(tokens, itemgetter(0))]


def _group_candidates(tree: SearchTree) -> list[list[Candidate]]:
    steps: dict[int, list[Candidate]] = defaultdict(list)
    names: dict[int | None, str] = {None: "prompt"}
    winners = set(tree.winning_path)
    for index, node in enumerate(tree.nodes):
        names[index] = f"{node.depth + 1}.{len(steps[node.depth]) + 1}"
        steps[node.depth].append(Candidate(names[index], names[node.parent], node, index in winners))
    return [steps[depth] for depth in sorted(steps)]


def _count_votes(result: Result) -> list[tuple[str | None, int]]:
    """The winner first, and None for the completions with no answer. Empty unless the completions are the voters."""
    if not isinstance(result.details.get("votes"), int):
        return []
    answers = [completion.answer for completion in result.completions]
    groups = group_answers(answers)
    if result.details["votes"] != (len(groups[0]) if groups else 0):
        return []
    tally = [(extract_answer(answers[group[0]] or ""), len(group)) for group in groups]
    abstention_count = len(answers) - sum(map(len, groups))
    return [*tally, (None, abstention_count)] if abstention_count else [*tally]
