import math

import pytest
import yaml

from tests.support import logs
from tests.support.logs import run_folder, steps_of
from tests.support.rows import write_jsonl
from tests.support.running import command, succeed

BASE = steps_of([0.3] * 10, [0.0] * 10, **{"time/step": 10.0})


def compared(tmp_path, changes, *checks, steps=10):
    rows = [
        row | {k: v[n] if isinstance(v, list) else v for k, v in changes.items()} for n, row in enumerate(BASE)
    ]
    folders = run_folder(tmp_path / "run", rows[:steps]), run_folder(tmp_path / "base", BASE)
    return command("compare", *folders, check=list(checks) or None)


@pytest.mark.parametrize(
    ("changes", "check", "measured", "status"),
    [
        ({"reward": 0.4}, "reward:absolute:0.1", 0.1, 0),
        ({"reward": 0.15}, "reward:absolute:0.1", 0.15, 1),
        ({"reward": [0.3] * 9 + [0.9]}, "reward:absolute:0.1", 0, 0),
        ({"reward": [0.3] * 9 + [0.9]}, "reward:absolute:0.1:p100", 0.6, 1),
        ({"time/step": [10.0] * 9 + [20.0]}, "time/step:absolute:9:p95", 5.5, 0),
        ({"time/step": 5.0}, "time/step:relative:0.3", 0.5, 1),
        ({"time/step": 5.0}, "time/step:slowdown:2", 0, 0),
        ({"time/step": [10.0] * 9 + [13.0]}, "time/step:slowdown:2", 3, 1),
        ({"sampler_gap": 0.002}, "sampler_gap:value:0.001", 0.002, 1),
        ({"sampler_gap": 0.0005}, "sampler_gap:value:0.001", 0.0005, 0),
        ({}, "loss:relative:0.1", 0, 0),
        ({"loss": 0.1}, "loss:relative:0.1", None, 1),
    ],
)
def test_each_method_measures_its_error_and_sets_the_exit_status(tmp_path, changes, check, measured, status):
    result = compared(tmp_path, changes, check)
    assert (result.status, result.json["checks"][0]["measured"]) == (status, measured)
    assert result.codes() == ["metric-differs"] * status


def test_the_default_checks_cover_reward_and_reply_length(tmp_path):
    assert [c["metric"] for c in compared(tmp_path, {}).json["checks"] if c["passed"]] == [
        "reward",
        "completion_length",
    ]
    assert compared(tmp_path, {"completion_length": 200.0}).status == 1


@pytest.mark.parametrize(
    ("changes", "check", "code"),
    [
        ({}, "rewad:absolute:1", "metric-missing"),
        ({"entropy": 1.0}, "entropy:absolute:1", "metric-missing"),
        ({}, "val/accuracy:value:1", "metric-missing"),
        ({"reward": [0.3] * 9 + [math.nan]}, "reward:absolute:1:p50", "non-finite"),
    ],
)
def test_a_check_fails_if_its_metric_is_missing_or_not_finite(tmp_path, changes, check, code):
    result = compared(tmp_path, changes, check)
    assert (result.status, result.codes(), result.json["checks"][0]["passed"]) == (1, [code], False)


def test_a_shorter_run_fails(tmp_path):
    result = compared(tmp_path, {}, "kl:value:1", steps=6)
    assert (result.status, result.codes()) == (1, ["steps-differ"])


def test_xtuners_checks_compare_our_run_with_an_xtuner_tracker_file(tmp_path):
    (tmp_path / "tracker.jsonl").write_text(logs.xtuner_file(BASE))
    folder = run_folder(tmp_path / "run", [row | {"sampler_k3_kl": 0.001} for row in BASE])
    checks = [
        {"metric": "response/rewards/mean", "threshold": 0.1, "method": "absolute", "operator": "<"},
        {"metric": "time/step", "threshold": 15, "method": "slowdown", "operator": "<", "aggregate": 80},
        {"metric": "mismatch/mismatch_k3_kl", "threshold": 0.001, "method": "value", "operator": "<"},
    ]
    (tmp_path / "checks.yaml").write_text(yaml.dump({"check_metrics": checks}))
    result = command("compare", folder, tmp_path / "tracker.jsonl", checks=tmp_path / "checks.yaml")
    assert [check["passed"] for check in result.json["checks"]] == [True, True, False]
    assert len(succeed("compare", *[tmp_path / "tracker.jsonl"] * 2).json["checks"]) == 3


@pytest.mark.parametrize("check", ["reward", "reward:ratio:1", "reward:absolute:nan", "reward:absolute:1:p101"])
def test_a_wrong_check_is_bad_input(tmp_path, check):
    result = compared(tmp_path, {}, check)
    assert result.status == 2 and "METRIC:METHOD" in result.error["fix"]


def test_a_held_out_reward_is_checked_where_there_is_no_accuracy(tmp_path):
    for name, reward in (("run", 0.0), ("base", 0.167)):
        write_jsonl(run_folder(tmp_path / name, BASE) / "validation.jsonl", [{"step": 10, "reward": reward}])
    result = command("compare", tmp_path / "run", tmp_path / "base")
    assert result.status == 1 and result.error["message"].startswith("val/reward fails its absolute check")
    assert "with a limit of 0.1." in result.error["message"]
    result = succeed("compare", tmp_path / "run", tmp_path / "base/metrics.jsonl")
    assert result.codes("warning") == ["metric-missing"]


def test_rows_that_were_logged_at_other_steps_are_pointed_out(tmp_path):
    for every in (1, 10):
        (tmp_path / f"{every}.log").write_text(logs.vlm_r1(BASE, every))
    assert succeed("compare", tmp_path / "1.log", tmp_path / "10.log").codes("warning") == ["steps-differ"]
