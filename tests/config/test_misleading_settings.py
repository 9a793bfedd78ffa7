"""Settings that do not have the effect that a user would expect, and the fixes that are suggested for them."""

import os
import subprocess
from contextlib import closing

import pytest
from vlm_grpo.config.components import DataConfig
from vlm_grpo.core.findings import InputError
from vlm_grpo.core.processes import limit_spin_waiting
from vlm_grpo.data.dataset import open_training_rows
from vlm_grpo.resolver.resolve import settings_yaml

from tests.support.rows import picture, row, write_jsonl
from tests.support.running import PROGRAM, REWARDS, command, settings_of, succeed

BOXES = '[{"bbox_2d": [4, 6, 40, 40], "label": "lamp"}]'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture(tmp_path / "a.png")
    write_jsonl(tmp_path / "boxes.jsonl", [row(f"Find lamp {n}.", BOXES, image="a.png") for n in range(4)])


def check(**values):
    return succeed("check", "--data_only", **{"data_file_paths": "boxes.jsonl", "prompts_per_step": 2} | values)


def test_replacing_a_recipes_training_rows_drops_its_held_out_rows():
    result = succeed("config", recipe="geometry3k-dapo", data_file_paths="mine.jsonl")
    assert result.json["settings"]["val_file_paths"] == [] and result.codes() == ["settings-inferred"]
    assert "--val_split_ratio" in result.stderr
    assert succeed("config", "data.train_files=mine.jsonl", recipe="geometry3k-dapo").codes() == result.codes()
    share = settings_of(recipe="geometry3k-dapo", data_file_paths="mine.jsonl", val_split_ratio=0.1)
    assert (share.val_file_paths, share.val_split_ratio) == ([], 0.1)
    for recipe, part, held_out in (
        ("geometry3k-grpo", "hiyouga/geometry3k@train[:50%]", "hiyouga/geometry3k@test"),
        ("skyrl-maze", "generated@512", "generated@64"),
    ):
        assert settings_of(recipe=recipe, data_file_paths=part).val_file_paths == [held_out]


def test_flags_may_name_held_out_rows_for_the_data_of_a_file(tmp_path):
    (tmp_path / "mine.yaml").write_text("recipe: geometry3k-grpo\ndata_file_paths: mine.jsonl")
    assert succeed("config", config="mine.yaml", val_file_paths="val.jsonl").codes() == []


@pytest.mark.parametrize(
    ("recipe", "flag", "replaced"),
    [
        ("geometry3k-grpo", {"question_template": "{Question}!"}, "format_prompt"),
        ("geometry3k-grpo", {"optimizer_steps": 2}, "prompts_per_update"),
        ("qwen3.5-35b-mixed", {"prompts_per_update": 8}, "optimizer_steps"),
        ("detection", {"task_type": "odLength"}, "question_template"),
    ],
)
def test_a_flag_replaces_the_alternative_setting_of_a_recipe(recipe, flag, replaced):
    result = succeed("config", recipe=recipe, **flag)
    assert result.json["settings"][replaced] is None and result.codes() == ["settings-inferred"]


def test_unused_values_from_a_recipe_are_not_reported():
    assert succeed("config", recipe="rec", max_steps=20).codes() == []
    assert succeed("config", recipe="rec-lora", use_peft=False).codes() == []
    assert succeed("config", num_train_epochs=1, max_steps=20).json["findings"][0]["fix"] == "Remove it."


@pytest.mark.parametrize(
    ("recipe", "flag"),
    [
        ("gui-multi-image", {"num_train_epochs": 1}),
        ("rec", {"gradient_accumulation_steps": 2}),
        ("rec", {"reward_method": "iou", "data_file_paths": "a.jsonl"}),
        ("geometry3k-grpo", {"task_type": "rec"}),
    ],
)
def test_a_flag_that_a_recipe_overrides_gets_a_fix_that_works(recipe, flag):
    (note,) = succeed("config", recipe=recipe, **flag).json["findings"]
    advised = note["fix"].removesuffix(".").split()[-2:]
    assert succeed("config", *advised, recipe=recipe, **flag).codes() == []


