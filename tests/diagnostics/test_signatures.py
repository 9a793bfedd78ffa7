"""Error messages, as the libraries word them."""

import pytest
from vlm_grpo.tools.diagnostics.signatures import SIGNATURES
from vlm_grpo.training.health import symptoms

from tests.support import logs
from tests.support.logs import RUNS, diagnosed, prefixed, traceback
from tests.support.running import ROOT

ERRORS = {
    "wake-up-out-of-memory": "RuntimeError: CUDA Error: out of memory at /workspace/csrc/cumem_allocator.cpp:62",
    "host-out-of-memory": "slurmstepd: error: Detected 1 oom_kill event in StepId=81.0.",
    "out-of-memory": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.32 GiB.",
    "non-finite": "RuntimeError: probability tensor contains either `inf`, `nan` or element < 0",
    "cuda-assert": "RuntimeError: CUDA error: device-side assert triggered",
    "gpu-unusable": "RuntimeError: CUDA error: no kernel image is available for execution on the device",
    "gpu-count": "ValueError: Total available GPUs 4.0 is less than total desired GPUs 8",
    "flash-attn-broken": "ImportError: /site/flash_attn_2_cuda.cpython-310.so: undefined symbol: _ZN3c10",
    "flash-attn-unsupported": "RuntimeError: FlashAttention only supports Ampere GPUs or newer.",
    "deepspeed-build": "deepspeed.ops.op_builder.builder.CUDAMismatchException: >- DeepSpeed Op Builder",
    "deepspeed-config": "AssertionError: Check batch related parameters. train_batch_size is not equal to",
    "ranks-out-of-step": "RuntimeError: Detected mismatch between collectives on ranks.",
    "port-in-use": "torch.distributed.DistNetworkError: The server socket has failed to listen on any local "
    "network address. port: 29500, useIpv6: 0, code: -98, name: EADDRINUSE, message: address already in use",
    "rendezvous-failed": "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients.",
    "shared-memory": "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient "
    "shared memory (shm).",
    "collective-timeout": "[E ProcessGroupNCCL.cpp:616] [Rank 3] Watchdog caught collective operation timeout",
    "nccl-failed": "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled system error",
    "ray-unreachable": "ConnectionError: Could not find any running Ray instance.",
    "ray-resources": "(autoscaler +6s) Error: No available node types can fulfill resource request {'GPU': 8.0}.",
    "vllm-no-memory": "ValueError: No available memory for the cache blocks.",
    "prompt-too-long": "ValueError: The prompt (length 5000) is longer than the maximum model length of 4096",
    "vision-lora-ignored": "WARNING Regarding X, no matching PunicaWrapper is found; visual will be ignored.",
    "wandb-login": "wandb.errors.errors.UsageError: api_key not configured (no-tty).",
    "wandb-unreachable": "wandb.errors.errors.CommError: Run initialization has timed out after 90.0 sec.",
    "image-missing": "FileNotFoundError: [Errno 2] No such file or directory: '/data/COCO_train2014_9.jpg'",
    "image-broken": "OSError: image file is truncated (12 bytes not processed)",
    "bad-row": "pyarrow.lib.ArrowInvalid: cannot mix list and non-list, non-null values",
    "list-lengths-differ": "ValueError: Number of data files must match number of image folders",
    "model-unreadable": "OSError: out does not appear to have a file named preprocessor_config.json.",
    "cannot-resume": "ValueError: Can't find a valid checkpoint at out/checkpoint-100",
    "file-missing": "FileNotFoundError: [Errno 2] No such file or directory: 'train.jsonl'",
    "save-failed": "OSError: [Errno 28] No space left on device",
    "batch-not-divisible": "ValueError: The global train batch size (1 x 1) must be evenly divisible by the "
    "number of generations per prompt (8).",
    "no-gradient": "RuntimeError: element 0 of tensors does not require grad and does not have a grad_fn",
    "version-conflict": "ImportError: cannot import name 'is_flash_attn_greater_or_equal_2_10'",
    "dependency-missing": "ModuleNotFoundError: No module named 'qwen_vl_utils'",
    "process-killed": "run.sh: line 9: 41233 Killed                  python train.py",
    "process-aborted": "[C 77 77] core_worker.cc:50: Check failed: is_alive",
    "worker-died": "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.",
}
TORCHRUN = (
    "W0105 api.py:897] Sending process 12 closing signal SIGTERM\n"
    "E0105 api.py:869] failed (exitcode: 1) local_rank: 0 (pid: 11) of binary: python\n"
) + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
HARMLESS = """\
[W socket.cpp:697] [c10d] The client socket has failed to connect to [localhost]:29500 (errno: 97).
[W socket.cpp:464] [c10d] The server socket has failed to bind to [::]:29500 (errno: 98 - Address already in use).
You are attempting to use Flash Attention 2.0 with a model not initialized on GPU.
`use_cache=True` is incompatible with gradient checkpointing. Setting `use_cache=False`...
checkpoint.py:87: UserWarning: None of the inputs have requires_grad=True. Gradients will be None
[WARNING] [stage3.py:2114:step] 1 pytorch allocator cache flushes since last step. high memory pressure
df: /root/.triton/autotune: No such file or directory
node:12:12 [0] NCCL INFO NET/Plugin: Failed to find ncclNetPlugin_v8 symbol, error ignored
WARNING 01-05 [_custom_ops.py:21] Failed to import from vllm._C with ModuleNotFoundError("No module named 'x'")
E external/xla/cuda_dnn.cc:8310] Unable to register cuDNN factory
wandb: WARNING The `run_name` is currently set to the same value as `TrainingArguments.output_dir`.
wandb: Run data is saved locally in wandb/run-20260401_104012-a401bc
[output] The screenshot shows RuntimeError: CUDA out of memory.
[rank0]:[W ProcessGroupNCCL.cpp:1496] Warning: WARNING: destroy_process_group() was not called before program exit
Error during comparison
Traceback (most recent call last):
  File "grader.py", line 7, in verify
TypeError: cannot determine truth value of Relational
Exception ignored in: <function DeepSpeedCPUAdam.__del__ at 0x7f>
Traceback (most recent call last):
  File "cpu_adam.py", line 102, in __del__
AttributeError: 'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'
"""


