"""Finds the prompt that shares the longest prefix with a new one, and keeps finished prompts for reuse."""

from array import array
from bisect import bisect_left

import numpy as np

from hf_tts.engine.backend import ImageInputs
from hf_tts.engine.backends.local.prefix_tree import PrefixTree
from hf_tts.engine.backends.local.sequence import Sequence, SequenceRef

MIN_SHARED_TOKENS = 32  # a shorter prefix is cheaper to compute again
_DIGEST_SIZE = 16


class PrefixCache:
    """Holds a reference to every running prompt, and to the `max_finished_prompts` most recently finished ones."""

    def __init__(self, tree: PrefixTree, max_finished_prompts: int) -> None:
        self._tree, self._max_finished_prompts = tree, max_finished_prompts * tree.shares_kv
        self._keys: list[tuple[bytes, int]] = []  # (key, prompt id), sorted: the best match is a neighbor
        self._refs: dict[int, SequenceRef] = {}
        self._finished: dict[int, None] = {}  # in order of eviction

    def add_prompt(self, token_ids: array, prompt_id: int, images: ImageInputs | None = None) -> Sequence:
        key = _get_key(token_ids, images), prompt_id
        index = bisect_left(self._keys, key)
        neighbors = self._keys[max(0, index - 1) : index + 1] if self._tree.shares_kv else []
        length, match_id = max(((_count_common_tokens(key[0], k), i) for k, i in neighbors), default=(0, 0))
        if length >= MIN_SHARED_TOKENS:
            sequence = self._tree.fork_sequence(self._refs[match_id].sequence, length)
            sequence.prompt_id, sequence.logits_index, sequence.drafts = prompt_id, -1, None
            sequence.token_ids += token_ids[length:]
            if match_id in self._finished:
                self._finished[match_id] = self._finished.pop(match_id)
        else:
            sequence = self._tree.add_sequence(token_ids, prompt_id)
        sequence.images = images
        self._tree.has_images |= images is not None
        self._keys.insert(index, key)
        self._tree.num_running_prompts += 1
        self._refs[prompt_id] = SequenceRef(-1, sequence, [])
        return sequence

    def finish_prompt(self, prompt_id: int) -> None:
        self._finished[prompt_id] = None
        self._tree.num_running_prompts -= 1
        if len(self._finished) > self._max_finished_prompts:
            self.evict_oldest()

    def evict_oldest(self) -> bool:
        """Free the least recently used finished prompt. Returns False if there is none."""
        if not self._finished:
            return False
        del self._finished[prompt_id := next(iter(self._finished))]
        ref = self._refs.pop(prompt_id)
        del self._keys[bisect_left(self._keys, (_get_key(ref.sequence.token_ids, ref.sequence.images), prompt_id))]
        self._tree.remove_ref(ref)
        return True


def _get_key(token_ids: array, images: ImageInputs | None) -> bytes:
    return (images.digest if images else bytes(_DIGEST_SIZE)) + token_ids.tobytes()


def _count_common_tokens(first: bytes, second: bytes) -> int:
    """Of two keys. Different images have equal token ids, so prompts with different images share nothing."""
    if first[:_DIGEST_SIZE] != second[:_DIGEST_SIZE]:
        return 0
    first, second = first[_DIGEST_SIZE:], second[_DIGEST_SIZE:]
    length = min(len(first), len(second)) // 4
    differs = np.frombuffer(first, np.int32, length) != np.frombuffer(second, np.int32, length)
    return int(differs.argmax()) if differs.any() else length
