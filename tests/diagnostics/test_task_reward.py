"""`diagnose`, `report` and `compare` choose the same task reward as `train` and `eval`."""

from pathlib import Path

import pytest

from tests.support import logs
from tests.support.logs import curve, diagnosed, run_folder, steps_of
from tests.support.rows import write_jsonl
from tests.support.running import command, succeed

RISING, FLAT = curve(0.2, 0.8), curve(0.4, 0.4, seed=1)


def rows_of(weights=(1, 1), **rewards):
    return [
        {"grad_norm": 1.0, "loss": 0.01, "reward_std": 0.2}
        | {f"rewards/{name}": value for name, value in zip(rewards, values, strict=True)}
        | {"reward": sum(weight * value for weight, value in zip(weights, values, strict=False))}
        for values in zip(*rewards.values(), strict=True)
    ]


def released_run(path, **rewards):
    """The first release stored, as accuracy, the share of replies with full marks from any reward file."""
    rows = rows_of(**rewards)
    folder = run_folder(path, rows, finished=True, reward_funcs=[f"mine.py:{name}" for name in rewards])
    ends = [(0, rows[0], 0.125), (30, rows[-1], 0.875)]
    write_jsonl(folder / "validation.jsonl", [row | {"step": n, "rows": 200, "accuracy": a} for n, row, a in ends])
    return folder


def page_text(folder, **values):
    return Path(succeed("report", folder, **values).json["report"]).read_text()


def test_a_stored_accuracy_that_counted_the_format_is_not_shown(tmp_path):
    folder = released_run(tmp_path, accuracy_reward=[0.0] * 30, format_reward=RISING)
    result = succeed("diagnose", folder).json
    assert result["verdict"] == "format_only"
    assert "Held-out rewards/accuracy_reward went from 0 to 0" in result["evidence"]
    assert "0.875" not in str(result) and "Held-out accuracy" not in page_text(folder)
    assert "val/accuracy" not in [check["metric"] for check in succeed("compare", folder, folder).json["checks"]]


def test_when_the_rule_cannot_tell_no_command_shows_an_accuracy_and_each_names_the_setting(tmp_path):
    folder = released_run(tmp_path, judge=FLAT, style=RISING)
    for words in (["diagnose", folder], ["report", folder], ["compare", folder, folder]):
        result = succeed(*words)
        assert result.codes() == ["accuracy-ambiguous"] and "--task_reward" in result.json["findings"][0]["fix"]
        assert result.json.get("verdict", "unclear") == "unclear" and "0.875" not in str(result.json)
        assert "accuracy-ambiguous" not in succeed(*words, task_reward="judge").codes()
    assert "Held-out accuracy" not in page_text(folder)
    assert "Held-out reward: judge" in page_text(folder, task_reward="judge")


@pytest.mark.parametrize(("name", "verdict"), [("judge", "format_only"), ("mine.py:style", "learning")])
def test_task_reward_decides_the_verdict(tmp_path, name, verdict):
    folder = run_folder(tmp_path / "flag", rows_of(judge=FLAT, style=RISING), finished=True)
    assert succeed("diagnose", folder, task_reward=name).json["verdict"] == verdict
    folder = run_folder(tmp_path / "own", rows_of(judge=FLAT, style=RISING), finished=True, task_reward=[name])
    assert succeed("diagnose", folder).json["verdict"] == verdict


@pytest.mark.parametrize(("name", "code"), [("jugde", "reward-unknown"), ("rude", "settings-conflict")])
def test_task_reward_must_name_a_logged_reward_that_is_not_a_penalty(tmp_path, name, code):
    result = command("diagnose", run_folder(tmp_path, rows_of((1, -1), judge=RISING, rude=FLAT)), task_reward=name)
    assert (result.status, result.error["code"]) == (2, code)


def test_task_reward_has_no_effect_on_a_log_with_only_a_total(tmp_path):
    log = tmp_path / "train.log"
    log.write_text(logs.plain_verl(steps_of(RISING)))
    for words in (["diagnose", log], ["report", log], ["compare", log, log]):
        assert succeed(*words, task_reward="judge").codes() == ["setting-no-effect"]


@pytest.mark.parametrize(("judge", "verdict"), [(RISING, "learning"), (FLAT, "format_only")])
def test_a_penalty_that_falls_is_no_collapse(tmp_path, judge, verdict):
    rows = rows_of((1, -1), judge=judge, rude=curve(0.9, 0, seed=2))
    folder = run_folder(
        tmp_path / "run", rows, finished=True, reward_funcs=["judge", "rude"], reward_weights=[1, -1]
    )
    assert succeed("diagnose", folder).json["verdict"] == verdict
    assert diagnosed(tmp_path, logs.vlm_r1(rows)).json["verdict"] == verdict  # this log has no reward weights


@pytest.mark.parametrize(("value", "cause"), [(0.5, "returns a constant"), (0.0, "no reply has ever earned it")])
def test_a_task_reward_that_never_changes_is_named(tmp_path, value, cause):
    result = diagnosed(tmp_path, logs.vlm_r1(steps_of([value] * 30, FLAT)))
    assert (result.json["verdict"], result.codes()) == ("no_signal", ["task-reward-constant"])
    assert cause in result.json["summary"] and "only the other rewards" in result.json["summary"]


def test_format_cannot_make_up_for_the_task_in_a_comparison(tmp_path):
    run = run_folder(tmp_path / "run", steps_of([0.1] * 10, [0.9] * 10))
    result = command("compare", run, run_folder(tmp_path / "base", steps_of([0.5] * 10, [0.5] * 10)))
    assert [check["metric"] for check in result.json["checks"] if not check["passed"]] == ["rewards/accuracy"]
