"""A reply that no reward can score is left out of its group's baseline, and counted."""

import pytest

from tests.support.rows import read_jsonl, row, write_jsonl
from tests.support.running import metrics_of, succeed

GAPS = """
def gaps(completions, kind, **_):
    return [None if k else [1.0, 0.0, None, 1.0, None][i % (len(kind) // 2)] for i, k in enumerate(kind)]
"""


@pytest.fixture
def gaps(run, tmp_path):
    (tmp_path / "mine.py").write_text(GAPS)
    rows = write_jsonl(tmp_path / "rows.jsonl", [row(f"Item {kind}?", kind=kind) for kind in (0, 1)])
    reward = f"{tmp_path / 'mine.py'}:gaps"
    return run | {"data_file_paths": rows, "reward_funcs": reward, "max_steps": 1, "shuffle": False}


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        ("dr_grpo", [1 / 3, -2 / 3, 0, 1 / 3]),
        ("grpo", [3**-0.5, -2 * 3**-0.5, 0, 3**-0.5]),
        ("rloo", [0.5, -1, 0, 0.5]),
    ],
)
def test_unscored_replies_get_no_advantage_and_do_not_change_the_mean(gaps, estimator, expected):
    result = succeed("train", **gaps, adv_estimator=estimator)
    (saved,) = gaps["output_dir"].glob("rollouts/*.jsonl")
    some, none = ([one["advantage"] for one in group["completions"]] for group in read_jsonl(saved))
    assert some == pytest.approx(expected, abs=1e-3) and none == [0] * 4
    (step,) = metrics_of(gaps)
    assert (step["reward_unscored"], step["reward"]) == (5, pytest.approx(2 / 3)) and step["grad_norm"] > 0
    assert step["reward_std"] == pytest.approx(3**-0.5 / 2) and "5 unscored" in result.stderr


@pytest.mark.parametrize("estimator", ["remax", "reinforce_plus_plus"])
def test_a_step_in_which_nothing_is_scored_changes_nothing(gaps, tmp_path, estimator):
    write_jsonl(gaps["data_file_paths"], [row(f"Item {n}?", kind=1) for n in (0, 1)])
    succeed("train", **gaps, adv_estimator=estimator, overlong_buffer_length=3)
    (step,) = metrics_of(gaps)
    assert (step["reward_unscored"], step["advantage_abs"], step["grad_norm"]) == (8, 0, 0)


def test_score_reports_null_for_unscored_replies(tmp_path):
    (tmp_path / "mine.py").write_text("def main(completions): return [None, 1]")
    replies = write_jsonl(tmp_path / "replies.jsonl", [{"response": "a"}] * 2)
    result = succeed("score", replies, reward_funcs=tmp_path / "mine.py")
    assert (result.json["scores"], result.json["unscored"], result.codes()) == ([None, 1], 1, ["reward-unscored"])
