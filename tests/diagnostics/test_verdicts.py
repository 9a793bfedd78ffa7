"""The statistics, and what a run folder's own records add to them."""

import numpy as np
import pytest
from vlm_grpo.rewards.task_reward import TaskRule
from vlm_grpo.tools.diagnostics.verdict import diagnose
from vlm_grpo.training.health.history import History
from vlm_grpo.training.health.reward_roles import roles_in

from tests.support.logs import RUNS, curve, run_folder, steps_of, traceback, vlm_r1
from tests.support.rows import write_jsonl
from tests.support.running import command, succeed

NOISES = {
    "normal": lambda draw, steps: draw.normal(0.5, 0.15, steps),
    "rare hits": lambda draw, steps: draw.binomial(4, 0.05, steps) / 4,
    "one prompt per step": lambda draw, steps: draw.binomial(1, 0.5, steps),
    "rollouts used twice": lambda draw, steps: np.repeat(draw.normal(0.5, 0.15, steps // 2), 2),
}


def verdicts(rewards_of, steps):
    draw = np.random.default_rng(0)
    runs = ([{"step": n, "reward": float(r)} for n, r in enumerate(rewards_of(draw, steps))] for _ in range(200))
    return [diagnose(History(None, steps=rows)).verdict for rows in runs]


@pytest.mark.parametrize("steps", [20, 120])
@pytest.mark.parametrize("noise", NOISES)
def test_noise_is_neither_learning_nor_divergence(noise, steps):
    """Noise this large can hide a slow gain for 120 steps, so a plateau is named only in the runs that show it."""
    found = verdicts(NOISES[noise], steps)
    assert found.count("too_early") + found.count("no_signal") * (steps > 100) >= 196
    assert found.count("too_early") >= 180


@pytest.mark.parametrize("noise", NOISES)
def test_a_slow_gain_under_that_noise_is_not_called_a_plateau(noise):
    found = verdicts(lambda draw, steps: NOISES[noise](draw, steps) + np.linspace(0, 0.1, steps), 120)
    assert found.count("too_early") + found.count("learning") >= 196


@pytest.mark.parametrize(("std", "steps"), [(0.02, 120), (0.1, 600)])
def test_a_plateau_is_named_once_a_gain_is_ruled_out(std, steps):
    found = verdicts(lambda draw, steps: draw.normal(0.5, std, steps), steps)
    assert found.count("no_signal") >= 180 and found.count("no_signal") + found.count("too_early") >= 196


def test_a_slight_drift_of_the_task_does_not_hide_that_only_the_format_is_learned(tmp_path):
    rows = steps_of(curve(0.31, 0.31, 150, seed=2), curve(0.1, 0.95, 150, seed=1))
    assert succeed("diagnose", run_folder(tmp_path, rows)).json["verdict"] == "format_only"


def test_a_gain_of_four_standard_deviations_is_seen_in_24_steps():
    assert verdicts(lambda draw, steps: draw.normal(np.linspace(0.3, 0.7, steps), 0.1), 24).count("learning") > 180


def test_a_gain_at_the_very_start_of_a_long_run_is_seen(tmp_path):
    rows = steps_of(curve(0.2, 0.8, 10) + curve(0.8, 0.8, 390))
    assert succeed("diagnose", run_folder(tmp_path, rows)).json["verdict"] == "learning"


@pytest.mark.parametrize(("right", "verdict"), [(curve(0.5, 0.5), "format_only"), (curve(0.3, 0.8), "learning")])
def test_a_gain_explained_by_the_parse_rate_is_format_only(tmp_path, right, verdict):
    parsed = curve(0.3, 0.95, seed=3)
    rows = steps_of([a * b for a, b in zip(right, parsed, strict=True)], parse_rate=parsed)
    assert succeed("diagnose", run_folder(tmp_path, rows)).json["verdict"] == verdict


def sorted_rewards(names):
    roles = roles_in([{f"rewards/{name}": 1 for name in names}], TaskRule())
    return [[name[8:] for name in names] for names in (roles.task, roles.shape)]


def test_rewards_are_sorted_into_task_and_shape():
    names = "odLength iou_reward rec_format length geo3k geo3k/accuracy geo3k/format mine mine/words FormatReward"
    task, shape = sorted_rewards(names.split())
    assert task == ["odLength", "iou_reward", "geo3k/accuracy", "mine"]
    assert shape == ["rec_format", "length", "geo3k/format", "FormatReward"]


@pytest.mark.parametrize(
    ("rows", "verdict", "codes"),
    [
        (steps_of(curve(0.4, 0.4), learning_rate=0), "no_signal", ["no-learning"]),
        (steps_of(curve(0.4, 0.4), grad_norm=0), "no_signal", ["no-gradient"]),
        (steps_of(curve(0.4, 0.4, 120)), "no_signal", []),
        (steps_of(curve(0.4, 0.4)), "too_early", []),
        (steps_of(curve(0.6, 0.45)), "no_signal", []),
        (steps_of(curve(0.4, 0.4), kl=curve(0, 9)), "diverged", ["kl-exploding"]),
        (steps_of(curve(0.2, 0.9), kl=curve(0, 4)), "learning", ["kl-exploding"]),
        (steps_of(curve(0.2, 0.9), truncated_share=0.8), "learning", ["replies-truncated"]),
        (steps_of(curve(0.2, 1, 20) + [1] * 10, reward_std=[0.2] * 20 + [0] * 10), "learning", ["no-signal"]),
    ],
    ids=[
        "no rate",
        "no gradient",
        "plateau",
        "short",
        "falling",
        "runaway",
        "far but better",
        "cut",
        "solved",
    ],
)
def test_each_kind_of_run_gets_its_verdict_and_findings(tmp_path, rows, verdict, codes):
    result = succeed("diagnose", run_folder(tmp_path, rows, finished=True))
    assert (result.json["verdict"], result.codes()) == (verdict, codes)


@pytest.mark.parametrize(
    ("after", "verdict", "codes"),
    [(0.7, "learning", []), (0.55, "no_signal", []), (0.3, "no_signal", ["held-out-falls"])],
)
def test_held_out_accuracy_counts_when_it_is_beyond_chance(tmp_path, after, verdict, codes):
    folder = run_folder(tmp_path, steps_of(curve(0.4, 0.4, 120)), finished=True)
    scores = [{"step": 0, "rows": 200, "accuracy": 0.5}, {"step": 120, "rows": 200, "accuracy": after}]
    write_jsonl(folder / "validation.jsonl", scores)
    result = succeed("diagnose", folder)
    assert (result.json["verdict"], result.codes()) == (verdict, codes)


def recorded(code, step, level="error", message="It broke."):
    return {"level": level, "code": code, "message": message, "fix": "Fix it.", "step": step}


@pytest.mark.parametrize(
    ("findings", "finished", "verdict", "codes"),
    [
        ([], False, "learning", ["run-stopped"]),
        ([recorded("out-of-memory", 30)], False, "failed", ["out-of-memory"]),
        ([recorded("out-of-memory", 30)], True, "learning", []),
        ([recorded("out-of-memory", 12)], False, "learning", ["run-stopped"]),
        ([recorded("out-of-memory", 45)], False, "learning", ["run-stopped"]),
        ([recorded("non-finite", 30)], False, "diverged", ["non-finite"]),
        ([recorded("interrupted", 30)], False, "learning", ["interrupted"]),
        (
            [recorded("rank-lost", 30), recorded("reward-raised", 30)],
            False,
            "failed",
            ["reward-raised", "rank-lost"],
        ),
        (
            [recorded("format-only", 16, "warning"), recorded("box-frame", 0, "warning")],
            True,
            "learning",
            ["box-frame"],
        ),
        ([recorded("crash", 30, message=traceback("KeyError: 3"))], False, "failed", ["crash"]),
        (
            [recorded("crash", 30, message="OSError: No space left on device")],
            False,
            "failed",
            ["save-failed", "crash"],
        ),
    ],
    ids="killed failed finished resumed rewound nans stopped ranks warnings crash known".split(),  # noqa: SIM905
)
def test_a_recorded_error_counts_only_if_the_run_has_not_continued_since(
    tmp_path, findings, finished, verdict, codes
):
    result = succeed("diagnose", run_folder(tmp_path, RUNS["learning"], findings, finished))
    assert (result.json["verdict"], result.codes()) == (verdict, codes)


def test_a_damaged_line_is_named_and_one_being_written_is_not(tmp_path):
    metrics = run_folder(tmp_path, RUNS["learning"], finished=True) / "metrics.jsonl"
    metrics.write_text(metrics.read_text() + '{"step": 31, "rew')
    assert succeed("diagnose", tmp_path).codes() == []
    metrics.write_text("oops\n" + metrics.read_text())
    result = succeed("diagnose", tmp_path)
    assert (result.json["verdict"], result.codes(), result.json["findings"][0]["line"]) == (
        "learning",
        ["bad-json"],
        1,
    )


def test_a_task_word_in_a_reward_name_takes_priority_over_a_format_word():
    task = ["length_estimate_accuracy", "correct_length", "giou_with_penalty"]
    shape = ["repetitious_length", "incorrect_format", "correct_format", "format_accuracy"]
    assert sorted_rewards(task + shape) == [task, shape]


@pytest.mark.parametrize(("end", "verdict"), [(0.34, "no_signal"), (0.95, "learning")])
def test_when_one_task_reward_falls_their_sum_must_rise(tmp_path, end, verdict):
    rows = steps_of(curve(0.78, 0.51), **{"rewards/iou": curve(0.3, end, noise=0.002)})
    result = succeed("diagnose", run_folder(tmp_path, rows, finished=True))
    assert (result.json["verdict"], result.codes()) == (verdict, ["rewards-disagree"])


@pytest.mark.parametrize(("good", "code"), [(1, "non-finite"), (4, "non-finite"), (5, "update-skipped")])
def test_a_few_finite_steps_are_no_recovery(tmp_path, good, code):
    norms = [1.5] * 9 + [float("nan")] * 50 + [1.5] * good
    result = succeed("diagnose", run_folder(tmp_path, steps_of(curve(0.4, 0.4, len(norms)), grad_norm=norms)))
    assert result.codes()[0] == code and (result.json["verdict"] == "diverged") == (code == "non-finite")


@pytest.mark.parametrize(
    ("settings", "findings", "warns"),
    [
        ({"rollout": "vllm", "vllm_dtype": "auto"}, [], True),
        ({"rollout": "vllm", "vllm_dtype": "bfloat16"}, [], False),
        ({"rollout": "vllm_server"}, [], False),
        ({"rollout": "vllm_server"}, [recorded("sampler-gap", 1, "warning")], True),
    ],
)
def test_the_gap_limit_follows_the_samplers_precision_too(tmp_path, settings, findings, warns):
    folder = run_folder(
        tmp_path, steps_of(curve(0.3, 0.6), sampler_gap=0.01), findings, True, bf16=False, **settings
    )
    assert succeed("diagnose", folder).codes() == ["sampler-gap"] * warns


@pytest.mark.parametrize("text", ["", "{}", "[]"])
@pytest.mark.parametrize("words", ["diagnose", "report", "checkpoint inspect"])
def test_a_broken_run_json_is_reported(tmp_path, words, text):
    (tmp_path / "run.json").write_text(text)
    result = command(*words.split(), tmp_path)
    assert (result.status, result.error["code"]) == (2, "file-broken")


def test_a_run_without_a_learning_signal_is_no_signal_even_if_its_format_is_always_right(tmp_path):
    rows = steps_of([0.0] * 30, [1.0] * 30, reward_std=0.0, grad_norm=0.0)
    (tmp_path / "train.log").write_text(vlm_r1(rows))
    result = succeed("diagnose", tmp_path / "train.log")
    assert (result.json["verdict"], result.codes("warning")) == ("no_signal", ["no-signal"])