def test_box_frames_are_kept_for_the_boxes_that_a_reward_file_grades(tmp_path):
    values = {"reward_funcs": f"{REWARDS}:spread", "box_frame": "norm1000", "reply_box_frame": "norm1000"}
    assert "setting-no-effect" not in check(**values).codes()
    write_jsonl(tmp_path / "boxes.jsonl", [row(image="a.png")] * 2)
    assert check(**values).codes().count("setting-no-effect") == 2


def test_the_detection_recipe_asks_for_the_json_that_it_grades():
    assert check(recipe="detection").codes() == []
    assert "bbox_2d" in check(recipe="detection", task_type="odLength").stderr


def test_the_named_answer_field_is_the_answer_and_a_field_that_no_row_has_is_reported(tmp_path):
    rows = [{"prompt": "?", "label": "b", "reward_model": {"ground_truth": "a"}}] * 2
    values = {"data_file_paths": write_jsonl(tmp_path / "rows.jsonl", rows), "reward_funcs": "all_match"}
    with closing(open_training_rows(DataConfig.of(settings_of(**values, answer_key="label")))) as read:
        assert read[0].answer == "b"
    assert check(**values, answer_key="label").codes() == []
    for name in ("answer_key", "video_key"):
        assert check(**values, **{name: "lable"}).codes("warning") == ["setting-no-effect"]
    assert "prompt_key has no effect" in check(prompt_key="question").stderr
    chat = [{"role": "user", "content": [{"type": "image", "image": "a.png"}, {"type": "text", "text": "?"}]}]
    write_jsonl(tmp_path / "rows.jsonl", [{"prompt": chat, "answer": "a"}] * 2)
    assert check(**values, image_key="lable").codes("warning") == ["setting-no-effect"]


@pytest.mark.parametrize(
    ("rewards", "values", "expected"),
    [
        ("r1v", {"reward_function_kwargs": {"format_weight": 2}}, [("warning", "reward-mismatch")]),
        ("mine.py", {"reward_function_kwargs": {"format_weight": 2}}, [("warning", "reward-mismatch")]),
        ("r1v", {"reward_function_kwargs": {"format_weight": 1}}, [("warning", "no-learning")]),
        ("r1v", {"reward_function_kwargs": {"format_weight": 0.8}}, [("warning", "reward-mismatch")]),
        ("r1v", {"reward_function_kwargs": {"format_weight": 0.5}}, []),
        ("gsm8k", {"reward_function_kwargs": {"format_score": 1.5}}, [("warning", "reward-mismatch")]),
        ("accuracy", {"reward_weights": [0]}, [("warning", "no-learning")]),
        (["accuracy", "format"], {"reward_weights": [0, 1]}, [("warning", "no-learning")]),
        (["accuracy", "format"], {"reward_weights": [-1, 1]}, [("warning", "reward-mismatch")]),
        (["accuracy", "format"], {"reward_weights": [1, 2]}, [("warning", "reward-mismatch")]),
        (["accuracy", "format"], {"reward_weights": [1, 1]}, []),
        (["mine.py", "format"], {"reward_weights": [0.1, 1]}, []),
        (["accuracy", "format"], {"reward_weights": [1, 0]}, []),
        (["accuracy", "penalty.py"], {"reward_weights": [1, -1]}, []),
    ],
)
def test_weights_that_do_not_favour_a_right_answer_get_a_warning(rewards, values, expected):
    findings = command("config", reward_funcs=rewards, **values).json["findings"]
    assert [(finding["level"], finding["code"]) for finding in findings] == expected


