"""A vLLM engine inside each training process."""

import math
import os
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import Failure, Finding, InputError, RunError, describe
from vlm_grpo.interrupts import Interrupted
from vlm_grpo.models.device import device_memory_gb
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.ranks.world import World
from vlm_grpo.rollout.vllm.backend import Answer, Choice, Query
from vlm_grpo.rollout.vllm.memory import LOWER_SHARE, memory_share, start_up_fix
from vlm_grpo.rollout.vllm.weights import Audit, Digests, Weights, digesting
from vlm_grpo.tracking.console import Console


class ColocatedEngine:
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
        self._weights.version = version
        self._world.together(lambda: self._wake("weights"))
        if self._sleeps or self._llm.get_weight_version() != self._weights.label:
            self._world.together(self._sync)
        self._world.together(lambda: self._wake("kv_cache"))
        try:
            yield
        finally:
            self._sleep()

    @contextmanager
    def answering(self) -> Iterator[None]:
        """A rank that is done, or has failed, goes on serving its engine's other ranks until they are done."""
        try:
            yield
        except (Failure, Interrupted):
            self._serve_peers()
            raise
        self._serve_peers()

    def run(self, queries: Sequence[Query]) -> list[Answer]:
        """The ranks of one engine all run the queries of all of them."""
        shares = [share or [] for share in self._exchange(list(queries))]
        answers = self._generate([query for share in shares for query in share])
        start = sum(map(len, shares[: self._peers.rank_in_group]))
        return answers[start : start + len(queries)]

    def _serve_peers(self) -> None:
        while shares := [share for share in self._exchange(None) if share is not None]:
            with suppress(RunError):  # the rank whose queries these are gets the same error, and reports it
                self._generate([query for share in shares for query in share])

    def _exchange(self, own: list[Query] | None) -> list[list[Query] | None]:
        shares = [own] * self._peers.world_size
        if len(shares) > 1:
            dist.all_gather_object(shares, own, group=self._peers.cpu_group)
        return shares

    def _generate(self, queries: list[Query]) -> list[Answer]:
        from vllm import SamplingParams
        from vllm.exceptions import VLLMClientError

        if not queries:
            return []
        try:
            sampling = [SamplingParams(**query.sampling) for query in queries]
            outputs = self._llm.generate(list(map(_prompt, queries)), sampling, use_tqdm=False)
        except (ValueError, VLLMClientError) as error:
            fix = "Raise --vllm_max_model_len or --vllm_limit_images, if it names such a limit."
            raise RunError("vllm-refused", f"vLLM refused a prompt ({describe(error)}).", fix) from error
        except torch.OutOfMemoryError as error:
            raise _out_of_memory("sampled", error) from error
        return [Answer(list(output.prompt_token_ids), list(map(_choice, output.outputs))) for output in outputs]

    def _sync(self) -> None:
        checked = self._weights.wants_checksums(is_first_sync=self._audit is None)
        if checked and self._audit is None:
            self._llm.collective_rpc("reset_weights")
            self._audit = Audit(self._checksums())
        sent: Digests = {}
        stream = self._weights.stream(self.dtype)
        stream = digesting(stream, self.dtype, sent) if checked else stream
        self._load(stream)
        deque(stream, maxlen=0)  # the other ranks need this one until the end
        self._llm.update_weight_version(self._weights.label)
        self._reset_caches()
        if checked and self._audit:
            self._audit.verify(sent, self._checksums(), "the engine")

    def _load(self, stream: Iterator[tuple[str, torch.Tensor]]) -> None:
        # The engine is in this process, so it reads the stream itself, and nothing is serialised.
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
            self._llm.sleep(level=2)  # this discards the weights, so every waking is followed by a sync

    def _wake(self, part: str) -> None:
        if not self._sleeps:
            return
        if self._device.type != "cpu":
            torch.accelerator.empty_cache()  # vLLM cannot use what torch's allocator has set aside
        try:
            self._llm.wake_up(tags=[part])
        except RuntimeError as error:
            if "out of memory" not in str(error).lower():
                raise
            raise _out_of_memory(f"woke its {part}", error) from error


