"""Reads from files which parts of Huawei's Ascend stack are installed. Must run on a bare Python 3.8."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from vlm_grpo.core.findings import Finding

_CONTROL_FILES = ("davinci_manager", "devmm_svm", "hisi_hdc")
_SET_ENV = "source /usr/local/Ascend/ascend-toolkit/set_env.sh"


def inspect_ascend(root: Path = Path("/")) -> dict[str, Any]:
    chips = [path.name for path in (root / "dev").glob("davinci*") if re.fullmatch(r"davinci\d+", path.name)]
    version_file = root / "usr/local/Ascend/driver/version.info"
    text = version_file.read_text(errors="replace") if os.access(version_file, os.R_OK) else ""
    driver = re.search(r"^version=(\S+)", text, re.I | re.M)
    return {
        "devices": [f"/dev/{name}" for name in sorted(chips, key=lambda name: (len(name), name))],
        "missing": [f"/dev/{name}" for name in _CONTROL_FILES if chips and not (root / "dev" / name).exists()],
        "driver": driver and driver[1],
        "toolkit": os.environ.get("ASCEND_TOOLKIT_HOME") or os.environ.get("ASCEND_HOME_PATH"),
    }


def npu_unusable(ascend: dict[str, Any], packages: dict[str, dict[str, Any]]) -> Finding:
    """Why torch sees none of the machine's NPUs."""
    torch, torch_npu = (packages[name]["version"] or "" for name in ("torch", "torch-npu"))
    release = ".".join(torch.split(".")[:2])
    causes = (
        (
            ascend["missing"],
            f"{', '.join(ascend['missing'])} is missing",
            "Pass each missing file to the container with --device.",
        ),
        (
            not ascend["driver"],
            "the driver is not found",
            "Install the driver, or mount /usr/local/Ascend/driver.",
        ),
        (not ascend["toolkit"], "CANN's variables are not set", _SET_ENV),
        (not torch_npu, "torch-npu is not installed", "Install torch-npu in the same version as torch."),
        (
            not torch_npu.startswith(f"{release}."),
            f"torch-npu {torch_npu} was not built for torch {torch}",
            "Install torch and torch-npu of the same version.",
        ),
        (True, "torch-npu finds no device", "See `npu-smi info`, and check ASCEND_RT_VISIBLE_DEVICES."),
    )
    cause, fix = next((cause, fix) for applies, cause, fix in causes if applies)
    return Finding("warning", "npu-unusable", f"torch cannot use this machine's Ascend NPUs: {cause}.", fix)
