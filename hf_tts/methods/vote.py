"""Majority voting over any method."""

import math
from dataclasses import dataclass

from hf_tts.answers import group_answers, require_grader
from hf_tts.checks import check_count
from hf_tts.engine import Branch, gather, run_in_thread
from hf_tts.methods.base import Method
from hf_tts.methods.sampling import Sampling
from hf_tts.thinking.budget import Budget
from hf_tts.thinking.records import Completion


@dataclass(frozen=True, kw_only=True)
class MajorityVote(Method):
    """Run `method` `samples` times, sampling even if the call is greedy, and take the answer that most runs give.

    Answers are grouped by mathematical equality. `Result.details` has the `votes` for the winner, and the details of
    the run that gave the best completion.

    Args:
        samples: How many runs vote.
        weighted: Count a vote as e^Φ, the mean probability of its thought's tokens.
        early_stopping: Skip the remaining runs once they cannot change the winning answer.
    """

    method: Method = Sampling()  # noqa: RUF009 - it is frozen
    samples: int = 8
    weighted: bool = False
    early_stopping: bool = False

    BUDGET_FIELDS = ("samples",)
    CURVE_COST = "generated_tokens"
    SAMPLING = "always"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("samples", self.samples, minimum=1)
        if not isinstance(self.method, Method):
            raise ValueError(f"`method` must be an instance such as Sampling(), but is {self.method!r}")

    def get_budget(self) -> Budget | None:
        return self.method.get_budget()

    @property
    def instruction(self) -> str:
        return self.method.instruction

    @property
    def token_range(self) -> tuple[int, int | None]:
        return self.method.token_range

    async def run(self, root: Branch) -> list[Completion]:
        require_grader()
        root.sample(**self.sampling)
        voters: list[Branch] = []
        completions: list[Completion] = []
        while count := await self._count_next_samples(completions):
            voters += [root.fork() for _ in range(count)]
            for voter in voters[-count:]:
                voter.details = {}
            completions += [best for best, *_ in await gather(map(self.method.run, voters[-count:]))]
        ranked, votes = await rank_by_votes(completions, self.weighted)
        winner = next(voter for voter, completion in zip(voters, completions) if completion is ranked[0])
        root.details.update(winner.details, votes=votes)
        return ranked

    async def _count_next_samples(self, completions: list[Completion]) -> int:
        """Samples are counted in index order, so which are counted does not depend on scheduling."""
        num_remaining = self.samples - len(completions)
        if not (self.early_stopping and num_remaining):
            return num_remaining
        groups = await _group_completions(completions)
        return count_deciding_votes([_get_weights(group, self.weighted) for group in groups], num_remaining)


def count_deciding_votes(weights: list[list[float]], num_remaining: int) -> int:
    """The fewest further votes that could decide the winner: 0 if the remaining votes cannot change it.

    `weights` holds each answer's votes, in the order in which the answers were first given. No weight exceeds 1.
    """
    candidates = [*weights, [], []]  # the remaining votes may give new answers
    leader = _find_winner(list(map(math.fsum, candidates)))
    for count in range(num_remaining):
        further_votes = [count if index == leader else num_remaining - count for index in range(len(candidates))]
        if _find_winner([math.fsum([*own, more]) for own, more in zip(candidates, further_votes)]) == leader:
            return count
    return num_remaining


async def rank_by_votes(completions: list[Completion], weighted: bool) -> tuple[list[Completion], int]:
    """The completions by the support for their answers and then by Φ, and the winner's number of votes.

    Ties go to the answer that was given first.
    """
    groups = sorted(await _group_completions(completions), key=lambda group: -math.fsum(_get_weights(group, weighted)))
    ranked = [completion for group in groups for completion in sorted(group, key=lambda c: -round(c.phi or 0.0, 4))]
    voted = set(map(id, ranked))
    return ranked + [c for c in completions if id(c) not in voted], len(groups[0]) if groups else 0


async def _group_completions(completions: list[Completion]) -> list[list[Completion]]:
    indices = await run_in_thread(group_answers, [completion.answer for completion in completions])
    return [[completions[index] for index in group] for group in indices]


def _get_weights(completions: list[Completion], weighted: bool) -> list[float]:
    return [math.exp(completion.phi or 0.0) if weighted else 1.0 for completion in completions]


def _find_winner(totals: list[float]) -> int:
    return totals.index(max(totals))
