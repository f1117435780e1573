"""The metrics, against the papers' own figures."""

import math

import numpy as np
import pytest
from scipy.stats import binomtest

from hf_tts.evaluation import bootstrap, control, pass_at_k, scaling, token_efficiency
from hf_tts.evaluation.metrics import compute_accuracy_interval, compute_gain_interval


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([(500, 0), (1000, 4), (2000, 9), (3933, 13), (5300, 15), (6657, 16), (7320, 17)], 14.8),
        ([(7939, 8), (7158, 9), (8263, 10), (7108, 10), (7500, 12)], -23.8),
        ([(7252, 10), (6277, 7), (5396, 10), (5552, 11), (7551, 10)], 2.9),
    ],
)
def test_scaling_gives_table_3_of_s1(points, expected):
    assert scaling([tokens for tokens, _ in points], [100 * right / 30 for _, right in points]) == pytest.approx(
        expected, abs=0.05
    )


def test_scaling_leaves_out_what_has_no_slope():
    assert scaling([0, 100, 100, 400], [0, 10, 30, 40]) == pytest.approx(10)
    assert scaling([100, 300], [10, 20], log=False) == 0.05
    assert math.isnan(scaling([0, 100], [1, 2]))


def test_efficiency_control_pass_at_k_and_bootstrap():
    assert token_efficiency(93.0, 2141) == pytest.approx(43.4, abs=0.05)
    assert control([7939, 7158, 8263, 7108, 7500], [(0, 1024 << n) for n in range(5)]) == 40
    assert pass_at_k(4, 1, 2) == 0.5
    assert bootstrap([1] * 50 + [0] * 50) == pytest.approx((0.40, 0.60), abs=0.015)


@pytest.mark.parametrize(("correct", "count"), [(16, 16), (0, 30), (1, 1), (7, 30), (250, 500)])
def test_the_accuracy_interval_is_wilsons(correct, count):
    expected = binomtest(correct, count).proportion_ci(method="wilson")
    scores = [100] * correct + [0] * (count - correct)
    assert compute_accuracy_interval([scores]) == pytest.approx([100 * bound for bound in expected])


def test_the_intervals_have_width_when_all_problems_score_alike():
    assert compute_accuracy_interval([[100] * 16], samples=8) == compute_accuracy_interval([[100] * 16])
    assert compute_accuracy_interval([[50] * 16], samples=2) == pytest.approx(
        compute_accuracy_interval([[0, 100] * 16])
    )
    assert compute_gain_interval([[0] * 16]) == pytest.approx((-15.4, 15.4), abs=0.05)


@pytest.mark.parametrize(("sizes", "samples"), [([30], 1), ([30], 8), ([15, 100], 4)])
def test_the_intervals_cover_the_true_value_95_percent_of_the_time(sizes, samples):
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        chances = [rng.beta(0.6, 0.4, size) for size in sizes]  # the mean is 0.6
        scores, halved = ([100 * rng.binomial(samples, p * f) / samples for p in chances] for f in (1, 0.5))
        low, high = compute_accuracy_interval([each.tolist() for each in scores], samples)
        gain_low, gain_high = compute_gain_interval([(a - b).tolist() for a, b in zip(scores, halved)], samples)
        covered.append((low <= 60 <= high, gain_low <= 30 <= gain_high))
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.035)
