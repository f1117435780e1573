"""REBASE: a tree search that shares a budget of children among its nodes by their rewards."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from hf_tts.answers import require_grader
from hf_tts.checks import check_count, check_number
from hf_tts.engine import Branch, drop, gather, run_in_thread
from hf_tts.methods.sampling import CappedMethod
from hf_tts.methods.vote import rank_by_votes
from hf_tts.thinking.records import Completion

Reward = Callable[[str, list[str]], Sequence[float]]  # a question and some thoughts so far, to a score for each


@dataclass(frozen=True, kw_only=True)
class Rebase(CappedMethod):
    """Grow `width` thoughts step by step, giving more children to those with higher rewards. The leaves vote.

    Args:
        width: How many thoughts to grow.
        reward: Scores thoughts, as a `RewardModel` does. By default a thought's reward is its Φ.
        balance: The temperature that turns rewards into weights.
        max_step_tokens: A step ends here, if no blank line has ended it.
        weighted: Weight the vote by e^Φ.
    """

    width: int = 16
    reward: Reward | None = None
    balance: float = 0.2
    max_step_tokens: int = 512
    weighted: bool = False

    BUDGET_FIELDS = ("width",)
    CURVE_COST = "generated_tokens"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("width", self.width, minimum=1)
        check_number("balance", self.balance, 1e-6)
        check_count("max_step_tokens", self.max_step_tokens, minimum=1)
        if self.reward is not None and not callable(self.reward):
            raise ValueError(f"`reward` must be callable, as a RewardModel is, but is {self.reward!r}")

    async def run(self, root: Branch) -> list[Completion]:
        require_grader()
        self.start_thinking(root)
        root.check_thinking_enabled(type(self).__name__)
        leaves: list[Branch] = []
        nodes, shares = [root], [self.width]
        while nodes:
            children = [node.fork() for node, share in zip(nodes, shares) for _ in range(share)]
            drop(nodes)
            await gather(child.step(self.max_step_tokens) for child in children)
            leaves += [child for child in children if not child.is_thinking]
            nodes = [child for child in children if child.is_thinking]
            shares = allocate_children(await self._get_rewards(nodes), self.width - len(leaves), self.balance)
            pruned = {node for node, share in zip(nodes, shares) if not share}
            for child in children:
                child.mark("pruned" if child in pruned else "kept" if child.is_thinking else "completed")
        completions = await gather(leaf.answer(greedy=True) for leaf in leaves)
        ranked, root.details["votes"] = await rank_by_votes(completions, self.weighted)
        return ranked

    async def _get_rewards(self, nodes: list[Branch]) -> list[float]:
        """Nodes with the same tokens get one reward, so that rounding cannot rank them apart."""
        distinct = {node.sequence.prefix_hash: node for node in nodes}
        if self.reward is None or not nodes:
            scores = [node.phi for node in distinct.values()]
        else:
            thoughts = [node.completion().thinking for node in distinct.values()]
            scores = [float(score) for score in await run_in_thread(self.reward, nodes[0].question, thoughts)]
            if len(scores) != len(thoughts) or not all(map(math.isfinite, scores)):
                raise ValueError(f"`reward` must give a finite score to each of {len(thoughts)} thoughts, not {scores}")
        by_hash = dict(zip(distinct, scores))
        return [by_hash[node.sequence.prefix_hash] for node in nodes]


def allocate_children(rewards: list[float], budget: int, balance: float) -> list[int]:
    """Each node's children: in order of reward, its share of what budget is left, rounded up."""
    order = sorted(range(len(rewards)), key=lambda node: -rewards[node])
    weights = [math.exp((rewards[node] - rewards[order[0]]) / balance) for node in order]
    remaining = list(accumulate(reversed(weights)))[::-1]
    shares = [0] * len(rewards)
    for node, weight, total in zip(order, weights, remaining):
        shares[node] = budget and math.ceil(budget * weight / total - 1e-9)
        budget -= shares[node]
    return shares
