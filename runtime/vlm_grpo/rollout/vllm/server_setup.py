"""How a server must be started for training, and whether it was."""

import json
import shlex
from typing import Any

from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import InputError
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.rollout.vllm.remote import Remote, RemoteError


def serve_command(settings: Settings, encoder: Encoder, model: str, dtype: str) -> str:
    options: dict[str, Any] = {
        "--host": "127.0.0.1",
        "--dtype": dtype,
        "--gpu-memory-utilization": "0.9",  # by default the cache takes all, and leaves no room for a sync
        "--logprobs-mode": "processed_logprobs",
        "--weight-transfer-config": {"backend": "nccl"},
        "--mm-processor-kwargs": _image_options(settings, encoder),
        "--hf-overrides": {"head_dtype": "float32"} if settings.fp32_lm_head else {},
    }
    words = ["vllm", "serve", model, "--enable-scale-out"]
    for name, value in options.items():
        words += [name, value if isinstance(value, str) else json.dumps(value)] if value else []
    words += ["--enable-return-routed-experts"] if settings.routing_replay else []
    return f"VLLM_SERVER_DEV_MODE=1 VLLM_NO_USAGE_STATS=1 {shlex.join(words)}"


def checked_dtype(server: Remote, settings: Settings, command: str) -> str:
    """The server's precision, if it can take weights and report the log-probs that it samples from."""
    try:
        server.get("/v1/models")
        config = server.get("/server_info?config_format=json")["vllm_config"]
        model = config["model_config"]
        faults = {
            "its log-probs ignore temperature and masks": model["logprobs_mode"] != "processed_logprobs",
            "it takes no weights over NCCL": (config["weight_transfer_config"] or {}).get("backend") != "nccl",
            "it returns no routed experts": settings.routing_replay
            and not config["aux_output_config"]["enable_return_routed_experts"],
        }
    except RemoteError as error:
        if error.status == 401:
            raise InputError("vllm-refused", str(error), f"Set {server.key_variable} to its key.") from error
        if error.may_pass:
            raise
        faults = {"it has no routes for training": True}
    except (LookupError, TypeError):
        faults = {"it is not a supported release of vLLM": True}
    if found := [fault for fault, applies in faults.items() if applies]:
        message = f"The server at {server.url} cannot be trained with: {', and '.join(found)}."
        raise InputError("vllm-server-unfit", message, f"Start it as: {command}")
    return model["dtype"].removeprefix("torch.")


def _image_options(settings: Settings, encoder: Encoder) -> dict[str, Any]:
    """What the settings have changed in the learner's image processor."""
    options = dict(settings.processor_kwargs)
    if encoder.adapter.tile_limit and settings.max_anyres_num:
        options[encoder.adapter.tile_limit] = settings.max_anyres_num
    if (settings.min_pixels or settings.max_pixels) and not encoder.resizes_first:
        size = encoder.processor.image_processor.size
        options["size"] = {edge: size[edge] for edge in ("shortest_edge", "longest_edge")}
    return options
