"""Error messages with a known cause, and messages that only look like errors."""

import re
from dataclasses import dataclass
from typing import Literal

# cause: the error ends a run.
# secondary: the error usually follows from another process's error, and is reported only if no cause is found.
# ongoing: the run continues, but trains incorrectly.
# warning: the run continues.
Kind = Literal["cause", "secondary", "ongoing", "warning"]


@dataclass(frozen=True)
class Signature:
    code: str
    pattern: str
    cause: str
    fix: str
    kind: Kind = "cause"


# The first signature that matches a line is used.
SIGNATURES = (
    Signature(
        "wake-up-out-of-memory",
        r"out of memory at \S*cumem_allocator",
        "vLLM ran out of GPU memory when it woke up for the sampling phase: the trainer still holds the memory.",
        "Lower vLLM's gpu_memory_utilization, or offload the trainer's weights and optimizer during sampling.",
    ),
    Signature(
        "host-out-of-memory",
        r"killed due to memory pressure|node running low on memory|DefaultCPUAllocator: (?:can't|not enough)"
        r"|Cannot allocate memory|oom[-_]kill|OOMKilled|^MemoryError",
        "The host's RAM ran out. This is not the accelerator's memory.",
        "Use fewer data workers and fewer or smaller images per step, turn off offloading to the CPU, or add RAM.",
    ),
    Signature(
        "out-of-memory",
        r"(?:CUDA|HIP|NPU) out of memory|CUDA [Ee]rror: out of memory|torch\.(?:cuda\.)?OutOfMemoryError"
        r"|Cuda failure \d* ?'out of memory'|CUBLAS_STATUS_ALLOC_FAILED",
        "The accelerator ran out of memory.",
        "Lower max_pixels or per_device_train_batch_size, or use gradient_checkpointing, LoRA or ZeRO-3.",
    ),
    Signature(
        "non-finite",
        r"probability tensor contains either|Current loss scale already at minimum",
        "The model's numbers are no longer finite.",
        "Resume from an earlier checkpoint with a lower learning rate, in bf16 rather than fp16.",
    ),
    Signature(
        "cuda-assert",
        r"device-side assert triggered|illegal memory access",
        "A CUDA kernel failed, often because a token id or a position is outside its embedding table.",
        "Run again with CUDA_LAUNCH_BLOCKING=1 to see the real line; check that tokenizer and model match.",
    ),
    Signature(
        "gpu-unusable",
        r"no kernel image is available|driver on your system is too old|CUDA driver version is insufficient"
        r"|No CUDA GPUs are available|Found no NVIDIA driver|Torch not compiled with CUDA",
        "This build of torch cannot use the GPU or its driver.",
        "Check CUDA_VISIBLE_DEVICES, and install the torch build that `vlm-grpo env` names.",
    ),
    Signature(
        "gpu-count",
        r"invalid device ordinal|Duplicate GPU detected|Total available GPUs \S+ is less than total desired",
        "More processes were asked for than there are GPUs.",
        "Match nproc_per_node, or trainer.n_gpus_per_node and trainer.nnodes, to the visible GPUs.",
    ),
    Signature(
        "flash-attn-broken",
        r"flash_attn\S*: undefined symbol|No module named 'flash_attn|FlashAttention\d? has been toggled on, but"
        r"|flash_attn\S*\.so\b.{0,80}(?:cannot open|not found)|GLIBC\S* not found.{0,300}flash_attn",
        "flash-attn is missing, or was built for another torch or CUDA.",
        "Use --attn_implementation sdpa, or reinstall flash-attn with --no-build-isolation --no-cache-dir.",
    ),
    Signature(
        "flash-attn-unsupported",
        r"FlashAttention only supports?|Input and cos/sin must have the same dtype",
        "FlashAttention cannot run on this GPU or in this precision.",
        "Use --attn_implementation sdpa. FlashAttention needs bf16 or fp16, and an Ampere or later GPU.",
    ),
    Signature(
        "deepspeed-build",
        r"CUDAMismatchException|CUDA_HOME does not exist|Error building extension '(?:cpu|fused)_adam"
        r"|Unable to JIT load the \w+ op",
        "DeepSpeed cannot compile its optimizer.",
        "Point CUDA_HOME at a toolkit of torch's CUDA version and install ninja, or do not offload the optimizer.",
    ),
    Signature(
        "deepspeed-config",
        r"DeepSpeed config values that mismatch|Check batch related parameters|Expected a string path to an "
        r"existing deepspeed config|DeepSpeed Zero-3 is not compatible with",
        "The DeepSpeed file is missing, or disagrees with the other settings.",
        'Check its path, write "auto" for its batch sizes and precision, and pass no device_map.',
    ),
    Signature(
        "ranks-out-of-step",
        r"Detected mismatch between collectives|disagreement between rank0 and rank|still have inflight params"
        r"|Expected to have finished reduction|Expected to mark a variable ready only once",
        "The ranks ran different modules, for example because only some ranks had an image.",
        "Give every rank the same kinds of rows, or freeze the vision modules.",
    ),
    Signature(
        "port-in-use",
        r"EADDRINUSE|[Aa]ddress already in use",
        "Another process holds the rendezvous port.",
        "Choose another --master_port, or end the earlier run.",
    ),
    Signature(
        "rendezvous-failed",
        r"Rendezvous(?:Timeout|Connection)Error|client socket has (?:timed out|failed to connect to any)"
        r"|Timed out after \d+ seconds waiting for clients|connectFullMesh failed",
        "The nodes did not find each other.",
        "Give every node the same master address, port and nnodes, and its own node_rank; check the firewall.",
        "secondary",
    ),
    Signature(
        "shared-memory",
        r"insufficient shared memory|out of shared memory|Error while creating shared memory segment"
        r"|unable to (?:write to file|allocate shared memory).{0,20}</torch_",
        "/dev/shm is too small.",
        "Start the container with --shm-size 16g or --ipc host.",
    ),
    Signature(
        "collective-timeout",
        r"Watchdog caught collective operation timeout|Timed out waiting \d+ms for (?:recv|send) operation",
        "A rank never reached a collective: it had no image and skipped the vision modules, held fewer samples, "
        "or stopped generating early under ZeRO-3.",
        "See each rank's phase with `py-spy dump --pid PID`. A longer timeout only delays the same error.",
        "secondary",
    ),
    Signature(
        "nccl-failed",
        r"nccl(?:System|Internal|Remote|UnhandledCuda)Error|NCCL error",
        "NCCL could not communicate between the GPUs.",
        "Run with NCCL_DEBUG=INFO; set NCCL_SOCKET_IFNAME, or try NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1.",
        "secondary",
    ),
    Signature(
        "ray-unreachable",
        r"Could not find any running Ray instance|Failed to connect to GCS|Version mismatch: The cluster was",
        "There is no Ray cluster of this version at the address.",
        "Check RAY_ADDRESS and `ray status`, and use one Ray and Python version on all nodes.",
    ),
    Signature(
        "ray-resources",
        r"No available node types can fulfill resource request",
        "Ray is waiting for more GPUs or CPUs than the cluster has.",
        "Compare `ray status` with the nodes and GPUs that the settings ask for.",
    ),
    Signature(
        "vllm-no-memory",
        r"No available memory for the cache blocks|Free memory on device.{0,200}less than desired"
        r"|larger than the (?:available KV cache|maximum number of tokens that can be stored)",
        "vLLM's share of GPU memory is too small for its KV cache, or that share is not free.",
        "Lower max_model_len. If the cache does not fit, raise gpu_memory_utilization. "
        "If the memory is not free, lower gpu_memory_utilization.",
    ),
    Signature(
        "prompt-too-long",
        r"is longer than the maximum model length|Input sequence length \d+ is longer than max length",
        "A prompt, with its image tokens, is over the length limit.",
        "Lower max_pixels, or raise the limit. `vlm-grpo check` lists the rows.",
    ),
    Signature(
        "vision-lora-ignored",
        r"only supports adding LoRA to language model|no matching PunicaWrapper is found"
        r"|LoRA with tower connector is enabled, but",
        "vLLM ignores the LoRA weights of the vision modules. "
        "If those weights are trained, vLLM samples from a model that differs from the trained model.",
        "Keep LoRA off the vision modules, or merge the adapter before each sync.",
        "ongoing",
    ),
    Signature(
        "wandb-login",
        r"api_key not configured|No API key configured|API key must be|"
        r"wandb\.errors.{0,200}(?:\b401\b|not logged in)",
        "Weights & Biases has no valid login.",
        "Run `wandb login`, set WANDB_MODE=offline, or pass --report_to none.",
    ),
    Signature(
        "wandb-unreachable",
        r"wandb\.errors\S*CommError|Run initialization has timed out",
        "Weights & Biases could not be reached, or refused the project.",
        "Set WANDB_MODE=offline, or pass --report_to none.",
    ),
    Signature(
        "tracker-offline",
        r"wandb: Network error",
        "Weights & Biases is retrying its connection.",
        "If the run is waiting for the connection, set WANDB_MODE=offline.",
        "warning",
    ),
    Signature(
        "image-missing",
        r"(?i:(?:FileNotFoundError|AssertionError|Incorrect image source).{0,500}"
        r"\.(?:jpe?g|png|webp|bmp|tiff?)\b)",
        "An image was not found at the path made from its row and the image folder.",
        "Correct the image folder. `vlm-grpo check --data_only` names every such row.",
    ),
    Signature(
        "image-broken",
        r"image file is truncated|cannot identify image file|broken data stream when reading image",
        "An image file is damaged.",
        "`vlm-grpo check --data_only` names every such row.",
    ),
    Signature(
        "bad-row",
        r"ArrowInvalid|ArrowTypeError|DatasetGenerationError|json\.decoder\.JSONDecodeError",
        "The data does not parse, or a field changes its type between rows.",
        "`vlm-grpo check --data_only` names the line.",
    ),
    Signature(
        "list-lengths-differ",
        r"Number of (?:data files|reward methods) must match",
        "Data files, image folders and reward methods are paired by position, but their counts differ.",
        "Pass one image folder and one method for every data file, separated by colons.",
    ),
    Signature(
        "model-unreadable",
        r"does not appear to have a file named|is not a local folder and is not a valid model|HFValidationError"
        r"|couldn't connect to 'https://h|Error while deserializing header",
        "The model's path is wrong, one of its files is missing or truncated, or the Hub is unreachable.",
        "Check the path. `vlm-grpo checkpoint inspect` says what a folder lacks.",
    ),
    Signature(
        "cannot-resume",
        r"Can't find a valid checkpoint|No valid checkpoint found|FileNotFoundError.{0,500}_world_size_\d+_rank",
        "The checkpoint lacks the training state, or was saved by another number of ranks.",
        "Resume with the same number of ranks, or start from the checkpoint's weights: "
        "`vlm-grpo checkpoint export`.",
    ),
    Signature(
        "file-missing",
        r"FileNotFoundError: ",
        "A path does not exist.",
        "Check the path. A relative path starts at the working directory, and every node must see the file.",
    ),
    Signature(
        "save-failed", r"No space left on device|Disk quota exceeded", "A disk is full.", "Free some space."
    ),
    Signature(
        "batch-not-divisible",
        r"must be (?:evenly )?divisible by (?:the number of generations|num_generations|actor global batch)",
        "The batch size counts replies, not prompts, and must be a multiple of the group size.",
        "`vlm-grpo config` prints the arithmetic and the nearest valid settings.",
    ),
    Signature(
        "no-gradient",
        r"element 0 of tensors does not require grad",
        "No trainable weight took part in the loss.",
        "Load the adapter with is_trainable=True, and use non-reentrant gradient checkpointing.",
    ),
    Signature(
        "version-conflict",
        r"ImportError: cannot import name|undefined symbol: |Transformers does not recognize this architecture",
        "Two packages have incompatible versions.",
        "Install the versions that the trainer pins. `vlm-grpo env` lists the installed versions.",
    ),
    Signature(
        "dependency-missing",
        r"^ModuleNotFoundError: ",
        "A package is not installed.",
        "Install it in the environment of every node.",
    ),
    Signature(
        "process-killed",
        r"\(SIGKILL\)|exitcode ?: -9\b|return code = -9\b|(?:^|\d )Killed(?:$|  )|is killed by signal: Killed",
        "A process was killed from outside, most often because the host's RAM ran out.",
        "Look for the reason in `dmesg` or the scheduler's log. "
        "If RAM ran out, use fewer data workers and less CPU offloading.",
        "secondary",
    ),
    Signature(
        "process-aborted",
        r"\bCheck failed: |Fatal Python error: |terminate called (?:after|without)|\(core dumped\)|\bBus error\b"
        r"|\*\*\* SIG(?:ABRT|SEGV|BUS|ILL|FPE) received|double free or corruption|free\(\): invalid ",
        "Native code aborted the process, so there is no Python exception.",
        "Read the lines around this one, and try other versions of the library that they name. Then resume.",
        "secondary",
    ),
    Signature(
        "worker-died",
        r"ChildFailedError|ActorDiedError|RayActorError|WorkerCrashedError|EngineDeadError|exits with return code"
        r"|Engine core initialization failed|Connection closed by peer|Segmentation fault"
        r"|srun: error: .{0,200}Exited with exit code|A worker died or was killed|failed \(exitcode: -?\d+\)",
        "A worker died, and this log does not say why.",
        "Read the log of the first rank or actor that ended; Ray keeps them in /tmp/ray/session_latest/logs.",
        "secondary",
    ),
    Signature(
        "interrupted",
        r"^KeyboardInterrupt|SignalException: Process \d+ got signal|CANCELLED AT .{0,40}DUE TO",
        "The run was stopped from outside.",
        "Resume it from its last checkpoint.",
        "warning",
    ),
)
# A line that contains none of these is not matched against the signatures. This makes long logs fast to read.
CUES = (
    *("rror", "xception", "emory", "ailed", "illed", "Traceback", "imeout", "imed out", "gnored", "oom", "wandb"),
    *("Interrupt", "CANCELLED", "exitcode", "SIGKILL", "return code", "fault", "Invalid:", "No available", "LoRA"),
    *("ssert", "Duplicate GPU", "already in use", "No space", "do not match", "flash_attn", "warning ["),
    *("terminate called", "core dumped", "*** SIG", "double free", "free(): "),
)
# A traceback that follows one of these messages is from an exception that was caught.
CAUGHT = re.compile(r"Exception ignored|Timeout during (?:parsing|comparison)|Error (?:during comparison|parsing)")
HARMLESS = re.compile(
    r"client socket (?:has failed to connect to \[|cannot be initialized)|Port \d+ is already in use"
    r"|socket has failed to (?:bind to|listen on) \[|NCCL INFO|destroy_process_group\(\) was not called"
    r"|Unable to register cu\w+ factory|triton/autotune|Failed to import (?:from )?vllm\._"
    r"|\b(?:User|Future|Deprecation)Warning: "
    # Sample prompts and replies that the trainers print, which may quote any error message.
    r"|^\[(?:prompt|output|ground_truth)\] |^│|^  -?\d+\.\d{3}  ['\"]"
)
