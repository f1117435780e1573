"""What a method returns: completions, the tree that a search grew, and the cost."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

StopReason = Literal["stop", "budget", "loop", "confident", "truncated"]
NodeStatus = Literal["kept", "pruned", "completed"]


class Displayable:
    """Displays itself in a notebook. The package's `__init__` sets `html_renderer`, so this layer imports no view."""

    html_renderer: ClassVar[Callable[[Any], str | None]]

    def _repr_html_(self) -> str | None:
        return Displayable.html_renderer(self)


class ResultList(Displayable, list[Any]):
    """The list that `generate` and `sweep` return."""


@dataclass(frozen=True, slots=True)
class Probe:
    """The answer that the model would give if its thought ended at an intermediate position.

    Attributes:
        position: How many of the completion's `token_ids` precede it.
        answer: The content of the box, or None if the box is empty or was not closed.
        confidence: The geometric mean of the raw probabilities of its sampled tokens, or None if `answer` is None.
    """

    position: int
    answer: str | None
    confidence: float | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Completion(Displayable):
    """One generated response. A field is None if token ids alone do not determine it.

    Attributes:
        token_ids: What follows the prompt, up to and including EOS.
        token_texts: The text of each of them.
        logprobs: Each token's log-probability under the raw distribution, and 0 for a forced one.
        forced: Which tokens were forced.
        thinking: The thinking span, without its delimiters.
        answer: The text after the thinking span, or None if that span never ended.
        thinking_tokens: The thinking span's length, forced Waits and any assistant prefix included.
        answer_start: The index in `token_ids` at which the answer starts.
        num_waits: How many Waits were forced.
        phi: The mean log-probability of the sampled thinking tokens, the end-of-thinking token included.
        stop_reason: Why thinking ended: the model ended it (`stop`), a token or time limit cut it (`budget`),
            `stop_loops` cut it (`loop`), `EarlyExit` cut it (`confident`), or generation ended first (`truncated`).
        finished: Whether the answer ended at EOS, a stop string or a stopping criterion, and not at a length limit.
        probes: The answer probes made along the thought, in order.
    """

    token_ids: list[int]
    token_texts: list[str]
    logprobs: list[float] | None = None
    forced: list[bool] | None = None
    thinking: str
    answer: str | None
    thinking_tokens: int
    answer_start: int
    num_waits: int | None = None
    phi: float | None = None
    stop_reason: StopReason | None
    finished: bool
    probes: list[Probe] = field(default_factory=list)

    @property
    def answer_tokens(self) -> int:
        return len(self.token_ids) - self.answer_start

    def __repr__(self) -> str:
        phi = "" if self.phi is None else f", phi={self.phi:.3f}"
        answer = self.answer if len(self.answer or "") <= 80 else f"…{(self.answer or '')[-79:]}"
        return (
            f"Completion(answer={answer!r}, thinking_tokens={self.thinking_tokens}, num_waits={self.num_waits}{phi}, "
            f"stop_reason={self.stop_reason!r})"
        )


@dataclass(frozen=True, slots=True)
class Node:
    """One candidate of a search: the text that it added to its parent, and what became of it."""

    parent: int | None  # an index into the tree's nodes; None for a child of the prompt
    depth: int
    text: str
    num_tokens: int
    phi: float | None
    fate: NodeStatus


@dataclass(frozen=True, repr=False)
class SearchTree:
    """Every candidate of a search in order of depth, and the indices of those on the best completion's path."""

    nodes: list[Node]
    winning_path: list[int]

    def __repr__(self) -> str:
        return f"SearchTree({len(self.nodes)} candidates, {len(self.winning_path)} on the winning path)"


@dataclass(frozen=True, kw_only=True, repr=False)
class Result(Displayable):
    """All that a method produced for one prompt.

    Attributes:
        completions: Best first.
        tree: What a search explored; None for other methods.
        generated_tokens: Every token drawn or forced, in pruned branches too.
        speculative_tokens: Tokens that look-ahead drew in vain. They are not among `generated_tokens`.
        forward_passes: The passes that this prompt drew tokens from.
        tokens_per_step: The mean tokens that a branch gained from a forward pass: above 1 where drafts were accepted.
        seconds: Its share of the run's wall time, by the rows that it took in each pass.
        details: What only this method has to report, such as `votes` or `tries`.
        question: The prompt's last question, in a result of `generate` or `sweep`.
        method: The method's label, in a result of `generate` or `sweep`.
    """

    completions: list[Completion]
    tree: SearchTree | None = None
    generated_tokens: int
    speculative_tokens: int = field(compare=False)
    forward_passes: int = field(compare=False)
    tokens_per_step: float = field(default=1.0, compare=False)
    seconds: float = field(compare=False)
    details: dict[str, int | float | str] = field(default_factory=dict)
    question: str | None = field(default=None, compare=False)
    method: str | None = field(default=None, compare=False)

    @property
    def best(self) -> Completion:
        return self.completions[0]

    def __repr__(self) -> str:
        return (
            f"Result(best={self.best!r}, completions={len(self.completions)}, "
            f"generated_tokens={self.generated_tokens}, seconds={self.seconds:.1f})"
        )
