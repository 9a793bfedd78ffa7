"""Simulated runs whose truth is known. Run this module to print the table in diagnosis-accuracy.md."""

import argparse
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from vlm_grpo.tools.diagnostics.verdict import diagnose
from vlm_grpo.training.health.history import History
from vlm_grpo.training.health.reward_roles import with_fitted_penalties

SEED, RUNS = 61853, 500  # of the table. Tune thresholds on other seeds.
VERDICTS = ("learning", "format_only", "no_signal", "diverged")
CANNOT_TELL = ("too_early", "unclear")
RIGHT = {
    "noise": ("no_signal",),
    "dead": ("no_signal",),
    "slow learning": ("learning",),
    "fast learning": ("learning",),
    "learning, with format": ("learning",),
    "learning, with a penalty": ("learning",),
    "format only": ("format_only",),
    "penalty only": ("format_only",),
    "late decline": ("diverged", "no_signal"),
    "collapse": ("diverged", "no_signal"),
}
# The fewest and most steps, and how many of them a logged row averages.
LOGS = {"short": (16, 40, 1), "long": (100, 600, 1), "sparse": (40, 600, 10)}
PROMPTS, REPLIES = (2, 8, 32, 128), 8


@dataclass(frozen=True)
class Course:
    """The chance, at each step, that a reply earns each reward."""

    accuracy: np.ndarray
    format: np.ndarray
    penalty: np.ndarray | None = None


def course_of(truth, steps, rng):
    time, start = np.linspace(0, 1, steps), rng.uniform(0.1, 0.5)
    flat, good_format = np.full(steps, start), np.full(steps, rng.uniform(0.7, 1))

    def ramp(first, last):
        return first + (last - first) * (1 - np.exp(-time / rng.uniform(0.1, 0.5)))

    fast = ramp(start, start + rng.uniform(0.2, 0.45))
    if truth in ("late decline", "collapse"):
        share, lost = ((0.2, 0.35), (0.25, 0.5)) if truth == "late decline" else ((0.1, 0.3), (0.6, 1))
        length = rng.uniform(*share)
        progress = (time - 1 + length) / length * (1 if truth == "late decline" else rng.uniform(1, 4))
        return Course(fast * (1 - rng.uniform(*lost) * progress.clip(0, 1)), good_format)
    slow = start + np.minimum(rng.uniform(0.03, 0.1) * np.arange(steps) / 100, 0.45)
    rising, falling = ramp(rng.uniform(0, 0.5), 1), ramp(rng.uniform(0.5, 0.9), 0)
    return {
        "noise": Course(flat, good_format),
        "dead": Course(0 * flat, 0 * flat + rng.integers(2)),
        "slow learning": Course(slow, good_format),
        "fast learning": Course(fast, good_format),
        "learning, with format": Course(fast, rising),
        "learning, with a penalty": Course(fast, good_format, falling),
        "format only": Course(flat * rng.integers(2), rising),
        "penalty only": Course(flat, good_format, falling),
    }[truth]


def simulated(truth, log, rng):
    """Prompts differ in difficulty, and in half of the runs the accuracy also drifts from step to step."""
    fewest, most, every = LOGS[log]
    steps, prompts = every * rng.integers(fewest // every, most // every + 1), rng.choice(PROMPTS)
    course = course_of(truth, steps, rng)
    drift = np.convolve(rng.normal(0, 0.03 * rng.integers(2), steps), 0.7 ** np.arange(12))[:steps]
    mean = (course.accuracy * (1 + drift)).clip(1e-9, 0.99)[:, None]
    chances = {"accuracy": rng.beta(2 * mean, 2 * (1 - mean), (steps, prompts)), "format": course.format[:, None]}
    if course.penalty is not None:
        chances["swearing"] = course.penalty[:, None]
    marks = {name: rng.random((steps, prompts, REPLIES)) < one[..., None] for name, one in chances.items()}
    totals = 1.0 * marks["accuracy"] + marks["format"] - marks.get("swearing", 0)
    std = totals.std(axis=2).mean(axis=1)
    columns = {f"rewards/{name}": one.mean(axis=(1, 2)) for name, one in marks.items()}
    columns |= {"reward": totals.mean(axis=(1, 2)), "reward_std": std}
    # As in transformers, a row has the mean of each reward, and the gradient of its last step alone.
    columns = {name: values.reshape(-1, every).mean(axis=1).round(4) for name, values in columns.items()}
    columns["grad_norm"] = std[every - 1 :: every]
    history = History(Path("simulated"), finished=bool(rng.integers(2)))
    for row in range(steps // every):
        history.add((row + 1) * every, {name: float(values[row]) for name, values in columns.items()})
    history.rule = with_fitted_penalties(history.rule, history.steps)
    return history


def tally(seed, runs):
    """The verdicts of that many runs of each truth and kind of log."""
    counts = {}
    for number, (truth, log) in enumerate((truth, log) for truth in RIGHT for log in LOGS):
        rng = np.random.default_rng([seed, number])
        counts[truth, log] = Counter(diagnose(simulated(truth, log, rng)).verdict for _ in range(runs))
    return counts


def wrong(truth, verdicts):
    return sum(count for verdict, count in verdicts.items() if verdict not in (*RIGHT[truth], *CANNOT_TELL))


def table(counts):
    heads = ["Truth", "Log", *(f"`{verdict}`" for verdict in VERDICTS), "Cannot tell", "Wrong"]
    lines = [heads, ["---"] * len(heads)]
    for (truth, log), verdicts in counts.items():
        cells = [f"**{verdicts[one]}**" if one in RIGHT[truth] else str(verdicts[one]) for one in VERDICTS]
        undecided, share = sum(verdicts[one] for one in CANNOT_TELL), wrong(truth, verdicts) / verdicts.total()
        lines.append([truth.capitalize(), log, *cells, str(undecided), f"{share:.1%}"])
    errors = sum(wrong(truth, verdicts) for (truth, _), verdicts in counts.items())
    total = sum(verdicts.total() for verdicts in counts.values())
    text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{text}\nConfidently wrong: {errors} of {total:,} ({errors / total:.2%})."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--runs", type=int, default=RUNS, help="for each truth and kind of log")
    options = parser.parse_args()
    print(table(tally(options.seed, options.runs)))
