"""A resumed run has the same inputs as before, or reports what changed."""

import hashlib
import json
import os
import re
import shutil
from functools import partial

import pytest
from safetensors.torch import load_file
from vlm_grpo.data.example import Media
from vlm_grpo.training.checkpoints.inputs import code_fingerprints

from tests.support.rows import picture, read_jsonl, row, write_jsonl
from tests.support.running import ROOT, command, metrics_of, settings_of, succeed

REWARD = """
from scale import FACTOR

def weighted(completion_ids, weight, **_):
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
    run |= {"data_file_paths": write_rows(tmp_path), "reward_funcs": f"{tmp_path}/reward.py:weighted", "beta": 0}
    succeed("train", **run | {"max_steps": 1})
    return run | {"resume_from_checkpoint": True}


def assert_resumes_with_its_optimizer(settings, named):
    result = succeed("train", **settings)
    (finding,) = [f for f in result.json["findings"] if f["code"] == "resume-changed"]
    assert named in finding["message"] and finding["level"] == "warning"
    assert any(f["code"] == "resume-changed" for f in read_jsonl(settings["output_dir"] / "findings.jsonl"))
    state = load_file(settings["output_dir"] / "checkpoint-2/training/optimizer.safetensors")
    assert {int(value) for key, value in state.items() if key.startswith("step/")} == {2}


@pytest.mark.parametrize("named", ["the column 'weight'", "the images or videos", "temperature was"])
@pytest.mark.slow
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
    assert_resumes_with_its_optimizer(stopped | {"resume_with_changes": True}, named)
    assert "resume_with_changes: true" not in (stopped["output_dir"] / "config.yaml").read_text()


def test_changing_the_trainable_weights_is_refused_even_with_resume_with_changes(stopped):
    error = command("train", **stopped, freeze_vision_modules=True, resume_with_changes=True).error
    assert error["code"] == "resume-mismatch" and "--resume_with_changes" not in error["fix"]


def test_changed_code_beside_the_reward_file_is_named(stopped, tmp_path):
    (tmp_path / "scale.py").write_text("FACTOR = 10\n")
    assert_resumes_with_its_optimizer(stopped, "the reward weighted")


def test_a_new_comment_does_not_count_as_changed_code(stopped, tmp_path):
    (tmp_path / "reward.py").write_text(f"# My reward\n{REWARD}")
    assert "resume-changed" not in succeed("train", **stopped).codes()


def test_changed_code_of_an_environment_is_named(run, tmp_path):
    file = shutil.copy(ROOT / "tests/envs/games.py", tmp_path / "games.py")
    run |= {"env": f"{file}:Gallery", "data_file_paths": None, "question_template": None, "max_turns": 2}
    succeed("train", **run | {"max_steps": 1})
    file.write_text(f"{file.read_text()}\nLEVEL = 2\n")
    result = succeed("train", **run, resume_from_checkpoint=True)
    assert "resume-changed" in result.codes("warning") and "the environment Gallery" in result.stderr


def test_a_media_checksum_covers_the_complete_file(tmp_path):
    (path := tmp_path / "long.mp4").write_bytes(content := os.urandom(1 << 20))
    assert Media(str(path), "video").checksum() == hashlib.sha256(content).digest()


@pytest.mark.parametrize("edited", ["graders/__init__.py", "graders/maths.py", "graders/digits.py"])
def test_the_fingerprint_covers_a_package_beside_the_reward_file(tmp_path, edited):
    (tmp_path / "graders").mkdir()
    sources = {"reward.py": "from graders import maths", "graders/maths.py": "from . import digits"}
    for name in ("reward.py", "graders/__init__.py", "graders/maths.py", "graders/digits.py"):
        (tmp_path / name).write_text(sources.get(name, ""))
    settings = settings_of(reward_funcs=f"{tmp_path}/reward.py:score")
    before = code_fingerprints(settings, {})
    (tmp_path / edited).write_text(f"{sources.get(edited, '')}\nLEVEL = 2")
    assert code_fingerprints(settings, {}) != before


def test_the_fingerprint_of_a_partial_covers_its_function_and_arguments():
    settings = settings_of(reward_funcs="<function>.py:score")
    rewards = [partial(row, a=1), partial(row, a=2), partial(picture, a=1), partial(row, a=1)]
    found = [json.dumps(code_fingerprints(settings, {settings.reward_funcs[0]: one})) for one in rewards]
    assert len(set(found)) == 3 and found[0] == found[3]


@pytest.mark.slow
def test_held_out_rows_stay_held_out_when_a_row_is_lost(run, tmp_path):
    rows = [row(f"Is it {n}?") for n in range(40)]
    run |= {"data_file_paths": write_jsonl(tmp_path / "rows.jsonl", rows), "val_split_ratio": 0.2, "beta": 0}

    def held_out(step):
        found = (run["output_dir"] / f"validation/step-{step:06d}.jsonl").read_text()
        return set(re.findall(r"Is it \d+\?", found))

    succeed("train", **run | {"max_steps": 1})
    kept = [one for one in rows if one != next(r for r in rows if not any(q in str(r) for q in held_out(1)))]
    write_jsonl(run["data_file_paths"], kept)
    result = succeed("train", **run, resume_from_checkpoint=True, resume_with_changes=True)
    assert held_out(2) == held_out(1) and len(held_out(1)) == 8 and "drawn again" not in result.stderr
    succeed("eval", run["output_dir"], output_dir=tmp_path / "eval", use_cpu=True)
    evaluated = "".join(path.read_text() for path in tmp_path.glob("eval/*.jsonl"))
    assert set(re.findall(r"Is it \d+\?", evaluated)) == held_out(1)

    run |= {"max_steps": 3, "val_split_ratio": 0.3, "resume_from_checkpoint": True, "resume_with_changes": True}
    assert "drawn again" in succeed("train", **run).stderr


def test_accepted_settings_take_effect_in_the_middle_of_a_rollout(run):
    run |= {"num_iterations": 2, "beta": 0}
    succeed("train", **run | {"max_steps": 1})
    run |= {"resume_from_checkpoint": True, "resume_with_changes": True, "kl_type": "adaptive"}
    succeed("train", **run | {"beta": 0.04}, optimizer_steps=2)
    succeed("train", **run | {"beta": 0.5, "max_steps": 3})
    assert [(step["updates"], step.get("beta")) for step in metrics_of(run)] == [(1, None), (2, 0.04), (1, 0.5)]
