import pytest

from tests.support.running import REWARDS, succeed


@pytest.fixture(scope="session")
def job(tiny, mixed):
    """Three prompts per step, from rows with zero, one and two images, so that two ranks never have equal work."""
    return {
        "model_name_or_path": tiny("qwen2_5_vl"),
        "data_file_paths": mixed,
        "reward_funcs": f"{REWARDS}:spread",
        "question_template": "{Question}",
        "prompts_per_step": 3,
        "num_generations": 4,
        "per_device_train_batch_size": 3,
        "max_completion_length": 8,
        "logprob_chunk_size": 10,
        "learning_rate": 1e-3,
        # With the default epsilon, rounding noise in a gradient that should be zero moves the weight by a full
        # step.
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "beta": 0.04,
        "lr_scheduler_type": "constant",
        "max_steps": 3,
        "use_cpu": True,
    }


@pytest.fixture(scope="session")
def alone(job, tmp_path_factory):
    """alone(**changes) trains `job` with those changes in one process, and returns the run's folder."""
    folders = {}

    def run(**changes):
        if (key := repr(sorted(changes.items()))) not in folders:
            folder = tmp_path_factory.mktemp("alone")
            succeed("train", **job | changes, output_dir=folder)
            folders[key] = folder
        return folders[key]

    return run