def test_a_warm_up_or_sync_interval_longer_than_the_run_is_reported():
    assert "only reaches 19%" in succeed("config", max_steps=20, warmup_steps=100).stderr
    assert succeed("config", max_steps=20, warmup_steps=19).codes() == []
    six_steps = {"recipe": "detection", "num_train_epochs": 3}
    assert check(**six_steps, warmup_steps=6).codes() == ["warmup-too-long"]
    assert check(**six_steps, warmup_steps=5).codes() == []
    assert check(**six_steps, sync_ref_model=True).codes("warning") == ["setting-no-effect"]


@pytest.mark.parametrize(
    "name", ["2024-01-05", "2024-01-05 12:30:00", "2024-13-45", "1.10", "0105", "12:30", "no"]
)
def test_a_run_name_is_kept_as_written(tmp_path, name):
    (tmp_path / "flat.yaml").write_text(f"run_name: {name}")
    (tmp_path / "saved.yaml").write_text(settings_yaml(settings_of(config="flat.yaml").model_dump()))
    assert settings_of(config="flat.yaml").run_name == settings_of(config="saved.yaml").run_name == name


def test_a_date_is_text_in_easyr1s_dialect_too():
    assert (
        succeed("config", "trainer.experiment_name=2024-01-05", recipe="rec").json["settings"]["run_name"]
        == "2024-01-05"
    )


@pytest.mark.parametrize("entry", ["KEY=secret: 1", '"": secret', 'KEY: "secret\\0"', 'KEY: "secret\\ud800"'])
def test_an_environment_variable_that_cannot_be_set(tmp_path, entry):
    (tmp_path / "env.yaml").write_text(f"seed: 1\nenv:\n  {entry}\n")
    result = command("check", "--data_only", config="env.yaml", data_file_paths="boxes.jsonl")
    assert (result.error["code"], result.error["line"]) == ("bad-config", 2) and "secret" not in result.stderr


@pytest.mark.parametrize("name", ["config", "--help"])
def test_a_closed_stdout_pipe_causes_no_traceback(name):
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run([*PROGRAM, name], stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("urls", "nodes", "refused"),
    [
        ("--vllm_server_urls http://127.0.0.1:8000", 3, True),
        ("--vllm_server_urls http://10.0.0.1:8000 http://[::1]:8000", 3, True),
        ("--vllm_server_urls http://10.0.0.1:8000 --vllm_router_url http://localhost:9000", 3, True),
        ("--vllm_server_urls http://10.0.0.1:8000", 3, False),
        ("--vllm_server_urls http://127.0.0.1:8000", 1, False),
    ],
)
def test_several_nodes_cannot_share_a_loopback_server(urls, nodes, refused):
    settings = f"--model_name_or_path m --data_file_paths d --output_dir o {urls}"
    result = command("multinode", "--sbatch", "--nnodes", nodes, "--", *settings.split())
    assert (result.status, "loopback" in result.stderr) == ((2, True) if refused else (0, False))


def test_a_huge_prompt_is_refused_without_tokenising_all_of_it(tiny, tmp_path, monkeypatch):
    from vlm_grpo.models.encoding import probe
    from vlm_grpo.training.model_setup import open_model

    _, encoder = open_model(settings_of(model_name_or_path=tiny("qwen2_5_vl"), max_prompt_length=1000))
    tokenizer, lengths = encoder.tokenizer, []
    monkeypatch.setattr(encoder, "tokenizer", lambda text, **_: lengths.append(len(text)) or tokenizer(text))
    encoder.tokenizer.bos_token = tokenizer.bos_token
    for ask in (encoder.encode, lambda example: encoder.measure(example, [])):
        with pytest.raises(InputError, match=r"prompt-too-long.* characters, and more than 1000 tokens"):
            ask(probe("many words " * 850_000))
    assert 0 < sum(lengths) < 200_000


@pytest.mark.parametrize(
    ("given", "spins"), [({}, "1000"), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "active"}, None)]
)
def test_cpu_threads_spin_briefly_unless_the_user_chose(monkeypatch, given, spins):
    monkeypatch.setattr(os, "environ", dict(given))
    limit_spin_waiting()
    assert os.environ.get("GOMP_SPINCOUNT") == spins
