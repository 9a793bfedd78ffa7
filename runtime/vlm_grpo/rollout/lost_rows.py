"""Rows whose image or video became missing or unreadable during the run. --skip_bad_rows skips them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Origin

_LOST_MEDIA_CODES = ("image-missing", "image-broken", "video-missing", "video-broken")
# More failures than either limit suggest a lost disk and not a few bad files, so the run stops.
_MAX_LOST_SHARE, _MAX_FAILURES_PER_BATCH = 0.1, 32


@dataclass
class LostRows:
    rows: Dataset
    may_skip: bool
    report: Callable[[Finding], None]
    indices: set[int] = field(default_factory=set)

    def add(self, error: InputError, tried: Iterable[int], failures: int, consequence: str) -> None:
        """Marks the row of `error` as lost and warns. If the row may not be skipped, raises `error` again.

        `failures` is the number of failures in the current batch.
        """
        finding, count = error.findings[0], len(self.rows)
        if not self.may_skip or finding.code not in _LOST_MEDIA_CODES or failures > _MAX_FAILURES_PER_BATCH:
            raise error
        failed_origin = Origin(finding.file or "", finding.line or 0)
        lost = {index for index in tried if self.rows[index].origin == failed_origin}
        self.indices |= lost
        if not lost or len(self.indices) > min(count - 1, max(1, _MAX_LOST_SHARE * count)):
            raise error
        self.report(replace(finding, level="warning", message=f"{finding.message} {consequence}"))

    def next_usable(self, row: int) -> int:
        following = (index % len(self.rows) for index in range(row, row + len(self.rows)))
        return next((index for index in following if index not in self.indices), row)
