import argparse
import re
import typing
from dataclasses import asdict
from pathlib import Path

from vlm_grpo.cli.command import Parser
from vlm_grpo.cli.usage_flags import add_usage_flags, given_usage
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import InputError, Outcome, did_you_mean
from vlm_grpo.tools.export.exporter import ExportOptions, Precision, export_checkpoint
from vlm_grpo.tools.export.inspection import inspect_checkpoint
from vlm_grpo.tools.export.upload import require_repository_name, upload


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([KMG]?)B?", text.upper())) or not float(match[1]):
        raise argparse.ArgumentTypeError("write a size such as 2GB or 500MB")
    return int(float(match[1]) * 1000 ** " KMG".index(match[2] or " "))


_FOLDERS = "a run folder or checkpoint (from vlm-grpo, EasyR1 or VLM-R1), a LoRA adapter, or a model folder"
_INSPECT = Parser(
    "checkpoint inspect", "Show a checkpoint's kind, step and missing files, without loading its weights."
)
_INSPECT.add_argument("folder", metavar="DIR", help=_FOLDERS)
_EXPORT = Parser(
    "checkpoint export",
    "Convert a checkpoint to a Hugging Face model folder, and verify the result. The checkpoint is never changed.",
)
_EXPORT.add_argument("folder", metavar="DIR", help=_FOLDERS)
_EXPORT.flag("output_dir", required=True, metavar="OUT", help="the new folder to write")
_EXPORT.flag(
    "dtype",
    choices=typing.get_args(Precision),
    default="auto",
    help="default: auto, which keeps the checkpoint's dtype",
)
_EXPORT.flag(
    "base_model",
    metavar="MODEL",
    help="the model that training started from; default: the model that the run recorded",
)
_EXPORT.switch("keep_adapter", "write the LoRA adapter instead of merging it")
_EXPORT.flag(
    "max_shard_size",
    type=_size,
    default="2GB",
    metavar="SIZE",
    help="the maximum size of a weights file, which also limits memory use; default: 2GB",
)
_EXPORT.switch("overwrite_output_dir", "replace an earlier export")
add_usage_flags(_EXPORT)
_EXPORT.flag(
    "upload",
    metavar="OWNER/NAME",
    help="upload the export to this Hub repository, which is private unless you pass --public",
)
_EXPORT.switch("public", "allow the Hub repository to be public")


def help_text() -> str:
    return f"{_INSPECT.format_help()}\n{_EXPORT.format_help()}"


def run(arguments: list[str], console: Console) -> Outcome:
    action, *rest = arguments or [""]
    if action not in _ACTIONS:
        fix = f"{did_you_mean(action, _ACTIONS)}See `vlm-grpo checkpoint --help`."
        raise InputError("bad-argument", "Write `checkpoint inspect DIR` or `checkpoint export DIR`.", fix)
    return _ACTIONS[action](rest, console)


def _inspect(arguments: list[str], console: Console) -> Outcome:
    found = inspect_checkpoint(_INSPECT.parse_args(arguments).folder, verify=True)
    for finding in found.findings:
        console.report(finding)
    fields = {
        "path": str(found.path),
        "kind": found.kind,
        "lora": found.adapter_config is not None,
        "step": found.step,
        "world_size": found.world_size,
        "base_model": found.base_model,
        "complete": found.complete,
        "resumable": found.resumable,
        "newest_whole": found.newest_whole and str(found.newest_whole),
        **{
            key: [Path(str(finding.file)).name for finding in found.findings if finding.code == f"shard-{key}"]
            for key in ("missing", "damaged", "foreign")
        },
    }
    lines = [
        f"{name.replace('_', ' ').capitalize()}: {_words(value)}"
        for name, value in fields.items()
        if value not in (None, [])
    ]
    return Outcome("\n".join(lines), fields, 0 if found.complete else 2)


def _words(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ", ".join(value) if isinstance(value, list) else str(value)


def _export(arguments: list[str], console: Console) -> Outcome:
    given = _EXPORT.parse_args(arguments)
    if given.public and not given.upload:
        _EXPORT.error("--public needs --upload")
    if given.upload is not None:
        require_repository_name(given.upload)
    options = ExportOptions(
        given.dtype,
        given.base_model,
        given.keep_adapter,
        given.max_shard_size,
        given.overwrite_output_dir,
        given.trust_remote_code,
        given.model_adapter,
        given_usage(given),
    )
    done = export_checkpoint(given.folder, given.output_dir, console, options)
    lines = [f"Exported {done.tensors:,} tensors in {done.dtype} ({done.bytes / 1e9:.2f} GB) to {done.output_dir}"]
    if done.changed_tensors:
        lines.append(f"{done.changed_tensors:,} of the model's tensors differ from those of {done.base_model}")
    url = upload(done.output_dir, given.upload, given.public) if given.upload else None
    return Outcome("\n".join(lines + [f"Uploaded to {url}"] * bool(url)), asdict(done) | {"url": url})


_ACTIONS = {"inspect": _inspect, "export": _export}
