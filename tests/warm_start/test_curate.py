import json
import shutil
from contextlib import closing

import pytest
from vlm_grpo.config.components import DataConfig
from vlm_grpo.data.dataset import open_training_rows

from tests.support.rows import picture, read_jsonl, row, write_jsonl
from tests.support.running import command, settings_of, succeed

REWARD = """
def accuracy(completion_ids, problem, **_):
    by_row = {"easy": lambda ids: 1, "hard": lambda ids: 0, "some": lambda ids: ids[0] % 2}
    return [by_row[question[:4]](ids) for ids, question in zip(completion_ids, problem)]
"""


@pytest.fixture
def job(tiny, tmp_path):
    (data := tmp_path / "data").mkdir()
    picture(data / "a.png")
    (reward := tmp_path / "reward.py").write_text(REWARD)
    questions = ["easy", "some", "hard", "some again"]
    rows = write_jsonl(data / "rows.jsonl", [row(text, image="a.png", id=n) for n, text in enumerate(questions)])
    values = {"model_name_or_path": tiny("qwen2_5_vl"), "data_file_paths": rows, "output_dir": tmp_path / "out"}
    return values | {"reward_funcs": f"{reward}:accuracy", "max_completion_length": 3, "use_cpu": True}


def examples(**values):
    with closing(open_training_rows(DataConfig.of(settings_of(**values)))) as rows:
        return list(rows)


def test_the_kept_rows_read_as_the_originals_from_another_folder(job):
    result = succeed("curate", **job).json
    assert [result[key] for key in ("rows", "kept_rows", "always_right", "never_right")] == [4, 2, 1, 1]
    rates = [one["pass_rate"] for one in read_jsonl(job["output_dir"] / "pass_rates.jsonl")]
    assert rates[::2] == [1, 0] and all(0 < rate < 1 for rate in rates[1::2])
    original = examples(data_file_paths=job["data_file_paths"])[1::2]
    kept = examples(data_file_paths=job["output_dir"] / "rows.jsonl")
    assert [(one.messages, one.answer) for one in kept] == [(one.messages, one.answer) for one in original]
    assert [one.columns for one in kept] == [{"id": 1, "pass_rate": rates[1]}, {"id": 3, "pass_rate": rates[3]}]
    predictions = read_jsonl(job["output_dir"] / "predictions.jsonl")
    usable = [
        {c["text"] for c in p["completions"] if c["finished"] and c["score"]["correct"]} for p in predictions
    ]
    replies = read_jsonl(job["output_dir"] / "replies.jsonl")
    assert [one["id"] for one in replies] == [number for number, texts in enumerate(usable) if texts]
    assert all(one["completion"] in usable[one["id"]] for one in replies)


def test_a_meta_files_system_message_and_embedded_images_are_kept(job, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    image = {"bytes": picture(tmp_path / "b.png").read_bytes(), "path": None}
    table = pa.Table.from_pylist([{"problem": "some <image>", "answer": "4", "images": [image]}])
    pq.write_table(table, tmp_path / "rows.parquet")
    (meta := tmp_path / "meta.json").write_text(
        json.dumps({"a": {"annotation": "rows.parquet", "system_message": "Hi"}})
    )
    succeed("curate", **job | {"data_file_paths": meta}, format_prompt="math")
    (kept,) = examples(data_file_paths=job["output_dir"] / "rows.jsonl", format_prompt="math")
    (original,) = examples(data_file_paths=meta, format_prompt="math")
    assert (kept.messages, kept.answer) == (original.messages, "4")


@pytest.mark.slow
def test_right_replies_feed_a_cold_start(job, tmp_path):
    job |= {"max_completion_length": 24, "reward_funcs": "all_match", "question_template": "{Question}"}
    taught = {"output_dir": tmp_path / "taught", "prompts_per_step": 2, "learning_rate": 1e-2, "max_steps": 30}
    succeed("cold-start", **job | taught, reply_template="<answer>{Answer}</answer>")
    assert (
        succeed("curate", **job | {"model_name_or_path": taught["output_dir"]}, temperature=0.3).json["replies"]
        == 4
    )
    replies = job["output_dir"] / "replies.jsonl"
    assert {(one.reply, one.answer) for one in examples(data_file_paths=replies)} == {
        ("<answer>cat</answer>", "cat")
    }
    succeed(
        "cold-start", **job | taught | {"data_file_paths": replies, "output_dir": tmp_path / "b", "max_steps": 1}
    )


def test_it_resumes_to_the_same_files_and_refuses_other_settings(job, tmp_path):
    succeed("curate", **job)
    stopped = job | {"output_dir": shutil.copytree(job["output_dir"], tmp_path / "stopped")}
    saved = stopped["output_dir"] / "predictions.jsonl"
    lines = saved.read_text().splitlines(keepends=True)
    saved.write_text("".join(lines[:1]) + lines[1][:20])
    assert "1 of 4 rows already have results" in succeed("curate", **stopped).stderr
    for name in ("rows.jsonl", "pass_rates.jsonl"):
        assert read_jsonl(stopped["output_dir"] / name) == read_jsonl(job["output_dir"] / name)
    assert command("curate", **job, temperature=0.5).error["code"] == "resume-mismatch"


def test_it_never_replaces_the_users_rows(job):
    before = job["data_file_paths"].read_bytes()
    assert (
        command("curate", **job | {"output_dir": job["data_file_paths"].parent}).error["code"]
        == "output-dir-in-use"
    )
    assert job["data_file_paths"].read_bytes() == before


def test_settings_for_held_out_rows_are_reported(job):
    result = succeed("curate", **job, val_file_paths=job["data_file_paths"], val_temperature=0.1).json
    notes = [one["message"].split()[0] for one in result["findings"] if one["code"] == "setting-no-effect"]
    assert notes == ["val_file_paths", "val_temperature"]
