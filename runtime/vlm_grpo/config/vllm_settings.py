"""Sampling on vLLM."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator

from vlm_grpo.config.fields import JsonObject, Section, Words, setting
from vlm_grpo.findings import Finding

if TYPE_CHECKING:
    from vlm_grpo.config.schema import Settings

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
_COLOCATED = (
    "vllm_tensor_parallel_size vllm_gpu_memory_utilization vllm_enable_sleep_mode vllm_dtype vllm_max_model_len "
    "vllm_max_num_batched_tokens vllm_limit_images vllm_enable_prefix_caching vllm_enforce_eager "
    "vllm_engine_kwargs"
)
_ROUTER_PATHS = "vllm_router_register_path vllm_router_remove_path"
_SERVED = (
    "vllm_server_urls vllm_server_timeout vllm_request_timeout vllm_retries vllm_gateway_port vllm_gateway_host "
    f"vllm_router_url {_ROUTER_PATHS}"
)
# The trainer relies on its own values for these.
_RESERVED = {
    "model",
    "tokenizer",
    "load_format",
    "logprobs_mode",
    "distributed_executor_backend",
    "weight_transfer_config",
}


def _long_dtype(value: Any) -> Any:
    return _DTYPES.get(str(value), value)


Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], BeforeValidator(_long_dtype)]


def _free(default: Any, description: str, **limits: Any) -> Any:
    """A run may resume on another sampler."""
    return setting(default, description, free=True, **limits)


class VllmSettings(Section):
    """vLLM"""

    rollout: Literal["builtin", "vllm", "vllm_server"] | None = _free(
        None, "The sampler: ours, vLLM in the training processes, or `vllm serve`. Default: see use_vllm."
    )
    use_vllm: bool = _free(False, "Sample on vLLM where it can run, and on the built-in sampler elsewhere.")
    vllm_checksum_steps: int = _free(1, "Steps between checksums of vLLM's weights. 0 is never.", ge=0)
    vllm_tensor_parallel_size: int = _free(1, "Ranks that share one colocated engine.", ge=1)
    vllm_gpu_memory_utilization: float = _free(
        0.3, "The engine's share of each GPU while awake. The default grows to hold a large model.", gt=0, le=1
    )
    vllm_enable_sleep_mode: bool = _free(True, "Free the engine's memory while the learner works.")
    vllm_dtype: Dtype = _free("auto", "The engine's precision. auto is the learner's.")
    vllm_max_model_len: int | None = _free(None, "Its longest sequence. Default: what fits in memory.", ge=1)
    vllm_max_num_batched_tokens: int | None = _free(None, "Its most tokens in one pass. Default: vLLM's.", ge=1)
    vllm_limit_images: int = _free(0, "Its most images a sequence. 0 is vLLM's limit.", ge=0)
    vllm_enable_prefix_caching: bool = _free(True, "Let it compute a group's prompt and earlier turns once.")
    vllm_enforce_eager: bool = _free(False, "Run it without compiling and CUDA graphs.")
    vllm_engine_kwargs: JsonObject = _free({}, "Further arguments of vllm.LLM.")
    vllm_server_urls: Words = _free([], "The servers, such as http://127.0.0.1:8000. The key is VLLM_API_KEY.")
    vllm_server_timeout: float = _free(240.0, "Seconds to wait for the servers to come up.", ge=0)
    vllm_request_timeout: float = _free(1800.0, "Seconds that a server may take over one request.", gt=0)
    vllm_retries: int = _free(5, "Further tries of a failed request, with doubling pauses.", ge=0, le=12)
    vllm_gateway_port: int | None = _free(
        None, "Offer one OpenAI-compatible URL over the servers, on this port. 0 picks one.", ge=0, le=65535
    )
    vllm_gateway_host: str = _free("127.0.0.1", "Where it listens. Beyond loopback it needs VLM_GRPO_GATEWAY_KEY.")
    vllm_router_url: str | None = _free(None, "Generate through this router. Its key is VLM_GRPO_ROUTER_KEY.")
    vllm_router_register_path: str = _free("/admin/rollout_workers", "Where it takes a server.", pattern="^/")
    vllm_router_remove_path: str = _free("/admin/rollout_workers/remove", "Where it drops one.", pattern="^/")


def wanted_rollout(settings: Settings) -> str:
    """What the settings ask for, wherever they run."""
    implied = "vllm_server" if settings.vllm_server_urls else "vllm" if settings.use_vllm else "builtin"
    return settings.rollout or implied


def has_unbounded_filters(settings: Settings) -> bool:
    """vLLM reports log-probs after its filters. top_p moves them by at most -log(top_p); these have no bound."""
    return (settings.top_k or 0) > 0 or bool(settings.min_p) or settings.repetition_penalty != 1


def base_url(url: str) -> str:
    """People copy a server's URL with the /v1 that OpenAI's clients want."""
    return url.rstrip("/").removesuffix("/v1")


def check(settings: Settings) -> Iterator[Finding]:
    urls, router = settings.vllm_server_urls, settings.vllm_router_url
    for name, given in (("vllm_server_urls", urls), ("vllm_router_url", [router] if router else [])):
        if not all(map(_is_plain_url, given)):  # not quoted, since it may hold a password
            fix = "Write it as http://127.0.0.1:8000, part several by spaces, and put keys in the environment."
            yield Finding("error", "bad-value", f"{name} takes http(s) URLs without a password or query.", fix)
    if len(set(map(base_url, urls))) < len(urls):
        yield Finding("error", "bad-value", "vllm_server_urls names a server twice.", "Name each once.")
    if wanted_rollout(settings) == "vllm_server" and not urls:
        message = "rollout vllm_server needs the servers' URLs, also with a router, since weights go to each."
        yield Finding("error", "setting-missing", message, "Add --vllm_server_urls http://127.0.0.1:8000.")
    for key in sorted(settings.vllm_engine_kwargs):
        own = f"vllm_{key}" in VllmSettings.model_fields
        if own or key in _RESERVED:
            fix = f"Use --vllm_{key}." if own else "Remove it: the trainer sets it."
            yield Finding("error", "settings-conflict", f"vllm_engine_kwargs cannot set {key}.", fix)


def unused(settings: Settings) -> list[tuple[object, str, str]]:
    """When which settings cannot matter, and why."""
    rollout = wanted_rollout(settings)
    return [
        (not settings.vllm_router_url, _ROUTER_PATHS, "there is no vllm_router_url"),
        (settings.vllm_gateway_port is None, "vllm_gateway_host", "there is no vllm_gateway_port"),
        (rollout == "vllm_server", _COLOCATED, "`vllm serve` sets this for a server"),
        (rollout == "vllm", _SERVED, "vLLM runs in the training processes"),
        (
            rollout == "builtin",
            f"use_vllm vllm_checksum_steps {_COLOCATED} {_SERVED}",
            "the built-in sampler runs",
        ),
        (settings.rollout in ("vllm", "vllm_server"), "sampling_batch_size", "vLLM makes its own batches"),
        (settings.rollout in ("vllm", "vllm_server"), "replay_decoding", "vLLM samples; see vllm_enforce_eager"),
    ]


def _is_plain_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    is_clean = url.isascii() and url.isprintable() and not set(url) & set("@?#, ")
    return parts.scheme in ("http", "https") and has_address and is_clean
