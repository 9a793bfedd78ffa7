"""A resumed run keeps its behaviour, even if a later release reads the same command differently."""

import json

import pytest
import yaml
from vlm_grpo.resolver.earlier_runs import kept_on_resume

from tests.support.rows import picture, row, write_jsonl
from tests.support.running import command, settings_of, succeed

NEEDS_TEXT = "def main(reward_input):\n    return len(reward_input['response'] + reward_input['ground_truth'])"


def remove_stored_setting(setting, folder):
    """Store the run as a release without that setting did."""
    for manifest in folder.glob("*/checkpoint.json"):
        stored = json.loads(manifest.read_text())
        del stored["settings"][setting]
        manifest.write_text(json.dumps(stored))
    config = yaml.safe_load((folder / "config.yaml").read_text())
    del config[setting]
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


@pytest.mark.slow
def test_a_run_that_began_with_text_labels_keeps_them(run, tmp_path):
    (tmp_path / "mine.py").write_text(NEEDS_TEXT)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"{n} + 2?", "answer": n + 2} for n in range(2)])
    run |= {"data_file_paths": rows, "reward_funcs": tmp_path / "mine.py"}
    succeed("train", **run | {"max_steps": 1}, labels_as_text=True)
    remove_stored_setting("labels_as_text", run["output_dir"])
    assert "labels_as_text is on" in succeed("eval", run["output_dir"]).stderr
    changed = command("train", **run, resume_from_checkpoint=True, labels_as_text=False)
    assert "labels_as_text was True" in changed.stderr and changed.error["code"] == "reward-raised"
    for steps in (2, 3):
        assert succeed("train", **run | {"max_steps": steps}, resume_from_checkpoint=True).json["step"] == steps


def test_a_detection_run_keeps_the_prompt_that_it_began_with(run, tmp_path):
    picture(tmp_path / "a.png")
    label = '[{"bbox_2d": [4, 6, 40, 40], "label": "lamp"}]'
    rows = write_jsonl(tmp_path / "rows.jsonl", [row(f"Find lamp {n}.", label, image="a.png") for n in range(2)])
    run |= {"recipe": "detection", "data_file_paths": rows, "question_template": None}
    succeed("train", **run | {"max_steps": 1}, task_type="odLength")  # as in the earlier recipe
    resumed = succeed("train", **run, resume_from_checkpoint=True)
    assert resumed.json["step"] == 2 and "keeps the prompt that it began with" in resumed.stderr


@pytest.mark.parametrize(
    ("then", "now", "task_type"),
    [
        ({"question_template": "{Question}!"}, {"question_template": "{Question}!"}, "odLength"),
        ({"format_prompt": "r1v"}, {"format_prompt": "r1v"}, "odLength"),
        ({}, {"question_template": "{Question}!"}, None),
        ({}, {"format_prompt": "r1v"}, None),
        ({}, {"task_type": "rec"}, "rec"),
    ],
)
def test_a_users_own_template_is_never_replaced(then, now, task_type):
    stored = settings_of(task_type="odLength", **then).model_dump()
    settings, findings = settings_of(recipe="detection", **now), []
    kept = kept_on_resume(stored, settings, findings.append)
    assert kept == settings.model_copy(update={"task_type": task_type}) and findings == []


def test_a_new_run_with_a_reward_file_for_text_labels_trains_and_is_evaluated(run, tmp_path):
    (tmp_path / "mine.py").write_text(NEEDS_TEXT)
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": f"{n} + 2?", "answer": n + 2} for n in range(2)])
    run |= {"data_file_paths": rows, "reward_funcs": tmp_path / "mine.py", "max_steps": 1}
    assert "gets every label as text" in succeed("train", **run).stderr
    assert "gets every label as text" in succeed("eval", run["output_dir"]).stderr
