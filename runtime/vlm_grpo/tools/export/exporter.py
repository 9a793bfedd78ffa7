"""`export_checkpoint` writes a verified Hugging Face folder. torch is imported only when the export starts."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import raise_errors
from vlm_grpo.tools.export.destination import require_free
from vlm_grpo.tools.export.inspection import inspect_checkpoint

Precision = Literal["auto", "float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class ExportOptions:
    dtype: Precision = "auto"
    base_model: str | None = None
    keep_adapter: bool = False
    max_shard_bytes: int = 2 * 10**9
    overwrite: bool = False
    # These two options run code, so they are never taken from a checkpoint's own settings.
    trust_remote_code: bool = False
    model_adapter: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)  # overrides the values that the checkpoint records


@dataclass(frozen=True)
class Exported:
    output_dir: str
    source: str
    kind: str
    step: int | None
    dtype: str
    adapter: bool
    tensors: int
    bytes: int
    base_model: str | None
    changed_tensors: int | None  # how many differ from the base model's; None when that is unknown


def export_checkpoint(
    checkpoint: str | Path, output_dir: str | Path, console: Console, options: ExportOptions | None = None
) -> Exported:
    options, output = options or ExportOptions(), Path(output_dir).expanduser().resolve()
    found = inspect_checkpoint(checkpoint, verify=True, with_optimizer=options.dtype == "float32")
    if options.keep_adapter and not found.adapter_config and (found.path / "adapter").is_dir():
        found = inspect_checkpoint(found.path / "adapter")
    raise_errors(found.findings)
    for finding in found.findings:
        console.report(finding)
    require_free(output, [found.path], options.overwrite)
    console.say(f"Exporting {found.path}")
    from vlm_grpo.tools.export.job import ExportJob

    return ExportJob(found, options, console).write(output)
