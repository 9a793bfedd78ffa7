"""Each trainer's log format, also with other encodings, line prefixes and progress bars."""

import gzip
import json
import re
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vlm_grpo.tools.diagnostics.sources import read_history

from tests.support import logs
from tests.support.logs import RUNS, diagnosed, prefixed
from tests.support.running import command, succeed

FORMS = {
    logs.vlm_r1: "VLM-R1 or TRL",
    logs.trl: "VLM-R1 or TRL",
    logs.trainer_state: "VLM-R1 or TRL",
    logs.easyr1: "EasyR1",
    logs.easyr1_file: "EasyR1",
    logs.verl: "EasyR1",
    logs.swift: "ms-swift",
    logs.swift_file: "ms-swift",
    logs.megatron_swift: "ms-swift",
    logs.xtuner: "XTuner",
    logs.xtuner_file: "XTuner",
}
VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "stray bytes": lambda text: b"\0" * 5000 + b"\xff\xfa\n" + text.encode(),
    "rank": lambda text: prefixed("[rank0]: ", text),
    "srun": lambda text: prefixed(" 0: ", text),
    "pdsh": lambda text: prefixed("gpu-node-12: ", text),
    "timestamps": lambda text: prefixed("2026-01-05T10:00:00.123456789Z ", text),
}


@pytest.mark.parametrize("verdict", RUNS)
@pytest.mark.parametrize("form", FORMS)
def test_the_verdict_does_not_depend_on_the_log_format(tmp_path, form, verdict):
    result = diagnosed(tmp_path, form(RUNS[verdict])).json
    # XTuner logs one reward, here the flat accuracy.
    expected = "too_early" if FORMS[form] == "XTuner" and verdict == "format_only" else verdict
    assert (result["verdict"], result["trainer"], result["steps"]) == (expected, FORMS[form], len(RUNS[verdict]))
    assert result["evidence"] and result["next"]


@pytest.mark.parametrize("keep", VARIANTS)
@pytest.mark.parametrize("form", [logs.vlm_r1, logs.easyr1, logs.xtuner, logs.plain_verl, logs.megatron_swift])
def test_encodings_and_line_prefixes_do_not_change_the_diagnosis(tmp_path, form, keep):
    text = form(RUNS["learning"]) + logs.traceback("ZeroDivisionError: division by zero")
    clean, kept = diagnosed(tmp_path, text).json, diagnosed(tmp_path, VARIANTS[keep](text)).json
    assert clean["verdict"] == "failed" and (kept["summary"], kept["evidence"]) == (
        clean["summary"],
        clean["evidence"],
    )


def test_other_trainers_metrics_are_read_under_our_names(tmp_path):
    diagnosed(tmp_path, logs.easyr1(RUNS["learning"]))
    history = read_history(tmp_path / "train.log")
    wanted = {name: value for name, value in RUNS["learning"][3].items() if name != "reward_std"}
    assert history.steps[3].items() >= (wanted | {"step": 4, "time/step": 100}).items()
    assert history.held_out == [{"step": 0, "rewards/accuracy": 0.25}]
    diagnosed(tmp_path, logs.xtuner(RUNS["learning"]))
    history = read_history(tmp_path / "train.log")
    assert history.steps[-1]["time/step"] == 61.2 and history.held_out[-1] == {"step": 30, "accuracy": 0.5}


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("val/test_score/{}", "reward"),
        ("val-core/{}/reward/mean@1", "reward"),
        ("val-core/{}/acc/mean@4", "rewards/acc"),
    ],
)
def test_verls_held_out_scores_are_the_mean_over_its_data_sources(tmp_path, key, name):
    def scores(step, sums, shapes):
        return f"step:{step} - {key.format('my/sums')}:{sums} - {key.format('shapes')}:np.float64({shapes})\n"

    text = scores(0, 0.2, 0.4) + logs.plain_verl(RUNS["learning"]) + scores(30, 0.5, 0.8)
    result = diagnosed(tmp_path, text)
    assert (result.json["verdict"], result.json["trainer"], result.codes()) == ("learning", "verl", [])
    assert f"Held-out {name} went from 0.3 to 0.65" in result.json["evidence"]


@pytest.mark.parametrize(
    "line",
    [
        "{n},0.{n}1,0.01",
        "Global step {n}: {{'policy_loss': 0.0{n}, 'reward': 0.{n}1}}",
        "it {n} | mean_reward=0.{n}1",
        "{{'loss': 0.{n}1, 'grad_norm': 1.5, 'epoch': 0.1}}",
        "{{'loss': 0.{n}1, 'rewards/chosen': {n}.5, 'rewards/rejected': -0.{n}, 'rewards/margins': {n}.6}}",
    ],
    ids=["csv", "other keys", "other form", "supervised", "dpo"],
)
def test_an_unknown_log_format_is_reported(tmp_path, line):
    result = diagnosed(tmp_path, "".join(f"{line.format(n=n)}\n" for n in range(1, 31)))
    assert (result.json["verdict"], result.codes()) == ("unclear", ["log-format-unknown"])
    log = tmp_path / "train.log"
    assert "log-format-unknown" in set(command("compare", log, log).codes()) & set(succeed("report", log).codes())


def test_a_log_that_has_only_printed_its_settings_is_not_of_an_unknown_format(tmp_path):
    result = diagnosed(tmp_path, "reward_weight: 1.0\nkl_loss_coef: 0.01\nloss_scale: 1.0\nLoading the model\n")
    assert (result.json["verdict"], result.codes()) == ("too_early", [])


