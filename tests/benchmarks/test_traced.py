from dataclasses import replace

import pytest
import torch
from vlm_grpo.config.components import SamplingConfig
from vlm_grpo.generation.builtin import batch_size

from tests.benchmarks.long_sequence import activations_gb, case_of
from tests.benchmarks.traced import CASES, peaks
from tests.benchmarks.traced_device import META, tracing
from tests.benchmarks.traced_run import traced_run

_ALWAYS = ("Qwen3-VL-8B, QLoRA", "Qwen2.5-VL-3B, full, large images", "Qwen3.5-4B, LoRA")


def test_the_meter_counts_live_storages_and_kernels():
    with tracing() as meter, meter.measuring() as cost:
        first = torch.empty(1000, 1000, device=META)
        second = (first @ first).T.relu_()
        del first
        assert meter.live == second.nbytes
    assert (cost.peak_gb, cost.kernels) == (0.008, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name if name in _ALWAYS else pytest.param(name, marks=pytest.mark.exhaustive) for name in CASES]
)
def test_the_estimate_is_within_a_tenth_of_the_trace(name):
    """With four layers, the weights hide less of an error in the activations than they do at full depth."""
    case = replace(CASES[name], layers=4)
    estimate = case.estimate()
    assert (estimate.sampling_peak / 1e9, estimate.update_peak / 1e9) == pytest.approx(peaks(case), rel=0.1)


@pytest.mark.slow
def test_splitting_a_long_sequence_four_ways_divides_its_activations():
    whole, split = (activations_gb(case_of(size, layers=4, use_peft=True)) for size in (1, 4))
    assert 0.2 < split / whole < 0.35


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3-VL-8B, LoRA, 128 replies at once", "Qwen3.5-4B, LoRA"])
def test_the_estimate_sizes_the_decoding_batch_as_the_sampler_does(name, monkeypatch):
    case = CASES[name]
    case = replace(case, layers=4, values=case.values | {"sampling_batch_size": None, "prompts_per_step": 64})
    settings, prompt = case.settings, len(case.prompt(case.family()))
    rows = {}
    with traced_run(case) as run:
        run.start_optimizer()
        for device_gb in (4, 6, 7, 9, 80):
            monkeypatch.setattr(batch_size, "_free_bytes", lambda _, gb=device_gb: (gb - 1) * 1e9 - run.meter.live)
            size = batch_size.batch_size(
                run.learner.policy,
                SamplingConfig.of(settings),
                [settings.num_generations],
                prompt,
                settings.max_completion_length,
            )
            rows[device_gb] = max(size.rows, settings.num_generations)
    assert {gb: case.estimate(gb).decoded_replies for gb in rows} == rows and len(set(rows.values())) > 2
