"""The tokens of all sequences as a tree, in which a shared token has one KV slot.

The tree is stored as a linked list of its root-to-leaf paths in depth-first order. Sequences that share a token are
then adjacent, so each needs only the length of its common prefix with the one before it.
"""

import sys
from array import array
from collections.abc import Iterator

from hf_tts.engine.backends.local.sequence import DraftNode, Sequence, SequenceRef
from hf_tts.engine.backends.local.slot_allocator import SlotAllocator


class PrefixTree:
    """With `shares_kv=False`, every sequence pays for all its tokens, as a row of a padded cache does."""

    def __init__(self, capacity: int, *, shares_kv: bool = True) -> None:
        self.shares_kv = shares_kv
        self.allocator, self.table_rows = SlotAllocator(capacity), SlotAllocator(sys.maxsize)
        self.head = Sequence(array("i"), -1)  # a sentinel before the first sequence and after the last
        self.sequences_with_logits: list[Sequence] = []
        self.num_running_prompts, self.has_images = 0, False
        self._draft_slots: set[int] = set()  # of drafts that no sequence has accepted
        self._uncommitted: dict[Sequence, None] = {}

    def __iter__(self) -> Iterator[Sequence]:
        sequence = self.head.next
        while sequence is not self.head:
            yield sequence
            sequence = sequence.next

    def add_sequence(self, token_ids: array, prompt_id: int) -> Sequence:
        return self._insert(Sequence(token_ids, prompt_id), self.head.previous, 0)

    def fork_sequence(self, source: Sequence, length: int) -> Sequence:
        """A new sequence that shares the first `length` tokens of `source`."""
        fork = Sequence(source.token_ids[:length], source.prompt_id)
        fork.images = source.images
        fork.num_learned_tokens = min(length, source.num_learned_tokens)
        if length == len(source.token_ids) and source.logits_index >= 0:
            fork.logits_index, fork.drafts = source.logits_index, source.drafts
            self.sequences_with_logits.append(fork)
        if source.runner_state and source.runner_state.num_computed_tokens <= length:
            fork.runner_state = source.runner_state
        if not self.shares_kv:
            return self._insert(fork, source, 0)
        fork.slots = source.slots[:length]
        while source.next.common_prefix_len > length:
            source = source.next
        return self._insert(fork, source, length)

    def remove_ref(self, ref: SequenceRef) -> None:
        """Remove a reference, and with the last one its sequence."""
        sequence = ref.sequence
        sequence.refs.remove(ref)
        sequence.update_priority()
        if sequence.refs:
            return
        previous, following = sequence.previous, sequence.next
        previous.slots += sequence.slots[len(previous.slots) : sequence.common_prefix_len]
        following.slots += sequence.slots[len(following.slots) : following.common_prefix_len]
        self.free_kv_cache(sequence)
        following.common_prefix_len = min(following.common_prefix_len, sequence.common_prefix_len)
        previous.next, following.previous = following, previous
        self._uncommitted.pop(sequence, None)

    def add_pending_tokens(self, ref: SequenceRef, token_ids: list[int]) -> None:
        ref.pending_token_ids += token_ids
        self._uncommitted[ref.sequence] = None

    def commit_pending_tokens(self) -> None:
        """Append all pending tokens. A sequence is forked where its references disagree, and no earlier."""
        stack, self._uncommitted = list(self._uncommitted), {}
        while stack:
            sequence = stack.pop()
            refs_by_token: dict[int | None, list[SequenceRef]] = {}
            for ref in sequence.refs:
                pending = ref.pending_token_ids
                refs_by_token.setdefault(pending.pop(0) if pending else None, []).append(ref)
            if unchanged_refs := refs_by_token.pop(None, None):
                if not refs_by_token:
                    continue
                self._move_refs(unchanged_refs, self.fork_sequence(sequence, len(sequence.token_ids)))
            for index, (token_id, refs) in reversed(list(enumerate(refs_by_token.items()))):
                target = self.fork_sequence(sequence, len(sequence.token_ids)) if index else sequence
                self._move_refs(refs, target)
                self.append_token(target, token_id)  # type: ignore[arg-type]
                if any(ref.pending_token_ids for ref in refs):
                    stack.append(target)

    def append_token(self, sequence: Sequence, token_id: int) -> None:
        """If the token was drafted, the sequence gets its slot and its logits, and needs no forward pass."""
        sequence.token_ids.append(token_id)
        if sequence.drafts and (draft := sequence.drafts.pop(token_id, None)):
            self._draft_slots.remove(draft.slot)
            sequence.slots.append(draft.slot)
            sequence.logits_index, sequence.drafts = draft.logits_index, draft.children
        else:
            sequence.logits_index, sequence.drafts = -1, None

    def allocate_draft_slot(self) -> int:
        slot = self.allocator.allocate_one()
        self._draft_slots.add(slot)
        return slot

    def convert_placeholder(self, sequence: Sequence, token_id: int) -> None:
        """Make a draft of the token that was computed past the end of `sequence` before the host had read it."""
        self._draft_slots.add(slot := sequence.slots.pop())
        sequence.drafts = {token_id: DraftNode(slot, sequence.logits_index, {})}
        sequence.logits_index, sequence.table_len = -1, min(sequence.table_len, len(sequence.slots))

    def discard_logits(self) -> None:
        """Invalidate the last forward pass's logits, and free its rejected drafts."""
        for sequence in self.sequences_with_logits:
            sequence.logits_index, sequence.drafts = -1, None
        self.sequences_with_logits = []
        if self._draft_slots:
            self.allocator.free(self._draft_slots)
            self._draft_slots.clear()

    def reuse_shared_slots(self, sequence: Sequence) -> None:
        """Extend `sequence.slots` over the tokens that another sequence has already computed."""
        donor, length = self._find_shared_slots(sequence)
        sequence.slots += donor.slots[len(sequence.slots) : length]

    def free_kv_cache(self, sequence: Sequence) -> None:
        """Free the slots that only this sequence holds. Its tokens stay, so they can be computed again."""
        self.allocator.free(sequence.slots[self._find_shared_slots(sequence)[1] :])
        if sequence.table_row:
            self.table_rows.free([sequence.table_row])
        sequence.slots, sequence.table_row, sequence.table_len = array("i"), 0, 0
        sequence.logits_index, sequence.drafts, sequence.runner_state = -1, None, None

    def _find_shared_slots(self, sequence: Sequence) -> tuple[Sequence, int]:
        """The other sequence that holds slots for the longest prefix of `sequence`, and that prefix's length."""
        donor, longest = self.head, 0
        other, common = sequence.previous, sequence.common_prefix_len
        while common > longest:
            if (length := min(common, len(other.slots))) > longest:
                donor, longest = other, length
            other, common = other.previous, min(common, other.common_prefix_len)
        other, common = sequence.next, sys.maxsize
        while (common := min(common, other.common_prefix_len)) > longest:
            if (length := min(common, len(other.slots))) > longest:
                donor, longest = other, length
            other = other.next
        return donor, longest

    def _insert(self, sequence: Sequence, previous: Sequence, common_prefix_len: int) -> Sequence:
        sequence.previous, sequence.next, sequence.common_prefix_len = previous, previous.next, common_prefix_len
        previous.next.previous = previous.next = sequence
        return sequence

    @staticmethod
    def _move_refs(refs: list[SequenceRef], sequence: Sequence) -> None:
        sequence.refs = refs
        for ref in refs:
            ref.sequence = sequence
        sequence.update_priority()
