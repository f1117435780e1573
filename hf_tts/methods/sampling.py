"""Plain sampling, the baseline of both papers."""

from dataclasses import dataclass, fields
from typing import ClassVar

from hf_tts.engine import Branch
from hf_tts.methods.base import Method, SamplingMode
from hf_tts.thinking.budget import Budget
from hf_tts.thinking.records import Completion


@dataclass(frozen=True, kw_only=True)
class CappedMethod(Method):
    """A method whose thoughts end when the model says so, or at a cap. The fields are those of `Budget`."""

    max_thinking_tokens: int | None = None
    answer_prefix: str | None = None
    budget_message: str = ""
    grace_tokens: int = 0
    max_thinking_seconds: float | None = None

    BUDGET_FIELDS: ClassVar[tuple[str, ...]] = ("max_thinking_tokens", "max_thinking_seconds")
    SAMPLING: ClassVar[SamplingMode] = "always"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.get_budget()  # validates the fields

    def get_budget(self) -> Budget:
        names = {field.name for field in fields(Budget)} & {field.name for field in fields(CappedMethod)}
        return Budget(**{name: getattr(self, name) for name in names})

    def start_thinking(self, branch: Branch, budget: Budget | None = None) -> None:
        """Open the thought, to be sampled with the call's settings, or at temperature 1 where those are greedy."""
        if self.SAMPLING == "always" or self.sampling:
            branch.sample(**self.sampling)
        branch.think(budget or self.get_budget(), allow_sampled_eos=True)


@dataclass(frozen=True, kw_only=True)
class Sampling(CappedMethod):
    """One sampled completion."""

    SHARES_THOUGHT = True

    async def run(self, root: Branch) -> list[Completion]:
        self.start_thinking(root)
        await root.finish_thinking()
        return [await root.answer()]
