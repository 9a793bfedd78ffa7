"""Gets replies from a locally loaded model, with the trainer's own encoder, sampler and rewards."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from itertools import compress

from vlm_grpo.config.components import ValidationConfig
from vlm_grpo.config.fields import CPU_SAMPLING_BATCH_SIZE
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import raise_errors
from vlm_grpo.core.stopwatch import Stopwatch
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.models.device import reporting_out_of_memory
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.group import Completion
from vlm_grpo.models.source import ModelSource
from vlm_grpo.rollout.records import episode_fields
from vlm_grpo.tools.evaluation.collecting import Ask, Collector
from vlm_grpo.tools.evaluation.predictions import Prediction, Sample
from vlm_grpo.tools.evaluation.results_folder import MODEL, source_of
from vlm_grpo.tools.evaluation.zoom_controls import CONTROLS
from vlm_grpo.tools.export.usage import read_usage
from vlm_grpo.training.model_setup import open_model, opened_rollout_worker
from vlm_grpo.training.preflight.prompts import Measured, measure_rows
from vlm_grpo.training.validation import held_out_sampling, held_out_task

_ROWS_AT_ONCE = 32  # per rank; limits the images in memory, and the work lost on an interruption


def ask_model(name: str, collector: Collector, with_controls: bool = True) -> dict[str, list[Prediction]]:
    """The predictions by results file: the collector's own file, and the model's controls for the zoom tool."""
    settings = held_out_sampling(collector.inputs.settings.with_values(model_name_or_path=name))
    source, encoder, measured = measured_rows(settings, collector)
    at_once = max(1, (settings.sampling_batch_size or CPU_SAMPLING_BATCH_SIZE) // settings.val_num_generations)
    at_once = at_once if settings.changed("sampling_batch_size") else min(at_once, _ROWS_AT_ONCE)
    rows, environments = measured.rows.held_out, collector.inputs.rewards.environments
    identity, at_once = source_of(name, settings), at_once * collector.world.size
    zoomed = _rows_with_tool(rows, collector) if with_controls and collector.file == MODEL else []
    with ExitStack() as resources:
        # The weights are loaded once, and only if some file has rows without a result.
        opened = cache(lambda: resources.enter_context(_asking(settings, source, encoder, measured, collector)))

        @contextmanager
        def asking(crops: str | None) -> Iterator[Ask]:
            environments.zoom_crops = crops
            try:
                yield opened()
            finally:
                environments.zoom_crops = None

        results = {collector.file: collector.collect(rows, identity, asking(None), at_once)}
        for file, crops in CONTROLS.items() if zoomed else ():
            collector.console.say(f"Evaluating {len(zoomed):,} rows of zoom again, with crops {crops}")
            results[file] = replace(collector, file=file).collect(rows, identity, asking(crops), at_once, zoomed)
        return results


def _rows_with_tool(rows: Dataset, collector: Collector) -> list[int]:
    """The zoom rows to evaluate, unless the user has chosen one kind of crop in env_config."""
    environments = collector.inputs.rewards.environments
    examples = ((index, rows[index]) for index in collector.inputs.chosen(len(rows)))
    return [
        index
        for index, example in examples
        if environments.is_zoom(example) and environments.options_of(example).get("crops", "chosen") == "chosen"
    ]


def measured_rows(settings: Settings, collector: Collector) -> tuple[ModelSource, Encoder, Measured]:
    """Measure the rows without loading weights. Also tells the scorer how the model family writes boxes."""
    source, encoder = open_model(settings)
    scorer = collector.inputs.scorer
    measured = measure_rows(collector.inputs.rows, encoder, collector.inputs.rewards, settings, collector.console)
    raise_errors(collector.console.errors)
    scorer.family_frame = read_usage(str(settings.model_name_or_path)).reply_box_frame or scorer.family_frame
    return source, encoder, measured


@contextmanager
def _asking(
    settings: Settings, source: ModelSource, encoder: Encoder, measured: Measured, collector: Collector
) -> Iterator[Ask]:
    rows, prompts = measured.rows.held_out, measured.prompts
    rewards, stop, world = collector.inputs.rewards, collector.inputs.stop, collector.world
    gc.collect()  # the previous model's weights may still be in memory
    with (
        opened_rollout_worker(
            settings,
            source,
            encoder,
            rows,
            rewards,
            world,
            stop,
            collector.console,
            prompts.has_video,
            prompts.has_video_after_text,
        ) as worker,
        reporting_out_of_memory(lambda: "sample"),
        stop.listening(),
    ):

        def ask(indices: Sequence[int]) -> list[Prediction]:
            tasks = [held_out_task(ValidationConfig.of(settings), index) for index in indices]
            return [
                collector.prediction(rows[index], [_sample(one) for one in group.completions], encoder)
                for index, group in zip(indices, worker.rollout(tasks, 0, settings.seed, Stopwatch()), strict=True)
            ]

        yield ask


def _sample(completion: Completion) -> Sample:
    sampled = list(compress(completion.token_ids, completion.loss_mask))
    fields = {"text": completion.text, "score": completion.score, "finished": completion.finished}
    return Sample.model_validate(fields | {"token_ids": sampled} | episode_fields(completion.episode))
