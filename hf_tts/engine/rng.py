"""Counter-based random numbers: a sampled token depends on its sequence's key and its position, and on nothing else."""

import hashlib
from array import array
from collections.abc import Sequence

import numpy as np

_MASK = (1 << 64) - 1


def get_root_key(seed: int, prompt_ids: Sequence[int], sample_index: int) -> int:
    message = f"{seed} {sample_index} ".encode() + array("i", prompt_ids).tobytes()
    return int.from_bytes(hashlib.blake2b(message, digest_size=8).digest(), "little")


def get_child_key(key: int, fork_index: int) -> int:
    return _splitmix(key, -1 - fork_index)


def get_uniform[Integers: (int, np.ndarray)](key: Integers, position: Integers) -> float | np.ndarray:
    """A number in [0, 1), or one for each element of two uint64 arrays."""
    return (_splitmix(key, position) >> 11) / (1 << 53)


def _splitmix[Integers: (int, np.ndarray)](key: Integers, counter: Integers) -> Integers:
    """Output number `counter` of the SplitMix64 generator seeded with `key`."""
    x = (key + counter * 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _MASK
    return x ^ x >> 31
