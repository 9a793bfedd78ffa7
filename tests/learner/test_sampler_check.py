"""If the sampler's log-probs differ from the learner's, the run stops before its first update."""

import math

import pytest
from vlm_grpo.config.components import SamplerCheckConfig
from vlm_grpo.generation.builtin.sampler import BuiltinSampler
from vlm_grpo.training.learner.sampler_check import gap_limit

from tests.support.running import command, metrics_of, settings_of, succeed


@pytest.fixture
def shift(monkeypatch):
    """Shifts the sampler's log-probs for the prompts where `applies` is true."""

    def install(amount, applies=lambda prompt: True):
        sample = BuiltinSampler.sample

        def shifted(*arguments):
            groups = sample(*arguments)
            for completion in (one for group in groups if applies(group.prompt) for one in group.completions):
                completion.sampler_logprobs = [value + amount for value in completion.sampler_logprobs]
            return groups

        monkeypatch.setattr(BuiltinSampler, "sample", shifted)

    return install


@pytest.mark.parametrize(
    ("applies", "cause"),
    [(lambda prompt: True, "output heads"), (lambda prompt: prompt.media, "images differently")],
)
def test_a_mismatch_stops_the_run_with_the_likely_cause_and_saves_nothing(run, shift, applies, cause):
    shift(0.05, applies)
    result = command("train", **run | {"prompts_per_step": 6})
    assert (result.status, result.error["code"]) == (1, "sampler-mismatch")
    assert cause in result.error["message"] and "; or " not in result.error["message"]
    assert not list(run["output_dir"].glob("checkpoint-*")) and not list(run["output_dir"].glob("*.safetensors"))


def test_a_resumed_run_is_checked_too_and_an_intended_gap_can_be_allowed(run, shift):
    succeed("train", **run | {"max_steps": 1})
    shift(0.05)
    assert command("train", **run, resume_from_checkpoint=True).error["code"] == "sampler-mismatch"
    assert "sampler-gap" in succeed("train", **run, resume_from_checkpoint=True, max_sampler_gap=0.1).codes()
    assert len(metrics_of(run)) == 2


def test_a_step_with_nothing_to_learn_is_checked(run, shift):
    shift(0.05)
    run |= {"reward_funcs": run["reward_funcs"].replace("spread", "constant"), "beta": 0}
    assert command("train", **run).error["code"] == "sampler-mismatch"


@pytest.mark.parametrize(
    ("values", "exact", "limit"),
    [
        ({}, True, 0.01),
        ({"temperature": 0.5}, False, 0.4),
        ({"rollout": "builtin", "top_k": 5}, True, 0.01),
        ({"rollout": "vllm", "top_p": 0.9}, False, 0.2 - math.log(0.9)),
        ({"rollout": "vllm", "top_k": 5}, False, math.inf),
        ({"rollout": "vllm", "top_k": 5, "max_sampler_gap": 0.5}, False, 0.5),
        ({"max_sampler_gap": 0}, True, math.inf),
    ],
)
def test_the_limit_allows_for_precision_temperature_and_vllms_filters(values, exact, limit):
    assert gap_limit(SamplerCheckConfig.of(settings_of(**{"temperature": 1} | values)), exact) == pytest.approx(
        limit
    )
