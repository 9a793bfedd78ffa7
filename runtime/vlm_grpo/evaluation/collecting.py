"""Asking for the rows that have no result yet, and saving each batch as it comes. No torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example
from vlm_grpo.evaluation.predictions import Prediction, Sample, describe_row, row_digest
from vlm_grpo.evaluation.results_folder import START_AGAIN, ResultsFolder
from vlm_grpo.evaluation.rows import Inputs
from vlm_grpo.ranks.world import World
from vlm_grpo.tracking.console import Console

if TYPE_CHECKING:
    from vlm_grpo.models.encoding import Encoder

# From the places of some rows to their scored predictions.
Ask = Callable[[Sequence[int]], list[Prediction]]


@dataclass(frozen=True)
class Collector:
    inputs: Inputs
    folder: ResultsFolder
    file: str
    world: World
    console: Console

    def collect(
        self, rows: Dataset, source: dict[str, Any], asking: AbstractContextManager[Ask], at_once: int
    ) -> list[Prediction]:
        """Every rank calls this, and the main one gets the predictions. `asking` is entered only if needed."""
        places = self.inputs.chosen(len(rows))
        done = {one.row: _refreshed(one, rows) for one in self.folder.finished_rows(self.file, source)}
        pending = self.world.broadcast([place for place in places if place not in done])
        if finished := len(places) - len(pending):
            self.console.say(f"{finished:,} of {len(places):,} rows have results in {self.file}")
        if pending:
            with asking as ask, self.console.counting("Evaluating", len(places), finished) as advance:
                for start in range(0, len(pending), at_once):
                    batch = pending[start : start + at_once]
                    for place, one in zip(batch, ask(batch), strict=True):
                        done[place] = one.model_copy(update={"row": place, "digest": row_digest(rows[place])})
                    self.folder.append(self.file, source, [done[place] for place in batch])
                    advance(by=len(batch))
        return [done[place] for place in places] if self.world.is_main else []

    def prediction(self, example: Example, samples: list[Sample], encoder: Encoder | None) -> Prediction:
        scorer = self.inputs.scorer
        fields = describe_row(example, scorer) | {"box_syntax": scorer.box_syntax}
        for size in self.inputs.rows.image_sizes.of(example)[:1]:
            view = scorer.view(size)
            fields |= {"image_size": size, "box_frame": view.label_frame, "reply_box_frame": view.reply_frame}
            if encoder:
                cost = encoder.image_cost(size, example.origin)
                fields |= {"resized_size": cost.resized, "image_grid_thw": cost.grid}
        return Prediction(**fields, completions=samples)


def _refreshed(saved: Prediction, rows: Dataset) -> Prediction:
    """Its row must be the same, though the file may have moved."""
    example = rows[saved.row] if saved.row is not None and 0 <= saved.row < len(rows) else None
    if example is None or row_digest(example) != saved.digest:
        raise saved.origin.error("resume-mismatch", "The saved results are for other rows.", START_AGAIN)
    return saved.model_copy(update=vars(example.origin))
