"""Real torchrun and real Ray, compared with a run in one process."""

import os
import secrets
import signal
import sys
from contextlib import suppress

import pytest
from vlm_grpo.launch.ray_cluster import LOCAL_VARIABLES

from tests.support.nodes import PATIENCE, one_machine, two_machines, wait_until
from tests.support.rows import read_jsonl
from tests.support.running import PROGRAM, REWARDS, ROOT, flags, metrics_of, succeed

pytestmark = pytest.mark.slow

# While the file `hold` exists, the second step waits in this reward.
HELD_REWARD = """
import pathlib, time
from beside import spread as unheld

def spread(completion_ids, **_):
    while pathlib.Path("hold").exists() and pathlib.Path("run/checkpoint-1").exists():
        pathlib.Path("holding").touch()
        time.sleep(0.1)
    return unheld(completion_ids)
"""
SLOW_DISK = """
import os, time

def fsync(descriptor, plain=os.fsync):
    time.sleep(4 * ("/optimizer/shard" in os.readlink(f"/proc/self/fd/{descriptor}")))
    plain(descriptor)

os.fsync = fsync
"""


@pytest.fixture(scope="module")
def settings(tiny, mixed):
    """These settings make two prompts per step only when there are two ranks."""
    return {
        "model_name_or_path": tiny("qwen2_5_vl"),
        "data_file_paths": mixed,
        "output_dir": "run",
        "reward_funcs": f"{REWARDS}:spread",
        "question_template": "{Question} It's $$2, `or` ${local_rank}?",
        "per_device_train_batch_size": 4,
        "num_generations": 4,
        "max_completion_length": 6,
        "learning_rate": 1e-3,
        "max_steps": 3,
        "save_steps": 1,
        "use_cpu": True,
    }


@pytest.fixture(scope="module")
def assert_as_one_process(settings, tmp_path_factory):
    alone = settings | {"output_dir": tmp_path_factory.mktemp("alone"), "prompts_per_step": 2}
    succeed("train", **alone)

    def check(machine):
        ours, theirs = read_jsonl(machine.home / "run/metrics.jsonl"), metrics_of(alone)
        assert all(row["grad_norm"] > 0 for row in theirs)
        for key in ("step", "reward", "grad_norm"):
            assert [row[key] for row in ours] == pytest.approx([row[key] for row in theirs], rel=1e-4)

    return check


@pytest.fixture
def machine():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    with one_machine() as machine:
        yield machine


def train(machine, *words, **values):
    return machine.start(*PROGRAM, "train", "--json", *words, *flags(**values))


def held_reward(folder, home):
    (folder / "beside.py").write_text(REWARDS.read_text())
    (folder / "held.py").write_text(HELD_REWARD)
    (home / "hold").touch()
    return {"reward_funcs": f"{folder}/held.py:spread"}


def test_ctrl_c_reaches_the_ranks_which_save_and_resume(machine, settings, assert_as_one_process, monkeypatch):
    settings = settings | held_reward(machine.home, machine.home)
    launcher = train(machine, **settings, nproc_per_node=2, nnodes=1)
    wait_until((machine.home / "holding").exists, launcher)
    assert machine.listening() == {"127.0.0.1"}
    launcher.send_signal(signal.SIGINT)
    wait_until(lambda: "Waiting for the ranks" in launcher.printed(), launcher)
    (machine.home / "hold").unlink()
    result = launcher.result()
    assert (result.status, result.error["code"]) == (130, "interrupted") and "Traceback" not in result.stderr
    wait_until(lambda: not machine.processes())
    monkeypatch.chdir(machine.home)
    succeed("train", **settings, prompts_per_step=2)
    assert_as_one_process(machine)


def test_the_launcher_waits_for_a_slow_save_after_a_hang_up(machine, settings):
    """The save outlasts the time that the launcher gives ranks after a failure, which is shortened here."""
    (machine.home / "sitecustomize.py").write_text(SLOW_DISK)
    impatient = "import vlm_grpo.launch.supervision as s, vlm_grpo.cli.main as m; s._KILL_SECONDS = 1; m.run()"
    settings = settings | {"max_steps": 500, "save_steps": 500}
    words = ["train", "--json", *flags(**settings, nproc_per_node=2)]
    path = os.pathsep.join([str(machine.home), os.environ.get("PYTHONPATH", "")])
    launcher = machine.start(sys.executable, "-c", impatient, *words, PYTHONPATH=path)
    wait_until((machine.home / "run/metrics.jsonl").exists, launcher)
    for pid in machine.processes():  # as a closing terminal or a scheduler does
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGHUP)
    result = launcher.result()
    assert (result.status, result.error["code"]) == (129, "interrupted"), result.stderr
    steps = len(read_jsonl(machine.home / "run/metrics.jsonl"))
    assert [path.name for path in machine.home.glob("run/checkpoint-*")] == [f"checkpoint-{steps}"]


def test_bad_input_on_the_ranks_is_reported_once_as_their_finding(machine, settings):
    result = train(machine, **settings | {"reward_funcs": "absent.py"}, nproc_per_node=2, nnodes=2).result()
    assert (result.status, result.codes()) == (2, ["fewer-ranks", "file-missing"])
    assert result.stderr.count("[file-missing]") == 1 and "Traceback" not in result.stderr
    assert not (machine.home / "run").exists() and not list(machine.home.glob("vlm-grpo-ranks-*"))


