"""A vLLM instance inside each training process."""

import math
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from vlm_grpo.config.components import ColocatedVllmConfig
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Failure, Finding, InputError, RunError, describe
from vlm_grpo.core.interrupts import Interrupted
from vlm_grpo.distributed.world import World
from vlm_grpo.generation.vllm.backend import VllmCompletion, VllmOutput, VllmPrompt
from vlm_grpo.generation.vllm.weights import PROBE_SAMPLING, PROBE_TEXT, Audit, Digests, Weights
from vlm_grpo.models.device import device_memory_gb
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.quantization import count_weights


class ColocatedVllm:
    prompt_fix = "Check --vllm_engine_kwargs and --processor_kwargs, or use --rollout builtin."
    length_fix = "Raise --vllm_max_model_len or --vllm_gpu_memory_utilization."

    def __init__(self, llm: Any, weights: Weights, world: World, device: torch.device) -> None:
        from vllm.distributed import get_tp_group

        self._llm, self._weights, self._world, self._device = llm, weights, world, device
        self._peers = get_tp_group()
        self._sleeps = llm.model_config.enable_sleep_mode
        self._audit: Audit | None = None
        self.dtype = llm.model_config.dtype
        step = llm.llm_engine.step

        def ticking_step() -> Any:  # a batch can take longer than the other ranks wait for a sign of progress
            world.tick()
            return step()

        llm.llm_engine.step = ticking_step
        self._sleep()

    @contextmanager
    def ready(self, version: int) -> Iterator[None]:
        self._weights.version = self._weights.arrived_version = version
        self._world.run_and_gather(lambda: self._wake("weights"))
        is_new = self._llm.get_weight_version() != self._weights.label
        if self._sleeps or is_new:
            self._world.run_and_gather(self._sync)
        self._world.run_and_gather(lambda: self._wake("kv_cache"))
        try:
            if is_new and self._audit:
                self._check(self._audit)
            yield
        finally:
            self._sleep()

    @contextmanager
    def sampling_batch(self) -> Iterator[None]:
        """A rank that has finished or failed keeps serving its tensor-parallel peers until they finish."""
        try:
            yield
        except (Failure, Interrupted):
            self._serve_peers()
            raise
        self._serve_peers()

    def run(self, queries: Sequence[VllmPrompt]) -> list[VllmOutput]:
        """Every rank of a tensor-parallel group runs the queries of the whole group."""
        shares = [share or [] for share in self._exchange(list(queries))]
        answers = self._generate([query for share in shares for query in share])
        start = sum(map(len, shares[: self._peers.rank_in_group]))
        return answers[start : start + len(queries)]

    def _serve_peers(self) -> None:
        while shares := [share for share in self._exchange(None) if share is not None]:
            with suppress(RunError):  # the rank that sent these queries gets the same error, and reports it
                self._generate([query for share in shares for query in share])

    def _exchange(self, own: list[VllmPrompt] | None) -> list[list[VllmPrompt] | None]:
        shares = [own] * self._peers.world_size
        if len(shares) > 1:
            dist.all_gather_object(shares, own, group=self._peers.cpu_group)
        return shares

    def _generate(self, queries: list[VllmPrompt]) -> list[VllmOutput]:
        from vllm import SamplingParams
        from vllm.exceptions import VLLMClientError

        if not queries:
            return []
        try:
            sampling = [SamplingParams(**query.sampling) for query in queries]
            outputs = self._llm.generate(list(map(_prompt, queries)), sampling, use_tqdm=False)
        except (ValueError, VLLMClientError) as error:
            fix = "If vLLM's error names a limit, raise --vllm_max_model_len or --vllm_limit_images."
            raise RunError("vllm-refused", f"vLLM refused a prompt ({describe(error)}).", fix) from error
        except torch.OutOfMemoryError as error:
            raise _out_of_memory("sampled", error) from error
        return [
            VllmOutput(list(output.prompt_token_ids), list(map(_choice, output.outputs))) for output in outputs
        ]

    def _sync(self) -> None:
        if self._weights.are_checked and self._audit is None:
            self._llm.collective_rpc("reset_weights")
            self._audit = Audit(self._checksums())
        stream = self._weights.stream(self.dtype)
        self._load(stream)
        deque(stream, maxlen=0)  # finish the stream, because all ranks gather each tensor together
        self._llm.update_weight_version(self._weights.label)
        self._reset_caches()

    def _check(self, audit: Audit) -> None:
        world, weights = self._world, self._weights
        suspects = world.run_and_gather(lambda: audit.probe_is_unchanged(self._probe()) and weights.has_changed)
        if any(suspects) or weights.checksums_are_due or not audit.has_verified:
            sent = weights.digests(self.dtype)
            world.run_and_gather(lambda: audit.verify(sent, self._checksums(), "the colocated sampler"))

    def _probe(self) -> float:
        from vllm import SamplingParams

        (output,) = self._llm.generate(PROBE_TEXT, SamplingParams(**PROBE_SAMPLING), use_tqdm=False)
        return _choice(output.outputs[0]).logprobs[0]

    def _load(self, stream: Iterator[tuple[str, torch.Tensor]]) -> None:
        # vLLM runs in this process, so it reads the stream itself, and nothing is serialised.
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": stream})

    def _reset_caches(self) -> None:
        if not self._llm.reset_prefix_cache(reset_running_requests=True):
            message = "vLLM would not reset its prefix cache, which holds states of the old weights."
            raise RunError("vllm-sync-failed", message, "Pass --vllm_enable_prefix_caching false.")
        self._llm.llm_engine.reset_encoder_cache()

    def _checksums(self) -> Digests:
        (own,) = self._llm.collective_rpc("compute_weight_checksums")
        return own

    def _sleep(self) -> None:
        if self._sleeps:
            self._llm.sleep(level=2)  # this discards the weights, so every wake-up is followed by a sync

    def _wake(self, part: str) -> None:
        if not self._sleeps:
            return
        if self._device.type != "cpu":
            torch.accelerator.empty_cache()  # vLLM cannot use what torch's allocator has reserved
        try:
            self._llm.wake_up(tags=[part])
        except RuntimeError as error:
            if "out of memory" not in str(error).lower():
                raise
            raise _out_of_memory(f"woke its {part}", error) from error


