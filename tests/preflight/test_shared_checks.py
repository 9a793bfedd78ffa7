"""Row checks that the ranks share and that a later start remembers give what one plain pass gives."""

import json
import os
import shutil

import pytest
from vlm_grpo.training.preflight import shared_scan

from tests.support.rows import picture, row, write_jsonl
from tests.support.running import command, metrics_of, succeed

REMEMBERED = "the earlier result is used"


@pytest.fixture
def many(run, tmp_path, monkeypatch):
    """Rows with a warning or an error of each kind, on both sides of the boundary between two ranks."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    names = [picture(tmp_path / f"{n}.png", n, (32 + 28 * (n % 3), 32)).name for n in range(40)]
    labels = ["red cart", "red card", "3.14159265", "B"]
    rows = [row(f"<image>Row {n}?", labels[n % 4], image=names[n % 40]) for n in range(1100)]
    for n in range(7, 1100, 130):
        rows[n]["image"] = "missing.png"
        rows[n + 1] |= {"env_class": "unheard of"}
    rows[900] = row("<image>The longest question of all, by far?", "x" * 30, image=names[0])
    values = {"data_file_paths": write_jsonl(tmp_path / "many.jsonl", rows), "skip_bad_rows": True, "max_steps": 1}
    values |= {"val_file_paths": write_jsonl(tmp_path / "val.jsonl", rows[:2]), "eval_on_start": False}
    return (
        run | values | {"reward_funcs": [run["reward_funcs"], "accuracy", "format"], "overwrite_output_dir": True}
    )


def outcome(result, run):
    manifest = json.loads((run["output_dir"] / "checkpoint-1/checkpoint.json").read_text())
    findings = [one for one in result.json["findings"] if one["level"] != "note" or one["code"] != "idle-ranks"]
    return findings, manifest["data_fingerprint"], manifest["data_inputs"]


@pytest.mark.slow
def test_two_ranks_and_a_later_start_find_what_one_pass_finds(many, ranks, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(shared_scan, "FEWEST_SHARED_ROWS", 10**9)
        plain = outcome(succeed("train", **many), many)
    codes = {finding["code"] for finding in plain[0]}
    assert {"rows-skipped", "format-not-asked", "answer-too-long", "env-unknown", "held-out-overlap"} <= codes
    first = ranks.succeed("train", fault=("cache_in", str(tmp_path / "cache")), **many)
    assert REMEMBERED not in first.stderr and outcome(first, many) == plain
    again = ranks.succeed("train", fault=("cache_in", str(tmp_path / "cache")), **many)
    assert again.stderr.count(REMEMBERED) == 2 and outcome(again, many) == plain
    resumed = succeed(
        "train", **many | {"overwrite_output_dir": False, "resume_from_checkpoint": True, "max_steps": 2}
    )
    assert len(metrics_of(many)) == 2 and "rows-skipped" in resumed.codes()


@pytest.mark.slow
def test_a_change_is_caught_and_a_resume_is_not_checked_again(many, tmp_path):
    many |= {"overwrite_output_dir": False, "resume_from_checkpoint": True}
    succeed("train", **many)
    assert succeed("train", **many | {"max_steps": 2}).stderr.count(REMEMBERED) == 2

    def change_in_place(path, old, new):
        """The size and the modification time stay the same."""
        before, content = path.stat(), path.read_bytes()
        path.write_bytes(content.replace(old, new, 1))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        result = command("train", **many | {"max_steps": 3})
        path.write_bytes(content)
        return result

    for change in [(tmp_path / "many.jsonl", b"Row 600?", b"Row 6oo?"), (tmp_path / "5.png", b"IHDR", b"XXXX")]:
        result = change_in_place(*change)
        assert REMEMBERED not in result.stderr and result.error["code"] == "resume-mismatch"
    shutil.copy(tmp_path / "0.png", tmp_path / "missing.png")
    assert command("train", **many | {"max_steps": 3}).error["code"] == "resume-mismatch"


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_only_costs_time(many, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert "checks-not-saved" in succeed("train", **many).codes("note")
