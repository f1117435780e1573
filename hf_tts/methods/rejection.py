"""Rejection sampling: sample thoughts until one fits."""

from dataclasses import dataclass, replace

from hf_tts.checks import check_count
from hf_tts.engine import Branch
from hf_tts.methods.sampling import CappedMethod
from hf_tts.thinking.records import Completion


@dataclass(frozen=True, kw_only=True)
class RejectionSampling(CappedMethod):
    """Keep the first thought of at most `max_thinking_tokens`. If try `max_tries` is too long as well, it is cut.

    `Result.details["tries"]` says how many were sampled.

    Args:
        max_tries: How many thoughts to sample at most.
    """

    temperature: float | None = 1.0
    max_tries: int = 16

    BUDGET_FIELDS = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("max_thinking_tokens", self.max_thinking_tokens)
        check_count("max_tries", self.max_tries, minimum=1)

    async def run(self, root: Branch) -> list[Completion]:
        budget, limit = self.get_budget(), self.max_thinking_tokens or 0
        uncapped = replace(budget, max_thinking_tokens=None, budget_message="", grace_tokens=0)
        for tries in range(1, self.max_tries + 1):
            branch, is_last = root.fork(), tries == self.max_tries
            self.start_thinking(branch, budget if is_last else uncapped)
            # One token over may yet be the newline before the end delimiter, which does not count.
            await branch.finish_thinking(stop_at=limit + 2)
            if is_last or (branch.is_complete and branch.completion().thinking_tokens <= limit):
                break
            branch.drop()
        root.drop()
        root.details["tries"] = tries
        return [await branch.answer()]
