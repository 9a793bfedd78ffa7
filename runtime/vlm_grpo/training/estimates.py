"""Means with 95% intervals. Each row is one sample, because replies to the same row are not independent."""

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


def share(parts: Sequence[float], totals: Sequence[float] | None = None) -> Estimate | None:
    """Estimate sum(parts) / sum(totals). Each total defaults to 1.

    If every part is 0 or 1, the result is the Wilson interval. Otherwise the Wilson interval uses an effective
    sample size: the number of 0/1 trials that would have the same variance as the rows.
    """
    rows = [(part, total) for part, total in zip(parts, totals or [1.0] * len(parts), strict=True) if total]
    if not rows:
        return None
    count, grand_total = len(rows), sum(total for _, total in rows)
    value = sum(part for part, _ in rows) / grand_total
    max_variance = value * (1 - value)
    squares = sum((part - value * total) ** 2 for part, total in rows) / (grand_total / count) ** 2
    # Add one pseudo-row of maximum variance, so that a few similar rows do not produce a narrow interval.
    trials = count * (count + 1) * max_variance / (squares + max_variance) if max_variance > 0 else count
    shrinkage = _Z**2 / trials
    centre = (value + shrinkage / 2) / (1 + shrinkage)
    half_width = _Z * math.sqrt(max(0.0, max_variance) / trials + shrinkage / (4 * trials)) / (1 + shrinkage)
    return Estimate(value, max(0.0, min(value, centre - half_width)), min(1.0, max(value, centre + half_width)))


def paired_difference(differences: Sequence[float], bound: float = 1.0) -> Estimate:
    """The mean of differences between -bound and bound, with Agresti and Min's interval.

    The method adds half a pair to each of the four outcomes, so the width is above 0 even if all pairs agree.
    """
    count = len(differences) + 2
    centre = sum(differences) / count
    variance = (sum(difference**2 for difference in differences) + bound**2) / count - centre**2
    half_width, value = _Z * math.sqrt(variance / count), fmean(differences)
    return Estimate(
        value, max(-bound, min(value, centre - half_width)), min(bound, max(value, centre + half_width))
    )


def sign_test(better: int, worse: int) -> float:
    """The two-sided p-value of the sign test. With one reply per row, this is McNemar's exact test."""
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
