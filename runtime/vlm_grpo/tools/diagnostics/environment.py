"""Checks what is installed and what works.

This module must run on a bare Python 3.8. It downloads nothing and starts no service.
"""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from vlm_grpo.core.findings import Finding, Level
from vlm_grpo.core.host import host_memory_bytes
from vlm_grpo.tools.diagnostics.ascend import inspect_ascend, npu_unusable
from vlm_grpo.tools.diagnostics.rendezvous import check_rendezvous

_PROBE_SECONDS = 180
_LOW_GB = {"memory": 8, "disk": 10, "shared_memory": 1}
_DEVICES = """
import json, torch
cards = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count() * torch.cuda.is_available())]
found = [{"name": c.name, "memory_gb": round(c.total_memory / 1e9, 1), "bf16": c.major >= 8} for c in cards]
if hasattr(torch, "npu") and torch.npu.is_available():
    chips = [torch.npu.get_device_properties(i) for i in range(torch.npu.device_count())]
    bf16 = torch.npu.is_bf16_supported()
    found += [{"name": c.name, "memory_gb": round(c.total_memory / 1e9, 1), "bf16": bf16} for c in chips]
print(json.dumps(found))
"""
_QUIET = {
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
}


def inspect_environment(options: argparse.Namespace | None = None) -> tuple[dict[str, Any], list[Finding]]:
    """If `options` names a master, the rendezvous is tested first, so that all nodes test it at the same time."""
    rendezvous, findings = check_rendezvous(options) if options and options.master_addr else (None, [])
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        packages = dict(zip((p.name for p in PACKAGES), pool.map(_probe, PACKAGES)))  # noqa: B905 - Python 3.8
    findings += _python_findings() + _package_findings(packages) + _conflicts()
    ascend = inspect_ascend()
    devices, device_findings = _devices() if packages["torch"]["works"] else ([], [])
    findings += [npu_unusable(ascend, packages)] if ascend["devices"] and not devices else device_findings
    if devices and not ascend["devices"]:
        findings += _linear_attention_findings(packages)
    resources = _resources()
    findings += _resource_findings(resources)
    python = {"version": platform.python_version(), "executable": sys.executable}
    report = {"python": python, "packages": packages, "devices": devices, "resources": resources}
    return {**report, "ascend": ascend, "rendezvous": rendezvous}, findings


def summary(report: dict[str, Any]) -> str:
    lines = [f"{'python':<24}{report['python']['version']} ({report['python']['executable']})"]
    for name, state in report["packages"].items():
        condition = "" if state["works"] else " (does not import)" if state["version"] else "not installed"
        lines.append(f"{name:<24}{state['version'] or ''}{condition}")
    cards = [f"{card['name']} ({card['memory_gb']} GB)" for card in report["devices"]]
    lines.append(f"{'devices':<24}{', '.join(cards) or 'CPU only'}")
    if (ascend := report["ascend"])["devices"]:
        stack = f"driver {ascend['driver'] or 'not found'}, CANN {ascend['toolkit'] or 'not set up'}"
        lines.append(f"{'ascend':<24}{', '.join(ascend['devices'])} ({stack})")
    if rendezvous := report["rendezvous"]:
        route = f" through {rendezvous['interface']}" if rendezvous.get("interface") else ""
        lines.append(f"{'rendezvous':<24}{rendezvous['master']} {'works' if rendezvous['ok'] else 'fails'}{route}")
    return "\n".join(lines + [f"{name:<24}{value}" for name, value in report["resources"].items()])


def exit_status(findings: list[Finding]) -> int:
    errors = {finding.code for finding in findings if finding.level == "error"}
    return 3 if errors - {"rendezvous-failed"} else 1 if errors else 0


def _python(*arguments: str) -> tuple[bool, str]:
    """Runs Python in a subprocess, because a broken extension can crash or hang the process that imports it."""
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
            env={**os.environ, **_QUIET},
        )
    except subprocess.TimeoutExpired:
        return False, f"timed out after {_PROBE_SECONDS} s"
    if done.returncode == 0:
        return True, done.stdout
    return False, (done.stdout + done.stderr).strip() or f"exit status {done.returncode}"


def _probe(package: Package) -> dict[str, Any]:
    try:
        version = metadata.version(package.name)
    except metadata.PackageNotFoundError:
        return {"version": None, "works": False}
    works, output = _python("-c", package.probe)
    return {"version": version, "works": works, **({} if works else {"error": output.splitlines()[-1][:300]})}


def _pip(*arguments: str) -> str:
    return shlex.join([sys.executable, "-m", "pip", *arguments])


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version.partition("+")[0])[:3])


def _python_findings() -> list[Finding]:
    if _numbers(platform.python_version()) >= (3, 11):
        return []
    message = "vlm-grpo needs Python 3.11 or later, as transformers does."
    return [Finding("error", "python-too-old", message, "python3.12 -m venv .venv")]


