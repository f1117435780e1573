"""Attaches draft tokens to the sequences of a decode pass, as many as are worth their rows."""

from collections.abc import Callable
from itertools import count

from hf_tts.engine.backends.local.ngram_proposer import Draft, NgramProposer
from hf_tts.engine.backends.local.prefix_tree import PrefixTree
from hf_tts.engine.backends.local.scheduler import ScheduledSequence
from hf_tts.engine.backends.local.sequence import DraftNode

MAX_TOKENS_PER_SEQUENCE = 32  # drafts included: the most queries in an attention group of a CUDA graph
_MAX_BACKLOG = 2048  # the last tokens that are learned of a prompt, or of a sequence that has run in a full batch
_MAX_LEARNED_PER_STEP = 256  # so that learning a backlog stays hidden behind a GPU's step
_MIN_PROBABILITY = 0.002
# Drafts need the sampled token on the host, so they exclude overlap. They take over while the moving average of their
# expected speedup exceeds this. Until then, every few steps propose drafts only to update that average.
_MIN_SPEEDUP, _SMOOTHING, _PROBE_INTERVAL = 1.05, 0.15, 4


class Drafter:
    """It uses no clock, so the same call gives the same batches, and with them the same rounding.

    Args:
        token_budget: Drafts fill a decode pass up to this many tokens.
        get_step_cost: The relative time of a decode pass, from its number of tokens.
        get_sync_cost: The time that a step loses without overlap, in the same unit, from its number of sequences.
            None if steps never overlap.
    """

    def __init__(
        self,
        tree: PrefixTree,
        token_budget: int,
        get_step_cost: Callable[[int], float],
        max_model_len: int,
        get_sync_cost: Callable[[int], float] | None = None,
    ) -> None:
        self._tree, self._proposer, self._max_model_len = tree, NgramProposer(), max_model_len
        self._step_costs = [get_step_cost(max(1, num_tokens)) for num_tokens in range(token_budget + 1)]
        self._get_sync_cost, self._speedup, self._step_index = get_sync_cost, 1.0, 0

    @property
    def is_active(self) -> bool:
        return not self._get_sync_cost or self._speedup > _MIN_SPEEDUP

    def add_drafts(
        self, scheduled: list[ScheduledSequence], *, is_overlapped: bool
    ) -> list[tuple[DraftNode, int, int]]:
        """Returns each draft with its sequence's index in `scheduled` and its depth, in the order of their logits."""
        self._step_index += 1
        if not 0 < len(scheduled) <= len(self._step_costs) // 2:
            self._speedup = 1.0
            return []
        self._learn(scheduled)
        if is_overlapped and self._step_index % _PROBE_INTERVAL:
            return []
        num_tokens = sum(end - start for _, start, end, _ in scheduled)
        drafts = self._propose(scheduled, num_tokens)
        if self._get_sync_cost:
            costs, speedup = self._step_costs, 0.9
            if drafts:
                gain = 1 + sum(draft.probability for draft in drafts) / len(scheduled)
                speedup = (
                    gain * costs[num_tokens] / (costs[num_tokens + len(drafts)] + self._get_sync_cost(len(scheduled)))
                )
            self._speedup += (speedup - self._speedup) * _SMOOTHING
        return self._attach(scheduled, drafts) if drafts and self.is_active and not is_overlapped else []

    def _learn(self, scheduled: list[ScheduledSequence]) -> None:
        max_count = _MAX_LEARNED_PER_STEP // len(scheduled) if self._get_sync_cost else _MAX_BACKLOG
        for sequence, _, _, _ in scheduled:
            start = max(sequence.num_learned_tokens, len(sequence.token_ids) - _MAX_BACKLOG)
            sequence.num_learned_tokens = min(len(sequence.token_ids), start + max_count)
            self._proposer.learn(sequence.token_ids, start, sequence.num_learned_tokens)

    def _propose(self, scheduled: list[ScheduledSequence], num_tokens: int) -> list[Draft]:
        limits = []
        for sequence, start, end, _ in scheduled:
            samples = any(ref.decode and ref.decode.request.max_tokens for ref in sequence.refs)
            limit = min(MAX_TOKENS_PER_SEQUENCE - (end - start), self._max_model_len - end)
            limits.append(limit if samples and not sequence.priority else 0)
        costs = self._step_costs
        max_drafts = min(len(costs) - 1 - num_tokens, self._tree.allocator.num_free - len(costs))

        def get_min_probability(num_drafts: int, expected_tokens: float) -> float:
            """A row pays if it adds a larger share to the step's tokens than to its time, now or with later rows."""
            if num_drafts >= max_drafts:
                return 2.0
            size, next_size = num_tokens + num_drafts, num_tokens + min(max_drafts, num_drafts + 4)
            row_cost = min(costs[size + 1] - costs[size], (costs[next_size] - costs[size]) / (next_size - size))
            return max(_MIN_PROBABILITY, (len(scheduled) + expected_tokens) * row_cost / costs[size])

        sequences = [sequence.token_ids for sequence, _, _, _ in scheduled]
        return self._proposer.propose(sequences, limits, get_min_probability) if max_drafts > 0 else []

    def _attach(self, scheduled: list[ScheduledSequence], drafts: list[Draft]) -> list[tuple[DraftNode, int, int]]:
        children: dict[int, list[int]] = {}
        for index, draft in enumerate(drafts):
            children.setdefault(draft.parent, []).append(index)
        attached: list[tuple[DraftNode, int, int]] = []
        logits_indices = count(len(scheduled))

        def build_nodes(parent: int, owner: int, depth: int) -> dict[int, DraftNode]:
            nodes = {}
            for index in children.get(parent, ()):
                node = nodes[drafts[index].token_id] = DraftNode(
                    self._tree.allocate_draft_slot(), next(logits_indices), {}
                )
                attached.append((node, owner, depth))
                if index in children:
                    node.children.update(build_nodes(index, owner, depth + 1))
            return nodes

        for index, (sequence, _, _, _) in enumerate(scheduled):
            num_before = len(attached)
            sequence.drafts = build_nodes(-1 - index, index, 1)
            sequence.num_drafts = len(attached) - num_before
        return attached