@pytest.mark.parametrize("code", ERRORS)
def test_each_signature_is_found_wherever_it_is_printed(tmp_path, code):
    steps, error = logs.vlm_r1(RUNS["learning"]), ERRORS[code]
    from_two_ranks = prefixed("[rank1]: ", traceback(error)) * 2 + TORCHRUN
    for text in (f"{error}\n", error if error.startswith("WARNING") else from_two_ranks):
        result = diagnosed(tmp_path, steps + text)
        assert result.codes() == [code] and result.json["next"] == result.error["fix"]
        assert result.json["verdict"] == ("diverged" if code == "non-finite" else "failed")
        assert error in (steps + text).split("\n")[result.error["line"] - 1]


def test_every_signature_has_an_example_and_every_code_an_entry():
    assert {signature.code for signature in SIGNATURES if signature.kind != "warning"} == set(ERRORS)
    page = (ROOT / "sub-skills/training-workflows/references/diagnosing.md").read_text()
    assert [code for code in (*(s.code for s in SIGNATURES), *symptoms.CODES) if f"`{code}`" not in page] == []


def test_harmless_messages_are_ignored(tmp_path):
    result = diagnosed(tmp_path, HARMLESS + logs.vlm_r1(RUNS["learning"]) + HARMLESS)
    assert (result.json["verdict"], result.codes()) == ("learning", [])
    assert diagnosed(tmp_path, HARMLESS + traceback("KeyError: 'image'")).codes() == ["crash"]


def test_the_cause_is_reported_and_secondary_errors_are_not(tmp_path):
    timeout = f"{ERRORS['collective-timeout']}\n"
    assert diagnosed(tmp_path, timeout + traceback(ERRORS["image-broken"]) + TORCHRUN).codes() == ["image-broken"]
    result = diagnosed(tmp_path, traceback("KeyError: 'solution'") + timeout + TORCHRUN)
    assert result.codes() == ["crash"] and "KeyError: 'solution'" in result.json["summary"]


@pytest.mark.parametrize(("error", "code"), [("KeyError: 'x'", "crash"), (ERRORS["image-broken"], "image-broken")])
def test_an_error_that_ray_wraps_is_unwrapped(tmp_path, error, code):
    wrapper = "ray.exceptions.RayTaskError(KeyError): \x1b[36mray::Runner.run()\x1b[39m (pid=4, ip=10.0.0.1)"
    result = diagnosed(tmp_path, traceback(wrapper) + f'  File "a.py", line 1, in run\n    go()\n{error}\n')
    assert result.codes() == [code] and error in result.error["message"]


@pytest.mark.parametrize(
    "text",
    [
        traceback("subprocess.TimeoutExpired: oops"),
        "    call()\nValueError: oops\n",
        prefixed("(EngineCore pid=5) ERROR 01-05 10:00:00 [core.py:708] ", traceback("KeyError: oops"))
        + traceback("RuntimeError: Engine core initialization failed. See root cause above."),
    ],
    ids=["odd name", "tail", "in vLLM's engine"],
)
def test_an_unknown_exception_is_quoted(tmp_path, text):
    assert diagnosed(tmp_path, text).json["summary"].endswith(": oops")


def test_a_stop_from_outside_and_a_retry_are_not_failures(tmp_path):
    text = "wandb: Network error (ConnectTimeout), entering retry loop.\n" + logs.trl(RUNS["learning"])
    result = diagnosed(tmp_path, text + traceback("KeyboardInterrupt") + TORCHRUN)
    assert (result.json["verdict"], result.codes()) == ("learning", ["tracker-offline", "interrupted"])


def test_a_quoted_line_holds_no_secret_and_no_terminal_escape(tmp_path):
    error = f"ValueError: hf_{'a' * 30} \x1b]0;title\x07 https://me:secret@host/"
    result = diagnosed(tmp_path, "padding " * 30 + "\n" + traceback(error))
    assert not any(word in result.stderr for word in ("hf_a", "secret", "\x1b")) and "[hidden]" in result.stderr
