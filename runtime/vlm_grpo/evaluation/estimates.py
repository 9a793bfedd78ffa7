"""Means with 95% intervals. The row is the unit, since replies to one row are not independent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def share(parts: Sequence[float], wholes: Sequence[float] | None = None) -> Estimate | None:
    """The sum of the parts over that of the wholes, each 1 by default.

    For parts of 0 and 1 the interval is Wilson's. Other rows count as the number of such trials
    that would have their variance.
    """
    rows = [(part, whole) for part, whole in zip(parts, wholes or [1.0] * len(parts), strict=True) if whole]
    if not rows:
        return None
    count, total = len(rows), sum(whole for _, whole in rows)
    value = sum(part for part, _ in rows) / total
    widest = value * (1 - value)
    squares = sum((part - value * whole) ** 2 for part, whole in rows) / (total / count) ** 2
    # One imagined row of the widest spread keeps a few like rows from looking certain.
    trials = count * (count + 1) * widest / (squares + widest) if widest > 0 else count
    pull = _Z**2 / trials
    centre = (value + pull / 2) / (1 + pull)
    reach = _Z * math.sqrt(max(0.0, widest) / trials + pull / (4 * trials)) / (1 + pull)
    return Estimate(value, max(0.0, min(value, centre - reach)), min(1.0, max(value, centre + reach)))


def paired_difference(differences: Sequence[float], bound: float = 1.0) -> Estimate:
    """The mean of differences between -bound and bound, with Agresti and Min's interval.

    It adds half a pair to each of the four outcomes, so the interval has a width even when all pairs agree.
    """
    count = len(differences) + 2
    centre = sum(differences) / count
    variance = (sum(difference**2 for difference in differences) + bound**2) / count - centre**2
    reach, value = _Z * math.sqrt(variance / count), fmean(differences)
    return Estimate(value, max(-bound, min(value, centre - reach)), min(bound, max(value, centre + reach)))


def sign_test(better: int, worse: int) -> float:
    """The two-sided p-value of so uneven a split. With one reply a row, this is McNemar's exact test."""
    count = better + worse
    logs = (
        math.lgamma(count + 1) - math.lgamma(k + 1) - math.lgamma(count - k + 1) - count * math.log(2)
        for k in range(min(better, worse) + 1)
    )
    return min(1.0, 2 * sum(map(math.exp, logs)))


def pass_at_k(samples: int, right: int, k: int) -> float:
    """The chance that k of these samples, drawn without replacement, include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def reported_ks(samples: int) -> list[int]:
    return sorted({samples, *(2**power for power in range(samples.bit_length()))}) if samples > 1 else []
