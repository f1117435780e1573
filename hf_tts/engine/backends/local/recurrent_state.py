"""Keeps a recurrent state for each sequence of a hybrid model, beside its attention layers' shared KV cache.

A state cannot be rolled back. A sequence whose state is missing or too far ahead takes the latest usable state on its
path through the tree, and computes the tokens after it again. The scheduler sees none of this.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator

import torch

from hf_tts.engine.backends.local.prefix_tree import PrefixTree
from hf_tts.engine.backends.local.recurrent_layers import RecurrentLayers, RecurrentState, StateUpdate
from hf_tts.engine.backends.local.scheduler import MAX_DECODE_TOKENS, ScheduledSequence, SchedulerOutput
from hf_tts.engine.backends.local.sequence import Sequence

MIN_CHECKPOINT_TOKENS = 128  # a shorter shared prefix is computed by each sequence, in one pass for all


class RecurrentStateManager:
    def __init__(self, layers: RecurrentLayers, max_num_batched_tokens: int) -> None:
        self.layers, self._max_num_batched_tokens = layers, max_num_batched_tokens
        self.max_num_states = 0
        self._last_logits, self._last_rows = torch.empty(0), dict[RecurrentState, int]()

    def release(self) -> None:
        self._last_logits, self._last_rows = torch.empty(0), {}

    def prepare_step(self, scheduled: SchedulerOutput, tree: PrefixTree) -> None:
        """Save the last pass's logits for the sequences that have no new token, and make room for new states."""
        for sequence in tree:
            state = sequence.runner_state
            if state and state.num_computed_tokens == len(sequence.token_ids) and state in self._last_rows:
                state.logits = self._last_logits[self._last_rows.pop(state)].clone()
        self.release()
        running = {sequence for sequence, *_ in (*scheduled.decodes, *scheduled.prefills)}
        self._evict_states(tree, running)

    def run_prefills(
        self,
        scheduled: SchedulerOutput,
        tree: PrefixTree,
        run_pass: Callable[[list[ScheduledSequence]], None],
        get_chunk_size: Callable[[int], int],
    ) -> None:
        """Bring each prefill's state to its end, and each decode's to its last token."""
        targets = {sequence: end for sequence, _, end, _ in scheduled.prefills if end >= _get_image_end(sequence)}
        targets |= {sequence: end - 1 for sequence, _, end, _ in scheduled.decodes if not _has_logits(sequence)}
        for sequence, target in targets.items():
            if _get_position(sequence) > target:
                sequence.runner_state = None
        while pending := {sequence: end for sequence, end in targets.items() if _get_position(sequence) < end}:
            chunks, checkpoints = self._plan_prefill(pending, get_chunk_size)
            if chunks:
                self._run_prefill(chunks, tree, run_pass)
            for sequence in checkpoints:
                _share_checkpoint(sequence, tree, targets)

    def _run_prefill(
        self, chunks: list[ScheduledSequence], tree: PrefixTree, run_pass: Callable[[list[ScheduledSequence]], None]
    ) -> None:
        """Each chunk starts at its sequence's state."""
        updates = self._begin_updates(chunks, tree)
        with self.layers.prepare_prefill(updates):
            run_pass(chunks)
        _finish_updates(chunks, updates)

    def run_decode(
        self,
        decodes: list[ScheduledSequence],
        tree: PrefixTree,
        run_pass: Callable[[list[ScheduledSequence]], tuple[torch.Tensor, object, object]],
    ) -> tuple[torch.Tensor, list[Sequence]]:
        """Compute each sequence's last token, unless its logits were saved."""
        computed: list[ScheduledSequence] = []
        saved, previous_end = [], 0
        for sequence, _, end, common in decodes:
            if _has_logits(sequence):
                saved.append(sequence)
                previous_end = min(previous_end, common)
            else:
                computed.append((sequence, end - 1, end, min(previous_end, common)))
                previous_end = end
        logits = [sequence.runner_state.logits[None] for sequence in saved]
        if computed:
            updates = self._begin_updates(computed, tree)
            with self.layers.prepare_decode(updates):
                self._last_logits = run_pass(computed)[0]
            _finish_updates(computed, updates)
            self._last_rows = {update.destination: row for row, update in enumerate(updates)}
            logits.append(self._last_logits[: len(computed)])
        return torch.cat(logits) if saved else logits[0], saved + [sequence for sequence, *_ in computed]

    def _plan_prefill(
        self, targets: dict[Sequence, int], get_chunk_size: Callable[[int], int]
    ) -> tuple[list[ScheduledSequence], list[Sequence]]:
        """One pass's chunks, and the sequences whose chunk ends where another sequence branches off."""
        chunks: list[ScheduledSequence] = []
        checkpoints, planned, token_budget = [], set(), self._max_num_batched_tokens
        for sequence, end in targets.items():
            branch_points = []
            if end - _get_position(sequence) > MAX_DECODE_TOKENS or not sequence.runner_state:
                branch_points = _adopt_latest_state(sequence, end)
            start = _get_position(sequence)
            if start < (image_end := _get_image_end(sequence)):
                return [(sequence, 0, image_end, 0)], [sequence]
            key = sequence.runner_state, sequence.token_ids[start : start + MIN_CHECKPOINT_TOKENS].tobytes()
            if start == end or (key in planned and end - start >= MIN_CHECKPOINT_TOKENS):
                continue  # an earlier chunk computes the same tokens, and the next pass starts from its result
            planned.add(key)
            end = min(end, start + min(token_budget, get_chunk_size(end)))
            if points := [point for point in branch_points if start + MIN_CHECKPOINT_TOKENS <= point <= end]:
                end = min(points)
                checkpoints.append(sequence)
            chunks.append((sequence, start, end, 0))
            if not (token_budget := token_budget - (end - start)):
                break
        return chunks, checkpoints

    def _begin_updates(self, chunks: list[ScheduledSequence], tree: PrefixTree) -> list[StateUpdate]:
        """The sequences hold no state during the pass, so that a failed pass leaves none that is partly updated."""
        num_owners, updates = Counter(sequence.runner_state for sequence in tree), []
        for sequence, start, end, _ in chunks:
            source, sequence.runner_state = sequence.runner_state or self.layers.create_state(is_initial=True), None
            destination = source
            if source.is_checkpoint or num_owners[source] > 1:
                destination = self.layers.create_state(is_initial=False)
                destination.checkpoint = source if source.is_checkpoint else source.checkpoint
            updates.append(StateUpdate(source, destination, end - start))
        return updates

    def _evict_states(self, tree: PrefixTree, running: set[Sequence]) -> None:
        """Leave room for a new state for each running sequence. Checkpoints go first, then idle sequences' states."""
        max_num_states = self.max_num_states - len(running)
        num_owners = Counter(sequence.runner_state for sequence in tree if sequence.runner_state)
        if len({state for latest in num_owners for state in _iterate_states(latest)}) <= max_num_states:
            return
        for state in num_owners:
            state.checkpoint = None
        for sequence in reversed(list(tree)):
            if len(num_owners) > max_num_states and (state := sequence.runner_state) and sequence not in running:
                sequence.runner_state = None
                num_owners[state] -= 1
                if not num_owners[state]:
                    del num_owners[state]


