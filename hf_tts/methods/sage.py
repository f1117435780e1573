"""SAGE: a beam search over reasoning steps, ranked by Φ, the mean log-probability of a chain."""

from dataclasses import dataclass
from itertools import repeat

from hf_tts.checks import check_count
from hf_tts.engine import Branch, best, drop, expand
from hf_tts.methods.search import ScoreFn, Search, get_phi, prune_candidates
from hf_tts.thinking.records import Completion


@dataclass(frozen=True, kw_only=True)
class Sage(Search):
    """SAGE(m, r), with m as `width` and r as `num_chains`. `Sage(width=1, candidates=1)` is Degrade SAGE.

    Args:
        candidates: How many steps each beam samples in a round. By default 2m.
        max_steps: How many rounds to allow.
        max_step_tokens: A step ends here, if no blank line has ended it.
        score: A function from a branch to a number, which ranks chains in place of Φ. Higher is better.
    """

    candidates: int | None = None
    max_steps: int | None = None
    max_step_tokens: int = 512
    score: ScoreFn | None = None

    BUDGET_FIELDS = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("candidates", self.candidates, minimum=1, optional=True)
        check_count("max_steps", self.max_steps, minimum=1, optional=True)
        check_count("max_step_tokens", self.max_step_tokens, minimum=1)
        if self.score is not None and not callable(self.score):
            raise ValueError(f"`score` must be a function from a branch to a number, but is {self.score!r}")

    async def run(self, root: Branch) -> list[Completion]:
        self.start_thinking(root)
        root.check_thinking_enabled(type(self).__name__)
        completed: list[Branch] = []
        capped: list[Branch] = []
        beams, score = [root], self.score or get_phi

        def select_beams(candidates: list[Branch]) -> list[Branch]:
            return best((c for c in candidates if c.alive and not c.is_complete), self.width, by=score)

        for later in reversed(range(self.max_steps)) if self.max_steps else repeat(None):
            capped += [beam for beam in beams if not beam.is_thinking]
            beams = [beam for beam in beams if beam.is_thinking]
            if not beams or len(completed) >= self.num_chains:
                break
            steps = self.candidates or 2 * self.width
            candidates = await expand(
                beams, steps, max_tokens=self.max_step_tokens, survivors=select_beams, later_rounds=later
            )
            completed += [candidate for candidate in candidates if candidate.is_complete]
            kept = select_beams(candidates)
            prune_candidates(candidates, kept)
            if not kept:
                break
            drop(beams)
            beams = kept
        return await self.answer_best(completed, capped + beams, by=score)
