"""Accuracy depends only on the task's reward. If that reward is unknown, no accuracy is reported."""

import pytest
from vlm_grpo.rewards.task_reward import TaskRule

from tests.support.rows import read_jsonl, write_jsonl
from tests.support.running import command, succeed

SOURCE = """
def _says(completions, word):
    return [float(word in one[0]["content"]) for one in completions]

def accuracy_reward(completions): return _says(completions, "cat")
def format_reward(completions): return _says(completions, "<")
def blend(completions):
    pairs = zip(_says(completions, "cat"), _says(completions, "<"))
    return [{"overall": right + tidy, "match": right, "format": tidy} for right, tidy in pairs]
def cats_only(completions): return [mark or None for mark in _says(completions, "cat")]
def always(completions): return [1.0] * len(completions)
def summed(completions): return [part["overall"] for part in blend(completions)]
judge, style = accuracy_reward, format_reward
"""


@pytest.fixture
def rewards(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    return lambda names: [f"{tmp_path}/mine.py:{name}" for name in names.split()]


def replies(path, *texts):
    return write_jsonl(path, [{"id": n, "response": text, "ground_truth": "cat"} for n, text in enumerate(texts)])


@pytest.fixture
def pair(tmp_path):
    """Predictions and a baseline that differ only in format."""
    return {
        "predictions": replies(tmp_path / "after.jsonl", "<cat>", "<dog>", "<dog>", "<dog>"),
        "baseline_predictions": replies(tmp_path / "before.jsonl", "cat", "dog", "dog", "dog"),
    }


@pytest.mark.parametrize(
    ("names", "rule", "task"),
    [
        ("accuracy_reward format_reward", TaskRule(), "accuracy_reward"),
        ("mine", TaskRule(), "mine"),
        ("mine ReactFormat SoftOverlong", TaskRule(), "mine"),
        ("int_reward correctness_reward xmlcount_reward", TaskRule(), "correctness_reward"),
        ("mcq style", TaskRule(), "mcq"),
        ("main main/accuracy main/format", TaskRule(), "main/accuracy"),
        ("judge swearing", TaskRule(weights={"swearing": -1}), "judge"),
        ("length_guess format", TaskRule(["length_guess"]), "length_guess"),
        ("main main/a main/b main/format", TaskRule(["main/b"]), "main/b"),
        ("env env/success accuracy", TaskRule(), "env accuracy"),
        ("judge style", TaskRule(), None),
        ("accuracy_reward iou_reward", TaskRule(), None),
        ("main main/a main/b main/format", TaskRule(), None),
        ("format_reward", TaskRule(), None),
        ("swearing", TaskRule(weights={"swearing": -1}), None),
    ],
)
def test_the_task_reward_is_selected_by_name_and_weight(names, rule, task):
    roles = rule.roles(names.split())
    assert (" ".join(roles.task) if roles.is_settled else None) == task


@pytest.mark.parametrize(
    ("names", "values"),
    [
        ("accuracy_reward format_reward", {}),
        ("judge format_reward", {}),
        ("blend", {}),
        ("judge style", {"task_reward": "judge"}),
        ("judge style", {"reward_weights": [1, -1]}),
        ("blend style", {"task_reward": "blend/match"}),
    ],
)
def test_a_full_format_score_does_not_count_as_accuracy(pair, rewards, names, values):
    result = succeed("eval", **pair, reward_funcs=rewards(names), **values)
    assert (result.json["accuracy"], result.json["difference"]["accuracy"]) == (0.25, 0)
    assert "accuracy-ambiguous" not in result.codes()


def test_a_gain_in_reward_alone_is_attributed_to_format(tmp_path, rewards):
    after, before = replies(tmp_path / "a.jsonl", *["<dog>"] * 12), replies(tmp_path / "b.jsonl", *["dog"] * 12)
    funcs = rewards("accuracy_reward format_reward")
    result = succeed("eval", predictions=after, baseline_predictions=before, reward_funcs=funcs)
    assert (result.json["accuracy"], result.codes("warning")) == (0, ["format-gain"])
    assert "format_reward went from 0.000 to 1.000" in result.stderr


def test_a_reward_whose_full_score_is_above_1_is_reported(pair, rewards):
    result = succeed("eval", predictions=pair["predictions"], reward_funcs=rewards("summed"))
    assert result.codes("warning") == ["accuracy-ambiguous"] and "summed goes above 1" in result.stderr


def test_without_a_known_task_reward_there_is_no_accuracy(pair, rewards, tmp_path):
    result = succeed("eval", **pair, reward_funcs=rewards("judge style"), output_dir=tmp_path / "out")
    report, (finding,) = result.json, result.json["findings"]
    assert [report["accuracy"], report["lenient_accuracy"], report["difference"]["from_format"]] == [None] * 3
    assert (report["rewards/judge"], report["difference"]["reward"], "pass@1" in report) == (0.25, 1, False)
    assert finding["code"] == "accuracy-ambiguous" and "--task_reward" in finding["fix"]
    assert succeed("eval", predictions=tmp_path / "out").json["accuracy"] is None


def test_rows_that_the_task_reward_skips_are_left_out_and_counted(pair, rewards):
    result = succeed("eval", predictions=pair["predictions"], reward_funcs=rewards("cats_only format_reward"))
    assert result.json["accuracy"] == 1 and "leaves out 3 rows" in str(result.json["findings"])


@pytest.mark.parametrize(("names", "accuracy"), [("accuracy_reward format_reward", 0.5), ("judge style", None)])
def test_scores_of_an_earlier_release_are_judged_by_the_task_reward(tmp_path, names, accuracy):
    scores = [{"correct": True, "parts": dict(zip(names.split(), (right, 1), strict=True))} for right in (0, 1)]
    row = {"format_version": 1, "file": "rows.jsonl", "answer": "cat"}
    rows = [row | {"line": n, "completions": [{"text": "a", "score": s}]} for n, s in enumerate(scores, start=1)]
    assert succeed("eval", predictions=write_jsonl(tmp_path / "step.jsonl", rows)).json["accuracy"] == accuracy


@pytest.mark.parametrize(
    ("values", "code"),
    [
        ({"task_reward": "jduge"}, "reward-unknown"),
        ({"task_reward": "judge", "reward_weights": -1}, "settings-conflict"),
    ],
)
def test_task_reward_must_name_a_known_reward_that_is_not_a_penalty(pair, rewards, values, code):
    assert command("eval", **pair, reward_funcs=rewards("judge"), **values).error["code"] == code


def test_validation_has_no_accuracy_until_a_resumed_run_names_the_task_reward(run, mixed, rewards):
    run |= {"reward_funcs": rewards("judge always"), "val_file_paths": mixed, "val_max_rows": 1}
    assert "accuracy-ambiguous" in succeed("train", **run | {"max_steps": 1}).codes("warning")
    resumed = succeed("train", **run, task_reward="judge", resume_from_checkpoint=True)
    scores = read_jsonl(run["output_dir"] / "validation.jsonl")
    assert [one.get("accuracy") for one in scores] == [None, None, 0] and scores[-1]["rewards/always"] == 1
    assert "accuracy-ambiguous" not in resumed.codes()
