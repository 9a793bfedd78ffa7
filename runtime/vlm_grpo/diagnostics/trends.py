"""Whether a metric moved by more than its noise. Each step draws other prompts, so the noise is large."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vlm_grpo.diagnostics.history import Row, column

Values = NDArray[np.float64]

_FEWEST_POINTS = 6
_SIGNIFICANT = 3.0  # standard errors
_SIGNIFICANT_FROM_PEAK = 5.0  # the peak was picked for being high
_SMALLEST_CHANGE = 0.01
_MOST_CORRELATION = 0.6  # more than this is the curve's own shape
_HUGE = 1e100


@dataclass(frozen=True)
class Trend:
    name: str
    start: float
    end: float
    error: float  # the standard error of end - start
    direction: int  # 1, -1, or 0 for a change that noise explains

    def __str__(self) -> str:
        verb = {1: "rose", -1: "fell", 0: "stayed within noise"}[self.direction]
        if not self.error and self.start == self.end:
            return f"{self.name} stayed at {self.end:.3g}"
        return f"{self.name} {verb}: {self.start:.3g} to {self.end:.3g} (standard error {self.error:.2g})"


def fresh_rollouts(rows: Sequence[Row]) -> list[Row]:
    """Steps that reuse a rollout repeat its rewards, and would pass for less noise than there is."""
    marks = [tuple(row.get(name) for name in ("reward", "reward_std", "completion_length")) for row in rows]
    for reuse in range(16, 1, -1):
        for shift in range(reuse if len(rows) >= _FEWEST_POINTS * reuse else 0):
            if all(marks[n] == marks[n - 1] for n in range(1, len(rows)) if (n - shift) % reuse):
                return list(rows[shift::reuse])
    return list(rows)


def trend_of(rows: Sequence[Row], name: str) -> Trend | None:
    """The last third of the steps against the first third, and against the very start, which may be brief."""
    values = _values(rows, name)
    if len(values) < _FEWEST_POINTS:
        return None
    third, noise = len(values) // 3, _noise(values)
    late, trends = values[-third:], []
    needed = _SIGNIFICANT * (1 + 2 / len(values))  # few points tell their own noise poorly
    for size in dict.fromkeys((third, min(third, max(4, len(values) // 20)))):
        early = values[:size]
        error = math.hypot(max(noise, _jitter(early)) / math.sqrt(size), noise / math.sqrt(third))
        change = float(late.mean() - early.mean())
        is_real = abs(change) > max(needed * error, _SMALLEST_CHANGE)
        direction = int(math.copysign(is_real, change))
        trends.append(Trend(name, float(early.mean()), float(late.mean()), error, direction))
    return max(trends, key=lambda trend: abs(trend.direction * (trend.end - trend.start)))


def rises_in_sum(trends: Sequence[Trend]) -> bool:
    change = sum(trend.end - trend.start for trend in trends)
    return change > max(_SIGNIFICANT * math.hypot(*(trend.error for trend in trends)), _SMALLEST_CHANGE)


def collapse_of(rows: Sequence[Row], name: str) -> tuple[int, float, float] | None:
    """The step and height of the peak, and the level at the end, if over half of the peak is gone."""
    rows = [row for row in rows if math.isfinite(row.get(name, math.nan))]
    values = _values(rows, name)
    if len(values) < 2 * _FEWEST_POINTS:
        return None
    size = min(20, max(3, len(values) // 8))
    means = np.convolve(values, np.ones(size) / size, "valid")
    top = int(means.argmax())
    peak, end = float(means[top]), float(means[-1])
    noise = max(_jitter(values), _jitter(values[top : top + size]))
    limit = max(_SIGNIFICANT_FROM_PEAK * noise * math.sqrt(2 / size), abs(peak) / 2, 10 * _SMALLEST_CHANGE)
    return (int(rows[top + size // 2]["step"]), peak, end) if peak - end > limit else None


def _values(rows: Sequence[Row], name: str) -> Values:
    return np.clip(np.array(column(rows, name), dtype=np.float64), -_HUGE, _HUGE)


def _jitter(values: Values) -> float:
    """The deviation of one step, from the differences of neighbours, which a trend hardly touches."""
    return float(np.sqrt(np.mean(np.diff(values) ** 2) / 2))


def _noise(values: Values) -> float:
    """The jitter, widened as far as neighbouring steps err together."""
    positions = np.linspace(-1, 1, len(values))
    residuals = values - np.polyval(np.polyfit(positions, values, 3), positions)
    power = float(residuals @ residuals)
    correlation = min(max(float(residuals[1:] @ residuals[:-1]) / power, 0), _MOST_CORRELATION) if power else 0
    return _jitter(values) * math.sqrt(1 + correlation) / (1 - correlation)
