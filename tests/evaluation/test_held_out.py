import json

import pytest
from vlm_grpo.training.estimates import pass_at_k

from tests.support.rows import read_jsonl
from tests.support.running import assert_same_weights, metrics_of, succeed


def test_pass_at_k_is_the_unbiased_estimate():
    assert [pass_at_k(4, 1, k) for k in (1, 2, 4)] == [0.25, 0.5, 1] and pass_at_k(4, 0, 4) == 0


def test_validation_has_its_own_sampling_and_does_not_disturb_training(run, mixed, tmp_path):
    (tmp_path / "even.py").write_text(
        "def main(completion_ids): return [0.1 + 0.9 * (i[0] % 2) for i in completion_ids]"
    )
    run["reward_funcs"] = tmp_path / "even.py"
    values = {"val_file_paths": mixed, "val_num_generations": 6, "val_temperature": 2, "val_max_rows": 3}
    first = succeed("train", **run, **values, eval_steps=1, val_generations_to_log=1).json["validation"][0]
    assert first["rows"] == 3 and first["accuracy"] == pytest.approx(first["pass@1"])
    assert 0 < first["pass@1"] < first["pass@2"] < first["pass@4"] <= first["pass@6"]
    assert first["reward"] == pytest.approx(
        0.1 + 0.9 * first["accuracy"]
    )  # a score of 0.1 does not count as correct
    succeed("train", **run | {"output_dir": tmp_path / "without"})
    assert_same_weights(tmp_path / "without", run["output_dir"])


def test_val_only_trains_nothing_and_can_score_a_finished_run(run, mixed, tmp_path):
    run["val_file_paths"] = mixed
    base = succeed("train", **run | {"output_dir": tmp_path / "base"}, val_only=True, eval_on_start=False).json
    assert not list((tmp_path / "base").rglob("*.safetensors"))
    before, after = succeed("train", **run).json["validation"]
    assert base["validation"] == [before] and succeed("train", **run, val_only=True).json["validation"] == [after]
    assert len(metrics_of(run)) == 2 and json.loads((run["output_dir"] / "run.json").read_text())["finished"]


def test_the_best_checkpoint_is_that_of_its_own_step_and_is_never_pruned(run, mixed, tmp_path):
    source = """
scores = iter([9, 1, 5, 2, 3, 4])
def main(completions):
    is_validation = len(completions) == 6
    return [next(scores) if is_validation else 0] * len(completions)
"""
    (tmp_path / "scripted.py").write_text(source)
    run |= {"reward_funcs": tmp_path / "scripted.py", "val_file_paths": mixed, "max_steps": 5, "eval_steps": 1}
    succeed("train", **run, keep_best_checkpoint=True, save_steps=3, save_total_limit=2)
    assert sorted(path.name for path in run["output_dir"].glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-5"]
    assert [m["reward"] for m in read_jsonl(run["output_dir"] / "validation.jsonl")] == [9, 1, 5, 2, 3, 4]
    assert json.loads((run["output_dir"] / "run.json").read_text())["best_step"] == 2
