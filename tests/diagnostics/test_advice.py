"""The verdict depends on the latest steps, and the advice is never to continue after a sign of failure."""

import json
import math
import re

import pytest

from tests.support import logs
from tests.support.logs import RUNS, curve, diagnosed, run_folder, steps_of
from tests.support.rows import write_jsonl
from tests.support.running import succeed

CONTINUE = re.compile(r"(?i)let it run|train for more steps|raise the learning rate")
COURSES = {name: RUNS[name] for name in ("learning", "format_only", "too_early")} | {
    "flat": steps_of(curve(0.4, 0.4)),
    "plateau": steps_of(curve(0.4, 0.4, 120)),
}
ENDINGS = {
    "no gradient": {"grad_norm": 0.0},
    "equal rewards": {"reward_std": 0.0},
    "gradient is NaN": {"grad_norm": math.nan},
    "KL is NaN": {"kl": math.nan},
}


@pytest.mark.parametrize("steps", [1, 3, 12])
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("course", COURSES)
def test_the_advice_is_not_to_continue_with_no_learning_signal_or_a_nan(tmp_path, course, ending, steps):
    rows = COURSES[course][:-steps] + [row | ENDINGS[ending] for row in COURSES[course][-steps:]]
    assert not CONTINUE.search(diagnosed(tmp_path, logs.vlm_r1(rows)).json["next"])
    assert not CONTINUE.search(succeed("diagnose", run_folder(tmp_path / "run", rows, finished=True)).json["next"])


@pytest.mark.parametrize(
    ("text", "verdict", "code"),
    [
        (f"{logs.RAY}[2026-01-05 C 41 41] receiver.cc:219: Check failed: is_valid", "failed", "process-aborted"),
        ("terminate called after throwing an instance of 'c10::Error'", "failed", "process-aborted"),
        ("train.sh: line 3: 77 Aborted (core dumped) python train.py", "failed", "process-aborted"),
        ("srun: error: node3: task 0: Exited with exit code 1", "failed", "worker-died"),
        ('Traceback (most recent call last):\n  File "a.py", line 1, in run', "failed", "crash"),
        ("ValueError: no such label", "learning", "error-logged"),
        ("KeyboardInterrupt", "learning", "interrupted"),
    ],
)
def test_the_advice_is_not_to_continue_after_a_crash_or_a_stop(tmp_path, text, verdict, code):
    result = diagnosed(tmp_path, f"{logs.plain_verl(RUNS['learning'])}{text}\n")
    assert (result.json["verdict"], result.codes()) == (verdict, [code])
    assert not CONTINUE.search(result.json["next"])
    if code == "process-aborted":
        assert text[-20:] in result.error["message"]


@pytest.mark.parametrize("course", COURSES)
@pytest.mark.parametrize("findings", [[], [{"level": "error", "code": "interrupted"}]], ids=["killed", "stopped"])
def test_the_advice_for_a_stopped_run_is_never_to_let_it_run(tmp_path, course, findings):
    advice = succeed("diagnose", run_folder(tmp_path, COURSES[course], findings)).json["next"]
    assert "let it run" not in advice.lower()


def test_a_late_fall_outweighs_an_early_gain(tmp_path):
    accuracy = curve(0.2, 0.75, 220, 0.08) + curve(0.75, 0.42, 80, 0.08, seed=1)
    result = succeed("diagnose", run_folder(tmp_path, steps_of(accuracy), finished=True)).json
    assert result["verdict"] in ("diverged", "no_signal") and not CONTINUE.search(result["next"])
    assert 190 <= int(re.search(r"step (\d+)", result["next"])[1]) <= 250


def test_a_slow_learner_is_given_time_after_20_steps(tmp_path):
    result = succeed("diagnose", run_folder(tmp_path, steps_of(curve(0.3, 0.32, 20, 0.08)), finished=True)).json
    assert result["verdict"] == "too_early" and result["next"].startswith("Train for more steps")


@pytest.mark.parametrize(("rate", "words"), [(1e-6, "raise the learning rate"), (0.03, "lower the learning rate")])
def test_the_advice_on_a_plateau_follows_the_learning_rate(tmp_path, rate, words):
    folder = run_folder(tmp_path, steps_of(curve(0.4, 0.4, 120), learning_rate=rate), finished=True)
    assert words in succeed("diagnose", folder).json["next"]


@pytest.mark.parametrize(("rows", "verdict"), [(6, "unclear"), (200, "diverged")])
def test_a_held_out_reward_that_fell_to_0_calls_for_a_lower_rate(tmp_path, rows, verdict):
    folder = run_folder(tmp_path, steps_of(curve(0.2, 0.2, 20, 0.1), learning_rate=0.03), finished=True)
    scores = [{"step": 0, "rows": rows, "reward": 0.33}, {"step": 20, "rows": rows, "reward": 0.0}]
    write_jsonl(folder / "validation.jsonl", scores)
    result = succeed("diagnose", folder).json
    assert result["verdict"] == verdict and re.search("lower (the )?learning rate", result["next"])


@pytest.mark.parametrize("steps", [1, 3, 8])
def test_a_short_run_without_reward_or_gradient_is_not_told_to_train_on(tmp_path, steps):
    result = succeed("diagnose", run_folder(tmp_path, RUNS["no_signal"][:steps], finished=True)).json
    assert result["verdict"] == ("no_signal" if steps >= 5 else "too_early") and not CONTINUE.search(
        result["next"]
    )


def test_two_sparse_log_entries_without_a_gradient_count_as_twenty_steps(tmp_path):
    rows = steps_of([0.6, 0.4, 0.45], grad_norm=[0.3, 0.0, 0.0], truncated_share=[0.3, 0.96, 1.0])
    result = diagnosed(tmp_path, logs.vlm_r1(rows, every=10))
    assert (result.json["verdict"], result.codes()) == ("no_signal", ["no-gradient", "replies-truncated"])
    assert "since step 20" in result.json["summary"] and "98% of the replies were cut" in result.json["summary"]
    assert "the gradient norm is 0," in result.json["evidence"][1]


def test_a_nan_in_the_kl_alone_is_placed_at_the_logs_step_and_no_cause_is_claimed(tmp_path):
    result = diagnosed(tmp_path, logs.swift_file(steps_of([0.7], kl=math.nan), every=300))
    assert result.codes() == ["metric-not-finite"] and "at step 300" in result.json["findings"][0]["message"]
    assert "precision" not in result.stderr and "step 300" in result.json["next"]


def test_a_nan_at_a_step_that_logs_no_reward_is_seen(tmp_path):
    broken = ({"loss": math.nan, "grad_norm": math.nan, "global_step/max_steps": f"{n}/99"} for n in (31, 32, 33))
    result = diagnosed(tmp_path, logs.swift_file(RUNS["learning"]) + "".join(f"{json.dumps(r)}\n" for r in broken))
    assert result.json["verdict"] == "diverged" and "first bad step is 31" in result.json["summary"]
    succeed("report", tmp_path / "train.log")
