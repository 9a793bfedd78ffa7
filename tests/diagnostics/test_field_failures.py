"""What `diagnose` shows for failures that users of other trainers reported."""

import fcntl
import math
import os

import pytest
from vlm_grpo.training.health.monitor import HealthMonitor

from tests.support import logs
from tests.support.logs import RUNS, curve, diagnosed, run_folder, steps_of, traceback
from tests.support.running import settings_of, succeed


def mismatch(tmp_path, counts):
    return diagnosed(
        tmp_path, traceback(f"ValueError: Image features and image tokens do not match{counts}")
    ).error


@pytest.mark.parametrize("counts", [": tokens: 9214, features 9861", ", tokens: 256, features: 1536"])
def test_diagnose_blames_truncation_for_fewer_image_tokens_than_features(tmp_path, counts):
    error = mismatch(tmp_path, counts)
    assert error["code"] == "image-tokens-cut" and "max_prompt_length" in error["fix"]


def test_diagnose_blames_a_split_batch_for_far_more_image_tokens_than_features(tmp_path):
    assert mismatch(tmp_path, ": tokens: 1536, features 512")["code"] == "images-split"


def test_diagnose_says_format_only_when_a_full_format_reward_hides_a_task_reward_near_0(tmp_path):
    result = diagnosed(tmp_path, logs.vlm_r1(steps_of(curve(0.01, 0.01, noise=0.005), [1.0] * 30)))
    assert (result.json["verdict"], result.codes()) == ("format_only", ["format-only"])


def test_diagnose_calls_a_loss_of_0_normal_only_when_there_is_a_learning_signal(tmp_path):
    healthy, no_signal = (diagnosed(tmp_path, logs.vlm_r1(RUNS[name])) for name in ("learning", "no_signal"))
    assert {row["loss"] for row in RUNS["learning"] + RUNS["no_signal"]} == {0}
    assert (healthy.json["verdict"], healthy.codes(), no_signal.json["verdict"]) == ("learning", [], "no_signal")
    assert "loss of 0 is normal" in str(healthy.json["evidence"]) and "normal" not in str(
        no_signal.json["evidence"]
    )


def test_diagnose_points_to_top_k_when_replies_are_identical(tmp_path):
    rows = steps_of(curve(0.4, 0.4), reward_std=0.0, frac_reward_zero_std=1.0)
    assert "top_k" in diagnosed(tmp_path, logs.trl(rows)).json["next"]
    ours = succeed("diagnose", run_folder(tmp_path, [row | {"distinct_completions": 1} for row in rows])).json
    assert ours["verdict"] == "no_signal" and "identical" in ours["summary"] and "top_k" in ours["next"]


def test_diagnose_blames_a_sampled_image_token_for_one_token_too_many(tmp_path):
    error = mismatch(tmp_path, ": tokens: 1153, features 1152")
    assert error["code"] == "image-token-sampled" and "length" not in error["fix"]


@pytest.mark.parametrize(
    ("rollout", "word"), [(None, "share_prompt"), ("vllm", "stale"), ("vllm_server", "stale")]
)
def test_diagnose_reports_the_same_sampler_gap_as_the_live_monitor(tmp_path, rollout, word):
    rows, live = steps_of(curve(0.4, 0.4), sampler_gap=[0.01] * 9 + [0.4] * 21), []
    monitor = HealthMonitor(live.append, settings_of().model_copy(update={"rollout": rollout}), exact=False)
    for step, row in enumerate(rows, start=1):
        monitor.observe(row | {"step": step}, [], 0)
    afterwards = succeed("diagnose", run_folder(tmp_path, rows, finished=True, rollout=rollout, bf16=True)).json
    assert [finding.to_json() for finding in live] == afterwards["findings"]
    assert live[0].code == "sampler-gap" and "step 10" in live[0].message and word in afterwards["next"]


def test_diagnose_reports_a_sampler_gap_from_trls_own_metric(tmp_path):
    rows = steps_of(curve(0.4, 0.4), **{"sampling/sampling_logp_difference/mean": 0.7})
    assert diagnosed(tmp_path, logs.trl(rows)).codes() == ["sampler-gap"]


def test_diagnose_says_failed_when_vllm_ignores_vision_lora_although_the_run_continues(tmp_path):
    warning = (
        "WARNING vLLM currently only supports adding LoRA to language model, visual.blocks.0 will be ignored.\n"
    )
    result = diagnosed(tmp_path, warning + logs.easyr1(RUNS["learning"]))
    assert (result.json["verdict"], result.error["code"]) == ("failed", "vision-lora-ignored")


