"""The rows of a run, narrowed by one check after another before any weight loads. No torch."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from vlm_grpo.config.schema import Settings
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.findings import Finding, InputError, raise_errors
from vlm_grpo.preflight.scan import ImageSizes, RowCheck, Scan, scan_rows
from vlm_grpo.tracking.console import Console


@dataclass(frozen=True)
class RunRows:
    training: Dataset
    held_out: Dataset
    image_sizes: ImageSizes = field(default_factory=ImageSizes)
    columns: frozenset[str] = frozenset()
    fingerprint: str = ""
    skipped: int = 0

    def passing(self, check: RowCheck, activity: str, settings: Settings, console: Console) -> RunRows:
        """The rows that pass. Any that do not are an error, unless the settings ask to skip them."""
        training, held_out = (
            scan_rows(rows, check, self.image_sizes, console, activity) for rows in (self.training, self.held_out)
        )
        skipped = _settle_problems([training, held_out], settings, console)
        columns = frozenset(training.columns | held_out.columns)
        rows = RunRows(
            training.usable,
            held_out.usable,
            self.image_sizes,
            columns,
            training.fingerprint,
            self.skipped + skipped,
        )
        return rows._enough(settings)

    def with_split(self, settings: Settings) -> RunRows:
        if not settings.val_split_ratio:
            return self
        training, held_out = self.training.split(settings.val_split_ratio, settings.order_seed)
        return replace(self, training=training, held_out=held_out)._enough(settings)

    def _enough(self, settings: Settings) -> RunRows:
        if len(self.training) < (settings.prompts_per_step or 1):
            message = (
                f"{len(self.training)} training rows are usable, and a step needs {settings.prompts_per_step}."
            )
            raise InputError("too-few-rows", message, "Add rows, or lower --prompts_per_step.")
        return self


def _settle_problems(scans: list[Scan], settings: Settings, console: Console) -> int:
    findings = [finding for scan in scans for finding in scan.problems.findings()]
    count = sum(scan.problems.counts.total() for scan in scans)
    if findings and not settings.skip_bad_rows:
        last = findings[-1]
        rows = "this row" if count == 1 else f"these {count:,} rows"
        raise_errors([*findings[:-1], replace(last, fix=f"{last.fix} --skip_bad_rows trains without {rows}.")])
    for finding in findings:
        console.report(replace(finding, level="warning"))
    if count:
        usable = sum(len(scan.usable) for scan in scans)
        message = f"Skipped {count:,} of {count + usable:,} rows."
        console.report(Finding("warning", "rows-skipped", message, "Mend the rows above to train on them."))
    return count
