"""The rows of an evaluation. No torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vlm_grpo.config.recipes import TEMPLATES
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError, raise_errors
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.data.dataset import Dataset, Source
from vlm_grpo.data.rows import RowOptions, read_row
from vlm_grpo.data.templates import FormatPrompt, Templates
from vlm_grpo.rewards.scorer import Scorer
from vlm_grpo.rollout.reward_sources import RewardSources
from vlm_grpo.tools.evaluation.coco import CocoRows, Truth, read_truth
from vlm_grpo.tools.evaluation.predictions import box_method
from vlm_grpo.tools.evaluation.request import Request, evaluated_files
from vlm_grpo.tools.export.stored_json import optional_object
from vlm_grpo.training.checkpoints.manifest import MANIFEST
from vlm_grpo.training.checkpoints.run_folder import RunFolder
from vlm_grpo.training.preflight.labels import LabelCheck
from vlm_grpo.training.preflight.rows import RunRows
from vlm_grpo.training.session import opened_rows

_PEEKED_ROWS = 64
_VLM_R1_SEED = 42


@dataclass(frozen=True)
class Inputs:
    request: Request
    settings: Settings  # adjusted so that the rows to evaluate are the held-out rows
    rows: RunRows
    rewards: RewardSources
    annotations: Truth | None
    stop: StopRequest

    @property
    def scorer(self) -> Scorer:
        return self.rewards.scorer

    @property
    def has_data_files(self) -> bool:
        return bool(self.settings.val_file_paths or self.settings.data_file_paths)

    def checked(self, console: Console) -> "Inputs":
        """A copy with only the rows that pass the trainer's own checks."""
        checks = [LabelCheck(self.rewards, self.settings)]
        rows = self.rows.passing(checks, "Checking rows", self.settings, console)
        raise_errors(console.errors)
        self.scorer.column_names = rows.columns
        return replace(self, rows=rows)

    def chosen(self, count: int) -> list[int]:
        """The indices of the rows to evaluate, out of `count` rows."""
        if not count:
            raise InputError("no-rows", "No row is left to evaluate.", "Fix the rows that were skipped.")
        indices = list(range(count))
        if limit := self.request.options.vlm_r1_rows:
            random.Random(_VLM_R1_SEED).shuffle(indices)
            return sorted(indices[:limit])
        wanted = min(count, self.settings.val_max_rows or count)
        return [number * count // wanted for number in range(wanted)]


@contextmanager
def opened_inputs(request: Request, console: Console) -> Iterator[Inputs]:
    options, stop = request.options, StopRequest()
    annotations = read_truth(Path(options.coco_annotations).expanduser()) if options.coco_annotations else None
    if annotations and any(one.id == 0 for one in annotations.annotations):
        message = "An annotation has the id 0, and pycocotools never counts that box as found."
        fix = "None needed to compare with published figures. Otherwise, number the annotations from 1."
        console.report(Finding("note", "annotation-zero", message, fix, options.coco_annotations))
    settings = _as_held_out(request)
    with opened_rows(replace(request.resolved, settings=settings), stop, console) as (rows, rewards):
        if annotations and evaluated_files(request.settings) == [options.coco_annotations]:
            rows = replace(rows, held_out=_coco_rows(str(options.coco_annotations), annotations, request.settings))
        training, held_out = (
            _with_inferred_options(one, settings, console) for one in (rows.training, rows.held_out)
        )
        rows = replace(rows, training=training, held_out=held_out, split_keys=_split_of_the_run(settings))
        yield Inputs(request, settings, rows, rewards, annotations, stop)


def _split_of_the_run(settings: Settings) -> tuple[int, ...]:
    """The keys of the rows that the model's run held out. If the data has changed, a new split would differ."""
    if not (settings.val_split_ratio and settings.model_name_or_path):
        return ()
    folder = Path(settings.model_name_or_path).expanduser()
    stored = optional_object([folder, *RunFolder(folder).checkpoints()][-1] / MANIFEST)
    run_values = stored.get("settings", {})
    is_same = all(
        run_values.get(name) == getattr(settings, name) for name in ("val_split_ratio", "seed", "data_seed")
    )
    return tuple(stored.get("split_keys", ())) if is_same else ()


def _as_held_out(request: Request) -> Settings:
    """Settings that open only the held-out rows. Training rows are opened only to split those from them."""
    settings, options = request.settings, request.options
    if settings.val_split_ratio:
        return settings.with_values(val_only=True)
    placeholder_files = ([options.coco_annotations], [options.predictions])
    files = [] if evaluated_files(settings) in placeholder_files else evaluated_files(settings)
    folders = settings.val_image_folders if settings.val_file_paths else settings.image_folders
    update = {"val_only": True, "data_file_paths": [], "val_file_paths": files, "val_image_folders": folders}
    return settings.with_values(**update)


def _coco_rows(name: str, annotations: Truth, settings: Settings) -> Dataset:
    template = settings.format_prompt
    format_prompt = FormatPrompt(TEMPLATES.get(template) or Path(template).expanduser()) if template else None
    folders = settings.val_image_folders or settings.image_folders
    options = RowOptions(
        media_root=str(Path(folders[0]).expanduser() if folders else Path(name).expanduser().parent),
        method=settings.reward_method[0] if settings.reward_method else "od_ap",
        templates=Templates(settings.question_template, settings.task_type, format_prompt),
    )
    if settings.box_frame not in (None, "pixels"):
        raise InputError("settings-conflict", "COCO's boxes are in pixels.", "Pass --box_frame pixels.", name)
    return Dataset.of([Source(CocoRows(name, annotations), options)])


def _with_inferred_options(rows: Dataset, settings: Settings, console: Console) -> Dataset:
    """Accept VLM-R1's `normal_caption` as a prompt key. If no method is named, grade box answers as boxes."""
    sources = []
    for source in rows.sources:
        options = source.options
        if not settings.prompt_key:
            options = replace(options, prompt_keys=(*options.prompt_keys, "normal_caption"))
        source = replace(source, options=options)
        if not options.method and (method := box_method(_first_answers(source))):
            source = replace(source, options=replace(options, method=method))
            if "accuracy" in settings.reward_funcs and not settings.is_reward_customized_from_vlm_module:
                message = f"The answers are boxes, so they are graded by {method}."
                fix = "To use another method, pass --reward_method."
                console.report(Finding("note", "settings-inferred", message, fix, source.container.name))
        sources.append(source)
    return replace(rows, sources=tuple(sources))


def _first_answers(source: Source) -> list[str]:
    container, answers = source.container, []
    for index in range(min(_PEEKED_ROWS, len(container))):
        with suppress(InputError):  # the later check of all rows reports the error
            example = read_row(container.record(index), container.origin(index), source.options)
            answers.append(example.answer if example.media and example.method == "default" else "")
    return answers
