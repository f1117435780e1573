"""Both papers' metrics, as functions of plain numbers. Accuracies are in percent."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import NormalDist, fmean, pvariance

import numpy as np

_RESAMPLES = 2000
_Z = NormalDist().inv_cdf(0.975)


def scaling(tokens: Sequence[float], accuracy: Sequence[float], *, log: bool = True) -> float:
    """s1's Scaling: accuracy points gained per doubling of thinking tokens, as the mean slope over all pairs.

    With `log=False` it is per token. Points with no tokens and pairs with equal tokens are left out, and if no pair
    remains it is NaN.
    """
    if len(tokens) != len(accuracy):
        raise ValueError(f"`tokens` has {len(tokens)} points, but `accuracy` has {len(accuracy)}")
    points = [(math.log2(count) if log else count, score) for count, score in zip(tokens, accuracy) if count > 0]
    slopes = [(y2 - y1) / (x2 - x1) for (x1, y1), (x2, y2) in combinations(points, 2) if x1 != x2]
    return fmean(slopes) if slopes else math.nan


def control(spent: Sequence[float], targets: Sequence[tuple[float, float | None]]) -> float:
    """s1's Control: the percentage of runs that spent between their target's least and most."""
    pairs = zip(spent, targets, strict=True)
    return 100 * fmean(least <= count and (most is None or count <= most) for count, (least, most) in pairs)


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance, from 0 to 1, that `k` of a problem's `samples` include one of the `correct`."""
    if not 1 <= k <= samples:
        raise ValueError(f"`k` must be from 1 to the number of samples ({samples}), but is {k}")
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def token_efficiency(accuracy: float, response_tokens: float) -> float:
    """SAGE's token efficiency: accuracy over mean response length, in units of 10⁻³."""
    return 1000 * accuracy / response_tokens


def bootstrap(values: Sequence[float], *, seed: int = 0) -> tuple[float, float]:
    """A 95% interval for the mean of one value a problem. For a paired interval, pass two methods' differences."""
    distinct, counts = np.unique(values, return_counts=True)
    resampled = np.random.default_rng(seed).multinomial(len(values), counts / len(values), _RESAMPLES)
    low, high = np.percentile(resampled @ distinct / len(values), [2.5, 97.5])
    return float(low), float(high)


def compute_accuracy_interval(tasks: Sequence[Sequence[float]], samples: int = 1) -> tuple[float, float]:
    """Wilson's 95% interval for the mean over `tasks` of their mean score. A score is a problem's accuracy, 0 to 100.

    With several samples a problem, it uses the effective sample size that the scores' variance implies.

    Example:
        >>> [round(bound) for bound in compute_accuracy_interval([[100] * 16])]
        [81, 100]
    """
    mean = fmean(map(fmean, tasks)) / 100
    variance = sum(pvariance(scores) / len(scores) for scores in tasks) / (100 * len(tasks)) ** 2
    size = len(tasks) ** 2 / sum(1 / len(scores) for scores in tasks)  # the number of problems, if tasks are equal
    if 0 < mean < 1:
        size = min(max(size, mean * (1 - mean) / variance if variance else math.inf), size * samples)
    weight = _Z**2 / size
    center = (mean + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
    return 0.0 if mean == 0 else 100 * (center - radius), 100.0 if mean == 1 else 100 * (center + radius)


def compute_gain_interval(tasks: Sequence[Sequence[float]], samples: int = 1) -> tuple[float, float]:
    """Bonett and Price's 95% interval for the mean over `tasks` of their mean paired difference, from -100 to 100.

    It adds one sample won and one lost, so it has a width even if all differences are equal.
    """
    added = 2 / samples / len(tasks)  # the weight of those two in each task, in problems
    center = variance = 0.0
    for differences in tasks:
        size = len(differences) + added
        mean = sum(differences) / size
        mean_square = (sum(value**2 for value in differences) + added * 100**2) / size
        center += mean / len(tasks)
        variance += (mean_square - mean**2) / size / len(tasks) ** 2
    radius = _Z * math.sqrt(variance)
    return max(center - radius, -100.0), min(center + radius, 100.0)
