"""Finds what kind of checkpoint a folder contains and whether it is complete. Loads no weights. No torch."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from vlm_grpo.config.recipes import TEMPLATES
from vlm_grpo.core.files import read_text, require_known_version
from vlm_grpo.core.findings import Finding, InputError, describe
from vlm_grpo.tools.export.stored_json import broken_file, optional_object, read_object, run_status
from vlm_grpo.tools.export.usage import Usage, read_usage, run_settings, usage_from
from vlm_grpo.tools.export.weight_files import (
    ADAPTER_NAMES,
    MODEL_NAMES,
    FileSet,
    ZeroFiles,
    damaged,
    missing,
    named_files,
    rank_files,
    zero_files,
)
from vlm_grpo.training.checkpoints.manifest import MANIFEST, changed_files

Kind = Literal["vlm-grpo", "easyr1", "deepspeed", "lora", "huggingface"]
_STEP_FOLDER = re.compile(r"(?:checkpoint-|hf-step-|global_step_?)(\d+)")


@dataclass(frozen=True)
class Inspection:
    path: Path
    kind: Kind
    weights: FileSet  # safetensors, or EasyR1's shards
    config_folder: Path  # where config.json and the processor belong
    adapter_config: Path | None = None
    zero: ZeroFiles | None = None
    step: int | None = None
    world_size: int | None = None
    base_model: str | None = None
    resumable: bool = False
    usage: Usage = field(default_factory=Usage)
    other_problems: tuple[Finding, ...] = ()  # errors prevent an export; warnings prevent at most a resume
    # Only vlm-grpo's own folders have these fields.
    settings: dict[str, Any] = field(default_factory=dict)
    start_fingerprint: str | None = None
    optimizer: Path | None = None
    newest_whole: Path | None = None  # if this checkpoint is incomplete, the newest complete one in its run

    @property
    def findings(self) -> list[Finding]:
        """A Trainer checkpoint with DeepSpeed files stores its weights twice, and one complete copy is enough."""
        problems = self.weights.problems + (self.zero.problems if self.zero else [])
        if self.zero and (self.weights.is_complete or not self.zero.problems):
            problems = [replace(problem, level="warning") for problem in problems]
        by_file: dict[str | None, Finding] = {}
        for problem in (*problems, *self.other_problems):
            if self.newest_whole and problem.level == "error":
                fix = f"{problem.fix} The newest complete checkpoint is {self.newest_whole}."
                problem = replace(problem, fix=fix)
            by_file.setdefault(problem.file, problem)
        return list(by_file.values())

    @property
    def complete(self) -> bool:
        """Whether the weights are all there."""
        return all(finding.level != "error" for finding in self.findings)


def inspect_checkpoint(path: str | Path, verify: bool = False, with_optimizer: bool = True) -> Inspection:
    """For a run folder, inspect the final model. If there is no final model, inspect the newest checkpoint.

    With `verify`, every file of a vlm-grpo checkpoint is read and compared with its checksum. If `with_optimizer`
    is false, the training state is not read.
    """
    found = _recognised(Path(path).expanduser())
    found = _verified(found, with_optimizer) if verify else found
    if found.complete:
        return found
    step_folder = found.path.parent if found.path.name == "actor" else found.path
    others = _step_folders(step_folder.parent) if _step_of(step_folder) is not None else []
    return replace(found, newest_whole=next(filter(_is_complete, others), None))


def _verified(found: Inspection, with_optimizer: bool) -> Inspection:
    stored = optional_object(found.path / MANIFEST).get("checksums") or {}
    read = {name: one for name, one in stored.items() if with_optimizer or not name.startswith("training/")}
    changed = changed_files(found.path, read)
    problems = [damaged(found.path / name, "its checksum differs from the saved checksum") for name in changed]
    problems = [
        problem if name.endswith(".safetensors") and "/" not in name else replace(problem, level="warning")
        for name, problem in zip(changed, problems, strict=True)
    ]
    return replace(
        found,
        other_problems=(*found.other_problems, *problems),
        resumable=found.resumable and not changed,
        optimizer=None if any(name.startswith("training/") for name in changed) else found.optimizer,
    )


def _is_complete(folder: Path) -> bool:
    try:
        return _recognised(folder).complete
    except InputError:
        return False


def _recognised(folder: Path) -> Inspection:
    if not folder.is_dir():
        fix = f"Name the checkpoint's folder. Relative paths start at {Path.cwd()}."
        raise InputError("file-missing", "There is no such folder.", fix, str(folder))
    for recognise in (_our_checkpoint, _easyr1, _our_run, _hugging_face, _zero_tag, _newest_step):
        if found := recognise(folder):
            return found
    fix = "Name a run, a checkpoint-N or global_step_N folder, an EasyR1 actor, a LoRA adapter or a model."
    raise InputError("checkpoint-unknown", "The folder has no checkpoint of a known kind.", fix, str(folder))


def _our_checkpoint(folder: Path) -> Inspection | None:
    if not (folder / MANIFEST).exists():
        return None
    stored = read_object(folder / MANIFEST)
    try:
        require_known_version(stored["format_version"], folder)
        lost = {name: size for name, size in stored["files"].items() if _size_of(folder / name) != size}
        step, settings, resumable = int(stored["progress"]["step"]), dict(stored["settings"]), stored["resumable"]
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise broken_file(folder / MANIFEST, describe(error, 120)) from error
    found = _model_folder(folder, is_lora=bool(settings.get("use_peft")))
    problems = list(found.other_problems)
    for name, size in lost.items():
        path = folder / name
        problem = damaged(path, f"it had {size} bytes when it was saved") if path.exists() else missing(path)
        stops_export = path.suffix == ".safetensors" and path.parent == folder
        problems.append(problem if stops_export else replace(problem, level="warning"))
    optimizer = next(folder.glob("training/optimizer*"), None)  # a file in format 1, and a folder in format 2
    return replace(
        found,
        kind="vlm-grpo",
        step=step,
        resumable=bool(resumable) and not lost,
        other_problems=tuple(problems),
        start_fingerprint=stored.get("start_fingerprint"),
        optimizer=None if any(name.startswith("training/optimizer") for name in lost) else optimizer,
    )


def _our_run(folder: Path) -> Inspection | None:
    status = run_status(folder)
    if not status.get("finished") or not status.get("model_files"):
        return None
    step = status["step"] if isinstance(status.get("step"), int) else None
    checkpoint = None if step is None else _our_checkpoint(folder / f"checkpoint-{step}")
    return replace(
        _model_folder(folder, is_lora=False),
        kind="vlm-grpo",
        step=step,
        resumable=bool(checkpoint and checkpoint.resumable),
        optimizer=checkpoint.optimizer if checkpoint else None,
    )


def _easyr1(folder: Path) -> Inspection | None:
    actor = folder / "actor" if (folder / "actor").is_dir() else folder
    if not any(actor.glob("*_world_size_*_rank_*.pt")):
        return None
    weights, adapter = rank_files(actor, "model"), actor / "lora_adapter/adapter_config.json"
    step_folder = actor.resolve().parent
    experiment_file = step_folder.parent / "experiment_config.json"
    experiment = optional_object(experiment_file)
    data = {name: _nested(experiment, "data", name) for name in ("min_pixels", "max_pixels", "format_prompt")}
    if (name := data["format_prompt"]) and not Path(str(name)).is_file() and Path(str(name)).stem in TEMPLATES:
        data["format_prompt"] = Path(str(name)).stem  # one of EasyR1's examples, which we ship
    elif experiment and not name:
        data["question_template"] = "{Question}"
    data["max_completion_length"] = _nested(experiment, "data", "max_response_length")
    base = optional_object(adapter).get("base_model_name_or_path")
    return Inspection(
        actor,
        "easyr1",
        weights,
        actor / "huggingface",
        adapter if adapter.exists() else None,
        step=_step_of(step_folder),
        world_size=len(weights.paths) or None,
        base_model=_text(base or _nested(experiment, "worker", "actor", "model", "model_path")),
        resumable=weights.is_complete
        and all(rank_files(actor, part).is_complete for part in ("optim", "extra_state")),
        usage=usage_from(data, experiment_file),
        other_problems=_config_problems(actor / "huggingface"),
    )


def _hugging_face(folder: Path) -> Inspection | None:
    """A model or an adapter, or a checkpoint of transformers' Trainer, which may contain DeepSpeed's files."""
    tag = next((path.parent for path in sorted(folder.glob("global_step*/*_states.pt"))), None)
    if (folder / "latest").is_file():
        tag = folder / Path(read_text(folder / "latest", "tag file").strip()).name
    names = (*MODEL_NAMES, *ADAPTER_NAMES, "model.safetensors.index.json", "adapter_config.json", "config.json")
    if not tag and not any((folder / name).exists() for name in names):
        return None
    is_lora = any((folder / name).exists() for name in ("adapter_config.json", *ADAPTER_NAMES))
    found = _model_folder(folder, is_lora)
    step = optional_object(folder / "trainer_state.json").get("global_step")
    found = replace(found, step=step if isinstance(step, int) else _step_of(folder.resolve()))
    if found.settings and folder.resolve().name == "adapter":
        found = replace(found, start_fingerprint=run_status(folder.resolve().parent).get("start_fingerprint"))
    if tag is None:
        return replace(found, resumable=(folder / "optimizer.pt").exists())
    return _with_zero(found, tag)


def _zero_tag(folder: Path) -> Inspection | None:
    if not any(folder.glob("*_states.pt")):
        return None
    parent = folder.resolve().parent
    found = _model_folder(parent, is_lora=(parent / "adapter_config.json").exists())
    return _with_zero(replace(found, path=folder, weights=FileSet()), folder)


def _newest_step(folder: Path) -> Inspection | None:
    steps = _step_folders(folder)
    return _recognised(steps[0]) if steps else None


def _step_folders(folder: Path) -> list[Path]:
    """The newest first."""
    steps = [path for path in folder.iterdir() if path.is_dir() and _step_of(path) is not None]
    return sorted(steps, key=lambda path: (_step_of(path), path.name.startswith("checkpoint")), reverse=True)


def _model_folder(folder: Path, is_lora: bool) -> Inspection:
    settings, adapter = run_settings(folder), folder / "adapter_config.json"
    weights = named_files(folder, ADAPTER_NAMES if is_lora else MODEL_NAMES)
    problems = _config_problems(folder)
    if is_lora:
        problems = () if adapter.exists() else (missing(adapter),)
    if is_lora and named_files(folder, MODEL_NAMES).paths:
        message = (
            "The folder has both a model and an adapter. "
            "The adapter is merged into its base model, and the model in the folder is ignored."
        )
        fix = "If the model in the folder is already merged, move the adapter's files out of the folder."
        problems += (Finding("warning", "adapter-beside-model", message, fix, str(folder)),)
    base = optional_object(adapter).get("base_model_name_or_path") if is_lora else None
    return Inspection(
        folder,
        "vlm-grpo" if settings else "lora" if is_lora else "huggingface",
        weights,
        folder,
        adapter if is_lora else None,
        base_model=_text(base or settings.get("model_name_or_path")),
        usage=read_usage(folder),
        other_problems=problems,
        settings=settings,
    )


def _config_problems(folder: Path) -> tuple[Finding, ...]:
    if (folder / "config.json").exists():
        return ()
    fix = "The export takes config.json from the base model. Name that model in --base_model."
    return (replace(missing(folder / "config.json"), level="warning", fix=fix),)


def _with_zero(found: Inspection, tag: Path) -> Inspection:
    zero = zero_files(tag)
    return replace(
        found,
        kind="deepspeed",
        weights=found.weights if found.weights.paths else FileSet(),
        zero=zero,
        step=_step_of(tag) if found.step is None else found.step,
        world_size=zero.world_size,
        resumable=zero.optim_states.is_complete and not zero.problems,
    )


def _step_of(folder: Path) -> int | None:
    return int(match[1]) if (match := _STEP_FOLDER.fullmatch(folder.name)) else None


def _size_of(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


def _nested(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None
