"""A resumed run is the same run, or says that it is not."""

import os
import shutil

import pytest
from safetensors.torch import load_file
from vlm_grpo.checkpoints.inputs import _media_checksum

from tests.support.rows import picture, read_jsonl, row, write_jsonl
from tests.support.running import ROOT, command, succeed

REWARD = """
from scale import FACTOR

def weighed(completion_ids, weight, **_):
    return [FACTOR * w * (sum(ids) % 7) for ids, w in zip(completion_ids, weight)]
"""


def write_rows(folder, weight=1):
    return write_jsonl(
        folder / "rows.jsonl", [row(f"<image>Is it {n}?", image="a.png", weight=weight) for n in "12"]
    )


@pytest.fixture
def stopped(run, tmp_path):
    """The settings that resume a run of one step, all of whose inputs are in tmp_path."""
    picture(tmp_path / "a.png")
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "scale.py").write_text("FACTOR = 1\n")
    run |= {"data_file_paths": write_rows(tmp_path), "reward_funcs": f"{tmp_path}/reward.py:weighed", "beta": 0}
    succeed("train", **run | {"max_steps": 1})
    return run | {"resume_from_checkpoint": True}


def assert_goes_on_with_its_optimizer(settings, named):
    result = succeed("train", **settings)
    (finding,) = [f for f in result.json["findings"] if f["code"] == "resume-changed"]
    assert named in finding["message"] and finding["level"] == "warning"
    assert any(f["code"] == "resume-changed" for f in read_jsonl(settings["output_dir"] / "findings.jsonl"))
    state = load_file(settings["output_dir"] / "checkpoint-2/training/optimizer.safetensors")
    assert {int(value) for key, value in state.items() if key.startswith("step/")} == {2}


@pytest.mark.parametrize("named", ["the column 'weight'", "the images or videos", "temperature was"])
def test_a_change_is_refused_by_name_until_the_user_accepts_it(stopped, tmp_path, named):
    if "column" in named:
        write_rows(tmp_path, weight=-1)
    elif "images" in named:
        picture(tmp_path / "a.png", seed=1)  # of the same size
    else:
        stopped |= {"temperature": 0.5}
    error = command("train", **stopped).error
    assert error["code"] == "resume-mismatch" and named in error["message"]
    assert "--resume_with_changes" in error["fix"]
    assert_goes_on_with_its_optimizer(stopped | {"resume_with_changes": True}, named)
    assert "resume_with_changes: true" not in (stopped["output_dir"] / "config.yaml").read_text()


def test_a_change_of_what_trains_is_refused_even_then(stopped):
    error = command("train", **stopped, freeze_vision_modules=True, resume_with_changes=True).error
    assert error["code"] == "resume-mismatch" and "--resume_with_changes" not in error["fix"]


def test_changed_code_beside_the_reward_file_is_named(stopped, tmp_path):
    (tmp_path / "scale.py").write_text("FACTOR = 10\n")
    assert_goes_on_with_its_optimizer(stopped, "the reward weighed")


def test_a_comment_is_no_change(stopped, tmp_path):
    (tmp_path / "reward.py").write_text(f"# My reward\n{REWARD}")
    assert "resume-changed" not in succeed("train", **stopped).codes()


def test_changed_code_of_an_environment_is_named(run, tmp_path):
    file = shutil.copy(ROOT / "tests/envs/games.py", tmp_path / "games.py")
    run |= {"env": f"{file}:Gallery", "data_file_paths": None, "question_template": None, "max_turns": 2}
    succeed("train", **run | {"max_steps": 1})
    file.write_text(f"{file.read_text()}\nLEVEL = 2\n")
    result = succeed("train", **run, resume_from_checkpoint=True)
    assert "resume-changed" in result.codes("warning") and "the environment Gallery" in result.stderr


def test_a_large_video_is_sampled_from_its_first_byte_to_its_last(tmp_path):
    (path := tmp_path / "long.mp4").touch()
    os.truncate(path, size := 1 << 33)
    seen = {_media_checksum(path)}
    for place in (0, size - 1):
        with path.open("r+b") as stream:
            os.pwrite(stream.fileno(), b"x", place)
        seen.add(_media_checksum(path))
    assert len(seen) == 3
