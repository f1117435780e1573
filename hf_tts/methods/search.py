"""What SAGE and TSearch have in common: their sizes, their bookkeeping, and how they end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from hf_tts.checks import check_count
from hf_tts.engine import Branch, best, drop, gather
from hf_tts.methods.sampling import CappedMethod
from hf_tts.thinking.records import Completion

type ScoreFn = Callable[[Branch], float]


def get_phi(branch: Branch) -> float:
    return branch.phi


@dataclass(frozen=True, kw_only=True)
class Search(CappedMethod):
    """A beam search over thoughts.

    Args:
        width: The paper's m: how many open chains go on after each round.
        num_chains: The paper's r: the search stops once this many have completed.
    """

    width: int = 2
    num_chains: int = 1

    BUDGET_FIELDS: ClassVar[tuple[str, ...]] = ("width",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("width", self.width, minimum=1)
        check_count("num_chains", self.num_chains, minimum=1)
        if self.num_chains > self.width:
            raise ValueError(f"`num_chains` ({self.num_chains}) exceeds `width` ({self.width})")

    @property
    def num_outputs(self) -> int:
        return self.num_chains

    async def answer_best(
        self, completed: list[Branch], unfinished: list[Branch], by: ScoreFn = get_phi
    ) -> list[Completion]:
        """Answer the best r chains greedily. If too few completed, the best open ones are cut and rank last."""
        chains = (best(completed, self.num_chains, by) + best(unfinished, self.num_chains, by))[: self.num_chains]
        drop(completed + unfinished, keep=chains)
        return await gather(chain.answer(greedy=True) for chain in chains)


def prune_candidates(candidates: list[Branch], kept: list[Branch]) -> None:
    """Record a round in the result's tree, and drop the candidates that neither go on nor have completed."""
    for candidate in candidates:
        candidate.mark("kept" if candidate in kept else "completed" if candidate.is_complete else "pruned")
    drop((candidate for candidate in candidates if not candidate.is_complete), keep=kept)
