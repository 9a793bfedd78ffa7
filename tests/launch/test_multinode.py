import json
import os
import shlex
import subprocess
import sys

import psutil
import pytest
from hypothesis import given
from hypothesis import settings as property_settings
from hypothesis import strategies as st
from vlm_grpo.config.schema import Settings
from vlm_grpo.launch.variables import adopt_scheduler, slurm_rank
from vlm_grpo.resolver.resolve import resolve

from tests.support.network import isolated
from tests.support.running import command, flags
from tests.support.vllm import free_port

RUN = flags(model_name_or_path="org/model", data_file_paths="a b.jsonl", output_dir="runs/x")
TWO = "gpu-a: 10.0.0.1\ngpu-b: 10.0.0.2\n"


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    path = tmp_path_factory.mktemp("cluster") / "hosts.yaml"

    def render(hosts=TWO, *words, settings=RUN, encoding="utf-8", **options):
        path.write_text(hosts, encoding=encoding)
        return command("multinode", "--hosts", path, *flags(**options), *words, "--", *settings)

    return render


def as_a_rank_gets_it(line):
    """Pass the command line through bash, and then through torchrun's own parser and macros."""
    from torch.distributed.elastic.utils import macros
    from torch.distributed.run import parse_args

    words = subprocess.check_output(["bash", "-c", f"torchrun() {{ printf '%s\\0' \"$@\"; }}; {line}"])
    options = parse_args(words.decode().split("\0")[:-1])
    return options, macros.substitute(options.training_script_args, "0")


def test_each_node_gets_its_rank_and_the_batch_covers_the_cluster(render):
    result = render(nproc_per_node=8, master_port=12345, settings=[*RUN, "--gradient_accumulation_steps", "2"])
    assert (result.json["batch"]["ranks"], result.json["batch"]["prompts_per_step"]) == (16, 32)
    for rank, node in enumerate(result.json["nodes"]):
        options, words = as_a_rank_gets_it(node["command"])
        assert (options.node_rank, options.nnodes, options.nproc_per_node) == (rank, "2", "8")
        assert (options.master_addr, options.master_port, words[:6]) == ("10.0.0.1", 12345, RUN)
    assert [node["node_rank"] for node in render(node="gpu-b").json["nodes"]] == [1]
    assert "gpu-b" in render(node="gpu_b").error["fix"]


@property_settings(max_examples=25)
@given(st.lists(st.sampled_from([*"$'\"\\` ;{}\n\x1bé*", "$$", "local_rank", "$(id)"])).map("".join))
def test_any_text_reaches_the_ranks_unchanged(render, text):
    words = [*RUN, "--run_name", f"a{text}"]
    line = render(settings=words).json["nodes"][0]["command"]
    assert line.isprintable() and as_a_rank_gets_it(line)[1] == words


def test_torchrun_mistakes_no_setting_for_one_of_its_own_options():
    words = [f"--{name}" for name in Settings.model_fields]
    assert as_a_rank_gets_it(f"torchrun -m vlm_grpo.train {' '.join(words)}")[1] == words


@pytest.mark.parametrize(
    ("hosts", "line", "said"),
    [
        ("a: 10.0.0.1\na: 10.0.0.2", 2, "also on line 1"),
        ("a: Node1\nb: node1", 2, "also on line 1"),
        ("a: fd00::1\nb: fd00:0::1", 2, "also on line 1"),
        ("a: 127.0.1.1\nb: 10.0.0.2", 1, "master's address"),
        ("a: localhost\nb: 10.0.0.2", 1, "loopback"),
        ("a: 10.0.0.1\nb: '::1'", 2, "loopback"),
        ("a: 10.0.0.1:29500", 1, "not an address"),
        ("a: 10.0.0.256", 1, "not an address"),
        ("a: x; reboot", 1, "not an address"),
        ('"a\\nreboot": 10.0.0.1', 1, "not a node's name"),
        ("a: {address: h1, devices: 8}\nb: {address: h2, devices: 4}", 2, "unequal"),
        ("a: {address: h1, devices: 0}", 1, "does not describe"),
        ("a: {adress: h1}", 1, "does not describe"),
        ("a:", 1, "does not describe"),
        ("a: [", 1, "not valid YAML"),
        ("- 10.0.0.1", None, "not a map"),
        ("", None, "not a map"),
    ],
)
def test_a_bad_host_map_is_refused_with_its_line(render, hosts, line, said):
    result = render(hosts)
    assert (result.status, result.error["code"], result.error.get("line")) == (2, "bad-hosts", line)
    assert said in result.error["message"] and "nodes" not in result.json


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_host_map_may_have_a_bom_crlf_comments_and_unusual_names(render, encoding):
    result = render("\r\n# rack 1\r\nno: {address: fd00::1, devices: 4}\r\n02: 10.0.0.2\r\n", encoding=encoding)
    assert [node["name"] for node in result.json["nodes"]] == ["no", "02"] and result.json["batch"]["ranks"] == 8
    assert as_a_rank_gets_it(result.json["nodes"][1]["command"])[0].master_addr == "[fd00::1]"


