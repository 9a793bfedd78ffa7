"""Entropy collapse, and runs whose progress does not show in the training reward."""

import numpy as np
import pytest

from tests.diagnostics.test_report import Page
from tests.support.logs import curve, run_folder, steps_of
from tests.support.running import succeed


def with_metric(rows, name, values):
    return [row | {name: float(value)} for row, value in zip(rows, values, strict=True)]


@pytest.mark.parametrize(
    ("end_reward", "end_entropy", "has_collapsed"), [(0.5, 0.01, True), (0.98, 0.01, False), (0.5, 0.6, False)]
)
def test_a_low_entropy_is_a_collapse_only_if_the_task_is_unsolved(
    tmp_path, end_reward, end_entropy, has_collapsed
):
    rows = steps_of(curve(0.3, end_reward, 20) + curve(end_reward, end_reward, 60))
    folder = run_folder(tmp_path, with_metric(rows, "entropy", np.r_[np.linspace(1, 0.6, 20), [end_entropy] * 60]))
    assert ("entropy-collapsed" in succeed("diagnose", folder).codes()) == has_collapsed
    succeed("report", folder)
    assert "Entropy" in Page(folder / "report.html").text


@pytest.mark.parametrize(("end", "verdict"), [(0.05, "learning"), (8, "diverged")])
def test_distillation_without_rewards_is_judged_by_the_kl_to_the_teacher(tmp_path, end, verdict):
    rows = [
        {"step": step, "reward": 0, "rewards/none": 0, "reward_std": 0, "grad_norm": 1} for step in range(1, 41)
    ]
    values = np.geomspace(1, end, 40) * np.random.default_rng(0).lognormal(0, 0.2, 40)
    result = succeed("diagnose", run_folder(tmp_path, with_metric(rows, "teacher_kl", values)))
    assert result.json["verdict"] == verdict and "no-signal" not in result.codes()


def test_a_reward_that_falls_because_solved_rows_are_skipped_is_no_collapse(tmp_path):
    rows = steps_of(curve(0.8, 0.8, 30) + curve(0.8, 0.3, 30) + curve(0.3, 0.3, 30))
    assert succeed("diagnose", run_folder(tmp_path / "all", rows)).json["verdict"] == "diverged"
    skipping = with_metric(rows, "skipped_prompts", [0] * 30 + [5] * 60)
    result = succeed("diagnose", run_folder(tmp_path / "skipping", skipping))
    assert result.json["verdict"] == "unclear" and "reward-collapsed" not in result.codes()
