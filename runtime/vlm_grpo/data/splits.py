"""The text after the @ of a data name: splits and slices, as the `datasets` library writes them.

They are parsed here because rows in JSONL are read without that library.
"""

import re
from dataclasses import dataclass

from vlm_grpo.findings import InputError, excerpt

_BOUND = r"(-?\d[\d_]{0,17}%?)?"
_PART = re.compile(rf"([^\[\]]+)(?:\[{_BOUND}:{_BOUND}\](?:\((closest|pct1_dropremainder)\))?)?")
_FORMS = "Write it as train, train[:90%], train[100:200] or train[:10%]+test, in quotes for the shell."


@dataclass(frozen=True)
class SplitPart:
    split: str | None = None  # None: the default of the side, training or held out
    start: int | None = None
    stop: int | None = None
    in_percent: bool = False
    equal_percents: bool = False  # every percent has the same number of rows, and the remainder is dropped

    @property
    def is_slice(self) -> bool:
        return self.start is not None or self.stop is not None

    def rows(self, count: int) -> range:
        """Which of the split's rows it takes."""

        def row(bound: int | None) -> int | None:
            if bound is None or not self.in_percent:
                return bound
            return bound * (count // 100) if self.equal_percents else round(bound * count / 100)

        return range(count)[row(self.start) : row(self.stop)]


def parse_split(text: str | None, name: str) -> list[SplitPart]:
    return [_part(part.strip(), name) for part in text.split("+")] if text else [SplitPart()]


def _part(text: str, name: str) -> SplitPart:
    def refused(problem: str) -> InputError:
        return InputError("bad-value", f"The split {excerpt(text)} {problem}.", _FORMS, name)

    if not (match := _PART.fullmatch(text)):
        raise refused("cannot be read")
    start, stop = (int(re.sub("[_%]", "", bound)) if bound else None for bound in (match[2], match[3]))
    in_percent = "%" in f"{match[2]}{match[3]}"  # one sign serves both bounds, as in train[10:20%]
    if in_percent and max(abs(start or 0), abs(stop or 0)) > 100:
        raise refused("goes past 100%")
    return SplitPart(match[1], start, stop, in_percent, match[4] == "pct1_dropremainder")
