"""Replies from a model's weights, through the trainer's own encoder, sampler and rewards."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

from vlm_grpo.config.schema import Settings
from vlm_grpo.evaluation.collecting import Ask, Collector
from vlm_grpo.evaluation.held_out import held_out_sampling, held_out_task
from vlm_grpo.evaluation.predictions import Prediction, Sample
from vlm_grpo.evaluation.results_folder import source_of
from vlm_grpo.export.usage import read_usage
from vlm_grpo.findings import raise_errors
from vlm_grpo.model_setup import open_model, opened_answerer
from vlm_grpo.models.device import naming_out_of_memory
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.source import ModelSource
from vlm_grpo.preflight.prompts import Measured, measure_rows
from vlm_grpo.rollout.episode_records import episode_fields
from vlm_grpo.rollout.group import Completion
from vlm_grpo.tracking.metrics import Stopwatch

_ROWS_AT_ONCE = 32  # a rank: bounds the pixels in memory, and the work that an interruption loses


def ask_model(name: str, collector: Collector) -> list[Prediction]:
    settings = held_out_sampling(collector.inputs.settings.model_copy(update={"model_name_or_path": name}))
    source, encoder, measured = measured_rows(settings, collector)
    at_once = max(1, settings.sampling_batch_size // settings.val_num_generations)
    at_once = at_once if settings.changed("sampling_batch_size") else min(at_once, _ROWS_AT_ONCE)
    asking = _asking(settings, source, encoder, measured, collector)
    return collector.collect(
        measured.rows.held_out, source_of(name, settings), asking, at_once * collector.world.size
    )


def measured_rows(settings: Settings, collector: Collector) -> tuple[ModelSource, Encoder, Measured]:
    """Loads no weights. The scorer learns how the model's family writes boxes."""
    source, encoder = open_model(settings)
    scorer = collector.inputs.scorer
    measured = measure_rows(collector.inputs.rows, encoder, scorer, settings, collector.console)
    raise_errors(collector.console.errors)
    scorer.family_frame = read_usage(str(settings.model_name_or_path)).reply_box_frame or scorer.family_frame
    return source, encoder, measured


@contextmanager
def _asking(
    settings: Settings, source: ModelSource, encoder: Encoder, measured: Measured, collector: Collector
) -> Iterator[Ask]:
    rows, prompts = measured.rows.held_out, measured.prompts
    scorer, stop, world = collector.inputs.scorer, collector.inputs.stop, collector.world
    gc.collect()  # another model's weights may still be held
    with (
        opened_answerer(
            settings,
            source,
            encoder,
            rows,
            scorer,
            world,
            stop,
            collector.console,
            prompts.has_video,
            prompts.has_video_after_text,
        ) as answerer,
        naming_out_of_memory(lambda: "sample"),
        stop.listening(),
    ):

        def ask(places: Sequence[int]) -> list[Prediction]:
            tasks = [held_out_task(settings, place) for place in places]
            return [
                collector.prediction(rows[place], [_sample(one) for one in group.completions], encoder)
                for place, group in zip(places, answerer.answer(tasks, 0, settings.seed, Stopwatch()), strict=True)
            ]

        yield ask


def _sample(completion: Completion) -> Sample:
    sampled = list(compress(completion.token_ids, completion.loss_mask))
    fields = {"text": completion.text, "score": completion.score, "finished": completion.finished}
    return Sample.model_validate(fields | {"token_ids": sampled} | episode_fields(completion.episode))
