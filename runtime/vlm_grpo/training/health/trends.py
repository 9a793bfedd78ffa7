"""Whether a metric moved by more than its noise. Each step uses different prompts, so the noise is large."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vlm_grpo.training.health.history import Row, table

Values = NDArray[np.float64]

FEWEST_POINTS = 6
_SIGNIFICANT = 3.0  # standard errors
_SIGNIFICANT_FROM_PEAK = 4.5  # stricter, because the peak was selected for being high
_SUSPECT_FROM_PEAK = 2.2
_SMALLEST_CHANGE = 0.01
_SMALLEST_FALL = 0.05
_SMALLEST_SHARE_LOST = 0.12
_MOST_CORRELATION = 0.6  # a higher correlation comes from the shape of the curve, not from noise


@dataclass(frozen=True)
class Trend:
    name: str
    start: float
    end: float
    error: float  # the standard error of end - start
    direction: int  # 1, -1, or 0 for a change that noise explains

    def __str__(self) -> str:
        verb = {1: "rose", -1: "fell", 0: "stayed within noise"}[self.direction]
        if self.is_constant:
            return f"{self.name} stayed at {self.end:.3g}"
        return f"{self.name} {verb}: {self.start:.3g} to {self.end:.3g} (standard error {self.error:.2g})"

    @property
    def is_constant(self) -> bool:
        return not self.error and math.isclose(self.start, self.end)

    @property
    def largest_gain(self) -> float:
        """The largest gain that noise could be hiding."""
        return self.end - self.start + 2.5 * self.error

    def rules_out(self, gain: float) -> bool:
        """Whether a gain of this size is ruled out. If the reward is above 1, `gain` is scaled up with it."""
        hints_at_gain = self.end - self.start > max(2 * self.error, _SMALLEST_CHANGE, gain / 5)
        return not hints_at_gain and self.largest_gain < gain * max(1.0, abs(self.end))


@dataclass(frozen=True)
class Fall:
    """A drop in a metric, from its best window of steps to its latest steps."""

    name: str
    step: int  # in the middle of the best window
    peak: float
    end: float
    share_lost: float  # of the peak's height above 0, or above a negative start
    is_sure: bool

    def __str__(self) -> str:
        return f"{self.name} was {self.peak:.3g} around step {self.step}, and is {self.end:.3g} now"


def fresh_rollouts(rows: Sequence[Row]) -> list[Row]:
    """Keep one step per rollout. Steps that reuse a rollout repeat its rewards, which understates the noise."""
    marks = [tuple(row.get(name) for name in ("reward", "reward_std", "completion_length")) for row in rows]
    for reuse in range(16, 1, -1):
        for shift in range(reuse if len(rows) >= FEWEST_POINTS * reuse else 0):
            if all(marks[n] == marks[n - 1] for n in range(1, len(rows)) if (n - shift) % reuse):
                return list(rows[shift::reuse])
    return list(rows)


def trend_of(rows: Sequence[Row], name: str) -> Trend | None:
    """Compare the last third of the steps with the first third, and with the first few steps.

    The second comparison finds a change that happened right at the start of the run.
    """
    values = table(rows, [name])[:, 0]
    if len(values) < FEWEST_POINTS:
        return None
    third, noise = len(values) // 3, _noise(values)
    late, trends = values[-third:], []
    for size in dict.fromkeys((third, min(third, max(4, len(values) // 20)))):
        early = values[:size]
        error = math.hypot(max(noise, _jitter(early)) / math.sqrt(size), noise / math.sqrt(third))
        change = float(late.mean() - early.mean())
        is_real = abs(change) > max(_widened(_SIGNIFICANT, len(values)) * error, _SMALLEST_CHANGE)
        direction = int(math.copysign(is_real, change))
        trends.append(Trend(name, float(early.mean()), float(late.mean()), error, direction))
    return max(trends, key=lambda trend: abs(trend.direction * (trend.end - trend.start)))


def loss_trend(rows: Sequence[Row], name: str) -> Trend | None:
    """The trend of a loss or a KL, which may have any scale.

    Such a metric falls steeply at first, which would look like noise. So the direction is tested on a scale that
    is logarithmic for large values. `asinh` also accepts the negative values that an estimate of a KL can have.
    """
    values = table(rows, [name])[:, 0]
    if len(values) < FEWEST_POINTS:
        return None
    scale = float(np.quantile(np.abs(values), 0.25)) or float(np.abs(values).mean()) or 1.0
    trend = trend_of([{name: math.asinh(value / scale)} for value in values], name)
    assert trend is not None
    start, end = scale * math.sinh(trend.start), scale * math.sinh(trend.end)
    return Trend(name, start, end, trend.error * math.hypot(scale, (start + end) / 2), trend.direction)


def rises_in_sum(trends: Sequence[Trend]) -> bool:
    change = sum(trend.end - trend.start for trend in trends)
    return change > max(_SIGNIFICANT * math.hypot(*(trend.error for trend in trends)), _SMALLEST_CHANGE)


def fall_of(rows: Sequence[Row], name: str) -> Fall | None:
    """The deepest fall that is certain, or else the deepest that is suspected.

    A fall may be sudden or slow, so several window sizes are tried for the latest steps.
    """
    steps, values = table(rows, ["step", name]).T
    count, falls = len(values), []
    fewest = 1 if count < 2 * FEWEST_POINTS else 2
    for late in {max(fewest, count // part) for part in (64, 16, 8, 4)} if count >= FEWEST_POINTS else ():
        before, end = values[:-late], float(values[-late:].mean())
        noise = _noise(before)
        # With few points, a steep rise looks like jitter. Second differences remove the slope.
        jitter = min(_jitter(before), _jitter(np.diff(before)) / math.sqrt(3))
        for size in {max(2, count // part) for part in (8, 4)}:
            means = np.convolve(before, np.ones(size) / size, "valid")
            top = int(means.argmax())
            peak, error_scale = float(means[top]), math.sqrt(1 / size + 1 / late)
            height = max(abs(peak), peak - float(means[: top + 1].min()))
            if peak - end > max(
                _SMALLEST_FALL, _SMALLEST_SHARE_LOST * height, _SUSPECT_FROM_PEAK * jitter * error_scale
            ):
                error = max(noise, _jitter(before[top : top + size])) * error_scale
                is_sure = peak - end > _widened(_SIGNIFICANT_FROM_PEAK, len(before)) * error
                share = (peak - end) / max(height, _SMALLEST_FALL)
                falls.append(Fall(name, int(steps[top + size // 2]), peak, end, share, is_sure))
    return max(falls, key=lambda fall: (fall.is_sure, fall.share_lost), default=None)


def _widened(errors: float, count: int) -> float:
    """Raise a threshold in standard errors, because few points estimate their own noise poorly."""
    return errors * (1 + 2 / count)


def _jitter(values: Values) -> float:
    """The standard deviation of one step, from differences between neighbours, which a trend barely affects."""
    return float(np.sqrt(np.mean(np.diff(values) ** 2) / 2))


def _noise(values: Values) -> float:
    """The jitter, increased to account for correlation between neighbouring steps."""
    positions = np.linspace(-1, 1, len(values))
    residuals = values - np.polyval(np.polyfit(positions, values, min(3, len(values) - 2)), positions)
    power = float(residuals @ residuals)
    correlation = min(max(float(residuals[1:] @ residuals[:-1]) / power, 0), _MOST_CORRELATION) if power else 0
    return _jitter(values) * math.sqrt(1 + correlation) / (1 - correlation)
