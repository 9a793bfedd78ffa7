"""Short ways to build the trainer's parts and to run its commands."""

import contextlib
import io
import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from vlm_grpo.config.components import DataConfig, DeviceConfig, SamplingConfig

from tests.support.rows import read_jsonl

ROOT = Path(__file__).resolve().parents[2]
REWARDS = ROOT / "tests/support/rewards.py"
PROGRAM = [sys.executable, "-m", "vlm_grpo"]


def flags(**values):
    words = []
    for name, value in values.items():
        if value is not None:
            parts = value if isinstance(value, list) else [json.dumps(value) if isinstance(value, dict) else value]
            words += [f"--{name}", *map(str, parts)]
    return words


def exhaustive(*values):
    """Parameters that run only with --exhaustive, which keeps the whole suite within its time."""
    return [pytest.param(value, marks=pytest.mark.exhaustive) for value in values]


def settings_of(**values):
    from vlm_grpo.resolver.resolve import resolve

    return resolve(flags(**values)).settings


@dataclass
class Result:
    status: int
    json: dict
    stderr: str

    def codes(self, level=None):
        return [f["code"] for f in self.json["findings"] if level in (None, f["level"])]

    @property
    def error(self):
        """The one error."""
        (finding,) = [f for f in self.json["findings"] if f["level"] == "error"]
        assert finding["fix"]
        return finding


def command(*words, **values):
    from vlm_grpo.cli.main import main

    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([*map(str, words), *flags(**values), "--json"])
    result = Result(status, json.loads(out.getvalue()), err.getvalue())
    assert result.json["ok"] == (status == 0)
    return result


def succeed(*words, **values):
    result = command(*words, **values)
    assert result.status == 0, result.stderr
    return result


class Parts:
    """A learner and a sampler on the rows of one file."""

    def __init__(self, model, rows, **values):
        from vlm_grpo.data.dataset import open_training_rows
        from vlm_grpo.generation.builtin.sampler import BuiltinSampler
        from vlm_grpo.models.device import choose_placement
        from vlm_grpo.training.model_setup import load_learner, open_model

        defaults = {"question_template": "{Question}", "num_generations": 4, "max_completion_length": 12}
        defaults |= {"prompts_per_step": 1, "use_cpu": True}
        self.settings = settings = settings_of(model_name_or_path=model, data_file_paths=rows, **defaults | values)
        source, self.encoder = open_model(settings)
        self.learner, _ = load_learner(
            settings, source, self.encoder, choose_placement(DeviceConfig.of(settings), print)
        )
        self.policy = self.learner.policy
        self.sampler = BuiltinSampler(self.policy, self.encoder, SamplingConfig.of(settings))
        with contextlib.closing(open_training_rows(DataConfig.of(settings))) as dataset:
            self.examples = list(dataset)
        self.prompts = [self.encoder.encode(example) for example in self.examples]

    def sample(self, slots=None, step=0):
        from vlm_grpo.generation.sampler import Request

        slots = range(len(self.prompts)) if slots is None else slots
        requests = [Request(self.prompts[s], self.settings.num_generations, (0, step, s)) for s in slots]
        groups = self.sampler.sample(requests, step)
        for group in groups:
            for index, completion in enumerate(group.completions):
                completion.advantage = (-1.0, 0.5, 1.5, -0.7)[index % 4]
        return groups

    def gradients(self, groups):
        from vlm_grpo.training.learner.advantages import gap_metrics

        self.learner.score_with_reference(groups)
        losses = self.learner.accumulate_gradients(groups)
        if any(c.old_logprobs for group in groups for c in group.completions):
            losses |= gap_metrics(groups)
        return losses, {name: master.grad for name, master in self.learner.optimizer.masters.items()}

    def disturb(self):
        """Move the policy off its reference, and LoRA off zero, where half of its gradients vanish."""
        import torch

        generator = torch.Generator().manual_seed(1)
        with torch.no_grad():
            for weight in self.policy.trainable().values():
                weight += 0.01 * torch.randn(weight.shape, generator=generator).to(weight.device)
        self.policy.features.weights_changed()
        return self


def weights_of(folder):
    from safetensors.torch import load_file

    files = sorted(Path(folder).glob("model*.safetensors"))
    assert files, folder
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def optimizer_state_of(checkpoint):
    from vlm_grpo.training.checkpoints.weights import OPTIMIZER, stored_state

    return dict(stored_state(Path(checkpoint), OPTIMIZER))


def assert_same_weights(folder, other):
    import torch

    torch.testing.assert_close(weights_of(folder), weights_of(other), rtol=0, atol=0)


def metrics_of(run):
    return read_jsonl(run["output_dir"] / "metrics.jsonl")


def assert_same_gradients(ours, theirs, tolerance=1e-4):
    """Every weight's gradient, relative to its own norm. Some, such as a key's bias, are zero but for rounding."""
    assert ours.keys() == theirs.keys()
    total = sum(float(g.norm()) ** 2 for g in theirs.values() if g is not None) ** 0.5
    assert total > 0
    for name, expected in theirs.items():
        difference = (0 if ours[name] is None else ours[name]) - (0 if expected is None else expected)
        error = float(difference.norm()) if hasattr(difference, "norm") else 0.0
        scale = 0.0 if expected is None else float(expected.norm())
        assert error <= tolerance * scale + 1e-7 * total, name
