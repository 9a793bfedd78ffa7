import pytest

from tests.support.rank_server import run_job
from tests.support.running import flags, metrics_of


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
    def train(run, fault=None, status=0):
        job = {"words": ["train", *flags(**run, engine="fsdp")], "own_words": {}, "fault": fault}
        job["pretend_cuda"] = False
        statuses = run_job(job | {"ranks": 2, "logs": tmp_path, "stuck": 0, "timeout": 600})
        assert statuses == [status] * 2, [log.read_text() for log in tmp_path.glob("*.err")]

    return train
