"""Assertions that a run took the same code paths as on a GPU."""

from tests.support.rows import read_jsonl

# The limit on the mean gap between the sampler's and the learner's log-probs. bf16 rounding explains this much.
BF16_GAP = 0.01
# The note about Qwen3.5's optional kernel packages, which cannot load without a GPU.
_ABSENT_PACKAGES = "much slower on a GPU without"


def assert_trained_in_bf16(result, folder, gap=BF16_GAP):
    assert result.status == 0, result.stderr
    assert "on cuda:0 in bfloat16" in result.stderr
    fallbacks = [one["message"] for one in result.json["findings"] if one["code"] == "kernel-fallback"]
    assert all(_ABSENT_PACKAGES in message for message in fallbacks), result.stderr
    steps = read_jsonl(folder / "metrics.jsonl")
    assert steps
    for step in steps:
        assert step["grad_norm"] > 0 and step["weights_changed"] > 0 and "memory/device_peak_gb" in step
        assert step["sampler_gap"] < gap


def assert_shared_prompts(record):
    """Decoding was replayed from graphs, and the model's attention was the variable-length kernel."""
    assert record.counts["replays"] >= record.counts["captures"] > 0
    assert record.counts["varlen_in_model"] > 0
