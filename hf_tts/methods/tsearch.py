"""TSearch: the token-level beam search with which SAGE's paper shows that a model knows when to stop."""

from dataclasses import dataclass
from typing import Literal

from hf_tts.checks import check_choice, check_number
from hf_tts.engine import Branch, best, drop, propose
from hf_tts.methods.search import Search, prune_candidates
from hf_tts.thinking.records import Completion

_SCORES = {"cumulative": lambda branch: branch.phi, "next_token": lambda branch: branch.logprob}


@dataclass(frozen=True, kw_only=True)
class TSearch(Search):
    """TSearch(m, r), with m as `width` and r as `num_chains`. Each beam proposes its top 2m tokens.

    Args:
        tolerance: A token that ends the thought is accepted only within this share of its beam's proposals.
        score: Rank open chains by Φ (`cumulative`) or by their last token's log-probability (`next_token`).
    """

    tolerance: float = 1.0
    score: Literal["cumulative", "next_token"] = "cumulative"

    BUDGET_FIELDS = ()
    SAMPLING = "never"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("tolerance", self.tolerance, 0, 1)
        check_choice("score", self.score, _SCORES)
        for name in self.sampling.keys() - ({"temperature"} if self.temperature == 0 else set()):
            raise ValueError(f"`{name}` has no meaning for TSearch, which samples nothing")

    async def run(self, root: Branch) -> list[Completion]:
        self.start_thinking(root)
        root.check_thinking_enabled(type(self).__name__)
        completed: list[Branch] = []
        beams = [root]
        while len(completed) < self.num_chains and all(beam.is_thinking for beam in beams):
            children = await propose(beams, 2 * self.width)
            ranked = [(rank, candidate) for siblings in children for rank, candidate in enumerate(siblings, start=1)]
            ending = [c for rank, c in ranked if c.is_complete and rank / (2 * self.width) <= self.tolerance]
            kept = best((c for _, c in ranked if not c.is_complete), self.width, by=_SCORES[self.score])
            completed += ending
            prune_candidates(kept + ending, kept)  # the tree would not hold all 2m² candidates of every token
            drop((candidate for _, candidate in ranked), keep=kept + ending)
            if not kept:
                break
            drop(beams)
            beams = kept
        return await self.answer_best(completed, beams)