@contextmanager
def opened_colocated_vllm(
    config: ColocatedVllmConfig,
    encoder: Encoder,
    model: Any,
    dtype: str,
    weights: Weights,
    world: World,
    console: Console,
    has_video: bool,
) -> Iterator[ColocatedVllm]:
    options, device = _options(config, dtype, world, console), model.device
    weights_gb = count_weights(model) * getattr(torch, options["dtype"]).itemsize / 1e9
    options["gpu_memory_utilization"] = memory_share(
        config, weights_gb / options["tensor_parallel_size"], device_memory_gb(device), console.report
    )
    if encoder.family.media_kinds:  # vLLM reserves memory for the largest input of each kind that it may get
        options["limit_mm_per_prompt"] |= {"audio": 0} | ({} if has_video else {"video": 0})
    options |= config.vllm_engine_kwargs
    with tempfile.TemporaryDirectory(prefix="vlm-grpo-vllm-") as folder:
        # vLLM gets the learner's own config and processor. Its weights come only from the sync.
        model.config.save_pretrained(folder)
        encoder.processor.save_pretrained(folder)
        console.say(f"Starting vLLM in {options['dtype']}, tensor parallel {options['tensor_parallel_size']}")
        llm = _start(folder, options, device, world)
        try:
            yield ColocatedVllm(llm, weights, world, device)
        finally:
            _shut_down(llm, world)


def _options(config: ColocatedVllmConfig, learners_dtype: str, world: World, console: Console) -> dict[str, Any]:
    from vllm.platforms import current_platform

    asked = config.vllm_tensor_parallel_size
    if (tp_size := math.gcd(asked, world.size)) != asked:
        message = (
            f"A tensor parallel size of {asked} does not divide the {world.size} ranks, so {tp_size} is used "
            "instead."
        )
        console.report(
            Finding("warning", "setting-no-effect", message, f"Use --vllm_tensor_parallel_size {tp_size}.")
        )
    sleeps = config.vllm_enable_sleep_mode and current_platform.is_sleep_mode_available()
    if config.vllm_enable_sleep_mode and not sleeps:
        message = "vLLM cannot sleep on this device, so it keeps its memory while the learner works."
        console.report(Finding("note", "setting-no-effect", message, "Pass --vllm_enable_sleep_mode false."))
    return {
        "load_format": "dummy",
        # This backend is never connected. Setting it makes vLLM reload in place and notice a missing tensor.
        "weight_transfer_config": {"backend": "nccl"},
        "dtype": learners_dtype if config.vllm_dtype == "auto" else config.vllm_dtype,
        "trust_remote_code": config.trust_remote_code,
        "hf_overrides": {"head_dtype": "float32"} if config.fp32_lm_head else {},
        "distributed_executor_backend": "external_launcher" if world.size > 1 else "uni",
        "tensor_parallel_size": tp_size,
        "enable_sleep_mode": sleeps,
        "max_model_len": config.vllm_max_model_len or -1,
        "max_num_batched_tokens": config.vllm_max_num_batched_tokens,
        "limit_mm_per_prompt": {"image": config.vllm_limit_images} if config.vllm_limit_images else {},
        "enable_prefix_caching": config.vllm_enable_prefix_caching,
        "enforce_eager": config.vllm_enforce_eager,
        "enable_return_routed_experts": config.routing_replay,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "seed": 0,  # must be equal across a tensor-parallel group; every request has its own seed
    }


