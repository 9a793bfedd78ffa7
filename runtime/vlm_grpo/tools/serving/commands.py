"""The command line of each server. No torch."""

import json
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.tools.serving.endpoint import LOOPBACK
from vlm_grpo.tools.serving.served_model import ServedModel

Target = Literal["vllm", "ascend-910b", "ascend-300i-duo", "xllm"]
ASCEND_IMAGE = "quay.io/ascend/vllm-ascend:v0.23.0"
DEFAULT_LENGTH = 16384
_ASCEND_DEVICES = ("davinci_manager", "devmm_svm", "hisi_hdc")
_ASCEND_MOUNTS = (
    "/usr/local/dcmi",
    "/usr/local/bin/npu-smi",
    "/usr/local/Ascend/driver/lib64",
    "/usr/local/Ascend/driver/version.info",
    "/etc/ascend_install.info",
)
_VLLM_ONLY = ("dtype", "max_model_len", "tensor_parallel_size", "max_images", "trust_remote_code")


@dataclass(frozen=True)
class ServeOptions:
    target: Target = "vllm"
    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: str | None = None
    dtype: str | None = None
    max_model_len: int | None = None
    tensor_parallel_size: int | None = None
    memory_utilization: float | None = None
    max_images: int | None = None
    devices: tuple[int, ...] = ()
    trust_remote_code: bool = False
    program: str | None = None
    docker: bool = False
    docker_image: str | None = None
    extra: tuple[str, ...] = ()  # passed to the server unchanged


@dataclass(frozen=True)
class ServerCommand:
    arguments: list[str]
    environment: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.environment.items()]
        return " ".join([*variables, shlex.join(self.arguments)])


def served_name(model: ServedModel, options: ServeOptions) -> str:
    return options.served_model_name or Path(model.name).name


def server_command(model: ServedModel, options: ServeOptions, report: Callable[[Finding], None]) -> ServerCommand:
    is_ascend = options.target.startswith("ascend")
    if (options.docker or options.docker_image) and not is_ascend:
        raise _conflict("--docker and --docker_image are for the vllm-ascend targets.", "Remove them.")
    if options.target != "vllm":
        message = "This command follows the vendor's documentation. It has not been run on Ascend hardware."
        report(Finding("note", "hardware-untested", message, "`vlm-grpo env` shows the devices and packages."))
    if options.target == "xllm":
        message = "xllm does not support an API key, and may listen on every address whatever --host says."
        report(Finding("warning", "server-open", message, "Keep its port behind a firewall."))
        return _xllm(model, options)
    if options.host not in LOOPBACK and not os.environ.get("VLLM_API_KEY"):
        message = f"Anyone who can reach {options.host}:{options.port} can use the server."
        report(
            Finding("warning", "server-open", message, "Set VLLM_API_KEY, and keep the port behind a firewall.")
        )
    _require_fit(model, options)
    environment = {"VLLM_NO_USAGE_STATS": "1"}
    if is_ascend:
        environment["PYTORCH_NPU_ALLOC_CONF"] = "max_split_size_mb:256"
    if options.docker or options.docker_image:
        return _in_docker(model, options, environment)
    return ServerCommand(_vllm(model, options, model.name, options.host), environment | _visible_devices(options))


def _require_fit(model: ServedModel, options: ServeOptions) -> None:
    positions, heads = model.text_setting("max_position_embeddings"), model.text_setting("num_attention_heads")
    ranks = _ranks(options)
    if positions and (options.max_model_len or 0) > positions:
        raise _conflict(f"--max_model_len exceeds the model's {positions} positions.", "Lower it.")
    if heads and heads % ranks:
        message = f"The model's {heads} attention heads cannot be split evenly across {ranks} devices."
        raise _conflict(message, f"Use a number of devices that divides {heads}.")
    if options.devices and ranks > len(options.devices):
        raise _conflict("--tensor_parallel_size exceeds the number of --devices.", "Name more devices.")
    if options.target == "ascend-300i-duo" and options.dtype not in (None, "float16"):
        raise _conflict("The 300I Duo computes in float16 only.", "Remove --dtype.")


