"""Rows whose image or video has gone since the start of the run, which --skip_bad_rows leaves out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Origin
from vlm_grpo.findings import Finding, InputError

_LOST_MEDIA = ("image-missing", "image-broken", "video-missing", "video-broken")
# More than either is a disk that has gone, not a bad file.
_MOST_OF_THE_ROWS, _MOST_IN_A_BATCH = 0.1, 32


@dataclass
class LostRows:
    rows: Dataset
    may_skip: bool
    report: Callable[[Finding], None]
    indices: set[int] = field(default_factory=set)

    def add(self, error: InputError, tried: Iterable[int], failures: int, consequence: str) -> None:
        """Raises the error again unless its row may be left out. `failures` counts those of the present batch."""
        finding, count = error.findings[0], len(self.rows)
        if not self.may_skip or finding.code not in _LOST_MEDIA or failures > _MOST_IN_A_BATCH:
            raise error
        place = Origin(finding.file or "", finding.line or 0)
        lost = {index for index in tried if self.rows[index].origin == place}
        self.indices |= lost
        if not lost or len(self.indices) > min(count - 1, max(1, _MOST_OF_THE_ROWS * count)):
            raise error
        self.report(replace(finding, level="warning", message=f"{finding.message} {consequence}"))

    def next_usable(self, row: int) -> int:
        following = (index % len(self.rows) for index in range(row, row + len(self.rows)))
        return next((index for index in following if index not in self.indices), row)
