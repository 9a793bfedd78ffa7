"""Checks whether the model's run trained on any of the rows to evaluate. No torch."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_grpo.config.components import DataConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.data.containers import is_hub_name, split_name
from vlm_grpo.data.dataset import Dataset, open_training_rows
from vlm_grpo.tools.evaluation.rows import Inputs
from vlm_grpo.tools.export.usage import run_settings
from vlm_grpo.training.preflight.overlap import RANDOM_STATE, overlap_findings, row_digest, row_text
from vlm_grpo.training.preflight.scan import ImageSizes

_ROW_SETTINGS = (
    *("data_file_paths", "image_folders", "prompt_key", "answer_key", "image_key", "video_key", "data_options"),
    *("env", "env_classes", "seed", "data_seed", "val_split_ratio", "skip_bad_rows", "skip_overlong_prompts"),
)


def overlap_with_training(inputs: Inputs) -> list[Finding]:
    """`inputs` must be the result of `Inputs.checked`."""
    settings, rows = inputs.settings, inputs.rows
    trained = run_settings(Path(settings.model_name_or_path).expanduser()) if settings.model_name_or_path else {}
    if not trained.get("data_file_paths") or _is_overlap_known(inputs, trained):
        return []
    held_out = rows.held_out
    if settings.val_split_ratio and len(rows.training):
        held_out = rows.training.split(settings.val_split_ratio, settings.order_seed)[1]
    try:
        return _compared(trained, held_out, inputs)
    except InputError as error:
        cause = error.findings[0]
        message = f"The rows were not compared with the run's training rows. {cause.message}"
        fix = (
            "None needed if you know that the rows are held out. "
            "Otherwise, evaluate on a machine that has the training data."
        )
        return [Finding("note", "overlap-unchecked", message, fix, cause.file, cause.line)]


def _is_overlap_known(inputs: Inputs, trained: Mapping[str, Any]) -> bool:
    """Whether the overlap is already known: from the file names, or because both sides split the same files."""
    is_split = inputs.settings.val_split_ratio and inputs.settings.data_file_paths == trained["data_file_paths"]
    return bool(is_split) or any(one.code == "held-out-overlap" for one in inputs.request.resolved.findings)


def _compared(trained: Mapping[str, Any], held_out: Dataset, inputs: Inputs) -> list[Finding]:
    settings = Settings(**{name: trained[name] for name in _ROW_SETTINGS if name in trained})
    in_use = {split_name(name)[0] for name in inputs.settings.data_file_paths + inputs.settings.val_file_paths}
    for path in (split_name(name)[0] for name in settings.data_file_paths):
        if is_hub_name(path) and path not in in_use:
            raise InputError("file-missing", "A Hub dataset is not downloaded only for this check.", "", str(path))
    skips = settings.skip_bad_rows or settings.skip_overlong_prompts
    with closing(open_training_rows(DataConfig.of(settings))) as rows:
        # If the run skipped rows, its held-out split cannot be reproduced, so all rows count as training rows.
        if settings.val_split_ratio and not skips:
            rows = rows.split(settings.val_split_ratio, settings.order_seed)[0]
        texts = {row_text(example) for example in held_out}
        digests = _digests(rows, texts, inputs.rows.image_sizes, settings.skip_bad_rows)
        return overlap_findings(
            replace(rows, digests=digests), held_out, "Evaluate on rows that the model never saw."
        )


def _digests(
    rows: Dataset, texts: set[str | None], images: ImageSizes, skips_bad_rows: bool
) -> NDArray[np.uint64]:
    """A row's images are decoded only if its text is in `texts`."""
    digests = np.full(len(rows), RANDOM_STATE, np.uint64)
    for index in range(len(rows)):
        try:
            if row_text(example := rows[index]) in texts:
                digests[index] = row_digest(example, [media.digest for media in images.inspect(example)])
        except InputError:
            if not skips_bad_rows:  # otherwise the run skipped this row too
                raise
    return digests
