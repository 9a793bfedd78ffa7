"""The settings for sampling with vLLM."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from vlm_grpo.config.fields import JsonObject, Section, Words, setting

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}


def _long_dtype(value: Any) -> Any:
    return _DTYPES.get(str(value), value)


Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], BeforeValidator(_long_dtype)]


def _changeable(default: Any, description: str, **limits: Any) -> Any:
    """Every vLLM setting may change on resume, because a run may resume with another sampler."""
    return setting(default, description, may_change=True, **limits)


class VllmSettings(Section):
    """vLLM"""

    rollout: Literal["builtin", "vllm", "vllm_server"] | None = _changeable(
        None,
        "The sampler: the built-in sampler (builtin), vLLM colocated in the training processes (vllm), or `vllm "
        "serve` (vllm_server). Default: vllm_server if vllm_server_urls is set, vllm if use_vllm is on, and "
        "otherwise builtin.",
    )
    use_vllm: bool = _changeable(
        False, "Sample with vLLM if it can run, and otherwise fall back to the built-in sampler."
    )
    vllm_checksum_steps: int | None = _changeable(
        None,
        "The number of steps between checks that vLLM's weights match the learner's, by checksum. 0 turns the "
        "check off. Default: at the first sync, and whenever a sync leaves vLLM's output unchanged. With "
        "max_staleness, every 10 steps.",
        ge=0,
    )
    vllm_tensor_parallel_size: int = _changeable(
        1, "The number of ranks that share one colocated vLLM instance.", ge=1
    )
    vllm_gpu_memory_utilization: float = _changeable(
        0.3,
        "The share of each GPU's memory that colocated vLLM uses while it samples. If the default is too small "
        "for the model, the run raises it.",
        gt=0,
        le=1,
    )
    vllm_enable_sleep_mode: bool = _changeable(True, "Free the memory of colocated vLLM while the learner works.")
    vllm_dtype: Dtype = _changeable("auto", "The precision of colocated vLLM. auto means the learner's precision.")
    vllm_max_model_len: int | None = _changeable(
        None,
        "Maximum number of tokens per sequence in colocated vLLM. Default: the longest that fits in memory.",
        ge=1,
    )
    vllm_max_num_batched_tokens: int | None = _changeable(
        None, "Maximum number of tokens in one forward pass of colocated vLLM. Default: vLLM's own default.", ge=1
    )
    vllm_limit_images: int = _changeable(
        0, "Maximum number of images per sequence in colocated vLLM. 0 means vLLM's own limit.", ge=0
    )
    vllm_enable_prefix_caching: bool = _changeable(
        True,
        "Turn on prefix caching in colocated vLLM, so that a group's prompt and an episode's earlier turns are "
        "computed only once.",
    )
    vllm_enforce_eager: bool = _changeable(
        False, "Run colocated vLLM without compilation and without CUDA graphs."
    )
    vllm_engine_kwargs: JsonObject = _changeable(
        {}, "Extra keyword arguments for vllm.LLM in colocated vLLM, as a JSON object."
    )
    vllm_server_urls: Words = _changeable(
        [],
        "The URLs of the vLLM servers, such as http://127.0.0.1:8000, separated by spaces. Their API key is read "
        "from VLLM_API_KEY.",
    )
    max_staleness: int = _changeable(
        0,
        "With vLLM servers, sample the next steps while the learner trains. No token is trained on more than this "
        "many steps after the weights that sampled it. 0 is synchronous.",
        ge=0,
        le=64,
    )
    vllm_server_timeout: float = _changeable(
        240.0, "The number of seconds to wait for the vLLM servers to start.", ge=0
    )
    vllm_request_timeout: float = _changeable(
        1800.0, "Time limit in seconds for one request to a vLLM server.", gt=0
    )
    vllm_retries: int = _changeable(
        5,
        "The number of times that a failed request to a vLLM server is retried. The pause doubles after each try.",
        ge=0,
        le=12,
    )
    vllm_gateway_port: int | None = _changeable(
        None,
        "Start a gateway on this port, which serves one OpenAI-compatible URL in front of all vLLM servers. 0 "
        "picks a free port.",
        ge=0,
        le=65535,
    )
    vllm_gateway_host: str = _changeable(
        "127.0.0.1",
        "The address that the gateway of vllm_gateway_port listens on. If it is not a loopback address, you must "
        "set VLM_GRPO_GATEWAY_KEY.",
    )
    vllm_router_url: str | None = _changeable(
        None,
        "Send generation requests through the router at this URL instead of directly to the vLLM servers. The "
        "router's API key is read from VLM_GRPO_ROUTER_KEY.",
    )
    vllm_router_register_path: str = _changeable(
        "/admin/rollout_workers",
        "The URL path at which the router of vllm_router_url registers a vLLM server.",
        pattern="^/",
    )
    vllm_router_remove_path: str = _changeable(
        "/admin/rollout_workers/remove",
        "The URL path at which the router of vllm_router_url removes a vLLM server.",
        pattern="^/",
    )


def wanted_sampler(settings: VllmSettings) -> str:
    """The sampler that the settings ask for, whether or not it can run on this machine."""
    implied = "vllm_server" if settings.vllm_server_urls else "vllm" if settings.use_vllm else "builtin"
    return settings.rollout or implied


def base_url(url: str) -> str:
    """Remove the /v1 that OpenAI's clients need, because users often copy a server's URL with it."""
    return url.rstrip("/").removesuffix("/v1")
