"""The outcome of one sample: a reply, which becomes a record once it is graded, or a failure."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from hf_tts.answers import split_steps
from hf_tts.checks import import_optional
from hf_tts.evaluation.compression import decode_result, encode_result, encode_token_ids
from hf_tts.thinking.records import Completion, Result

SampleKey = tuple[str, str, int]


@dataclass(frozen=True, kw_only=True)
class Sample:
    """`method` is a label. `problem_id` is a digest of the question, so it does not change when a task grows."""

    method: str
    problem_id: str = field(repr=False)
    sample: int

    @property
    def key(self) -> SampleKey:
        return self.method, self.problem_id, self.sample


@dataclass(frozen=True, kw_only=True)
class Failure(Sample):
    """A sample that raised `error`. In a report, `problem` is an index into the problems of `task`."""

    error: str
    task: str | None = None
    problem: int | None = None


@dataclass(frozen=True, kw_only=True)
class Reply(Sample):
    """One method's reply to one problem. Fields that `Completion` and `Result` have mean the same here.

    Attributes:
        forced: The start and end, in `thinking`, of each span of forced text.
        response_tokens: The thought, the delimiters and the answer.
        steps: The number of reasoning steps in the thought.
    """

    answer: str | None
    thinking: str = field(repr=False)
    forced: list[list[int]]
    thinking_tokens: int
    answer_tokens: int
    response_tokens: int
    generated_tokens: int
    num_waits: int | None
    phi: float | None
    stop_reason: str | None
    finished: bool
    steps: int
    details: dict[str, Any]
    seconds: float = field(compare=False)
    shared_tokens: int = 0
    encoded_token_ids: str | None = field(default=None, compare=False, repr=False)
    encoded_result: str | None = field(default=None, compare=False, repr=False)

    @property
    def result(self) -> Result | None:
        """The method's `Result`, with all completions, their log-probabilities and the search tree.

        It is decoded on each access. It is None after `keep_results=False`, and in a run of format 1.
        """
        return None if self.encoded_result is None else decode_result(self.encoded_result, self.details, self.seconds)


@dataclass(frozen=True, kw_only=True)
class Record(Reply):
    """A graded `Reply`.

    Attributes:
        problem: An index into the problems of `task`.
        timed_out: Whether the comparison with `gold` timed out, which counts as wrong.
        first_correct_step: For a correct reply, the first of the thought's `steps` to hold the answer, from 1.
        shared_tokens: Those of `generated_tokens` that an earlier method of the same sweep also has.
    """

    problem: int
    correct: bool
    timed_out: bool
    first_correct_step: int | None
    gold: str
    question: str = field(compare=False, repr=False)
    task: str = field(compare=False)
    model: str = field(compare=False, repr=False)
    run: str = field(compare=False, repr=False)


def build_reply(sample: Sample, result: Result, keep_result: bool) -> Reply:
    best = result.best
    details = import_optional("pydantic_core", "eval").to_jsonable_python(
        result.details, fallback=lambda value: value.tolist() if hasattr(value, "tolist") else repr(value)
    )
    return Reply(
        **vars(sample),
        answer=best.answer,
        thinking=best.thinking,
        forced=_get_forced_spans(best),
        thinking_tokens=best.thinking_tokens,
        answer_tokens=best.answer_tokens,
        response_tokens=len(best.token_ids),
        generated_tokens=result.generated_tokens,
        num_waits=best.num_waits,
        phi=None if best.phi is None else round(best.phi, 4),
        stop_reason=best.stop_reason,
        finished=best.finished,
        steps=len(split_steps(best.thinking)),
        details=details,
        seconds=result.seconds,
        encoded_token_ids=encode_token_ids(best.token_ids),
        encoded_result=encode_result(result) if keep_result else None,
    )


def _get_forced_spans(completion: Completion) -> list[list[int]]:
    texts, forced = completion.token_texts, completion.forced or []
    first_sampled = forced.index(False) if False in forced else 0
    text = "".join(texts)
    # Search after the start delimiter first, since a very short thought can also be a substring of that delimiter.
    start = text.rfind(completion.thinking, 0, len("".join(texts[: first_sampled + 1])) + len(completion.thinking))
    start = text.find(completion.thinking) if start < 0 else start
    spans: list[list[int]] = []
    offsets = list(accumulate(map(len, texts), initial=-start))
    for begin, end, is_forced in zip(offsets, offsets[1:], forced):
        begin, end = max(begin, 0), min(end, len(completion.thinking))
        if is_forced and begin < end:
            spans.append([spans.pop()[0] if spans and spans[-1][1] == begin else begin, end])
    return spans
