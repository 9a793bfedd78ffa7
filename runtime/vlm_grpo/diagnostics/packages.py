"""The packages that the environment check imports. A test holds this list to pyproject.toml."""

from __future__ import annotations

from dataclasses import dataclass

from vlm_grpo.findings import Level


@dataclass(frozen=True)
class Package:
    name: str
    minimum: str
    probe: str  # Python code that fails when the package is of no use
    below: str = ""
    required: bool = True
    reinstall: tuple[str, ...] = ()  # pip's arguments, where the plain requirement will not mend it

    @property
    def requirement(self) -> str:
        return f"{self.name}>={self.minimum}" + (f",<{self.below}" if self.below else "")

    @property
    def level(self) -> Level:
        return "error" if self.required else "warning"


PACKAGES = (
    Package("torch", "2.11", "import torch; torch.ones(2, 2) @ torch.ones(2)"),
    Package("torchvision", "0.26", "import torchvision.ops", reinstall=("torch", "torchvision")),
    Package("transformers", "5.25.1", "from transformers import Qwen2_5_VLForConditionalGeneration", below="6"),
    Package("peft", "0.22", "from peft import LoraConfig"),
    Package("safetensors", "0.8", "import safetensors"),
    Package("numpy", "1.26", "import numpy"),
    Package("pillow", "10.1", "import PIL.Image"),
    Package("pyyaml", "6", "import yaml"),
    Package("pydantic", "2.7", "from pydantic import BaseModel"),
    Package("rich", "13", "import rich.progress"),
    Package("jinja2", "3.1", "import jinja2"),
    Package("filelock", "3.12", "import filelock"),
    Package("math-verify", "0.8", "import math_verify"),
    Package("rapidfuzz", "3", "import rapidfuzz"),
    Package("pyarrow", "24", "import pyarrow.parquet"),
    Package("datasets", "4", "import datasets"),
    Package("av", "14.1", "import av"),
    Package("pycocotools", "2.0.8", "import pycocotools.cocoeval"),
    Package("json-repair", "0.40", "import json_repair"),
    Package("httpx", "0.27", "import httpx"),
    Package("psutil", "5.9", "import psutil"),
    Package("packaging", "23", "import packaging.version"),
    Package("tensordict", "0.10", "import tensordict"),
    Package("num2words", "0.5", "import num2words"),
    Package(
        "flash-attn",
        "2",
        "import flash_attn",
        required=False,
        reinstall=("--no-deps", "--no-cache-dir", "--no-build-isolation", "flash-attn"),
    ),
    Package("flash-linear-attention", "0.6", "import fla.ops.gated_delta_rule", required=False),
    Package(
        "causal-conv1d",
        "1",
        "import causal_conv1d",
        required=False,
        reinstall=("--no-deps", "--no-cache-dir", "--no-build-isolation", "causal-conv1d"),
    ),
    Package("deepspeed", "0.20.3", "import deepspeed", required=False),
    Package("ray", "2.61", "import ray", required=False),
    Package("vllm", "0.35", "import vllm", below="0.36", required=False),
    Package("gymnasium", "1", "import gymnasium", required=False),
    Package("torch-npu", "2.11", "import torch_npu", required=False),
    Package("vllm-ascend", "0.10", "import vllm_ascend", required=False),
)