def _share_checkpoint(sequence: Sequence, tree: PrefixTree, targets: dict[Sequence, int]) -> None:
    """Freeze the state of `sequence`, and give it to the sequences that pass through it, such as its cached prompt."""
    state = sequence.runner_state
    state.is_checkpoint = True
    for other, _ in _iterate_relatives(sequence, state.num_computed_tokens):
        if _get_position(other) < state.num_computed_tokens <= targets.get(other, sys.maxsize):
            tree.reuse_shared_slots(other)  # a state is valid only with the keys and values of its tokens
            other.runner_state = state


def _iterate_states(state: RecurrentState | None) -> Iterator[RecurrentState]:
    """`state`, and the checkpoints before it."""
    while state:
        yield state
        state = state.checkpoint


def _finish_updates(chunks: list[ScheduledSequence], updates: list[StateUpdate]) -> None:
    for (sequence, _, end, _), (_, state, _) in zip(chunks, updates):
        sequence.runner_state, state.num_computed_tokens, state.logits = state, end, None


def _get_position(sequence: Sequence) -> int:
    return sequence.runner_state.num_computed_tokens if sequence.runner_state else 0


def _get_image_end(sequence: Sequence) -> int:
    return sequence.images.end if sequence.images else 0


def _has_logits(sequence: Sequence) -> bool:
    return _get_position(sequence) == len(sequence.token_ids) and sequence.runner_state.logits is not None


def _adopt_latest_state(sequence: Sequence, end: int) -> list[int]:
    """Take the furthest state before `end` that another sequence has. Returns where other sequences branch off."""
    branch_points = []
    for other, common in _iterate_relatives(sequence, _get_position(sequence) + 1):
        if common < len(sequence.token_ids):
            branch_points.append(common)
        for state in _iterate_states(other.runner_state):
            if _get_position(sequence) < state.num_computed_tokens <= min(common, end):
                sequence.runner_state = state
    return branch_points


def _iterate_relatives(sequence: Sequence, min_length: int) -> Iterator[tuple[Sequence, int]]:
    """The sequences that share at least `min_length` tokens with `sequence`, each with their common length."""
    other, common = sequence.previous, sequence.common_prefix_len
    while common >= min_length:
        yield other, common
        other, common = other.previous, min(common, other.common_prefix_len)
    other, common = sequence.next, sequence.next.common_prefix_len
    while common >= min_length:
        yield other, common
        other, common = other.next, min(common, other.next.common_prefix_len)
