"""The curves of a run, as coordinates for the page's SVG."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vlm_grpo.training.health.history import History, Row, names_in

Values = NDArray[np.float64]

LEFT, RIGHT, TOP, BOTTOM = 46, 348, 10, 140
_MAX_POINTS = 300
_MAX_MARKS = 60
_HUGE = 1e30
_TITLES = {
    "kl": "KL to the reference",
    "completion_length": "Reply length, tokens",
    "time/step": "Seconds per step",
    "episode/turns": "Turns per episode",
    "reward_std": "Reward std in a group",
    "frac_reward_zero_std": "Share of groups with equal rewards",
    "distinct_completions": "Different replies in a group",
    "grad_norm": "Gradient norm",
    "sampler_gap": "Sampler-learner log-prob gap",
    "parse_rate": "Share of replies that parse",
    "truncated_share": "Share of truncated replies",
    "memory/host_peak_gb": "Host memory, GB",
    "memory/device_peak_gb": "Device memory, GB",
}


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    label: str


@dataclass(frozen=True)
class Chart:
    title: str
    metric: str
    latest: str
    raw: str  # the points of a polyline
    smooth: str
    points: list[Mark]  # to hover over
    held_out: list[Mark]
    broken: list[Mark]  # steps that are not finite
    x_ticks: list[Mark]
    y_ticks: list[Mark]


@dataclass(frozen=True)
class _Axes:
    first: float
    last: float
    ticks: list[float]
    is_log: bool

    def x(self, step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - self.first) / (self.last - self.first), 1)

    def y(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        if self.is_log:
            value, low, high = (math.log10(max(one, low)) for one in (value, low, high))
        return round(BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low), 1)

    def line(self, steps: Values, values: Values) -> str:
        return " ".join(f"{self.x(step)},{self.y(value)}" for step, value in zip(steps, values, strict=True))

    def marks(self, steps: Values, values: Values, what: str = "") -> list[Mark]:
        pairs = list(zip(steps, values, strict=True))[:: math.ceil(len(steps) / _MAX_MARKS) or 1]
        return [Mark(self.x(step), self.y(value), f"{what}step {step:.0f}: {value:.4g}") for step, value in pairs]


def reward_charts(history: History) -> list[Chart]:
    parts = names_in(history.steps, "rewards/")
    if len(parts) == 1 and all(row.get(parts[0]) == row.get("reward") for row in history.steps):
        return list(_charts(history, {parts[0]: f"Reward: {parts[0].removeprefix('rewards/')}"}))
    return list(_charts(history, {"reward": "Reward", **{name: name.removeprefix("rewards/") for name in parts}}))


def health_charts(history: History) -> list[Chart]:
    return list(_charts(history, _TITLES))


def _charts(history: History, titles: dict[str, str]) -> Iterator[Chart]:
    for name, title in titles.items():
        steps, values = _series(history.steps, name)
        if np.isfinite(values).any():
            yield _chart(title, name, steps, values, history.held_out)


def _chart(title: str, name: str, all_steps: Values, all_values: Values, held_out: Sequence[Row]) -> Chart:
    finite = np.isfinite(all_values)
    steps, values = all_steps[finite], all_values[finite]
    val_steps, val_values = _series([row for row in held_out if math.isfinite(row.get(name, math.nan))], name)
    first = min([all_steps[0], *val_steps])
    ticks, is_log = _value_ticks(np.concatenate([values, val_values]), name in ("kl", "grad_norm"))
    axes = _Axes(first, max([first + 1, all_steps[-1], *val_steps]), ticks, is_log)
    kept = _extremes(values)
    step_ticks = [tick for tick in _round_ticks(axes.first, axes.last) if axes.first <= tick <= axes.last]
    return Chart(
        title,
        name,
        latest=f"{all_values[-1]:.3g}",
        raw=axes.line(steps[kept], values[kept]),
        smooth=axes.line(steps[kept], _smoothed(values)[kept]),
        points=axes.marks(steps, values),
        held_out=axes.marks(val_steps, val_values, "held out, "),
        broken=axes.marks(all_steps[~finite], np.full((~finite).sum(), ticks[-1])),
        x_ticks=[Mark(axes.x(tick), BOTTOM, f"{tick:,.0f}") for tick in step_ticks if tick == int(tick)],
        y_ticks=[Mark(LEFT, axes.y(tick), f"{tick:.4g}") for tick in ticks],
    )


def _series(rows: Sequence[Row], name: str) -> tuple[Values, Values]:
    pairs = np.array([(row["step"], row[name]) for row in rows if name in row], dtype=np.float64).reshape(-1, 2)
    return pairs[:, 0], np.where(np.isfinite(pairs[:, 1]), pairs[:, 1].clip(-_HUGE, _HUGE), pairs[:, 1])


def _smoothed(values: Values) -> Values:
    """A centred mean over a twentieth of the run to each side."""
    reach = max(2, len(values) // 20) if len(values) >= 12 else 0
    window = np.ones(2 * reach + 1)
    return np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")


def _extremes(values: Values) -> list[int]:
    """A long run is thinned to the highest and lowest point of each segment, so that no spike is lost."""
    segments = np.array_split(np.arange(len(values)), min(len(values), _MAX_POINTS // 2))
    picked = {int(part[pick(values[part])]) for part in segments for pick in (np.argmin, np.argmax)}
    return sorted(picked | {0, len(values) - 1})


def _value_ticks(values: Values, may_spike: bool) -> tuple[list[float], bool]:
    """Returns the ticks, and whether the axis is logarithmic. A log axis is used if there is a large spike."""
    positive = values[values > 0]
    if may_spike and len(positive) and positive.max() > 100 * np.percentile(positive, 25):
        first, last = math.floor(math.log10(np.percentile(positive, 10))), math.ceil(math.log10(positive.max()))
        stride = math.ceil((last - first) / 4)
        return [10.0**power for power in range(first, last + stride, stride)], True
    low, high = min(0.0, float(values.min())), max(0.0, float(values.max()))
    return _round_ticks(low, high if high - low > 1e-30 else low + 1), False


def _round_ticks(low: float, high: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    stride = next(factor * power for factor in (1, 2, 5, 10) if (high - low) / (factor * power) <= 5.001)
    return [n * stride for n in range(math.floor(low / stride + 1e-9), math.ceil(high / stride - 1e-9) + 1)]
