import os
import subprocess

import pytest
from vlm_grpo.cli.command import Parser
from vlm_grpo.cli.main import COMMANDS, main
from vlm_grpo.tools.demo.reward import stated_count

from tests.support.running import PROGRAM, assert_same_weights, command, flags, succeed


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    assert main([name, "--help"]) == 0
    assert capsys.readouterr().out.startswith(f"usage: vlm-grpo {name}")


@pytest.mark.parametrize("words", [["trian"], ["demo", "--steps"], ["env", "x"]])
def test_a_wrong_command_line_is_bad_input(words):
    result = command(*words)
    assert (result.status, result.error["code"]) == (2, "bad-argument")


def test_required_settings_are_named_together():
    assert command("train").codes() == ["setting-missing"] * 3


@pytest.mark.slow
def test_a_rank_that_cannot_find_the_others_does_not_train_alone(run):
    environment = {**os.environ, "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    words = [*PROGRAM[:2], "vlm_grpo.train", *flags(**run)]
    done = subprocess.run(words, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "[rendezvous-failed]" in done.stderr and "Traceback" not in done.stderr
    assert not run["output_dir"].exists()


def test_text_prints_under_an_ascii_locale():
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run(
        [*PROGRAM, "config", "--run_name", "é"], env=environment, capture_output=True, check=True
    )
    assert b"run_name: \\xe9" in done.stdout


def test_a_terminal_gets_a_live_display(run, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    shown = succeed("train", **run, run_name="[/bold] mine", val_split_ratio=0.3).stderr
    assert "\x1b[" in shown and "[/bold] mine" in shown and "left" in shown


def test_the_demo_reports_accuracy_before_and_after(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/demo").mkdir(parents=True)
    result = succeed("demo", model_name_or_path=tiny("idefics3"), max_steps=1).json
    assert (
        0 <= result["before"] <= result["parse_rate_before"] and 0 <= result["after"] <= result["parse_rate_after"]
    )
    assert (tmp_path / "runs/demo-2/model.safetensors").exists()
    assert result["verdict"] == "too_early" and "data:image/jpeg" in (tmp_path / result["report"]).read_text()
    assert_same_weights(result["export"], result["output_dir"])


@pytest.mark.parametrize(("text", "count"), [("3.", 3), ("There are Four", 4), ("10", 10), ("Someone", None)])
def test_the_demo_grades_leniently(text, count):
    assert stated_count(text) == count


@pytest.mark.parametrize(
    ("words", "value", "rest"),
    [
        ("--dry-run config=a.yaml", True, ["config=a.yaml"]),
        ("--dry_run off x", False, ["x"]),
        ("--dry_run", True, []),
    ],
)
def test_a_switch_takes_only_a_boolean(words, value, rest):
    parser = Parser("test", None)
    parser.switch("dry_run", "")
    own, others = parser.parse_known_args(words.split())
    assert (own.dry_run, others) == (value, rest)


def test_a_dry_run_leaves_no_folder(run, tmp_path):
    succeed("launch", **run | {"output_dir": tmp_path / "a/b/c"})
    assert list(tmp_path.iterdir()) == []


def test_the_advice_on_a_batch_leaves_no_rank_idle():
    cluster = {"nproc_per_node": 6, "nnodes": 2, "per_device_train_batch_size": 3}
    assert "--prompts_per_step 12," in command("config", **cluster).error["fix"]
    assert succeed("config", **cluster, gradient_accumulation_steps=2).codes() == ["idle-ranks"]
