"""The real clients, writing to the run folder."""

import json
import os
import socket
import subprocess
import sys

import pytest
from vlm_grpo.training.tracking import trackers

from tests.support.running import metrics_of, succeed

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def without_logins(monkeypatch, tmp_path):
    for name in [
        name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_", "SWANLAB_", "TENSORBOARD_"))
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("NETRC", str(tmp_path / "none"))
    monkeypatch.setenv("DO_NOT_TRACK", "1")
    monkeypatch.chdir(tmp_path)


def rewards(run):
    return [(metrics["step"], pytest.approx(metrics["reward"])) for metrics in metrics_of(run)]


def test_tensorboards_own_reader_reads_the_events(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert succeed("train", **run, report_to="tensorboard", val_split_ratio=0.3).codes() == []
    events = EventAccumulator(str(run["output_dir"] / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("reward")] == rewards(run)
    assert [event.step for event in events.Scalars("val/reward")] == [0, 2]


def test_wandb_without_a_login_logs_offline(run, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    (tmp_path / "wandb").mkdir()  # as an earlier run leaves it
    assert succeed("train", **run, report_to="wandb").codes() == ["tracker-offline"]
    (file,) = run["output_dir"].glob("wandb/offline-run-*/*.wandb")
    records = [Record.FromString(data) for data in leveldb_records(file.read_bytes()[7:], offset=7)]
    history = [
        {"".join([i.key, *i.nested_key]): json.loads(i.value_json) for i in r.history.item} for r in records
    ]
    assert [(entry["_step"], entry["reward"]) for entry in history if entry] == rewards(run)


def leveldb_records(data, offset):
    """W&B's log: blocks of 32 KiB, in which each piece has a checksum, a length and a kind."""
    position, record = 0, b""
    while position + 7 <= len(data):
        if (room := -(position + offset) % 32768) and room < 7:
            position += room
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        record += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a complete record, or the last piece of one
            yield record
            record = b""


def test_mlflows_client_reads_the_run(run):
    values = {"val_split_ratio": 0.3, "val_num_generations": 2, "val_temperature": 1}
    assert succeed("train", **run, **values, report_to="mlflow", project_name="mine").codes() == []
    code = (
        "import json, mlflow, sys; client = mlflow.MlflowClient(sys.argv[1]); "
        "(run,) = client.search_runs(client.get_experiment_by_name('mine').experiment_id); "
        "history = [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, 'reward')]; "
        "print(json.dumps([run.info.status, run.data.params['beta'], history]))"
    )
    words = [sys.executable, "-c", code, f"sqlite:///{run['output_dir']}/mlflow.db"]
    output = subprocess.run(
        words, check=True, stdout=subprocess.PIPE, env=os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"}
    ).stdout
    status, beta, history = json.loads(output.splitlines()[-1])
    assert (status, beta) == ("FINISHED", "0.04") and list(map(tuple, history)) == rewards(run)


def test_swanlab_without_a_key_logs_offline(run):
    assert succeed("train", **run, report_to="swanlab").codes() == []
    (file,) = (run["output_dir"] / "swanlog").rglob("*.swanlab")
    assert b"rewards/spread" in file.read_bytes()


def test_a_server_that_never_answers_only_causes_a_warning(run, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(trackers, "CLOSING_SECONDS", 8)
        result = succeed("train", **run, report_to="mlflow")
    assert result.codes() == ["tracker-failed"] and (run["output_dir"] / "model.safetensors").exists()


def test_a_tracker_that_crashes_or_is_missing_only_causes_a_warning(run, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://user:secret@127.0.0.1")
    monkeypatch.setitem(sys.modules, "swanlab", None)
    result = succeed("train", **run, report_to=["mlflow", "swanlab"])
    assert result.codes() == ["tracker-failed"] * 2 and "secret" not in result.stderr
