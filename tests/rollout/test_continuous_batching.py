"""Waiting groups take the rows of finished replies, and no reply depends on its neighbours."""

import numpy as np
import pytest
import torch
from vlm_grpo.config.components import SamplingConfig
from vlm_grpo.generation.builtin import batch_size, graph_runner
from vlm_grpo.generation.builtin.noise import gumbel_noise, random_bits, random_key
from vlm_grpo.generation.builtin.sampler import BuiltinSampler
from vlm_grpo.generation.sampler import Request
from vlm_grpo.models.group import completions_of

from tests.support.rows import row, write_jsonl
from tests.support.running import Parts, metrics_of, succeed


def sampler_of(parts, **values):
    return BuiltinSampler(parts.policy, parts.encoder, SamplingConfig.of(parts.settings.with_values(**values)))


def assert_same_replies(groups, expected):
    for ours, theirs in zip(completions_of(groups), completions_of(expected), strict=True):
        assert (ours.token_ids, ours.finished) == (theirs.token_ids, theirs.finished)
        assert ours.sampler_logprobs == pytest.approx(theirs.sampler_logprobs, abs=5e-5)


@pytest.mark.parametrize(
    ("family", "schedule", "values"),
    [
        ("qwen2_5_vl", "cpu", {}),
        ("qwen3_5", "cuda", {}),
        ("gemma4", "cuda", {"host_sampling_noise": True}),
        ("idefics3", "cpu", {"replay_decoding": False, "repetition_penalty": 1.3}),
    ],
)
@pytest.mark.slow
def test_groups_that_join_a_running_batch_get_the_replies_that_they_get_alone(
    tiny, mixed, family, schedule, values, monkeypatch
):
    for name in ("steps_per_read", "idle_share", "growth") if schedule == "cuda" else ():
        monkeypatch.setattr(graph_runner.Tapes, name, getattr(graph_runner.CudaGraphs, name))
    parts = Parts(tiny(family), mixed, beta=0, max_completion_length=40, **values)
    requests = [Request(prompt, 2 + slot % 3, (slot,)) for slot, prompt in enumerate(parts.prompts)]
    alone = sampler_of(parts, sampling_batch_size=1)
    refilled = sampler_of(parts, sampling_batch_size=7)
    assert_same_replies(refilled.sample(requests, 0), alone.sample(requests, 0))
    assert refilled.occupancy.tokens == alone.occupancy.tokens
    assert refilled.occupancy.capacity / 7 < alone.occupancy.capacity / 4  # fewer passes


@pytest.mark.slow
def test_refills_keep_a_batch_of_four_groups_at_least_70_percent_full(tiny, mixed):
    lengths = np.random.default_rng(0).geometric(1 / 20, size=16).tolist()
    parts = Parts(tiny("idefics3"), mixed, beta=0, min_completion_length=200, max_completion_length=200)
    sampler = sampler_of(parts, sampling_batch_size=32)
    requests = [Request(parts.prompts[0], 8, (slot,), max_tokens=n) for slot, n in enumerate(lengths)]
    assert [len(group.completions[0].token_ids) for group in sampler.sample(requests, 0)] == lengths
    without_refills = sum(max(lengths[start : start + 4]) - 1 for start in range(0, 16, 4)) * 32
    assert sampler.occupancy.tokens == 8 * (sum(lengths) - 16) < 0.7 * without_refills
    assert sampler.occupancy.tokens / sampler.occupancy.capacity >= 0.7


def test_a_run_logs_its_occupancy(run):
    succeed("train", **run | {"max_steps": 1}, min_completion_length=6, sampling_batch_size=6)
    assert metrics_of(run)[0]["decode_occupancy"] == pytest.approx(4 / 6)  # one group of four fits at a time


@pytest.mark.parametrize("family", ["llava", "gemma2"])
def test_a_family_on_the_plain_path_decodes_several_groups_together(tiny, mixed, family, tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", [row("?" * length) for length in (1, 9, 4)])
    parts = Parts(tiny(family), mixed if family == "llava" else text, beta=0)
    requests = [Request(prompt, 2, (slot,)) for slot, prompt in enumerate(parts.prompts)]
    expected, rows = sampler_of(parts, sampling_batch_size=1).sample(requests, 0), []
    parts.policy.model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    assert_same_replies(parts.sampler.sample(requests, 0), expected)
    assert max(rows) >= 6


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_on_an_accelerator_the_batch_follows_the_free_memory(tiny, mixed, monkeypatch, family):
    parts = Parts(tiny(family), mixed, beta=0)
    monkeypatch.setattr(type(parts.policy), "device", torch.device("cuda"))

    def rows(free_mb, reply=100, **values):
        monkeypatch.setattr(batch_size, "_free_bytes", lambda _: free_mb << 20)
        config = SamplingConfig.of(parts.settings.with_values(**values))
        return batch_size.batch_size(parts.policy, config, [8] * 100, 100, reply).rows

    assert 1 == rows(0) < rows(8, reply=1000) < rows(8) == rows(16) / 2 < rows(10_000) == batch_size.MAX_ROWS
    assert rows(0, sampling_batch_size=100) == 100


def test_the_random_bits_are_those_of_splitmix64():
    def reference(state):
        while True:
            bits = state = (state + 0x9E3779B97F4A7C15) % 2**64
            bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
            yield bits ^ bits >> 31

    for key in (0, -1, random_key((1, 2))):
        ours = random_bits(torch.tensor(key), torch.arange(50)).tolist()
        assert all(bits % 2**64 == other for bits, other in zip(ours, reference(key % 2**64), strict=False))


def test_the_noise_is_gumbel_and_independent_between_seeds_and_positions():
    keys = torch.tensor([random_key((0, sample)) for sample in (0, 1, 0)])
    noise = gumbel_noise(keys, torch.tensor([0, 0, 1]), 50_000)
    uniform = (-(-noise.flatten().double()).exp()).exp().sort().values
    assert noise.isfinite().all() and (uniform - torch.linspace(0, 1, len(uniform))).abs().max() < 0.004
    assert (noise.corrcoef() - torch.eye(3)).abs().max() < 0.02
