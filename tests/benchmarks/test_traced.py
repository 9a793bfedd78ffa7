from dataclasses import replace

import pytest
import torch

from tests.benchmarks.traced import CASES, peaks
from tests.benchmarks.traced_device import META, tracing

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
