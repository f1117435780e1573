"""The sampler's search for the score threshold of top-k or top-p.

A `row` is a tuple: a pointer to one sample's masked scores, the highest and second highest score of each lane (the
candidates), the highest of the other scores, and the highest of all.
"""

import triton
import triton.language as tl

NUM_STAGES = tl.constexpr(4)


@triton.jit
def get_probs(x: tl.tensor, threshold: tl.tensor, max_score: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Unnormalized probabilities, which are 0 below `threshold`. With a `scale` of 0, the others are 1."""
    return tl.where(x >= threshold, tl.exp2((x - max_score) * scale), 0.0)


@triton.jit
def _sum_candidate_probs(row: tl.tuple, threshold: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """For each lane."""
    _, first, second, _, max_score = row
    return get_probs(first, threshold, max_score, scale) + get_probs(second, threshold, max_score, scale)


@triton.jit
def sum_probs(
    row: tl.tuple, thresholds: tl.tuple, scale: tl.tensor, needs_scan: tl.tensor, PADDED_SIZE: tl.constexpr
) -> tuple:
    """The probability mass at or above each of three thresholds: of all tokens, or only of the candidates."""
    masked_scores, first, _, _, max_score = row
    if needs_scan:
        lows = tl.zeros(first.shape, tl.float32)
        middles, highs = lows, lows
        for start in tl.range(0, PADDED_SIZE, first.shape[0], num_stages=NUM_STAGES):
            x = tl.load(masked_scores + start + tl.arange(0, first.shape[0])).to(tl.float32)
            probs = tl.exp2((x - max_score) * scale)
            lows = tl.where(x >= thresholds[0], lows + probs, lows)
            middles = tl.where(x >= thresholds[1], middles + probs, middles)
            highs = tl.where(x >= thresholds[2], highs + probs, highs)
    else:
        lows = _sum_candidate_probs(row, thresholds[0], scale)
        middles = _sum_candidate_probs(row, thresholds[1], scale)
        highs = _sum_candidate_probs(row, thresholds[2], scale)
    return tl.sum(lows), tl.sum(middles), tl.sum(highs)


@triton.jit
def _float_to_key(value: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Numbers the floats whose low `SHIFT` bits are zero, in order. Other floats are rounded toward zero."""
    magnitude = (tl.abs(value).to(tl.int32, bitcast=True) >> SHIFT).to(tl.int64)
    return tl.where(value < 0, -magnitude, magnitude)


@triton.jit
def _key_to_float(key: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    magnitude = (tl.abs(key).to(tl.int32) << SHIFT).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)


@triton.jit
def _select_pivots(
    low: tl.tensor, high: tl.tensor, fraction: tl.tensor, iteration: tl.tensor, SHIFT: tl.constexpr
) -> tuple:
    """Three keys in `[low, high]`. They start around `fraction` of the range of values, ever closer together.

    That takes about four iterations for a smooth bfloat16 distribution. Quartiles of the keys then bound the rest.
    """
    if iteration < 5:
        start, spread = _key_to_float(low, SHIFT), 0.15 / (iteration + 1)
        width = _key_to_float(high, SHIFT) - start
        center = start + width * tl.minimum(tl.maximum(fraction, 1.5 * spread), 1 - 1.5 * spread)
        left, right = _float_to_key(center - width * spread, SHIFT), _float_to_key(center + width * spread, SHIFT)
        middle = _float_to_key(center, SHIFT)
    else:
        left, middle, right = low + (high - low) // 4, low + (high - low) // 2, high - (high - low) // 4
    middle = tl.minimum(tl.maximum(middle, low + 1), high - 1)
    return tl.maximum(tl.minimum(left, middle - 1), low), middle, tl.minimum(tl.maximum(right, middle + 1), high)


@triton.jit
def find_threshold(
    row: tl.tuple, minimum: tl.tensor, scale: tl.tensor, target: tl.tensor, total: tl.tensor,
    PADDED_SIZE: tl.constexpr, SHIFT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A threshold, at least `minimum`, that keeps the fewest top scores whose probability mass reaches `target`.

    `total` is an upper bound on the mass at `minimum`. The search keeps `low_mass >= target > high_mass`.
    """
    _, _, _, max_other_score, max_score = row
    low, high = _float_to_key(minimum, SHIFT), _float_to_key(max_score, SHIFT) + 1
    boundary = tl.maximum(low, _float_to_key(max_other_score, SHIFT) + 1)  # from here up, all tokens are candidates
    boundary_mass = tl.sum(_sum_candidate_probs(row, _key_to_float(boundary, SHIFT), scale))
    needs_scan = boundary_mass < target
    low, low_mass = tl.where(needs_scan, low, boundary), tl.where(needs_scan, total, boundary_mass)
    high, high_mass = tl.where(needs_scan, boundary, high), tl.where(needs_scan, boundary_mass, 0.0)
    iteration = 0
    # It ends when one value lies between the bounds, or one token.
    while (high - low > 1) & (low_mass - high_mass >= 1.5 * tl.exp2((_key_to_float(low, SHIFT) - max_score) * scale)):
        pivots = _select_pivots(low, high, (low_mass - target) / (low_mass - high_mass), iteration, SHIFT)
        thresholds = _key_to_float(pivots[0], SHIFT), _key_to_float(pivots[1], SHIFT), _key_to_float(pivots[2], SHIFT)
        masses = sum_probs(row, thresholds, scale, needs_scan, PADDED_SIZE)
        for index in tl.static_range(3):
            is_low, is_high = masses[index] >= target, masses[2 - index] < target
            low, low_mass = tl.where(is_low, pivots[index], low), tl.where(is_low, masses[index], low_mass)
            high, high_mass = (
                tl.where(is_high, pivots[2 - index], high),
                tl.where(is_high, masses[2 - index], high_mass),
            )
        iteration += 1
    return _key_to_float(low, SHIFT)