def _start(folder: str, options: dict[str, Any], device: torch.device, world: World) -> Any:
    from vllm import LLM

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if world.size == world.local_size:  # on one machine, vLLM's sockets need only loopback
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if device.type != "cpu":
        torch.accelerator.empty_cache()
    threads, local_rank = torch.get_num_threads(), os.environ.get("LOCAL_RANK")
    if local_rank and device.index is not None:  # vLLM uses it as device index, but a rank may see one device
        os.environ["LOCAL_RANK"] = str(device.index)
    try:
        return LLM(folder, **options)
    except (ValueError, TypeError, RuntimeError) as error:
        fix = start_up_fix(error)
        raise InputError("vllm-start-failed", f"vLLM did not start ({describe(error)}).", fix) from error
    finally:
        if local_rank:
            os.environ["LOCAL_RANK"] = local_rank
        if torch.get_num_threads() != threads:  # vLLM sets the process to one thread
            torch.set_num_threads(threads)


def _shut_down(llm: Any, world: World) -> None:
    if world.size == 1:
        llm.llm_engine.engine_core.shutdown()
    else:  # the full shutdown, which also runs on garbage collection, would destroy the learner's process groups
        llm.llm_engine.engine_core._finalizer.detach()
        llm.llm_engine.model_executor.shutdown()


def _prompt(query: VllmPrompt) -> dict[str, Any]:
    videos = [(video.frames, video.metadata | {"do_sample_frames": False}) for video in query.videos]
    media = {kind: items for kind, items in (("image", query.images), ("video", videos)) if items}
    return {"prompt_token_ids": query.token_ids} | ({"multi_modal_data": media} if media else {})


def _choice(output: Any) -> VllmCompletion:
    logprobs = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
    labels = [span.version for span in output.weight_versions or () for _ in range(span.start, span.end)]
    return VllmCompletion(list(output.token_ids), logprobs, labels, output.routed_experts)


def _out_of_memory(activity: str, error: Exception) -> RunError:
    message = f"The device ran out of memory while vLLM {activity} ({describe(error, 200)})."
    return RunError("out-of-memory", message, LOWER_SHARE)


# Colocated vLLM's share of the GPU memory.

LOWER_SHARE = "Lower --vllm_gpu_memory_utilization, or make the learner smaller with --use_peft or sharding."
_RAISE_SHARE = "Raise --vllm_gpu_memory_utilization or --vllm_tensor_parallel_size, or lower --vllm_max_model_len."
_LARGEST_SHARE = 0.9
# Extra memory for activations, CUDA graphs and a KV cache of a useful size. This is an estimate, not measured.
_MIN_EXTRA_GB, _EXTRA_PER_WEIGHT_GB = 4.0, 0.25


def memory_share(
    config: ColocatedVllmConfig, weights_gb: float, device_gb: float | None, report: Callable[[Finding], None]
) -> float:
    """vLLM's share of GPU memory. The default is raised if the weights need more. `weights_gb` is per GPU."""
    share = config.vllm_gpu_memory_utilization
    if device_gb is None:
        return share
    needed = (
        math.ceil(100 * (weights_gb + max(_MIN_EXTRA_GB, _EXTRA_PER_WEIGHT_GB * weights_gb)) / device_gb) / 100
    )
    if needed > share and config.memory_share_is_default:
        share = min(needed, _LARGEST_SHARE)
        message = (
            f"vLLM gets {share:.0%} of the GPU memory, more than the default, to hold {weights_gb:.1f} GB of "
            "weights."
        )
        report(
            Finding(
                "note",
                "vllm-memory-raised",
                message,
                "Set --vllm_gpu_memory_utilization to choose the share yourself.",
            )
        )
    if weights_gb >= share * device_gb:
        message = (
            f"vLLM's weights take {weights_gb:.1f} GB per GPU, but its share of the memory is only "
            f"{share * device_gb:.1f} GB."
        )
        fix = "Raise --vllm_tensor_parallel_size, or use --rollout vllm_server."
        if needed <= _LARGEST_SHARE:
            fix = f"Set --vllm_gpu_memory_utilization {needed}, or raise --vllm_tensor_parallel_size."
        raise InputError("vllm-start-failed", message, fix)
    return share


def start_up_fix(error: Exception) -> str:
    """vLLM fails to start both when its share is too small, and when the GPU has less free memory than that."""
    text = str(error).lower()
    if any(words in text for words in ("kv cache", "cache blocks", "auto-fit", "increase gpu memory")):
        return _RAISE_SHARE
    return LOWER_SHARE if "memory" in text else "Check the vllm_* settings, or use --rollout builtin."