@pytest.mark.parametrize(
    ("words", "settings", "code"),
    [
        (["--master_port", "65536"], RUN, "bad-argument"),
        (["--master_port", "0"], RUN, "bad-argument"),
        (["--beta", "0"], RUN, "bad-argument"),
        (["--sbatch", "--node", "gpu-a"], RUN, "bad-argument"),
        (["--vllm_nodes", "1"], RUN, "bad-argument"),
        (["--sbatch", "--vllm_nodes", "2"], RUN, "bad-argument"),
        (["--sbatch", "--gpus_per_server", "2"], RUN, "bad-argument"),
        (["--sbatch", "--vllm_nodes", "1", "--gpus_per_server", "3"], RUN, "bad-argument"),
        (["--sbatch", "--vllm_nodes", "1", "--vllm_options", "'open"], RUN, "bad-argument"),
        (["--sbatch", "--vllm_nodes", "1"], [*RUN, "--rollout", "builtin"], "bad-argument"),
        (["--max_requeues", "3"], RUN, "bad-argument"),
        (["--nnodes", "3"], RUN, "settings-conflict"),
        (["--nproc_per_node", "8"], [*RUN, "--nproc_per_node", "4"], "settings-conflict"),
        ([], [*RUN, "--launcher", "ray"], "settings-conflict"),
        (["--nproc_per_node", "3"], [*RUN, "--per_device_train_batch_size", "1"], "batch-not-divisible"),
        ([], RUN[2:], "setting-missing"),
    ],
)
def test_bad_options_print_no_command(render, words, settings, code):
    result = render(TWO, *words, settings=settings)
    assert (result.status, result.error["code"]) == (2, code)


def test_one_host_may_be_loopback_and_one_rank_per_node_is_noted(render):
    assert render("here: 127.0.0.1").codes() == ["one-rank-a-node"]
    assert render(nproc_per_node=1).codes() == []


def test_a_flat_arguments_file_becomes_flags_that_mean_the_same(render, tmp_path):
    values = {
        "model_name_or_path": "org/model",
        "output_dir": "runs/x",
        "data_file_paths": ["a.jsonl", "b.jsonl"],
        "bf16": True,
        "shuffle": False,
        "reward_funcs": ["accuracy", "format"],
        "run_name": "data.a=--b",
        "processor_kwargs": {"a": False},
        "top_k": -1,
        "max_pixels": None,
        "report_to": [],
        "beta": 0.5,
    }
    (path := tmp_path / "args.yaml").write_text(json.dumps(values, indent=1))
    result = render(args_file=path, settings=["--beta", "0"])
    _, words = as_a_rank_gets_it(result.json["nodes"][0]["command"])
    assert str(path) not in words
    assert resolve(words).settings == resolve(["--config", str(path), "--beta", "0"]).settings
    for text, code in (("\nlearning_rat: 1", "setting-unknown"), ("\nenv: {WANDB_API_KEY: secret}", "bad-config")):
        path.write_text(text)
        result = render(args_file=path)
        assert (result.error["code"], result.error["line"]) == (code, 2) and "secret" not in result.stderr


