"""Gets replies for the rows that have no result yet, and saves each finished batch. No torch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vlm_grpo.core.console import Console
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example
from vlm_grpo.distributed.world import World
from vlm_grpo.tools.evaluation.predictions import Prediction, Sample, describe_row, row_digest
from vlm_grpo.tools.evaluation.results_folder import START_AGAIN, ResultsFolder
from vlm_grpo.tools.evaluation.rows import Inputs

if TYPE_CHECKING:
    from vlm_grpo.models.encoding import Encoder

# Takes row indices, and returns the scored predictions of those rows.
Ask = Callable[[Sequence[int]], list[Prediction]]


@dataclass(frozen=True)
class Collector:
    inputs: Inputs
    folder: ResultsFolder
    file: str
    world: World
    console: Console

    def collect(
        self,
        rows: Dataset,
        source: dict[str, Any],
        asking: AbstractContextManager[Ask],
        rows_per_batch: int,
        only: Sequence[int] | None = None,
    ) -> list[Prediction]:
        """Every rank calls this method, and only the main rank gets the predictions.

        `asking` is entered only if some rows have no result yet. `only` replaces the evaluation's chosen rows.
        """
        indices = self.inputs.chosen(len(rows)) if only is None else only
        done = {one.row: _with_current_origin(one, rows) for one in self.folder.finished_rows(self.file, source)}
        pending = self.world.broadcast([index for index in indices if index not in done])
        if finished := len(indices) - len(pending):
            self.console.say(f"{finished:,} of {len(indices):,} rows already have results in {self.file}")
        if pending:
            with asking as ask, self.console.counting("Evaluating", len(indices), finished) as advance:
                for start in range(0, len(pending), rows_per_batch):
                    batch = pending[start : start + rows_per_batch]
                    for index, one in zip(batch, ask(batch), strict=True):
                        done[index] = one.model_copy(update={"row": index, "digest": row_digest(rows[index])})
                    self.folder.append(self.file, source, [done[index] for index in batch])
                    advance(by=len(batch))
        return [done[index] for index in indices] if self.world.is_main else []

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


def _with_current_origin(saved: Prediction, rows: Dataset) -> Prediction:
    """Check that the saved prediction's row is unchanged, and update its origin: the file may have moved."""
    example = rows[saved.row] if saved.row is not None and 0 <= saved.row < len(rows) else None
    if example is None or row_digest(example) != saved.digest:
        raise saved.origin.error("resume-mismatch", "The saved results are for other rows.", START_AGAIN)
    return saved.model_copy(update=vars(example.origin))
