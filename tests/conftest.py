import contextlib
import gc
import os
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.rows import mixed_rows
from tests.support.running import REWARDS

# Tiny models gain nothing from threads, and a process without them can be forked.
os.environ["OMP_NUM_THREADS"] = "1"
# torch and transformers bring a million objects, which the collector would walk again and again.
gc.set_threshold(100_000, 50, 100)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200, database=None)
settings.load_profile("seeded")

# These start first, so that no core is left waiting for one at the end.
LONGEST = (
    "test_older_transformers",
    "test_families_on_vllm",
    "test_real_vllm",
    "test_same_update",
    "test_on_machines",
    "test_algorithms_in_training",
    "test_failures",
)


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run the tests marked exhaustive")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("exhaustive"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    items.sort(key=lambda item: item.path.stem not in LONGEST)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")
        torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(model_type) is the folder of a tiny model."""
    from tests.support.tiny_models import save_tiny_model

    return cache(lambda model_type, seed=0: save_tiny_model(model_type, tmp_path_factory.mktemp("model"), seed))


@pytest.fixture(scope="session")
def mixed(tmp_path_factory):
    return mixed_rows(tmp_path_factory.mktemp("rows"))


@pytest.fixture
def run(tiny, mixed, tmp_path):
    """The settings of a short run."""
    return {
        "model_name_or_path": tiny("qwen2_5_vl"),
        "data_file_paths": mixed,
        "output_dir": tmp_path / "run",
        "reward_funcs": f"{REWARDS}:spread",
        "question_template": "{Question}",
        "prompts_per_step": 2,
        "num_generations": 4,
        "max_completion_length": 6,
        "learning_rate": 1e-3,
        "max_steps": 2,
        "use_cpu": True,
    }


@pytest.fixture(scope="session")
def shared():
    if "VLM_GRPO_SHARED" not in os.environ:
        pytest.skip("VLM_GRPO_SHARED does not name the folder of real pictures and upstream commands")
    return Path(os.environ["VLM_GRPO_SHARED"])


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """Runs a command on two ranks, or more, in a network namespace."""
    from tests.support.ranks import Ranks

    with contextlib.closing(Ranks(tmp_path_factory)) as started:
        yield started
