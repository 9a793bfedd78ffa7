"""Computes the reward metrics of a step, and formats metrics for the log file and the console."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from statistics import fmean, stdev
from typing import get_args

from vlm_grpo.core.stopwatch import Metrics
from vlm_grpo.envs.pool import Ending
from vlm_grpo.models.group import Completion, Group, completions_of


def rollout_metrics(groups: Sequence[Group]) -> Metrics:
    # The mean of -log p over sampled tokens is an unbiased estimate of the entropy. It also covers the groups that
    # the learner leaves out, whose entropy is usually the lowest.
    summaries = [completion.summary for completion in completions_of(groups)]
    mean_logprob = math.fsum(one.logprob_sum for one in summaries) / max(1, sum(one.sampled for one in summaries))
    return reward_metrics(groups) | reward_std_metrics(groups) | {"entropy": 0.0 - mean_logprob}


def length_metric(groups: Sequence[Group]) -> Metrics:
    return {"completion_length": fmean(c.summary.sampled for c in completions_of(groups))}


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
        **length_metric(groups),
        "truncated_share": fmean(not c.finished for c in completions),
        **_episode_metrics(completions),
    }


def _totals(completions: Sequence[Completion]) -> list[float]:
    return [c.score.total for c in completions if not c.score.unscored]


def _episode_metrics(completions: Sequence[Completion]) -> Metrics:
    episodes = [(completion, completion.episode) for completion in completions if completion.episode]
    if not episodes:
        return {}
    return {
        "episode/turns": fmean(len(episode.replies) for _, episode in episodes),
        "episode/observation_tokens": fmean(one.length - one.summary.sampled for one, _ in episodes),
        **{
            f"episode/{ending}": fmean(episode.ending == ending for _, episode in episodes)
            for ending in get_args(Ending)
        },
    }


def reward_std_metrics(groups: Sequence[Group]) -> Metrics:
    """Metrics that show whether the groups have a learning signal."""
    stds = [stdev(totals) if len(totals := _totals(g.completions)) > 1 else 0.0 for g in groups]
    return {
        "reward_std": fmean(stds),
        "frac_reward_zero_std": fmean(std == 0 for std in stds),
        "distinct_completions": fmean(len({c.summary.digest for c in group.completions}) for group in groups),
    }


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


def step_summary(metrics: Metrics) -> str:
    """A cold start has no rewards."""
    return rewards_summary(metrics) if "reward" in metrics else f"loss {metrics['loss']:.3f}"


def step_line(metrics: Metrics, total_steps: int, seconds_per_step: float) -> str:
    left = timedelta(seconds=round(seconds_per_step * (total_steps - metrics["step"])))
    fields = [
        f"step {metrics['step']}/{total_steps}",
        step_summary(metrics),
        *([f"std {metrics['reward_std']:.3f}"] if "reward_std" in metrics else []),
        *([f"teacher_kl {metrics['teacher_kl']:.3g}"] if "teacher_kl" in metrics else []),
        *([f"skipped_prompts {metrics['skipped_prompts']:.0f}"] if "skipped_prompts" in metrics else []),
        *([f"kl {metrics['kl']:.2g}"] if "kl" in metrics else []),
        *([f"grad {metrics['grad_norm']:.3g}"] if "grad_norm" in metrics else []),
        f"length {metrics['completion_length']:.0f}",
        f"{metrics['time/step']:.1f} s",
        f"{left} left",
    ]
    return "  ".join(fields)