def test_quoted_numbers_and_no_break_spaces_read_like_plain_ones(tmp_path):
    text = logs.swift_file(RUNS["learning"])
    assert diagnosed(tmp_path, re.sub(r": ([-\d.e]+)", r': "\1"', text)).json == diagnosed(tmp_path, text).json
    text = logs.megatron_swift(RUNS["learning"])
    assert diagnosed(tmp_path, text.replace(" ", "\xa0")).json == diagnosed(tmp_path, text).json


def test_verls_file_logger_is_read(tmp_path):
    scores = enumerate(logs.curve(0.3, 0.6), start=1)
    lines = ({"step": 5 * n, "data": {"critic/score/mean": score}} for n, score in scores)
    result = diagnosed(tmp_path, "".join(f"{json.dumps(line)}\n" for line in lines)).json
    assert (result["verdict"], result["evidence"][0]) == ("learning", "Steps logged by verl: 30, up to step 150")


def test_steps_come_from_the_bar_and_a_restart_replaces_what_it_repeats(tmp_path):
    text = logs.vlm_r1(RUNS["diverged"], every=10) + logs.traceback("RuntimeError: CUDA out of memory.")
    assert "up to step 300" in diagnosed(tmp_path, text).json["evidence"][0]
    result = diagnosed(tmp_path, text + logs.vlm_r1(RUNS["learning"][:25], every=10))
    assert (result.json["verdict"], result.json["steps"], result.codes()) == ("learning", 25, [])


def test_a_row_that_every_node_prints_counts_once(tmp_path):
    lines = logs.vlm_r1(RUNS["learning"]).split("\n")
    assert diagnosed(tmp_path, "\n".join(f"{x}\n{x}" if "loss" in x else x for x in lines)).json["steps"] == 30


def test_a_bar_that_lags_or_has_a_caption_loses_no_step(tmp_path):
    bars = [f"\r 1%|█| {n - n % 3 // 2}/400 [00:01]\rProcessed prompts: 100%|█| 8/8 [00:01]" for n in range(1, 31)]
    text = "".join(f"{bar}\n{row}\n" for bar, row in zip(bars, RUNS["learning"], strict=True))
    assert diagnosed(tmp_path, text).json["evidence"][0].endswith("30, up to step 30")


def test_rows_without_a_bar_are_counted(tmp_path):
    result = diagnosed(tmp_path, "".join(f"{row}\n" for row in RUNS["learning"])).json
    assert (result["verdict"], result["steps"]) == ("learning", 30)


def test_a_long_log_is_streamed_and_its_lines_are_counted(tmp_path):
    filler = "INFO nothing of note happened in this line, nor in the ones around it\n" * 200_000
    bar = "\r 50%|█████     | 1/2 [00:01<00:01]" * 200_000
    text = logs.easyr1(RUNS["learning"]) + filler + bar + "\n" + "x" * 9_000_000 + "\nKilled\n"
    (tmp_path / "log").write_text(text)
    tracemalloc.start()
    history = read_history(tmp_path / "log")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(history.steps), history.events[0].line) == (30, text.count("\n")) and peak < 20 * 2**20


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("checkpoint-30/trainer_state.json", logs.trainer_state),
        ("v0-20260105-100000/logging.jsonl", logs.swift_file),
        ("experiment_log.jsonl", logs.easyr1_file),
        ("20260105/logs/exp_tracking/tracker.jsonl", logs.xtuner_file),
    ],
)
def test_another_trainers_folder_is_searched(tmp_path, name, form):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(form(RUNS["learning"]))
    result = succeed("diagnose", tmp_path).json
    assert (result["verdict"], result["source"]) == ("learning", str(tmp_path / name))


@pytest.mark.parametrize(
    ("contents", "code"),
    [
        (None, "file-missing"),
        (bytes(range(256)) * 20, "not-a-log"),
        (gzip.compress(b"text\n" * 999)[:-20], "not-a-log"),
        (logs.trainer_state(RUNS["learning"]).encode()[:900], "not-a-log"),
    ],
    ids=["missing", "binary", "cut gzip", "cut state"],
)
def test_a_file_that_is_not_a_log_is_bad_input(tmp_path, contents, code):
    assert command("diagnose", tmp_path).error["code"] == "not-a-log"
    if contents:
        (tmp_path / "log").write_bytes(contents)
    result = command("diagnose", tmp_path / "log")
    assert (result.status, result.error["code"]) == (2, code)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.floats(), st.floats()), max_size=24))
def test_any_numbers_get_a_verdict_and_a_page(tmp_path_factory, pairs):
    folder = tmp_path_factory.mktemp("log")
    rewards, others = [a for a, _ in pairs], [b for _, b in pairs]
    diagnosed(folder, logs.vlm_r1(logs.steps_of(rewards, kl=others, grad_norm=others, parse_rate=others)))
    succeed("report", folder / "train.log")


def test_expect_turns_the_verdict_into_the_exit_status(tmp_path):
    diagnosed(tmp_path, logs.trl(RUNS["no_signal"]))
    assert command("diagnose", tmp_path / "train.log", expect=["learning", "too_early"]).status == 1
    assert command("diagnose", tmp_path / "train.log", expect="no_signal").status == 0


@pytest.mark.slow
def test_the_commands_do_not_import_torch(tmp_path):
    folder = str(logs.run_folder(tmp_path, RUNS["learning"], model_name_or_path="no/such-model"))
    (tmp_path / "rollouts").mkdir()
    (tmp_path / "rollouts/step-000001.jsonl").touch()
    calls = [["diagnose", folder], ["report", folder], ["compare", folder, folder]]
    code = f"import sys; from vlm_grpo.cli.main import main; assert not any(map(main, {calls})); "
    subprocess.run([sys.executable, "-c", code + "assert 'torch' not in sys.modules"], check=True)