def test_no_rank_outlives_a_killed_launcher(machine, settings):
    (machine.home / "slow.py").write_text("import time\nopen('loading', 'w')\ntime.sleep(9999)")
    launcher = train(
        machine, **settings | {"reward_funcs": "slow.py"}, nproc_per_node=2, reward_plugin_timeout=9999
    )
    wait_until((machine.home / "loading").exists, launcher)
    launcher.kill()
    wait_until(lambda: not machine.processes())
    assert not list(machine.home.glob("vlm-grpo-ranks-*"))


def test_the_rendered_commands_train_together(settings, assert_as_one_process):
    with two_machines() as machines:
        first, second = machines
        checks = [
            machine.start(sys.executable, "-S", ROOT / "scripts/env_check.py", "--json", *flags(**place))
            for rank, machine in enumerate(machines)
            for place in [{"master_addr": first.address, "node_rank": rank, "wait": PATIENCE}]
        ]
        met = [check.result().json["rendezvous"] for check in checks]
        assert (
            met[0]["peers"] == [second.address]
            and [(m["ok"], m["interface"]) for m in met] == [(True, "wire")] * 2
        )

        (first.home / "hosts.yaml").write_text(f"node-a: {first.address}\nnode-b: {second.address}\n")
        script = first.start(
            ROOT / "scripts/render_multinode_torchrun.py", "--hosts=hosts.yaml", "--", *flags(**settings)
        )
        assert script.wait(PATIENCE) == 0
        commands = [line for line in script.printed().splitlines() if line.startswith("torchrun")]
        nodes = [machine.start("bash", "-c", line) for machine, line in zip(machines, commands, strict=True)]
        assert [node.wait(PATIENCE) for node in nodes] == [0, 0], [node.printed() for node in nodes]
        assert_as_one_process(first)


def start_ray(machine, *words):
    options = [
        "--block",
        "--num-cpus=1",
        "--object-store-memory=100000000",
        f"--node-ip-address={machine.address}",
    ]
    no_probes = {name: LOCAL_VARIABLES[name] for name in ("http_proxy", "no_proxy")}
    node = machine.start(
        "ray", "start", *options, *words, **no_probes, PYTHONUNBUFFERED=1, RAY_raylet_start_wait_time_s=PATIENCE
    )
    wait_until(lambda: "Ray runtime started" in node.printed(), node)


def test_a_ray_cluster_ships_the_reward_and_resumes_after_losing_a_worker(settings, assert_as_one_process):
    with two_machines() as (head, worker):
        address = f"{head.address}:6379"
        (head.home / ".ray").mkdir()
        (head.home / ".ray/auth_token").write_text(secrets.token_hex())
        start_ray(head, "--head", "--include-dashboard=false", "--disable-usage-stats")
        start_ray(worker, f"--address={address}")
        settings = settings | {"launcher": "ray", "ray_address": address, "nnodes": 2}
        short = train(head, "trainer.n_gpus_per_node=8", "trainer.logger=[file]", **settings).result()
        assert (short.status, short.error["code"]) == (2, "resources-short") and "8 CPU" in short.error["message"]
        unshared = train(head, **settings | {"output_dir": "private/run"}).result()
        assert (unshared.status, unshared.error["code"]) == (2, "folder-not-shared")

        driver = train(head, **settings | held_reward(head.home / "private", head.home), overwrite_output_dir=True)
        wait_until((head.home / "holding").exists, driver)
        saved = (head.home / "run/checkpoint-1").stat().st_mtime_ns
        worker.kill(b"ray::RayNode", b"vlm_grpo")
        (head.home / "hold").unlink()
        result = driver.result()
        assert (result.status, result.json.get("step")) == (0, 3), result.stderr
        assert result.codes("warning") == ["worker-lost"] and not result.codes("error")
        assert (head.home / "run/checkpoint-1").stat().st_mtime_ns == saved and "Shipping" in result.stderr
        assert_as_one_process(head)


def test_a_local_ray_cluster_stays_on_loopback_and_leaves_nothing(machine, settings):
    # An address that Ray would choose as the node's address, on an interface that is connected to nothing.
    wire = "ip link add w0 type veth peer name w1; ip address add 10.77.0.1/24 dev w0; ip link set w0 up"
    assert machine.start("sh", "-ec", wire).wait() == 0
    (machine.home / "slow.py").write_text("import time\nopen('loading', 'w')\ntime.sleep(9999)")
    driver = train(machine, **settings | {"reward_funcs": "slow.py"}, launcher="ray", nproc_per_node=2)
    wait_until((machine.home / "loading").exists, driver)
    assert machine.listening() == {"127.0.0.1"}
    driver.terminate()
    result = driver.result()
    assert (result.status, result.error["code"]) == (143, "interrupted")
    wait_until(lambda: not machine.processes())
    log = (machine.home / "ray/session_latest/logs/dashboard.log").read_text()
    assert "Usage reporting is disabled" in log and "Please check proxy URL" in log