def _package_findings(states: dict[str, dict[str, Any]]) -> list[Finding]:
    findings = []
    missing = [p for p in PACKAGES if p.required and not states[p.name]["version"]]
    if missing:
        message = f"Not installed: {', '.join(p.name for p in missing)}."
        fix = _pip("install", *(p.requirement for p in missing))
        findings.append(Finding("error", "dependency-missing", message, fix))
    for package in (p for p in PACKAGES if states[p.name]["version"]):
        state = states[package.name]
        name = f"{package.name} {state['version']}"
        version = _numbers(state["version"])
        if version < _numbers(package.minimum) or (package.below and version >= _numbers(package.below)):
            message = f"{name} is installed, and vlm-grpo needs {package.requirement}."
            findings.append(
                Finding(package.level, "version-conflict", message, _pip("install", package.requirement))
            )
        elif not state["works"]:
            cause = " It was built for another torch or CUDA." if _is_binary_mismatch(state["error"]) else ""
            message = f"{name} is installed but does not import: {state['error']}{cause}"
            fix = _pip("install", "--force-reinstall", *(package.reinstall or (package.requirement,)))
            findings.append(Finding(package.level, "dependency-broken", message, fix))
    if _numbers(states["torch"]["version"] or "")[:2] == (2, 9):
        message = "On torch 2.9 the Conv3d in Qwen-VL's patch embedding can run 10 to 20 times slower."
        findings.append(Finding("warning", "slow-torch", message, _pip("install", "-U", "torch", "torchvision")))
    return findings


def _linear_attention_findings(states: dict[str, dict[str, Any]]) -> list[Finding]:
    commands = {
        "flash-linear-attention": [_pip("install", "flash-linear-attention")],
        "causal-conv1d": [
            _pip("install", "ninja", "packaging", "setuptools", "wheel"),
            _pip("install", "--no-build-isolation", "causal-conv1d"),
        ],
    }
    absent = [name for name in commands if not states[name]["version"]]
    if not absent:
        return []
    message = f"Qwen3.5 is much slower on a GPU without {' and '.join(absent)}."
    fix = " && ".join(command for name in absent for command in commands[name])
    return [Finding("note", "kernel-fallback", message, fix)]


def _is_binary_mismatch(error: str) -> bool:
    return any(
        sign in error for sign in ("undefined symbol", "torchvision::nms", "libcudart", "libtorch", "libc10")
    )


def _conflicts() -> list[Finding]:
    _, output = _python("-m", "pip", "check", "--disable-pip-version-check")
    ours = {package.name for package in PACKAGES}
    findings = []
    for match in re.finditer(
        r"^(\S+) \S+ has requirement (([\w.-]+)[^;\n]*?)(;.*)?, but you have .*", output, re.M
    ):
        if ours & {match[1].lower().replace("_", "-"), match[3].lower().replace("_", "-")}:
            findings.append(Finding("warning", "version-conflict", match[0], _pip("install", match[2])))
    return findings


def _devices() -> tuple[list[dict[str, Any]], list[Finding]]:
    works, output = _python("-c", _DEVICES)
    devices = json.loads(output.splitlines()[-1]) if works else []
    if not devices and (not works or Path("/dev/nvidia0").exists()):
        detail = "" if works else f" ({output.splitlines()[-1][:200]})"
        fix = "Compare the CUDA version that `nvidia-smi` prints with torch's, and check CUDA_VISIBLE_DEVICES."
        return [], [Finding("warning", "gpu-unusable", f"torch cannot use this machine's GPU{detail}.", fix)]
    if not devices:
        return [], [Finding("note", "cpu-only", "There is no GPU, so training runs on the CPU.", "None needed.")]
    return devices, []


def _resources() -> dict[str, float]:
    sizes = {"memory": host_memory_bytes(), "disk": shutil.disk_usage(".").free}
    if Path("/dev/shm").is_dir():
        sizes["shared_memory"] = shutil.disk_usage("/dev/shm").free
    return {"cores": os.cpu_count() or 1, **{f"{name}_gb": round(size / 1e9, 1) for name, size in sizes.items()}}


def _resource_findings(resources: dict[str, float]) -> list[Finding]:
    fixes = {
        "memory": "Train with --use_peft --freeze_vision_modules, or raise the container's --memory.",
        "disk": "Put --output_dir and HF_HOME on a larger disk, and set --save_total_limit.",
        "shared_memory": "Start the container with --shm-size 8g or --ipc host.",
    }
    return [
        Finding(
            "warning", "low-resources", f"Only {size} GB of {name.replace('_', ' ')} is available.", fixes[name]
        )
        for name, low in _LOW_GB.items()
        if (size := resources.get(f"{name}_gb", low)) < low
    ]


# The packages that the environment check imports. A test compares this list with pyproject.toml.


@dataclass(frozen=True)
class Package:
    name: str
    minimum: str
    probe: str  # Python code that fails when the package is unusable
    below: str = ""
    required: bool = True
    reinstall: tuple[str, ...] = ()  # pip's arguments, if reinstalling `requirement` would not fix the package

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
    Package("accelerate", "1.1", "import accelerate"),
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
    Package("tenacity", "8.5", "import tenacity"),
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
    Package("bitsandbytes", "0.51", "import bitsandbytes", required=False),
    Package("deepspeed", "0.20.3", "import deepspeed", required=False),
    Package("ray", "2.61", "import ray", required=False),
    Package("vllm", "0.35", "import vllm", below="0.36", required=False),
    Package("gymnasium", "1", "import gymnasium", required=False),
    Package("torch-npu", "2.11", "import torch_npu", required=False),
    Package("vllm-ascend", "0.10", "import vllm_ascend", required=False),
)
