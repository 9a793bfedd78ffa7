"""The table that compares several runs. It has one column per run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from vlm_grpo.core.findings import InputError, printable

_WIDEST_SETTING = 40  # characters, in the terminal

Cells = list[str | None]  # None if a run has no value


@dataclass(frozen=True)
class Table:
    names: list[str]
    figures: dict[str, Cells]
    settings: dict[str, Cells]
    note: str = ""

    def column(self, number: int) -> dict[str, str]:
        return {title: cell for title, cells in self.figures.items() if (cell := cells[number])}

    def __str__(self) -> str:
        rows = [["", *self.names]]
        rows += [[title, *(cell or "-" for cell in cells)] for title, cells in self.figures.items()]
        first_setting = len(rows)
        rows += [[name, *_shortened(cells)] for name, cells in self.settings.items()]
        rows = [[printable(" ".join(cell.split())) for cell in row] for row in rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        lines.insert(first_setting, f"\n{self.settings_title}")
        return "\n".join([*lines, *(["", self.note] if self.note else [])])

    @property
    def settings_title(self) -> str:
        return "Settings that differ" if self.settings else "No recorded setting differs"


def as_rows(columns: Sequence[Mapping[str, str]]) -> dict[str, Cells]:
    """Turns each run's figures into rows. A figure that only a later run has stays near its neighbours there."""
    titles: list[str] = []
    for column in columns:
        place = len(titles)
        for title in reversed(list(column)):
            if title in titles:
                place = titles.index(title)
            else:
                titles.insert(place, title)
    return {title: [column.get(title) for column in columns] for title in titles}


def short_names(paths: Sequence[Path]) -> list[str]:
    """The fewest last parts of the paths that tell the runs apart."""
    resolved = [path.expanduser().resolve() for path in paths]
    for number, path in enumerate(resolved):
        if path in resolved[:number]:
            raise InputError("bad-argument", "This run is named twice.", "Name each run once.", str(paths[number]))
    parts = [Path(os.path.abspath(path.expanduser())).parts[1:] for path in paths]
    for depth in range(1, max(map(len, parts))):
        if len({one[-depth:] for one in parts}) == len(parts):
            return ["/".join(one[-depth:]) for one in parts]
    return ["/".join(one) for one in parts]


def _shortened(cells: Cells) -> list[str]:
    """Long values, such as templates and paths, are cut to the part where they begin to differ."""
    shared = len(os.path.commonprefix([cell for cell in cells if cell is not None]))  # noqa: RUF071 - not paths
    texts = ["-" if cell is None else cell for cell in cells]
    start = max(0, shared - _WIDEST_SETTING // 4)
    return [
        text
        if len(text) <= _WIDEST_SETTING
        else "..." * bool(start) + text[start:][:_WIDEST_SETTING] + "..." * (len(text) > start + _WIDEST_SETTING)
        for text in texts
    ]
