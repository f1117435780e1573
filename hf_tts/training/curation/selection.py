"""s1's diversity sampler, and the three selections that its paper compares it with."""

import random
from collections.abc import Sequence

SELECTIONS = ("s1", "random", "diverse", "longest")
_MAX_RANK = 64  # beyond this, 2^-rank is lost in a float's rounding


def select_indices(
    selection: str, size: int, domains: Sequence[str], lengths: Sequence[int], seed: int, trusted: Sequence[int] = ()
) -> list[int]:
    """The indices of up to `size` rows, starting with the `trusted` ones.

    `s1` repeatedly picks a domain uniformly, and in it a row with weight 2^-rank by descending length. `diverse` picks
    that row uniformly.
    """
    generator, selected = random.Random(seed), list(trusted)[:size]
    remaining = sorted(set(range(len(lengths))).difference(selected), key=lambda index: (-lengths[index], index))
    if selection == "random":
        generator.shuffle(remaining)
    if selection in ("random", "longest"):
        return selected + remaining[: size - len(selected)]

    by_domain: dict[str, list[int]] = {}
    for index in remaining:
        by_domain.setdefault(domains[index], []).append(index)
    pools = list(by_domain.values())
    while pools and len(selected) < size:
        pool = generator.choice(pools)
        if selection == "diverse":
            rank = generator.randrange(len(pool))
        else:
            ranks = range(min(len(pool), _MAX_RANK))
            [rank] = generator.choices(ranks, [2.0**-rank for rank in ranks])
        selected.append(pool.pop(rank))
        pools = [pool for pool in pools if pool]
    return selected