def test_the_sbatch_file_starts_one_task_per_device(render, tmp_path):
    words = [*RUN, "--run_name", "my $$run\n#SBATCH --x"]
    text = render(TWO, "--sbatch", nproc_per_node=8, settings=words).json["sbatch"]
    assert [line.removeprefix("#SBATCH --") for line in text.splitlines() if line.startswith("#SBATCH")] == [
        *("job-name=my-run-SBATCH---x", "nodes=2", "nodelist=gpu-a,gpu-b", "ntasks-per-node=8"),
        *("cpus-per-task=4", "gres=gpu:8", "signal=TERM@600", "open-mode=append", "requeue"),
    ]
    script = f"srun() {{ printf '%s\\0' \"$@\"; }}\n{text}"
    started = subprocess.check_output(["bash", "-c", script], env=os.environ | {"SLURM_CPUS_PER_TASK": "6"})
    assert started.decode().split("\0")[:-1] == ["--cpus-per-task=6", "python", "-m", "vlm_grpo.train", *words]
    anywhere = command("multinode", "--sbatch", "--nnodes", 4, "--", *RUN, "--use_cpu").json["sbatch"]
    assert "--nodes=4" in anywhere and "nodelist" not in anywhere and "gres" not in anywhere


@pytest.mark.parametrize(
    ("status", "restarts", "requeues"),
    [(143, 0, True), (143, 2, True), (143, 3, False), (0, 0, False), (1, 0, False)],
)
def test_only_a_job_that_sigterm_stopped_requeues_itself(status, restarts, requeues):
    text = command("multinode", "--sbatch", "--max_requeues", 3, "--", *RUN).json["sbatch"]
    script = f'srun() {{ return {status}; }}\nscontrol() {{ echo "$@"; }}\n{text}'
    variables = {"SLURM_CPUS_PER_TASK": "4", "SLURM_JOB_ID": "77"}
    variables |= {"SLURM_RESTART_COUNT": str(restarts)} if restarts else {}
    done = subprocess.run(["bash", "-c", script], env=os.environ | variables, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "requeue 77\n" * requeues)


@pytest.mark.parametrize(
    "setting",
    [
        "--overwrite_output_dir",
        "--save_only_model",
        "--resume_from_checkpoint=false",
        "--resume_from_checkpoint=a/checkpoint-5",
    ],
)
def test_a_job_that_would_not_continue_from_its_newest_checkpoint_is_never_requeued(setting):
    result = command("multinode", "--sbatch", "--", *RUN, setting)
    assert "no-requeue" in result.codes()
    assert "#SBATCH --no-requeue" in result.json["sbatch"] and "scontrol" not in result.json["sbatch"]


SLURM_COMMANDS = """
scontrol() { if [[ $2 == hostnames ]]; then printf '%s\\n' a b c; else echo "  NodeAddr=127.0.0.1 Port=1"; fi; }
srun() {
    echo "$*" >>calls
    [[ $* == *vllm-server* ]] || return 0
    echo $BASHPID >server
    exec $SERVER
}
"""


