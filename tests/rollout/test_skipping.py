import json
from collections import Counter
from statistics import fmean

import pytest
from vlm_grpo.models.group import Completion, Group
from vlm_grpo.rewards.scorer import Score
from vlm_grpo.rewards.task_reward import TaskRule
from vlm_grpo.rollout.skipping import SkipTable
from vlm_grpo.tools.diagnostics.sources import read_history

from tests.support.rows import read_jsonl
from tests.support.running import REWARDS, assert_same_weights, command, metrics_of, succeed


def group(row, accuracies, formats=(1, 1)):
    scores = [
        Score(right + form, {"accuracy": right, "format": form}, correct=right == 1)
        for right, form in zip(accuracies, formats, strict=True)
    ]
    return Group(None, [Completion([1], [True], [0.0], True, 0, score=score) for score in scores], row)


def test_streaks_follow_the_task_reward_and_not_the_format():
    first = [group(0, (1, 1), (0, 1)), group(1, (0, 0)), group(2, (0.2, 0.3)), group(3, (0, 0))]
    table = SkipTable().after(first, TaskRule())
    assert table == SkipTable({"0": 1, "1": -1, "3": -1}, q_easy=0.49, q_hard=0.49)
    table = table.after([group(1, (0, 0)), group(3, (0, 1))], TaskRule())
    assert table == SkipTable({"0": 1, "1": -2}, q_easy=0.5, q_hard=0.48)
    assert [table.probability(row) for row in range(3)] == [0.5, 0.48**2, 1]


def test_rows_are_picked_at_their_probabilities_and_none_is_retired():
    table, counts = SkipTable({"0": 1, "1": -2, "2": -500}), Counter()
    while table.position < 40_000:
        rows, table = table.pick(2, 20, 0, 0)
        assert len(set(rows)) == 2
        counts.update(rows)
    assert [counts[row] / 2000 for row in range(4)] == pytest.approx([0.5, 0.25, 0.01, 1], rel=0.1, abs=0.006)
    assert sorted(SkipTable(dict.fromkeys("012", 99)).pick(3, 3, None, 0)[0]) == [0, 1, 2]


@pytest.mark.slow
def test_a_run_prefers_the_row_with_a_signal_and_resumes_with_its_table(run, tmp_path):
    run |= {"reward_funcs": f"{REWARDS}:only_two_images", "prompts_per_step": 1, "max_steps": 30, "beta": 0}
    succeed("train", **run, skip_flat_prompts=True, save_steps=17)
    rows = [read_jsonl(file)[0]["row"] for file in sorted(run["output_dir"].glob("rollouts/*.jsonl"))]
    assert sorted(rows[:6]) == list(range(6)) and fmean(row == 2 for row in rows[12:]) > 0.4
    checkpoint = run["output_dir"] / "checkpoint-17"
    table = json.loads((checkpoint / "checkpoint.json").read_text())["progress"]["skip_table"]
    assert table["position"] == 17 + sum(metrics["skipped_prompts"] for metrics in metrics_of(run)[:17]) > 17
    resumed = run | {"output_dir": tmp_path / "resumed", "resume_from_checkpoint": checkpoint}
    succeed("train", **resumed, skip_flat_prompts=True)
    assert_same_weights(resumed["output_dir"], run["output_dir"])


def test_skipping_needs_groups():
    result = command("config", skip_flat_prompts=True, num_generations=1, algorithm="remax")
    assert "skip_flat_prompts" in result.error["message"]


def test_the_console_output_shows_diagnose_that_prompts_are_skipped(run, tmp_path):
    (log := tmp_path / "log.txt").write_text(succeed("train", **run, skip_flat_prompts=True).stderr)
    assert [one["skipped_prompts"] for one in read_history(log).steps] == [0, 0]