def _vllm(model: ServedModel, options: ServeOptions, path: str, host: str) -> list[str]:
    is_duo = options.target == "ascend-300i-duo"
    images = options.max_images or (10 if is_duo and model.takes_images else None)
    length = min(DEFAULT_LENGTH, model.text_setting("max_position_embeddings") or DEFAULT_LENGTH)
    values = {
        "host": host,
        "port": options.port,
        "served-model-name": served_name(model, options),
        "max-model-len": options.max_model_len or length,
        # Otherwise the model's own top_k and repetition penalty, which training ignored, apply to each request.
        "generation-config": "vllm",
        "dtype": "float16" if is_duo else options.dtype,
        # The override avoids editing config.json. The key's name depends on the version of transformers.
        "hf-overrides": {"dtype": "float16", "torch_dtype": "float16"} if is_duo else None,
        "tensor-parallel-size": _ranks(options) if _ranks(options) > 1 else None,
        "gpu-memory-utilization": options.memory_utilization,
        "limit-mm-per-prompt": {"image": images} if images else None,
        "default-chat-template-kwargs": model.usage.chat_template_kwargs or None,
    }
    arguments = [options.program or "vllm", "serve", path]
    for name, value in values.items():
        if value is not None:
            arguments += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    switches = {"--enforce-eager": options.target != "vllm", "--trust-remote-code": options.trust_remote_code}
    return [*arguments, *(name for name, is_on in switches.items() if is_on), *options.extra]


def _in_docker(model: ServedModel, options: ServeOptions, environment: dict[str, str]) -> ServerCommand:
    if model.folder is None or ":" in model.name:
        message = "--docker mounts the model, so the model must be a local folder with no colon in its path."
        raise _conflict(message, "Pass such a folder as the model.")
    if any(path.is_symlink() for path in model.folder.iterdir()):
        raise _conflict("The folder has symbolic links, which break in a container.", "Serve an export of it.")
    host = {"localhost": "127.0.0.1"}.get(options.host, options.host)
    arguments = ["docker", "run", "--rm", "--shm-size=1g", "-p", f"{address(host, options.port)}:{options.port}"]
    for device in (
        *(f"davinci{number}" for number in options.devices or range(_ranks(options))),
        *_ASCEND_DEVICES,
    ):
        arguments += ["--device", f"/dev/{device}"]
    for source, target in (*zip(_ASCEND_MOUNTS, _ASCEND_MOUNTS, strict=True), (model.name, "/model")):
        arguments += ["-v", f"{source}:{target}:ro"]
    # Only the name VLLM_API_KEY is passed, so that the command never contains the key.
    for variable in (*(f"{name}={value}" for name, value in environment.items()), "VLLM_API_KEY"):
        arguments += ["-e", variable]
    image = options.docker_image or ASCEND_IMAGE + "-310p" * (options.target == "ascend-300i-duo")
    return ServerCommand([*arguments, image, *_vllm(model, options, "/model", "0.0.0.0")])


def _xllm(model: ServedModel, options: ServeOptions) -> ServerCommand:
    if given := [f"--{name}" for name in _VLLM_ONLY if getattr(options, name)]:
        raise _conflict(f"xllm has no equivalent of {', '.join(given)}.", "Put xllm's own flags after `--`.")
    if model.folder is None or (model.takes_images and not (model.folder / "preprocessor_config.json").exists()):
        fix = "Run `vlm-grpo checkpoint export DIR --output_dir OUT`, and serve OUT."
        raise InputError("export-needed", "xllm needs a folder with preprocessor_config.json.", fix, model.name)
    values = {
        "model": model.name,
        "backend": "vlm" if model.takes_images else "llm",
        "host": options.host,
        "port": options.port,
        "max_memory_utilization": options.memory_utilization or 0.9,
        "model_id": served_name(model, options),
    }
    flags = [f"--{name}={value}" for name, value in values.items()]
    return ServerCommand([options.program or "xllm", *flags, *options.extra], _visible_devices(options))


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _ranks(options: ServeOptions) -> int:
    return options.tensor_parallel_size or len(options.devices) or 1


def _visible_devices(options: ServeOptions) -> dict[str, str]:
    name = "CUDA_VISIBLE_DEVICES" if options.target == "vllm" else "ASCEND_RT_VISIBLE_DEVICES"
    return {name: ",".join(map(str, options.devices))} if options.devices else {}


def _conflict(message: str, fix: str) -> InputError:
    return InputError("settings-conflict", message, fix)
