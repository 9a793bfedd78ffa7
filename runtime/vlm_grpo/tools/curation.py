"""`vlm-grpo curate`: samples a group for each training row, and writes the rows and replies worth training on.

Sampling, saving and resuming are those of an evaluation.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from vlm_grpo.config.components import WorldConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.files import write_atomically
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.portable import portable_record
from vlm_grpo.distributed.world import joined_world
from vlm_grpo.models.names import require_model_folder
from vlm_grpo.resolver.resolve import Resolved
from vlm_grpo.rewards.flat_groups import is_flat
from vlm_grpo.rewards.scorer import Score
from vlm_grpo.rewards.task_reward import TaskRule
from vlm_grpo.tools.evaluation.collecting import Collector
from vlm_grpo.tools.evaluation.predictions import Prediction
from vlm_grpo.tools.evaluation.request import Options, Request
from vlm_grpo.tools.evaluation.results_folder import MODEL, SUMMARY, ResultsFolder
from vlm_grpo.tools.evaluation.rows import Inputs
from vlm_grpo.training.preflight.rows import RunRows
from vlm_grpo.training.session import opened_rows

ROWS, REPLIES, PASS_RATES = "rows.jsonl", "replies.jsonl", "pass_rates.jsonl"


@dataclass(frozen=True)
class Curation:
    output_dir: str
    rows: int
    kept_rows: int
    always_right: int
    never_right: int
    replies: int
    pass_rate: float


def curate(resolved: Resolved, replies_per_row: int, console: Console) -> Curation | None:
    """Returns None on all ranks but the main one."""
    settings = _sampling_every_row(resolved.settings, console)
    path, model, stop = (
        Path(str(settings.output_dir)).expanduser(),
        str(settings.model_name_or_path),
        StopRequest(),
    )
    require_model_folder(model)
    _require_own_folder(path, settings.data_file_paths)
    resolved = replace(resolved, settings=settings)
    with opened_rows(resolved, stop, console) as (opened, rewards):
        # An evaluation samples the held-out rows, so the training rows take their place.
        rows = RunRows(training=opened.held_out, held_out=opened.training)
        inputs = Inputs(Request(Options(), resolved), settings, rows, rewards, None, stop).checked(console)
        with joined_world(WorldConfig.of(settings), console) as world:
            from vlm_grpo.tools.evaluation.local_model import ask_model

            folder = ResultsFolder(path if world.is_main else None)
            with folder.opened(settings.overwrite_output_dir, settings.data_file_paths):
                collector = Collector(inputs, folder, MODEL, world, console)
                predictions = ask_model(model, collector, with_controls=False)[MODEL]
                if not world.is_main:
                    return None
                result = _write(path, predictions, inputs.rows.held_out, rewards.scorer.task_rule, replies_per_row)
    for finding in _findings(result, predictions):
        console.report(finding)
    return result


def _sampling_every_row(settings: Settings, console: Console) -> Settings:
    if settings.val_split_ratio:
        message = (
            "val_split_ratio has no effect: curate samples all rows, and `train` splits the rows that it gets."
        )
        fix = "To keep the same rows held out in every stage, pass them in --val_file_paths."
        console.report(Finding("warning", "setting-no-effect", message, fix))
    replaced: dict[str, Any] = {
        "val_file_paths": [],
        "val_image_folders": [],
        "val_max_rows": None,
        "val_num_generations": settings.num_generations,
        "val_temperature": settings.temperature,
        "val_top_p": settings.top_p,
        "val_top_k": settings.top_k or -1,
        "supervised": False,
        "teacher_model": None,
    }
    for name in filter(settings.changed, replaced):
        message = f"{name} has no effect: curate only samples the training rows, with the settings of training."
        console.report(Finding("note", "setting-no-effect", message, "None needed."))
    for name in filter(settings.changed, ("min_p", "repetition_penalty")):
        message = f"{name} has no effect: curate samples with temperature, top_p and top_k only."
        console.report(Finding("warning", "setting-no-effect", message, "None needed."))
    return settings.with_values(**replaced, val_only=True, val_split_ratio=0)


def _require_own_folder(path: Path, inputs: Sequence[str]) -> None:
    """The results must replace neither an input, nor a file that another program wrote."""
    read = {Path(name).expanduser().resolve() for name in inputs}
    for file in (path / name for name in (ROWS, REPLIES, PASS_RATES, "run.json")):
        if file.resolve() in read or (file.exists() and not (path / SUMMARY).exists()):
            message = f"The folder holds {file.name}, which is an input or was not written by curate."
            raise InputError("output-dir-in-use", message, "Choose another --output_dir.", str(path))


def _write(
    path: Path, predictions: Sequence[Prediction], rows: Dataset, rule: TaskRule, replies_per_row: int
) -> Curation:
    index_of = {rows.origin(index): index for index in range(len(rows))}
    rates = [fmean([score.correct for score in _scores(one)] or [0]) for one in predictions]
    pairs = list(zip(predictions, rates, strict=True))
    kept = [(one, rate) for one, rate in pairs if not is_flat(_scores(one), rule)]
    replies = [(one, text) for one in predictions for text in _right_replies(one)[:replies_per_row]]

    def record(prediction: Prediction) -> dict[str, Any]:
        return portable_record(rows, index_of[prediction.origin])

    _write_lines(
        path / PASS_RATES, ({"file": one.file, "line": one.line, "pass_rate": rate} for one, rate in pairs)
    )
    _write_lines(path / ROWS, (record(one) | {"pass_rate": rate} for one, rate in kept))
    _write_lines(path / REPLIES, (record(one) | {"completion": text} for one, text in replies))
    return Curation(str(path), len(rates), len(kept), rates.count(1), rates.count(0), len(replies), fmean(rates))


def _scores(prediction: Prediction) -> list[Score]:
    """The scores of the replies for which neither the rewards nor the environment failed."""
    samples = (one for one in prediction.completions if not (one.episode and one.episode.problem))
    return [sample.score for sample in samples if not sample.score.unscored]


def _right_replies(prediction: Prediction) -> list[str]:
    """The distinct replies that are right and complete, highest reward first."""
    right = [one for one in prediction.completions if one.score.correct and one.finished and not one.episode]
    return list(dict.fromkeys(one.text for one in sorted(right, key=lambda one: -one.score.total)))


def _write_lines(path: Path, records: Iterator[dict[str, Any]]) -> None:
    write_atomically(path, (json.dumps(record, ensure_ascii=False, default=str) + "\n" for record in records))


def _findings(result: Curation, predictions: Sequence[Prediction]) -> Iterator[Finding]:
    if not any(score.judged for one in predictions for score in _scores(one)):
        message = "It is not known which reward measures the task, so no reply counts as right."
        yield Finding("warning", "accuracy-ambiguous", message, "Set --task_reward to that reward.")
    if not result.kept_rows:
        fix = "The rows are too easy for this model. Use harder rows."
        if result.never_right:
            fix = "Run `vlm-grpo cold-start` with --reply_template, or run `curate` with a stronger model."
        message = f"For every row, all replies have the same task reward, so {ROWS} is empty."
        yield Finding("warning", "no-signal", message, fix)
