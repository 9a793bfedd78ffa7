"""The rows of a run, filtered by successive passes of checks before any weight loads. No torch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from vlm_grpo.config.batch import count_steps
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError, excerpt
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Origin
from vlm_grpo.resolver.rules import longer_than_the_run
from vlm_grpo.training.preflight.overlap import overlap_findings
from vlm_grpo.training.preflight.scan import ImageSizes, RowCheck, RowPass
from vlm_grpo.training.preflight.shared_scan import SharedScans
from vlm_grpo.training.preflight.tally import Row


@dataclass(frozen=True)
class RunRows:
    training: Dataset
    held_out: Dataset
    image_sizes: ImageSizes = field(default_factory=ImageSizes)
    columns: frozenset[str] = frozenset()
    fingerprint: str = ""
    skipped: int = 0
    # The keys of the rows that val_split_ratio holds out. A resumed run starts with its checkpoint's keys.
    split_keys: tuple[int, ...] = ()
    shared: SharedScans | None = None  # set if the ranks share the passes, whose results are then remembered

    def passing(
        self, checks: Sequence[RowCheck], activity: str, settings: Settings, console: Console, identity: str = ""
    ) -> RunRows:
        """The rows that pass. The others are reported: as errors, or as warnings when they are to be skipped.

        `identity` is a hash of what the checks depend on, apart from the rows and the settings.
        """
        checks, split = [_FixedFrameCheck(settings), *checks], len(self.training)
        row_pass = RowPass(self.training.followed_by(self.held_out), split, checks, self.image_sizes, activity)
        scan, shared = (
            self.shared.scan(row_pass, identity, console) if self.shared else (row_pass.scan_all(console), None)
        )
        rejected = int((~scan.usable).sum())
        _report(scan.problems.findings(), rejected, len(row_pass.rows), settings, console)
        for finding in (finding for check in checks for finding in check.conclusions()):
            console.report(finding)
        return replace(
            self,
            training=replace(self.training, digests=scan.digests[:split]).select(scan.usable[:split]),
            held_out=replace(self.held_out, digests=scan.digests[split:]).select(scan.usable[split:]),
            columns=frozenset(scan.columns),
            fingerprint=scan.fingerprint,
            skipped=self.skipped + rejected,
            shared=shared,
        )

    def for_training(self, settings: Settings, console: Console) -> RunRows:
        """Split off the held-out rows before resampling, so that no copy of a held-out row is trained on."""
        training, held_out, split_keys = self.training, self.held_out, ()
        if settings.val_split_ratio and len(training):
            keys = training.keys()
            if not (chosen := np.isin(keys, np.array(self.split_keys, np.uint64))).any():
                chosen = training.held_out_share(settings.val_split_ratio, settings.order_seed)
            training, held_out = training.select(~chosen), training.select(chosen)
            split_keys = tuple(keys[chosen].tolist())
        training = training.resampled(settings.order_seed)
        if len(training) < (settings.prompts_per_step or 1) and not (console.errors or settings.val_only):
            message = f"{len(training)} training rows are usable, but a step needs {settings.prompts_per_step}."
            console.report(Finding("error", "too-few-rows", message, "Add rows, or lower --prompts_per_step."))
        fix = (
            "Remove these rows from the training data or from the held-out data, or use --val_split_ratio to "
            "split the training data."
        )
        if settings.val_split_ratio:
            fix = "The data has these rows more than once. Remove the copies."
        for finding in overlap_findings(training, held_out, fix):
            console.report(finding)
        for finding in _differing_classes(training, held_out):
            console.report(finding)
        if not (settings.val_only or settings.max_steps > 0):
            for finding in longer_than_the_run(settings, count_steps(settings, len(training))):
                console.report(finding)
        return replace(self, training=training, held_out=held_out, split_keys=split_keys)

    def without_task_template(self) -> RunRows:
        return replace(
            self, training=self.training.without_task_template(), held_out=self.held_out.without_task_template()
        )


class _FixedFrameCheck(RowCheck):
    """Stops the run, even with skip_bad_rows, because the setting is wrong and the row is not."""

    def __init__(self, settings: Settings) -> None:
        self._declared = settings.box_frame

    def check(self, row: Row) -> None:
        if (fixed := row.example.box_frame) and self._declared not in (None, fixed):
            message = (
                f"box_frame is {self._declared}, but the format of {row.example.origin.file} fixes the frame "
                f"of its boxes, and they are converted to {fixed} as they are read."
            )
            fix = f"Remove box_frame, or pass --box_frame {fixed}. Other files of the run must use that frame too."
            raise InputError("settings-conflict", message, fix)


def _differing_classes(training: Dataset, held_out: Dataset) -> Iterator[Finding]:
    """A default question lists the classes of its own file, and a held-out file may lack one."""

    def default_questions(rows: Dataset) -> dict[str, Origin]:
        examples = (rows[index] for index in np.unique(rows.rows[:, 0], return_index=True)[1])
        return {one.question: one.origin for one in examples if one.has_default_question}

    trained = default_questions(training)
    for question, origin in default_questions(held_out).items():
        if trained and question not in trained:
            message = (
                f"The held-out question lists other classes than the training question: {excerpt(question, 200)}"
            )
            fix = "Give both files the same classes in the same order, or split one file with --val_split_ratio."
            yield origin.warning("differs-from-training", message, fix)


def _is_skipped(finding: Finding, settings: Settings) -> bool:
    return settings.skip_bad_rows or (settings.skip_overlong_prompts and finding.code == "prompt-too-long")


def _report(findings: list[Finding], rejected: int, total: int, settings: Settings, console: Console) -> None:
    errors = [finding for finding in findings if finding.level == "error" and not _is_skipped(finding, settings)]
    for finding in findings:
        if finding.level == "error" and _is_skipped(finding, settings):
            finding = replace(finding, level="warning")
        elif errors and finding is errors[-1]:
            rows = "this row" if rejected == 1 else f"these {rejected:,} rows"
            finding = replace(finding, fix=f"{finding.fix} --skip_bad_rows trains without {rows}.")
        console.report(finding)
    if rejected and not errors:
        message = f"Skipped {rejected:,} of {total:,} rows."
        console.report(Finding("warning", "rows-skipped", message, "Fix the rows above to train on them."))
