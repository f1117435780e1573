"""Allocates the indices of KV cache slots. It holds no tensor."""

from array import array
from collections.abc import Iterable

PAD_SLOT_ID = 0  # padding writes here, and nothing reads it


class SlotAllocator:
    """Reuses freed slots before new ones, so the cache is never larger than the peak usage."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.num_slots = PAD_SLOT_ID + 1  # one past the highest index allocated so far
        self._free_slots = array("i")

    @property
    def num_used(self) -> int:
        return self.num_slots - 1 - len(self._free_slots)

    @property
    def num_free(self) -> int:
        return self.capacity - self.num_used

    def allocate_one(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        self.num_slots += 1
        return self.num_slots - 1

    def allocate(self, count: int) -> array:
        first_reused = max(0, len(self._free_slots) - count)
        slots = self._free_slots[first_reused:]
        del self._free_slots[first_reused:]
        new_count = count - len(slots)
        slots.extend(range(self.num_slots, self.num_slots + new_count))
        self.num_slots += new_count
        return slots

    def free(self, slots: Iterable[int]) -> None:
        self._free_slots.extend(slots)

    def reset(self) -> None:
        """Start from the lowest index again. No slot may be in use."""
        self.num_slots, self._free_slots = PAD_SLOT_ID + 1, array("i")
