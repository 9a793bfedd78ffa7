"""The launcher's decisions, tested without starting any rank."""

import os
import signal
import socket
from pathlib import Path

import pytest
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.launch import dispatch, shipping, supervision
from vlm_grpo.launch.job import Job, NodeState, RankState
from vlm_grpo.launch.ray_cluster import Demand
from vlm_grpo.resolver.resolve import resolve

from tests.support.running import command, settings_of


@pytest.mark.parametrize(
    ("asked", "devices", "cores", "ranks"),
    [(8, 4, 64, 4), (2, 8, 1, 2), (8, 1, 64, 1), (8, 0, 4, 1), (2, 0, 4, 2), (1, 8, 64, 1)],
)
def test_the_number_of_ranks_fits_the_devices_or_cores(asked, devices, cores, ranks, monkeypatch):
    monkeypatch.setattr(dispatch, "_accelerators", lambda: devices)
    monkeypatch.setattr(dispatch, "usable_cores", lambda: cores)
    assert dispatch._ranks_here(settings_of(nproc_per_node=asked, nnodes=2)) == ranks


def test_a_job_keeps_the_batch_on_fewer_ranks_and_the_commands_own_flags():
    resolved = resolve(["--nproc_per_node", "8", "--gradient_accumulation_steps", "2"])
    words = ["trainer.nnodes=1", "--config=x.yaml", "--nproc-per-node", "8", "--task", "rec", "--recipe", "rec"]
    job = Job.of("eval", words, resolved, []).changed({"nproc_per_node": 2})
    assert job.flags == ["--task", "rec"]
    assert (job.settings["prompts_per_step"], job.settings["nproc_per_node"]) == (16, 2)


def ended(number, status=None, code=None, exit_code=None):
    result = None if status is None else {"text": f"from {number}", "fields": {}, "status": status}
    return RankState(number, False, [Finding("error", code, "m", "f")] if code else [], result, exit_code)


class FakeNode:
    def __init__(self, *ranks):
        self.ranks, self.calls = list(ranks), []

    def state(self):
        return NodeState(self.ranks, "kill" in self.calls or not any(rank.is_alive for rank in self.ranks))

    def stop(self):
        self.calls.append("stop")

    def kill(self):
        self.calls.append("kill")


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([ended(0, 0), ended(1, 0)], (0, [], None)),
        ([ended(0, 1, "rank-lost"), ended(1, 2, "file-missing")], (2, ["file-missing"], None)),
        ([ended(0, 1, "rank-lost"), ended(1, 1, "rank-crashed")], (1, ["rank-crashed"], None)),
        ([ended(0, 1, "rank-crashed"), ended(1, exit_code=-9)], (1, ["rank-lost"], None)),
        ([ended(0, 143, "interrupted"), ended(1, exit_code=-11)], (1, ["rank-lost"], None)),
        ([ended(0, exit_code=-15), ended(1, exit_code=7)], (1, ["rank-lost"], None)),
        ([ended(0, 0), ended(1)], (1, ["rank-lost"], None)),
        ([ended(0, None, "rank-stalled", 1), ended(1, exit_code=-9)], (1, ["rank-stalled"], None)),
        ([ended(0, 143, "interrupted"), ended(1, 143, "interrupted")], (0, [], signal.SIGTERM)),
    ],
)
def test_the_cause_is_reported_and_not_the_failures_that_follow_from_it(ranks, expected):
    ending = supervision.supervise([FakeNode(*ranks)], StopRequest(), Console())
    assert (ending.outcome.status, [error.code for error in ending.errors], ending.signal_number) == expected


def test_a_rank_that_hangs_after_a_failure_is_stopped_and_then_killed(monkeypatch):
    monkeypatch.setattr(supervision, "_STOP_SECONDS", 0)
    monkeypatch.setattr(supervision, "_KILL_SECONDS", 0.3)
    node = FakeNode(ended(0, 1, "rank-stalled"), RankState(1, True, [], None, None))
    assert supervision.supervise([node], StopRequest(), Console()).errors[0].code == "rank-stalled"
    assert (node.calls[0], node.calls[-1]) == ("stop", "kill")


@pytest.mark.parametrize(
    ("values", "node", "bundle"),
    [
        ({}, {"CPU": 64, "GPU": 8}, {"CPU": 8, "GPU": 8}),
        ({"ray_cpus_per_rank": 2}, {"CPU": 64, "NPU": 16}, {"CPU": 16, "NPU": 8}),
        ({"accelerator": "npu"}, {"CPU": 64, "GPU": 8, "NPU": 8}, {"CPU": 8, "NPU": 8}),
        ({"use_cpu": True}, {"CPU": 64, "GPU": 8}, {"CPU": 8}),
    ],
)
def test_ray_reserves_whole_nodes_of_the_right_device(values, node, bundle):
    settings = settings_of(launcher="ray", nnodes=2, nproc_per_node=8, **values)
    demand = Demand.of(settings, [{"CPU": 2}, node, node])
    assert demand.bundle == bundle
    demand.require([{"CPU": 2}, node, node])
    with pytest.raises(InputError, match="resources-short"):
        demand.require([{"CPU": 2}, {name: 2 * amount for name, amount in node.items()}])


def test_a_wrong_ray_address_is_refused_before_ray_is_imported():
    run = {"model_name_or_path": "m", "data_file_paths": "d", "output_dir": "o", "launcher": "ray"}
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{not_listening.getsockname()[1]}", "head", "head:port", "http://head:8265"):
            result = command("train", **run, ray_address=address)
            assert (result.status, result.error["code"]) == (2, "ray-unreachable")
    assert command("config", **run, ray_address="local", nnodes=2).error["code"] == "settings-conflict"
    assert command("config", ray_max_restarts=1).codes() == ["setting-no-effect"]


def test_files_are_shipped_with_the_modules_that_they_import(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    files = {"r.py": "import os, near\nfrom kit.deep import x", "near.py": "import r, far", "far.py": ""}
    files |= {"kit/deep.py": "", "kit/key.txt": "", "unrelated.py": "", "game.py": "syntax error", "t.jinja": ""}
    os.mkdir("kit")
    for name, text in files.items():
        Path(name).write_text(text)
    settings = {"output_dir": "run", "reward_funcs": ["format", "r.py:a", "r.py", "absent.py"], "env": "game.py:G"}
    settings |= {"chat_template": "t.jinja", "format_prompt": "math", "deepspeed": "zero3", "model_adapter": None}
    settings |= {"env_classes": {"a": "maze", "b": "game.py:B"}}
    game, reward, template = shipping.shipments(settings)
    assert set(reward.beside) == {"near.py", "far.py", "kit/deep.py"} and reward.is_here()
    assert shipping.redirected(settings, [game, reward, template]) == {
        "reward_funcs": ["format", f"{reward.destination}:a", reward.destination, "absent.py"],
        "env": f"{game.destination}:G",
        "env_classes": {"a": "maze", "b": f"{game.destination}:B"},
        "chat_template": template.destination,
    }
    reward.unpack()
    assert (Path(reward.destination).expanduser().parent / "near.py").read_text() == files["near.py"]
    Path("far.py").write_text("#" * shipping.MAX_BYTES)
    assert not reward.is_here()
    with pytest.raises(InputError, match="file-too-large"):
        shipping.shipments(settings)