@contextmanager
def opened_engine(
    settings: Settings,
    encoder: Encoder,
    model: Any,
    dtype: str,
    weights: Weights,
    world: World,
    console: Console,
    has_video: bool,
) -> Iterator[ColocatedEngine]:
    options, device = _options(settings, dtype, world, console), model.device
    weights_gb = model.num_parameters() * getattr(torch, options["dtype"]).itemsize / 1e9
    options["gpu_memory_utilization"] = memory_share(
        settings, weights_gb / options["tensor_parallel_size"], device_memory_gb(device), console.report
    )
    if encoder.adapter.media_kinds:  # vLLM reserves memory for the largest input of each kind that it may get
        options["limit_mm_per_prompt"] |= {"audio": 0} | ({} if has_video else {"video": 0})
    options |= settings.vllm_engine_kwargs
    with tempfile.TemporaryDirectory(prefix="vlm-grpo-vllm-") as folder:
        # vLLM gets the learner's own config and processor, and no weights but the synced ones.
        model.config.save_pretrained(folder)
        encoder.processor.save_pretrained(folder)
        console.say(f"Starting vLLM in {options['dtype']}, tensor parallel {options['tensor_parallel_size']}")
        llm = _start(folder, options, device, world)
        try:
            yield ColocatedEngine(llm, weights, world, device)
        finally:
            _shut_down(llm, world)


def _options(settings: Settings, learners_dtype: str, world: World, console: Console) -> dict[str, Any]:
    from vllm.platforms import current_platform

    asked = settings.vllm_tensor_parallel_size
    if (ways := math.gcd(asked, world.size)) != asked:
        message = f"A tensor parallel size of {asked} does not divide the {world.size} ranks, so it is {ways}."
        console.report(
            Finding("warning", "setting-no-effect", message, f"Use --vllm_tensor_parallel_size {ways}.")
        )
    sleeps = settings.vllm_enable_sleep_mode and current_platform.is_sleep_mode_available()
    if settings.vllm_enable_sleep_mode and not sleeps:
        message = "vLLM cannot sleep on this device, so it keeps its memory while the learner works."
        console.report(Finding("note", "setting-no-effect", message, "Pass --vllm_enable_sleep_mode false."))
    return {
        "load_format": "dummy",
        # Never connected. An engine that expects updates reloads in place, and notices a missing tensor.
        "weight_transfer_config": {"backend": "nccl"},
        "dtype": learners_dtype if settings.vllm_dtype == "auto" else settings.vllm_dtype,
        "trust_remote_code": settings.trust_remote_code,
        "hf_overrides": {"head_dtype": "float32"} if settings.fp32_lm_head else {},
        "distributed_executor_backend": "external_launcher" if world.size > 1 else "uni",
        "tensor_parallel_size": ways,
        "enable_sleep_mode": sleeps,
        "max_model_len": settings.vllm_max_model_len or -1,
        "max_num_batched_tokens": settings.vllm_max_num_batched_tokens,
        "limit_mm_per_prompt": {"image": settings.vllm_limit_images} if settings.vllm_limit_images else {},
        "enable_prefix_caching": settings.vllm_enable_prefix_caching,
        "enforce_eager": settings.vllm_enforce_eager,
        "enable_return_routed_experts": settings.routing_replay,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
        "seed": 0,  # the ranks of one engine must agree; every request brings a seed of its own
    }


def _start(folder: str, options: dict[str, Any], device: torch.device, world: World) -> Any:
    from vllm import LLM

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if world.size == world.local_size:  # on one machine, its sockets have no reason to leave loopback
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if device.type != "cpu":
        torch.accelerator.empty_cache()
    threads, local_rank = torch.get_num_threads(), os.environ.get("LOCAL_RANK")
    if local_rank and device.index is not None:  # vLLM takes it for the device, but a rank may see only its own
        os.environ["LOCAL_RANK"] = str(device.index)
    try:
        return LLM(folder, **options)
    except (ValueError, TypeError, RuntimeError) as error:
        fix = start_up_fix(error)
        raise InputError("vllm-start-failed", f"vLLM did not start ({describe(error)}).", fix) from error
    finally:
        if local_rank:
            os.environ["LOCAL_RANK"] = local_rank
        if torch.get_num_threads() != threads:  # vLLM leaves the process one thread
            torch.set_num_threads(threads)


def _shut_down(llm: Any, world: World) -> None:
    if world.size == 1:
        llm.llm_engine.engine_core.shutdown()
    else:  # the full shutdown, which also runs when the engine is collected, would destroy the learner's groups
        llm.llm_engine.engine_core._finalizer.detach()
        llm.llm_engine.model_executor.shutdown()


def _prompt(query: Query) -> dict[str, Any]:
    videos = [(video.frames, video.metadata | {"do_sample_frames": False}) for video in query.videos]
    media = {kind: items for kind, items in (("image", query.images), ("video", videos)) if items}
    return {"prompt_token_ids": query.token_ids} | ({"multi_modal_data": media} if media else {})


def _choice(output: Any) -> Choice:
    logprobs = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
    versions = {span.version for span in output.weight_versions or ()}
    return Choice(list(output.token_ids), logprobs, versions, output.routed_experts)


def _out_of_memory(activity: str, error: Exception) -> RunError:
    message = f"The device ran out of memory while vLLM {activity} ({describe(error, 200)})."
    return RunError("out-of-memory", message, LOWER_SHARE)
