"""The rows of an evaluation. No torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vlm_grpo.checkpoints.manifest import MANIFEST
from vlm_grpo.checkpoints.run_folder import RunFolder
from vlm_grpo.config.recipes import TEMPLATES
from vlm_grpo.config.schema import Settings
from vlm_grpo.data.dataset import Dataset, Source
from vlm_grpo.data.rows import RowOptions, read_row
from vlm_grpo.data.templates import FormatPrompt, Templates
from vlm_grpo.evaluation.coco import CocoRows, Truth, read_truth
from vlm_grpo.evaluation.predictions import box_method
from vlm_grpo.evaluation.request import Request, evaluated_files
from vlm_grpo.export.stored_json import optional_object
from vlm_grpo.findings import Finding, InputError, raise_errors
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.preflight.labels import LabelCheck
from vlm_grpo.preflight.rows import RunRows
from vlm_grpo.rewards.scorer import Scorer
from vlm_grpo.session import opened_rows
from vlm_grpo.tracking.console import Console

_PEEKED_ROWS = 64
_VLM_R1_SEED = 42


@dataclass(frozen=True)
class Inputs:
    request: Request
    settings: Settings  # under which the rows to evaluate are the held-out ones
    rows: RunRows
    scorer: Scorer
    annotations: Truth | None
    stop: StopRequest

    @property
    def has_data_files(self) -> bool:
        return bool(self.settings.val_file_paths or self.settings.data_file_paths)

    def checked(self, console: Console) -> "Inputs":
        """With the rows that pass the trainer's own checks."""
        checks = [LabelCheck(self.scorer, self.settings)]
        rows = self.rows.passing(checks, "Checking rows", self.settings, console)
        raise_errors(console.errors)
        self.scorer.column_names = rows.columns
        return replace(self, rows=rows)

    def chosen(self, count: int) -> list[int]:
        """Which of so many rows to evaluate."""
        if not count:
            raise InputError("no-rows", "No row is left to evaluate.", "Mend the rows that were skipped.")
        places = list(range(count))
        if limit := self.request.options.vlm_r1_rows:
            random.Random(_VLM_R1_SEED).shuffle(places)
            return sorted(places[:limit])
        wanted = min(count, self.settings.val_max_rows or count)
        return [number * count // wanted for number in range(wanted)]


@contextmanager
def opened_inputs(request: Request, console: Console) -> Iterator[Inputs]:
    options, stop = request.options, StopRequest()
    annotations = read_truth(Path(options.coco_annotations).expanduser()) if options.coco_annotations else None
    if annotations and any(one.id == 0 for one in annotations.annotations):
        message = "An annotation has the id 0, and pycocotools never counts that box as found."
        fix = "None needed to compare with published figures. Otherwise, number them from 1."
        console.report(Finding("note", "annotation-zero", message, fix, options.coco_annotations))
    settings = _as_held_out(request)
    with opened_rows(replace(request.resolved, settings=settings), stop, console) as (rows, scorer):
        if annotations and evaluated_files(request.settings) == [options.coco_annotations]:
            rows = replace(rows, held_out=_coco_rows(str(options.coco_annotations), annotations, request.settings))
        training, held_out = (_adapted(one, settings, console) for one in (rows.training, rows.held_out))
        rows = replace(rows, training=training, held_out=held_out, split_keys=_split_of_the_run(settings))
        yield Inputs(request, settings, rows, scorer, annotations, stop)


def _split_of_the_run(settings: Settings) -> tuple[int, ...]:
    """The rows that the model's run held out, which a new draw would miss once the data has changed."""
    if not (settings.val_split_ratio and settings.model_name_or_path):
        return ()
    folder = Path(settings.model_name_or_path).expanduser()
    stored = optional_object([folder, *RunFolder(folder).checkpoints()][-1] / MANIFEST)
    then = stored.get("settings", {})
    is_same = all(then.get(name) == getattr(settings, name) for name in ("val_split_ratio", "seed", "data_seed"))
    return tuple(stored.get("split_keys", ())) if is_same else ()


def _as_held_out(request: Request) -> Settings:
    """Training rows are not even opened, unless the held-out ones are a share of them."""
    settings, options = request.settings, request.options
    if settings.val_split_ratio:
        return settings.model_copy(update={"val_only": True})
    stand_ins = ([options.coco_annotations], [options.predictions])
    files = [] if evaluated_files(settings) in stand_ins else evaluated_files(settings)
    folders = settings.val_image_folders if settings.val_file_paths else settings.image_folders
    update = {"val_only": True, "data_file_paths": [], "val_file_paths": files, "val_image_folders": folders}
    return settings.model_copy(update=update)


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


def _adapted(rows: Dataset, settings: Settings, console: Console) -> Dataset:
    """Files of boxes are graded as boxes when no method is named, and may have VLM-R1's `normal_caption`."""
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
                fix = "--reward_method names another method."
                console.report(Finding("note", "settings-inferred", message, fix, source.container.name))
        sources.append(source)
    return replace(rows, sources=tuple(sources))


def _first_answers(source: Source) -> list[str]:
    container, answers = source.container, []
    for index in range(min(_PEEKED_ROWS, len(container))):
        with suppress(InputError):  # the pass over all rows reports it
            example = read_row(container.record(index), container.origin(index), source.options)
            answers.append(example.answer if example.media and example.method == "default" else "")
    return answers