@pytest.mark.parametrize("form", [logs.vlm_r1, logs.trl, logs.easyr1, logs.easyr1_file])
def test_diagnose_names_the_first_nan_step_and_the_spike_before_it(tmp_path, form):
    rows = steps_of(curve(0.3, 0.5), kl=[0.02] * 22 + [9.0, 400.0] + [math.nan] * 6)
    result = diagnosed(tmp_path, form(rows))
    assert result.json["verdict"] == "diverged"
    assert "step is 25" in result.error["message"] and "kl went from 0.02 to 400" in result.error["message"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"reward": [1.0] * 9 + [math.nan] * 3}, "reward function"),
        ({"reward_std": math.nan}, "group of one"),
        ({"grad_norm": math.nan}, "precision"),
        ({"grad_norm": [1.0] * 9 + [math.inf] * 3}, "backward pass"),
        ({"grad_norm": [1.0] * 8 + [900.0] + [math.nan] * 3}, "updates were too large"),
        ({"loss": [0.0] * 9 + [math.nan] * 3, "truncated_share": [0.5] * 9 + [1.0] * 3}, "length limit"),
    ],
)
def test_diagnose_names_the_likely_cause_of_nans(tmp_path, values, cause):
    assert cause in diagnosed(tmp_path, logs.vlm_r1(steps_of(curve(0.3, 0.5, 12), **values))).error["message"]


def test_diagnose_only_warns_about_one_skipped_update(tmp_path):
    rows = steps_of(curve(0.3, 0.6), grad_norm=[1.0] * 9 + [math.nan] + [1.0] * 20)
    result = diagnosed(tmp_path, logs.vlm_r1(rows))
    assert (result.json["verdict"], result.codes()) == ("learning", ["update-skipped"])


def test_diagnose_says_no_signal_when_updates_are_lost_to_rounding(tmp_path):
    rows = steps_of(curve(0.4, 0.4), weights_changed=0.002, update_skipped=0)
    result = succeed("diagnose", run_folder(tmp_path, rows, finished=True))
    assert (result.json["verdict"], result.codes()) == ("no_signal", ["weights-unchanged"])


def test_diagnose_names_a_stalled_rank_and_its_phase(tmp_path):
    stalled = {"level": "error", "code": "rank-stalled", "message": "Rank 1 is in sample.", "fix": "x", "step": 30}
    result = succeed("diagnose", run_folder(tmp_path, RUNS["learning"], [stalled])).json
    assert (result["verdict"], result["summary"]) == ("failed", "Rank 1 is in sample.")
    timeout = "Watchdog caught collective operation timeout: WorkNCCL(OpType=_ALLGATHER_BASE)\n"
    assert "ZeRO-3" in diagnosed(tmp_path, timeout).json["summary"]


def test_diagnose_distinguishes_a_slow_run_from_a_stuck_run(tmp_path):
    assert "ds3_gather_for_generation" in diagnosed(tmp_path, "  0%|    | 0/500 [00:00<?, ?it/s]").json["next"]
    times = {"time/step": 900.0, "time/sample": 800.0, "completion_length": 100.0}
    folder = run_folder(tmp_path, steps_of(curve(0.3, 0.6), **times))
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        slow = succeed("diagnose", folder)
        for name in ("metrics.jsonl", ".lock"):
            os.utime(folder / name, (0, 0))
        assert succeed("diagnose", folder).codes() == ["run-stalled"]
    assert slow.codes() == [] and "4 tokens per second" in str(slow.json["evidence"])


@pytest.mark.parametrize(
    ("functions", "error", "phase", "setting"),
    [
        (
            ["wake_up"],
            "RuntimeError: CUDA Error: out of memory at a/cumem_allocator.cpp:62",
            "woke",
            "utilization",
        ),
        (["generate", "forward"], "RuntimeError: CUDA out of memory.", "sampling", "max_completion_length"),
        (["_get_per_token_logps"], "RuntimeError: CUDA out of memory.", "log-prob", "for_experience"),
        (["backward"], "RuntimeError: CUDA out of memory.", "backward", "gradient_checkpointing"),
        (["step", "_init_group"], "RuntimeError: CUDA out of memory.", "optimizer", "LoRA"),
    ],
)
def test_diagnose_names_the_phase_that_ran_out_of_memory_and_the_setting_to_change(
    tmp_path, functions, error, phase, setting
):
    result = diagnosed(tmp_path, logs.prefixed(logs.RAY, traceback(error, *functions))).json
    assert phase in result["summary"] and setting in result["next"]


def test_diagnose_reports_growing_host_memory_without_gpu_advice(tmp_path):
    rows = steps_of(curve(0.3, 0.6), **{"perf/cpu_memory_used_gb": curve(100, 900)})
    killed = "(raylet) 2 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers crashed\n"
    error = "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory."
    result = diagnosed(tmp_path, logs.vlm_r1(rows) + killed + traceback(error))
    assert result.codes() == ["host-out-of-memory", "host-memory-grows"]
    assert "RAM" in result.json["summary"] and "GPU" not in result.json["next"]
