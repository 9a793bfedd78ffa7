"""The command of a vLLM server that a run samples on."""

import os
from collections.abc import Sequence

from vlm_grpo.config.components import VllmServerConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import InputError
from vlm_grpo.generation.vllm.server_setup import SERVER_VARIABLES, serve_arguments
from vlm_grpo.tools.serving.commands import ServerCommand
from vlm_grpo.training.model_setup import open_model


def server_for_training(
    settings: Settings, host: str, port: int, gpus: range, options: Sequence[str]
) -> ServerCommand:
    """`gpus` are positions among the visible GPUs. No GPU is touched here, because vLLM needs all its memory."""
    source, encoder = open_model(settings)
    if source.is_config_repaired:
        message = "vLLM would build a different model from these files, because their config needs a repair."
        fix = "Convert the model with `vlm-grpo checkpoint export`, and train from the converted folder."
        raise InputError("vllm-server-unfit", message, fix, source.weights)
    on_cpu = settings.use_cpu or settings.accelerator == "cpu"
    dtype = "bfloat16" if (not on_cpu if settings.bf16 is None else settings.bf16) else "float32"
    words = serve_arguments(VllmServerConfig.of(settings), encoder, source.weights, dtype, host)
    words += ["--port", str(port), "--tensor-parallel-size", str(len(gpus)), *options]
    return ServerCommand(words, SERVER_VARIABLES | ({} if on_cpu else {"CUDA_VISIBLE_DEVICES": _devices(gpus)}))


def _devices(gpus: range) -> str:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return ",".join(map(str, gpus))
    if len(names := list(filter(None, visible.split(",")))) < gpus.stop:
        message = f"This server needs the GPUs {list(gpus)}, but CUDA_VISIBLE_DEVICES has only {len(names)}."
        raise InputError("device-missing", message, "Start fewer servers, or lower --gpus_per_server.")
    return ",".join(names[gpus.start : gpus.stop])
