"""s1's conditional baselines: ask for a length in the prompt, with or without a forced cap."""

from dataclasses import dataclass, replace
from typing import Literal

from hf_tts.checks import check_choice, check_count
from hf_tts.engine import Branch
from hf_tts.methods.sampling import Sampling
from hf_tts.thinking.budget import Budget
from hf_tts.thinking.records import Completion

# The instructions are the paper's.
_CLASSES = {
    "short": "Answer after a short amount of thinking. Do not spend excessive time double-checking your work.",
    "long": (
        "Answer after a long amount of thinking. If you feel like you are finished early, spend the extra time trying "
        "to double-check your work until you are absolutely sure that you have the correct answer."
    ),
}


@dataclass(frozen=True, kw_only=True)
class _Conditional(Sampling):
    """Like budget forcing, which these are compared with, they stay greedy in a greedy call."""

    SAMPLING = "on_request"
    SHARES_THOUGHT = False


@dataclass(frozen=True, kw_only=True)
class TokenConditional(_Conditional):
    """Ask for a thought of up to `tokens` tokens.

    Args:
        tokens: The length to ask for.
        enforce: Also cut the thought at what was asked for.
    """

    tokens: int
    enforce: bool = False

    def __post_init__(self) -> None:
        check_count("tokens", self.tokens)
        super().__post_init__()

    @property
    def instruction(self) -> str:
        return f"Think for up to {self.tokens} tokens."

    @property
    def token_range(self) -> tuple[int, int | None]:
        return 0, self.tokens

    def get_budget(self) -> Budget:
        budget = super().get_budget()
        lower = self.enforce and (budget.max_thinking_tokens is None or self.tokens < budget.max_thinking_tokens)
        return replace(budget, max_thinking_tokens=self.tokens) if lower else budget


@dataclass(frozen=True, kw_only=True)
class StepConditional(_Conditional):
    """Ask for up to `steps` steps and count them down in the thought.

    Args:
        steps: The number of reasoning steps to ask for.
        enforce: Also cut the thought at what was asked for.
    """

    steps: int
    enforce: bool = False

    def __post_init__(self) -> None:
        check_count("steps", self.steps, minimum=1)
        super().__post_init__()

    @property
    def instruction(self) -> str:
        return f"Think for up to {self.steps} steps."

    @property
    def token_range(self) -> tuple[int, int | None]:
        """In steps, which `Result.details["steps"]` counts."""
        return 0, self.steps

    @staticmethod
    def format_countdown(num_steps: int) -> str:
        return f"{num_steps} steps left\n"

    async def run(self, root: Branch) -> list[Completion]:
        self.start_thinking(root)
        steps = 0
        while root.is_thinking and not (self.enforce and steps == self.steps):
            if steps < self.steps:
                root.force(self.format_countdown(self.steps - steps))
            await root.step(max_tokens=None)
            steps += 1
        root.details["steps"] = steps
        return [await root.answer()]


@dataclass(frozen=True, kw_only=True)
class ClassConditional(_Conditional):
    """Ask for a `short` or a `long` thought. `max_thinking_tokens` adds a forced cap.

    Args:
        length: The length to ask for.
    """

    length: Literal["short", "long"]

    BUDGET_FIELDS = ("length",)

    def __post_init__(self) -> None:
        check_choice("length", self.length, _CLASSES)
        super().__post_init__()

    @property
    def instruction(self) -> str:
        return _CLASSES[self.length]
