"""The command that starts a server for training, and the check that a running server was started correctly."""

import json
import shlex
from typing import Any

from vlm_grpo.config.components import VllmServerConfig
from vlm_grpo.core.findings import InputError
from vlm_grpo.generation.vllm.remote import Remote, RemoteError
from vlm_grpo.models.encoding import Encoder

SERVER_VARIABLES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1"}


def serve_command(config: VllmServerConfig, encoder: Encoder, model: str, dtype: str) -> str:
    variables = [f"{name}={value}" for name, value in SERVER_VARIABLES.items()]
    return shlex.join([*variables, *serve_arguments(config, encoder, model, dtype, "127.0.0.1")])


def serve_arguments(config: VllmServerConfig, encoder: Encoder, model: str, dtype: str, host: str) -> list[str]:
    options: dict[str, Any] = {
        "--host": host,
        "--dtype": dtype,
        "--gpu-memory-utilization": "0.9",  # the default KV cache leaves no free memory for a sync
        "--logprobs-mode": "processed_logprobs",
        "--weight-transfer-config": {"backend": "nccl"},
        "--mm-processor-kwargs": _image_options(config, encoder),
        "--hf-overrides": {"head_dtype": "float32"} if config.fp32_lm_head else {},
    }
    words = ["vllm", "serve", model, "--enable-scale-out"]
    for name, value in options.items():
        words += [name, value if isinstance(value, str) else json.dumps(value)] if value else []
    words += ["--enable-return-routed-experts"] if config.routing_replay else []
    # With this, vLLM accepts an update that leaves the frozen weights out.
    words += ["--sleep-preserve-parameter-names", "*"] if config.use_peft else []
    return words


def checked_dtype(server: Remote, config: VllmServerConfig, command: str) -> str:
    """The server's precision. Raises unless it accepts weights and reports the log-probs that it samples from."""
    try:
        server.get("/v1/models")
        reported = server.get("/server_info?config_format=json")["vllm_config"]
        model = reported["model_config"]
        faults = {
            "its log-probs ignore temperature and masks": model["logprobs_mode"] != "processed_logprobs",
            "it does not accept weights over NCCL": (reported["weight_transfer_config"] or {}).get("backend")
            != "nccl",
            "it returns no routed experts": config.routing_replay
            and not reported["aux_output_config"]["enable_return_routed_experts"],
        }
    except RemoteError as error:
        if error.status == 401:
            raise InputError("vllm-refused", str(error), f"Set {server.key_variable} to its key.") from error
        if error.is_transient:
            raise
        faults = {"it has no routes for training": True}
    except (LookupError, TypeError):
        faults = {"it is not a supported release of vLLM": True}
    if found := [fault for fault, applies in faults.items() if applies]:
        message = f"The server at {server.url} cannot be used for training: {', and '.join(found)}."
        raise InputError("vllm-server-unfit", message, f"Start it as: {command}")
    return model["dtype"].removeprefix("torch.")


def allows_partial_updates(server: Remote) -> bool:
    model = server.get("/server_info?config_format=json")["vllm_config"]["model_config"]
    return "*" in model["sleep_preserve_parameter_names"]


def _image_options(config: VllmServerConfig, encoder: Encoder) -> dict[str, Any]:
    """What the settings have changed in the learner's image processor."""
    options = dict(config.processor_kwargs)
    if encoder.family.tile_limit and config.max_anyres_num:
        options[encoder.family.tile_limit] = config.max_anyres_num
    if (config.min_pixels or config.max_pixels) and not encoder.resizes_first:
        size = encoder.processor.image_processor.size
        options["size"] = {edge: size[edge] for edge in ("shortest_edge", "longest_edge")}
    return options