@pytest.mark.parametrize("starts", [True, False])
def test_a_job_starts_awaits_and_stops_its_servers(tmp_path, starts):
    options = ["--nnodes", 2, "--nproc_per_node", 2, "--vllm_nodes", 1, "--gpus_per_server", 2]
    text = command("multinode", "--sbatch", *options, "--vllm_options=--seed 1", "--", *RUN).json["sbatch"]
    server = f"{sys.executable} -m http.server --bind 127.0.0.1 10016" if starts else "false"
    variables = {"SLURM_CPUS_PER_TASK": "4", "SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "-", "SERVER": server}
    variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    script = isolated(["bash", "-c", SLURM_COMMANDS + text])
    done = subprocess.run(script, env=os.environ | variables, cwd=tmp_path, capture_output=True, text=True)

    serving, *training = (tmp_path / "calls").read_text().splitlines()
    assert "#SBATCH --nodes=3" in text and "--nodelist=c --nodes=1 --ntasks=1" in serving
    assert "--port 10016 --gpus_per_server 2 --vllm_options=--seed 1 --" in serving
    assert not psutil.pid_exists(int((tmp_path / "server").read_text()))
    if starts:
        assert done.returncode == 0 and "--nodes=2 --ntasks=4 --nodelist=a,b" in training[0]
        assert training[0].endswith("--rollout vllm_server --vllm_server_urls http://127.0.0.1:10016")
    else:
        assert (done.returncode, training) == (1, []) and "did not start" in done.stderr


def test_a_server_gets_the_settings_of_the_run_and_its_share_of_the_gpus(tiny, tmp_path, monkeypatch):
    (tmp_path / "vllm").write_text(f'#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES $*" >{tmp_path}/started')
    (tmp_path / "vllm").chmod(0o755)
    for name, value in {"PATH": tmp_path, "CUDA_VISIBLE_DEVICES": "4,5,6,7", "SLURM_LOCALID": 1}.items():
        monkeypatch.setenv(name, str(value))
    settings, port = ["--model_name_or_path", tiny("qwen3_vl"), "--max_pixels", 4096], free_port()

    assert command("vllm-server", "--port", port - 1, "--gpus_per_server", 2, "--", *settings).status == 0
    started = (tmp_path / "started").read_text()
    assert started.startswith("6,7 serve") and '"longest_edge": 4096' in started and "--dtype bfloat16" in started
    assert f"--port {port} --tensor-parallel-size 2" in started
    assert command("vllm-server", "--gpus_per_server", 4, "--", *settings).error["code"] == "device-missing"


def test_the_servers_of_a_job_accept_the_settings_of_its_ranks(tiny, tmp_path, monkeypatch):
    """This batch divides into groups only on the job's four ranks."""
    settings = [*RUN, "--model_name_or_path", tiny("qwen3_vl"), "--max_staleness", 1, "--use_cpu"]
    settings += ["--per_device_train_batch_size", 2, "--num_generations", 8]
    text = command(
        "multinode", "--sbatch", "--nnodes", 2, "--nproc_per_node", 2, "--vllm_nodes", 1, "--", *settings
    )
    (line,) = [line for line in text.json["sbatch"].splitlines() if "vllm-server" in line]
    (tmp_path / "vllm").write_text("#!/bin/sh\n")
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    words = shlex.split(line.replace("$host", "127.0.0.1").replace("$port", str(free_port())))
    assert command(*words[3:-1]).status == 0


BATCH_SHELL = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "8", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
TASK = BATCH_SHELL | {
    "SLURM_STEP_ID": "1",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2)",
    "SLURM_STEP_NODELIST": "r[2-3]gpu[07,09-10],big",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "2",
}


def test_a_task_of_srun_is_a_rank():
    rank = slurm_rank(TASK)
    assert [rank[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")] == [
        "6",
        "8",
        "2",
        "4",
    ]
    assert rank["MASTER_ADDR"] == "r2gpu07" and rank != slurm_rank(TASK | {"SLURM_STEP_ID": "2"})
    assert slurm_rank(TASK | {"MASTER_ADDR": "ib0", "MASTER_PORT": "5"}) == rank | {
        "MASTER_ADDR": "ib0",
        "MASTER_PORT": "5",
    }


@pytest.mark.parametrize(
    "variables", [BATCH_SHELL, TASK | {"SLURM_PTY_PORT": "1"}, TASK | {"SLURM_STEP_NUM_TASKS": "1"}]
)
def test_a_shell_or_a_lone_task_is_not_a_rank(variables):
    assert slurm_rank(variables) == {}


def test_under_srun_every_task_is_a_rank_unless_torchrun_starts_the_ranks(monkeypatch):
    for own, ranks in (({}, 8), ({"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8", "LOCAL_RANK": "0"}, 16)):
        monkeypatch.setattr(os, "environ", TASK | {"MASTER_ADDR": "127.0.0.1"} | own)
        adopt_scheduler()
        assert resolve([]).batch.ranks == ranks


def test_unequal_tasks_are_refused(monkeypatch):
    monkeypatch.setattr(os, "environ", TASK | {"SLURM_STEP_TASKS_PER_NODE": "3(x2),2"})
    assert command("train", *RUN).error["code"] == "bad-cluster"
