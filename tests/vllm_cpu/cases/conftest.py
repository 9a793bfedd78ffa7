import pytest
from vlm_grpo.generation.vllm.remote import Remote

from tests.support.rank_server import run_job
from tests.support.running import command, flags, metrics_of
from tests.support.vllm import IMAGES, KEY, Server, free_port


@pytest.fixture
def run(run, tiny):
    """Three steps of a tiny Qwen3-VL on the same images each time. All weights train, and temperature is not 1."""
    return run | {
        "model_name_or_path": tiny("qwen3_vl"),
        "prompts_per_step": 6,
        "num_generations": 3,
        "min_completion_length": 2,
        "temperature": 0.7,
        "learning_rate": 3e-3,
        "max_steps": 3,
        "beta": 0,
    }


@pytest.fixture
def assert_no_gap():
    def check(run, steps=3):
        rows = metrics_of(run)
        print("sampler_gap:", [row["sampler_gap"] for row in rows])
        assert len(rows) == steps
        assert all(row["sampler_gap"] < 1e-4 and row["grad_norm"] > 0 for row in rows)

    return check


@pytest.fixture
def train_on_two_ranks(tmp_path):
    def train(run, fault=None, status=0, count=2):
        job = {"words": ["train", *flags(**run, engine="fsdp")], "own_words": {}, "fault": fault}
        job["pretend_cuda"] = False
        statuses = run_job(job | {"ranks": count, "logs": tmp_path, "stuck": 0, "timeout": 600})
        assert statuses == [status] * count, [log.read_text() for log in tmp_path.glob("*.err")]

    return train


@pytest.fixture(scope="session")
def started(tiny, mixed, tmp_path_factory):
    """Three servers, started by the command that the trainer advises when it finds none."""
    import vllm.entrypoints.cli.serve
    import vllm.model_executor.models.qwen3_vl
    import vllm.v1.worker.cpu.standalone_model_runner  # noqa: F401

    result = command(
        "train",
        **{"model_name_or_path": tiny("qwen3_vl"), "data_file_paths": mixed, "prompts_per_step": 1, **IMAGES},
        output_dir=tmp_path_factory.mktemp("unserved"),
        vllm_server_urls=f"http://127.0.0.1:{free_port()}",
        vllm_server_timeout=0,
        use_peft=True,  # such servers also accept an update of only the trained weights
    )
    assert (result.status, result.error["code"]) == (2, "vllm-unreachable")
    servers = [Server(result.error["fix"].removeprefix("Start one: ")) for _ in range(3)]
    try:
        for server in servers:
            server.wait()
        yield servers
    finally:
        for server in servers:
            server.kill()


@pytest.fixture
def servers(started, monkeypatch):
    """Every case uses the first server. Each case that kills a server kills a different one of the others."""
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    return started


@pytest.fixture
def intercept(monkeypatch):
    """intercept(hook) runs hook(url, path, options) before each HTTP call. The hook may return the response."""

    def install(hook):
        send = Remote.send

        def send_through_hook(remote, method, path, **options):
            return hook(remote.url, path, options) or send(remote, method, path, **options)

        monkeypatch.setattr(Remote, "send", send_through_hook)

    return install
