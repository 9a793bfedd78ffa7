"""The numbers of a step, and their log."""

import json
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from statistics import fmean, stdev
from typing import get_args

from vlm_grpo.envs.pool import Ending
from vlm_grpo.rollout.group import Completion, Group

Metrics = dict[str, float]


def reward_metrics(groups: Sequence[Group]) -> Metrics:
    completions = [completion for group in groups for completion in group.completions]
    metrics = {"reward": fmean(_totals(completions) or [0.0])}
    for name in dict.fromkeys(name for c in completions for name in c.score.parts):
        metrics[f"rewards/{name}"] = fmean(c.score.parts[name] for c in completions if name in c.score.parts)
    return metrics | {
        "parse_rate": fmean(c.score.parsed for c in completions),
        "reward_timeouts": sum(c.score.timeouts for c in completions),
        "reward_errors": sum(c.score.errors for c in completions),
        "reward_unscored": sum(c.score.unscored for c in completions),
        "completion_length": fmean(sum(c.loss_mask) for c in completions),
        "truncated_share": fmean(not c.finished for c in completions),
        **_episode_metrics(completions),
    }


def _totals(completions: Sequence[Completion]) -> list[float]:
    return [c.score.total for c in completions if not c.score.unscored]


def _episode_metrics(completions: Sequence[Completion]) -> Metrics:
    played = [(completion, completion.episode) for completion in completions if completion.episode]
    if not played:
        return {}
    return {
        "episode/turns": fmean(len(episode.replies) for _, episode in played),
        "episode/observation_tokens": fmean(completion.loss_mask.count(False) for completion, _ in played),
        **{f"episode/{ending}": fmean(one.ending == ending for _, one in played) for ending in get_args(Ending)},
    }


def spread_metrics(groups: Sequence[Group]) -> Metrics:
    """Whether the groups hold anything to learn from."""
    deviations = [stdev(totals) if len(totals := _totals(g.completions)) > 1 else 0.0 for g in groups]
    return {
        "reward_std": fmean(deviations),
        "frac_reward_zero_std": fmean(deviation == 0 for deviation in deviations),
        "distinct_completions": fmean(len({tuple(c.token_ids) for c in group.completions}) for group in groups),
    }


class Stopwatch:
    def __init__(self, synchronize: Callable[[], None] = lambda: None, phases: Sequence[str] = ()) -> None:
        self._synchronize = synchronize
        self._start = time.perf_counter()
        self._seconds = dict.fromkeys(phases, 0.0)
        self.current = ""

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.current = name
        with self.part(name):
            yield
            self._synchronize()

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Times a part of the current phase."""
        start = time.perf_counter()
        yield
        self._seconds[name] = self._seconds.get(name, 0.0) + time.perf_counter() - start

    def metrics(self) -> Metrics:
        seconds = {"step": time.perf_counter() - self._start, **self._seconds}
        return {f"time/{name}": value for name, value in seconds.items()}


def append_metrics(path: Path, metrics: Mapping[str, float]) -> None:
    # JSON has no NaN.
    row = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    with path.open("a", encoding="utf-8") as stream:
        stream.write(json.dumps(row) + "\n")


def rewards_summary(metrics: Metrics) -> str:
    parts = [f"{name[8:]} {value:.3f}" for name, value in metrics.items() if re.fullmatch("rewards/[^/]+", name)]
    if "episode/turns" in metrics:
        parts.append(f"turns {metrics['episode/turns']:.1f}")
    if unscored := metrics.get("reward_unscored"):
        parts.append(f"{unscored:.0f} unscored")
    return f"reward {metrics['reward']:.3f} ({', '.join(parts)})"


def step_line(metrics: Metrics, total_steps: int, seconds_a_step: float) -> str:
    left = timedelta(seconds=round(seconds_a_step * (total_steps - metrics["step"])))
    fields = [
        f"step {metrics['step']}/{total_steps}",
        rewards_summary(metrics),
        f"std {metrics['reward_std']:.3f}",
        *([f"kl {metrics['kl']:.2g}"] if "kl" in metrics else []),
        *([f"grad {metrics['grad_norm']:.3g}"] if "grad_norm" in metrics else []),
        f"length {metrics['completion_length']:.0f}",
        f"{metrics['time/step']:.1f} s",
        f"{left} left",
    ]
    return "  ".join(fields)
