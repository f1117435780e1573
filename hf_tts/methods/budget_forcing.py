"""Budget forcing, from "s1: Simple test-time scaling". The rule itself is in `hf_tts.thinking.budget`."""

from dataclasses import dataclass

from hf_tts.engine import Branch
from hf_tts.methods.base import Method
from hf_tts.thinking.budget import Budget
from hf_tts.thinking.records import Completion


@dataclass(frozen=True, kw_only=True)
class BudgetForcing(Method, Budget):
    """Cut the thought at `max_thinking_tokens`, and force "Wait" where the model would stop. See `Budget`.

    The cap is lowered, if need be, so that the end delimiter and the answer fit in the length limit.
    """

    BUDGET_FIELDS = ("max_thinking_tokens", "min_thinking_tokens", "num_waits", "max_thinking_seconds")
    SHARES_THOUGHT = True

    def __post_init__(self) -> None:
        Method.__post_init__(self)
        Budget.__post_init__(self)

    def get_budget(self) -> Budget:
        return self

    async def run(self, root: Branch) -> list[Completion]:
        if self.sampling:
            root.sample(**self.sampling)
        root.think(self)
        await root.finish_thinking()
        return [await root.answer()]
