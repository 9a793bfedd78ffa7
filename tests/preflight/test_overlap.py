"""Held-out rows that are training rows too."""

import base64
import shutil

import pytest
from PIL import Image

from tests.support.rows import picture, row, video, write_jsonl
from tests.support.running import succeed


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in range(4):
        picture(tmp_path / f"{seed}.png", seed)
    write_jsonl(tmp_path / "train.jsonl", [row("<image>What is it?", image=f"{n}.png") for n in range(3)])


def overlaps(*words, **values):
    findings = succeed(*words, **values).json["findings"]
    return [finding for finding in findings if finding["code"] == "held-out-overlap"]


def checked(**values):
    return overlaps(
        "check", "--data_only", **{"data_file_paths": "train.jsonl", "reward_funcs": "format"} | values
    )


def test_a_copy_of_the_training_file_overlaps_completely():
    (finding,) = checked(val_file_paths=shutil.copy("train.jsonl", "val.jsonl"))
    assert finding["level"] == "warning" and finding["message"].startswith("3 of 3 held-out rows")


def test_rows_are_compared_by_what_they_ask_whatever_their_form(tmp_path):
    Image.open("1.png").convert("RGBA").save("renamed.tiff")
    embedded = "data:;base64," + base64.b64encode((tmp_path / "2.png").read_bytes()).decode()
    rows = [
        row("<image>What is it?", image="3.png"),
        row("<image>What colour is it?", image="0.png"),
        {"problem": "What  is it?\n", "images": ["renamed.tiff"], "answer": "a cat"},
        row("What is it?", image=embedded),
    ]
    (finding,) = checked(val_file_paths=write_jsonl(tmp_path / "val.jsonl", rows))
    assert (
        finding["message"].startswith("2 of 4") and finding["line"] == 3 and "train.jsonl:2" in finding["message"]
    )


def test_different_images_with_the_same_names_do_not_overlap(tmp_path):
    (tmp_path / "val").mkdir()
    for number in range(3):
        picture(tmp_path / f"val/{number}.png", 10 + number)
    assert checked(val_file_paths="train.jsonl", val_image_folders="val") == []


def test_a_random_split_overlaps_only_if_the_data_has_duplicates():
    assert checked(val_split_ratio=0.4) == []
    (finding,) = checked(data_file_paths="train.jsonl:train.jsonl", val_split_ratio=0.1)
    assert finding["message"].startswith("1 of 1") and "more than once" in finding["fix"]


def test_videos_are_compared_by_content(tmp_path):
    shutil.copy(video(tmp_path / "a.mp4", 2), "copy.mp4")
    video(tmp_path / "b.mp4", 2, seed=1)
    for file, names in (("train", ["a"]), ("val", ["b", "copy"])):
        rows = [{"prompt": "?", "videos": [f"{name}.mp4"], "answer": "x"} for name in names]
        write_jsonl(tmp_path / f"{file}.jsonl", rows)
    (finding,) = checked(val_file_paths="val.jsonl")
    assert finding["message"].startswith("1 of 2") and finding["line"] == 2


def test_episodes_are_told_apart_by_their_state(tmp_path):
    assert checked(env="maze", data_file_paths="generated@4", val_split_ratio=0.5) == []
    for file, seeds in (("train", (1, 2)), ("val", (2, 3))):
        write_jsonl(tmp_path / f"{file}.jsonl", [{"env_class": "maze", "seed": seed} for seed in seeds])
    (finding,) = checked(val_file_paths="val.jsonl")
    assert finding["message"].startswith("1 of 2")


@pytest.mark.slow
def test_training_warns_and_so_does_a_later_evaluation(run, tmp_path):
    write_jsonl(tmp_path / "val.jsonl", [row("<image>What is it?", image=f"{n}.png") for n in (3, 2)])
    write_jsonl(tmp_path / "new.jsonl", [row("<image>What is it?", image="3.png")])
    run |= {"data_file_paths": "train.jsonl", "val_file_paths": "val.jsonl", "reward_funcs": "all_match"}
    (in_training,) = overlaps("train", **run | {"max_steps": 1})
    (later,) = overlaps("eval", run["output_dir"])
    assert in_training["message"] == later["message"] and later["message"].startswith("1 of 2")
    assert overlaps("eval", run["output_dir"], data_file_paths="new.jsonl") == []
    (tmp_path / "train.jsonl").unlink()
    assert "overlap-unchecked" in succeed("eval", run["output_dir"]).codes("note")


@pytest.mark.slow
def test_eval_on_the_runs_own_split_finds_duplicates_too(run):
    run |= {"data_file_paths": "train.jsonl:train.jsonl", "val_split_ratio": 0.1, "reward_funcs": "all_match"}
    (in_training,) = overlaps("train", **run | {"max_steps": 1})
    assert [one["message"] for one in overlaps("eval", run["output_dir"])] == [in_training["message"]]
