"""The flags of VLM-R1's grpo_rec.py, and its list of data sets."""

import json
from contextlib import closing

import pytest
from vlm_grpo.config.components import DataConfig
from vlm_grpo.data.dataset import open_training_rows
from vlm_grpo.data.templates import DEFAULT_TEMPLATE, TASK_TEMPLATES

from tests.support.rows import picture
from tests.support.running import command, settings_of, succeed

SCRIPT = {"dataset_name": "rec.yaml", "image_root": "images"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    picture(tmp_path / "images/a.png", size=(64, 64))
    rows = [{"image": "a.png", "problem": f"Where is lamp {n}?", "solution": [4, 6, 40, 50]} for n in range(10)]
    (tmp_path / "boxes.json").write_text(json.dumps(rows))
    (tmp_path / "rec.yaml").write_text("datasets:\n  - json_path: boxes.json\n")


def lamps(tmp_path, *strategies, **values):
    entries = "".join(f"- json_path: boxes.json\n  sampling_strategy: {one}\n" for one in strategies)
    (tmp_path / "rec.yaml").write_text(f"datasets:\n{entries}")
    with closing(open_training_rows(DataConfig.of(settings_of(**SCRIPT, **values)))) as rows:
        return [int(example.question[-2]) for example in rows]


def test_grpo_rec_prompts_ask_for_a_box_and_are_graded_by_iou():
    result = succeed("check", "--data_only", **SCRIPT)
    assert (result.json["rows"], result.codes()) == (10, ["settings-inferred"])
    settings = settings_of(**SCRIPT)
    assert settings.is_reward_customized_from_vlm_module and settings.reward_funcs == ["accuracy", "format"]
    with closing(open_training_rows(DataConfig.of(settings))) as rows:
        asked, asked_of_internvl = (one[0].messages[0].text for one in (rows, rows.without_task_template()))
    assert asked == TASK_TEMPLATES["rec"].replace("{Question}", "Where is lamp 0?")
    assert asked_of_internvl == DEFAULT_TEMPLATE.replace("{Question}", "Where is lamp 0?")


def test_grpo_rec_flags_train_and_the_saved_config_is_equivalent(run):
    del run["data_file_paths"], run["question_template"], run["reward_funcs"]
    succeed("train", **run | SCRIPT | {"max_steps": 1})
    saved = settings_of(config=run["output_dir"] / "config.yaml")
    assert (saved.data_file_paths, saved.image_folders, saved.task_type) == (["rec.yaml"], ["images"], "rec")


def test_sampling_strategies(tmp_path):
    assert lamps(tmp_path, "first:3", "end:2") == [0, 1, 2, 8, 9]
    assert lamps(tmp_path, "end:25%") == [7, 8, 9]  # rounded up
    assert lamps(tmp_path, "end:99") == lamps(tmp_path, "all") == list(range(10))
    drawn = lamps(tmp_path, "random:4")
    assert len(set(drawn)) == 4 and drawn == lamps(tmp_path, "random:4") != lamps(
        tmp_path, "random:4", data_seed=1
    )


@pytest.mark.parametrize(
    ("text", "code", "line"),
    [
        (
            "datasets:\n- json_path: boxes.json\n- {json_path: boxes.json, sampling_strategy: 'last:3'}",
            "bad-meta",
            3,
        ),
        ("datasets:\n- {json_path: boxes.json, sampling_strategy: 'first:0'}", "bad-meta", 2),
        ("datasets:\n- boxes.json", "bad-meta", 2),
        ("datasets: []", "bad-meta", 1),
        ("- problem: a", "bad-config", None),
        ("datasets:\n- json_path: gone.json", "file-missing", None),
    ],
)
def test_a_bad_list_is_refused_at_its_line(tmp_path, text, code, line):
    (tmp_path / "rec.yaml").write_text(text)
    error = command("check", "--data_only", **SCRIPT).error
    assert (error["code"], error.get("line")) == (code, line)


def test_a_misspelt_key_is_named(tmp_path):
    (tmp_path / "rec.yaml").write_text("datasets:\n- {json_path: boxes.json, sampling_stratgy: 'first:3'}")
    assert "Did you mean sampling_strategy?" in succeed("check", "--data_only", **SCRIPT).stderr


def test_grpo_rec_flags_combine_with_grpo_jsonl_flags():
    settings = settings_of(**SCRIPT, data_file_paths="a.jsonl:b.jsonl", val_file_paths="c.jsonl")
    assert (settings.data_file_paths, settings.task_type) == (["a.jsonl", "b.jsonl"], None)
    assert (settings.image_folders, settings.val_image_folders) == (["images"] * 2, ["images"])
    assert not settings_of(**SCRIPT, reward_method="odLength").is_reward_customized_from_vlm_module
    assert command("config", **SCRIPT, image_folders="other").error["code"] == "settings-conflict"
    assert command("check", "--data_only", data_file_paths="rec.yaml@train[:5]").error["code"] == "bad-value"
