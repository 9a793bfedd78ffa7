"""The curves of a run, as coordinates for the page's SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vlm_grpo.training.health.history import History, Row, column, names_in
from vlm_grpo.training.health.run_kind import RunKind

Values = NDArray[np.float64]

LEFT, RIGHT, TOP, BOTTOM = 46, 348, 10, 140
_MAX_POINTS = 300
_MAX_MARKS = 60
_HUGE = 1e30
LOSS_TITLES = {"loss": "Loss", "teacher_kl": "KL to the teacher"}
_HELD_OUT_TITLES = {"accuracy": "Held-out accuracy", "parse_rate": "Held-out parse rate"}
_OF_REWARDS = ("reward_std", "frac_reward_zero_std", "parse_rate")
_TITLES = {
    "kl": "KL to the reference",
    "completion_length": "Reply length, tokens",
    "time/step": "Seconds per step",
    "entropy": "Entropy, nats per token",
    "skipped_prompts": "Skipped prompts",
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
class Overlay:
    """One metric of several runs, on the same axes."""

    title: str
    metric: str
    runs: dict[int, Chart]  # by the run's column in the table


@dataclass(frozen=True)
class _Curve:
    """One metric of one run."""

    title: str
    name: str
    steps: Values
    values: Values  # may not be finite
    val_steps: Values
    val_values: Values

    @classmethod
    def of(cls, title: str, name: str, steps: Sequence[Row], held_out: Sequence[Row]) -> "_Curve":
        finite = [row for row in held_out if math.isfinite(row.get(name, math.nan))]
        return cls(title, name, *_series(steps, name), *_series(finite, name))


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
    """The charts that show whether the run learns, the most telling first."""
    return [_chart(curve, _axes([curve])) for curve in _progress_curves(history, is_alone=True)]


def health_charts(history: History) -> list[Chart]:
    return [_chart(curve, _axes([curve])) for curve in _health_curves(history)]


def overlays(histories: Mapping[int, History]) -> list[Overlay]:
    """A chart for each metric that any of the runs has. The keys are the runs' columns in the table."""
    by_name: dict[str, dict[int, _Curve]] = {}
    for curves_of in (lambda history: _progress_curves(history, is_alone=False), _health_curves):
        for number, history in histories.items():
            for curve in curves_of(history):
                by_name.setdefault(curve.name, {})[number] = curve
    found = []
    for name, curves in by_name.items():
        axes = _axes(list(curves.values()))
        title = next((one.title for one in curves.values() if len(one.steps)), next(iter(curves.values())).title)
        found.append(Overlay(title, name, {number: _chart(one, axes) for number, one in curves.items()}))
    return found


def _progress_curves(history: History, is_alone: bool) -> list[_Curve]:
    kind, parts = RunKind.of(history.steps), names_in(history.steps, "rewards/")
    titles = {"reward": "Reward", **{name: name.removeprefix("rewards/") for name in parts}}
    if is_alone and len(parts) == 1 and all(row.get(parts[0]) == row.get("reward") for row in history.steps):
        titles = {parts[0]: f"Reward: {parts[0].removeprefix('rewards/')}"}
    titles = titles if kind.has_rewards else {}
    titles |= {kind.loss_name: LOSS_TITLES[kind.loss_name]} if kind.loss_name else {}
    trained = list(_curves(history, titles))
    if is_alone and kind.has_comparable_rewards:
        return trained
    names = ["accuracy", *(["parse_rate"] if kind.is_supervised else [])]
    if kind.has_only_teacher and not any(column(history.held_out, "accuracy")):
        names = []
    scores = [_Curve.of(_HELD_OUT_TITLES[name], name, [], history.held_out) for name in names]
    scores = [curve for curve in scores if len(curve.val_steps)]
    return scores + trained if kind.has_rewards else trained + scores


def _health_curves(history: History) -> Iterator[_Curve]:
    left_out = () if RunKind.of(history.steps).has_rewards else _OF_REWARDS
    return _curves(history, {name: title for name, title in _TITLES.items() if name not in left_out})


def _curves(history: History, titles: dict[str, str]) -> Iterator[_Curve]:
    curves = (_Curve.of(title, name, history.steps, history.held_out) for name, title in titles.items())
    return (curve for curve in curves if np.isfinite(curve.values).any())


def _axes(curves: Sequence[_Curve]) -> _Axes:
    steps = np.concatenate([part for curve in curves for part in (curve.steps, curve.val_steps)])
    values = np.concatenate([part for curve in curves for part in (curve.values, curve.val_values)])
    ticks, is_log = _value_ticks(values[np.isfinite(values)], curves[0].name in ("kl", "grad_norm"))
    return _Axes(steps.min(), max(steps.min() + 1, steps.max()), ticks, is_log)


def _chart(curve: _Curve, axes: _Axes) -> Chart:
    """A metric that only the held-out rows have gets a line through its held-out values."""
    finite = np.isfinite(curve.values)
    steps, values = curve.steps[finite], curve.values[finite]
    raw, smooth, latest = "", axes.line(curve.val_steps, curve.val_values), curve.val_values[-1:]
    if len(values):
        kept, latest = _extremes(values), curve.values[-1:]
        raw, smooth = axes.line(steps[kept], values[kept]), axes.line(steps[kept], _smoothed(values)[kept])
    step_ticks = [tick for tick in _round_ticks(axes.first, axes.last) if axes.first <= tick <= axes.last]
    return Chart(
        curve.title,
        curve.name,
        latest=f"{latest[0]:.3g}",
        raw=raw,
        smooth=smooth,
        points=axes.marks(steps, values),
        held_out=axes.marks(curve.val_steps, curve.val_values, "held out, "),
        broken=axes.marks(curve.steps[~finite], np.full((~finite).sum(), axes.ticks[-1])),
        x_ticks=[Mark(axes.x(tick), BOTTOM, f"{tick:,.0f}") for tick in step_ticks if tick == int(tick)],
        y_ticks=[Mark(LEFT, axes.y(tick), f"{tick:.4g}") for tick in axes.ticks],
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
