import numpy as np
import pytest
from vlm_grpo.training.estimates import paired_difference, share, sign_test


@pytest.mark.parametrize(
    ("right", "rows", "low", "high"), [(81, 263, 0.2553, 0.3662), (15, 148, 0.0624, 0.1605), (0, 20, 0, 0.1611)]
)
def test_one_reply_per_row_gives_wilsons_interval(right, rows, low, high):
    estimate = share([1] * right + [0] * (rows - right))
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx((right / rows, low, high), abs=1e-4)


def test_copies_of_a_reply_do_not_narrow_the_interval_and_no_parsed_reply_gives_no_estimate():
    assert share([8, 0, 8, 0, 0], [8] * 5) == share([1, 0, 1, 0, 0])
    assert share([0, 0], [0, 0]) is None


def test_intervals_cover_the_truth_about_19_times_in_20():
    random, covered = np.random.default_rng(0), []
    for _ in range(1000):
        ease = random.beta(0.6, 0.4, 60)  # rows differ in difficulty, so a row's replies are correlated
        several = share((random.binomial(8, ease) / 8).tolist())
        ours, theirs = random.binomial(1, ease), random.binomial(1, 0.8 * ease)
        gain = paired_difference((ours - theirs).tolist())
        covered.append((several.low <= 0.6 <= several.high, gain.low <= 0.12 <= gain.high))
    assert np.mean(covered, axis=0) == pytest.approx(0.95, abs=0.02)


def test_the_sign_test_is_exact():
    assert sign_test(9, 1) == pytest.approx(22 / 1024) and sign_test(0, 0) == sign_test(5000, 5000) == 1
