"""Asking a model or a server for the rows that have no result yet."""

from __future__ import annotations

import gc
import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vlm_grpo.config.schema import Settings
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example
from vlm_grpo.evaluation.predictions import Prediction, Sample, describe_row, row_digest
from vlm_grpo.evaluation.rescoring import score_pairs
from vlm_grpo.evaluation.results_folder import START_AGAIN, ResultsFolder, source_of
from vlm_grpo.evaluation.rows import Inputs
from vlm_grpo.export.usage import Usage, read_usage
from vlm_grpo.findings import Finding, raise_errors
from vlm_grpo.ranks.world import World
from vlm_grpo.serving.endpoint import Endpoint
from vlm_grpo.tracking.console import Console

if TYPE_CHECKING:
    from vlm_grpo.models.encoding import Encoder
    from vlm_grpo.rollout.group import Group

_ROWS_AT_ONCE = 32  # a rank: bounds the pixels in memory, and the work that an interruption loses
_REQUESTS_AT_ONCE = 16
Ask = Callable[[Sequence[int]], list[Prediction]]


@dataclass(frozen=True)
class Asker:
    inputs: Inputs
    folder: ResultsFolder
    world: World
    console: Console

    def ask_model(self, name: str, file: str) -> list[Prediction]:
        """Every rank calls this. The main one gets the predictions."""
        from vlm_grpo.assembly import open_model, opened_answerer
        from vlm_grpo.evaluation.held_out import held_out_sampling, held_out_task
        from vlm_grpo.models.device import naming_out_of_memory
        from vlm_grpo.preflight.prompts import measure_rows
        from vlm_grpo.tracking.metrics import Stopwatch

        inputs, scorer = self.inputs, self.inputs.scorer
        settings = held_out_sampling(inputs.settings.model_copy(update={"model_name_or_path": name}))
        source, encoder = open_model(settings)
        rows = measure_rows(inputs.rows, encoder, scorer, settings, self.console).rows.held_out
        raise_errors(self.console.errors)

        @contextmanager
        def opened() -> Iterator[Ask]:
            gc.collect()  # another model's weights may still be held
            with (
                opened_answerer(
                    settings, source, encoder, rows, scorer, self.world, inputs.stop, self.console
                ) as one,
                naming_out_of_memory(lambda: "sample"),
            ):

                def ask(places: Sequence[int]) -> list[Prediction]:
                    tasks = [held_out_task(settings, place) for place in places]
                    groups = one.answer(tasks, 0, settings.seed, Stopwatch())
                    return [self._of_group(group, encoder) for group in groups]

                yield ask

        at_once = max(1, settings.sampling_batch_size // settings.val_num_generations)
        at_once = at_once if settings.changed("sampling_batch_size") else min(at_once, _ROWS_AT_ONCE)
        return self._collect(rows, file, source_of(name, settings), opened, at_once * self.world.size)

    def ask_endpoint(self, url: str, model: str | None, file: str) -> tuple[str, list[Prediction]]:
        settings = self.inputs.settings
        rows, encoder = self._rows_for_endpoint()
        at_once = settings.sampling_batch_size if settings.changed("sampling_batch_size") else _REQUESTS_AT_ONCE
        with closing(Endpoint(url, model, usage=_usage(settings))) as endpoint:

            def reply(place: int, example: Example) -> list[Sample]:
                replies = endpoint.reply(
                    example,
                    count=settings.val_num_generations,
                    temperature=settings.val_temperature,
                    top_p=settings.val_top_p,
                    max_tokens=settings.max_completion_length,
                    seed=int(hashlib.sha256(f"{settings.seed} {place}".encode()).hexdigest()[:7], 16),
                )
                return [Sample(text=one.text, finished=one.finished) for one in replies]

            def ask(places: Sequence[int]) -> list[Prediction]:
                examples = [rows[place] for place in places]
                with ThreadPoolExecutor(at_once) as pool:
                    replies = list(pool.map(reply, places, examples))
                predictions = [self._prediction(*pair, encoder) for pair in zip(examples, replies, strict=True)]
                score_pairs(list(zip(predictions, examples, strict=True)), self.inputs)
                return predictions

            source = source_of(settings.model_name_or_path or "", settings) | {"served as": endpoint.model}
            source["model"] = f"endpoint {source['model']}".strip()
            return endpoint.model, self._collect(rows, file, source, lambda: nullcontext(ask), at_once)

    def _rows_for_endpoint(self) -> tuple[Dataset, Encoder | None]:
        """The served model's processor, where it is named, tells the frame of its boxes."""
        inputs, settings = self.inputs, self.inputs.settings
        if settings.model_name_or_path:
            from vlm_grpo.assembly import open_model
            from vlm_grpo.preflight.prompts import measure_rows

            _, encoder = open_model(settings)
            measured = measure_rows(inputs.rows, encoder, inputs.scorer, settings, self.console)
            raise_errors(self.console.errors)
            return measured.rows.held_out, encoder
        if settings.reply_box_frame == "resized":
            message = "Only the served model's processor can tell the size of a resized image."
            raise_errors([Finding("error", "setting-missing", message, "Add --model_name_or_path.")])
        return inputs.rows.for_training(settings, self.console).held_out, None

    def _collect(
        self,
        rows: Dataset,
        file: str,
        source: dict[str, Any],
        opened: Callable[[], AbstractContextManager[Ask]],
        at_once: int,
    ) -> list[Prediction]:
        places = self.inputs.chosen(len(rows))
        done = {one.row: _refreshed(one, rows) for one in self.folder.finished_rows(file, source)}
        pending = self.world.broadcast([place for place in places if place not in done])
        if len(pending) < len(places):
            self.console.say(f"{len(places) - len(pending):,} of {len(places):,} rows have results in {file}")
        if pending:
            with (
                opened() as ask,
                self.inputs.stop.listening(),
                self.console.counting("Evaluating", len(places), len(places) - len(pending)) as advance,
            ):
                for start in range(0, len(pending), at_once):
                    self.inputs.stop.check()
                    batch = pending[start : start + at_once]
                    for place, prediction in zip(batch, ask(batch), strict=True):
                        done[place] = prediction.model_copy(
                            update={"row": place, "digest": row_digest(rows[place])}
                        )
                    self.folder.append(file, source, [done[place] for place in batch])
                    advance(by=len(batch))
        return [done[place] for place in places] if self.world.is_main else []

    def _of_group(self, group: Group, encoder: Encoder) -> Prediction:
        from vlm_grpo.rollout.records import group_record

        samples = [Sample.model_validate(one) for one in group_record(group, with_experts=False)["completions"]]
        return self._prediction(group.prompt.example, samples, encoder)

    def _prediction(self, example: Example, samples: list[Sample], encoder: Encoder | None) -> Prediction:
        scorer = self.inputs.scorer
        fields = describe_row(example, scorer) | {"box_syntax": scorer.box_syntax}
        for size in self.inputs.rows.image_sizes.of(example)[:1]:
            view = scorer.view(size)
            fields |= {"image_size": size, "box_frame": view.label_frame, "reply_box_frame": view.reply_frame}
            if encoder:
                cost = encoder.image_cost(size)
                fields |= {"resized_size": cost.resized, "image_grid_thw": cost.grid}
        return Prediction(**fields, completions=samples)


def _refreshed(saved: Prediction, rows: Dataset) -> Prediction:
    """Its row must be the same, though the file may have moved."""
    example = rows[saved.row] if saved.row is not None and 0 <= saved.row < len(rows) else None
    if example is None or row_digest(example) != saved.digest:
        raise saved.origin.error(
            "resume-mismatch", "The saved results are for other rows than these.", START_AGAIN
        )
    return saved.model_copy(update=vars(example.origin))


def _usage(settings: Settings) -> Usage:
    own = read_usage(settings.model_name_or_path) if settings.model_name_or_path else Usage()
    names = ("min_pixels", "max_pixels", "chat_template_kwargs", "skip_special_tokens")
    given = {name: getattr(settings, name) for name in names if settings.changed(name)}
    # A server keeps its own limits, so others hold only if the images are resized here.
    has_other_limits = (settings.min_pixels, settings.max_pixels) != (own.min_pixels, own.max_pixels)
    return own.model_copy(update=given | ({"resize_first": True} if has_other_limits else {}))
