"""Gets replies from an OpenAI-compatible server. Imports torch only if model_name_or_path is set."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example
from vlm_grpo.tools.evaluation.collecting import Collector
from vlm_grpo.tools.evaluation.predictions import Prediction, Sample
from vlm_grpo.tools.evaluation.rescoring import require_one_turn, score_pairs
from vlm_grpo.tools.evaluation.results_folder import source_of
from vlm_grpo.tools.export.usage import Usage, read_usage
from vlm_grpo.tools.serving.endpoint import Endpoint

if TYPE_CHECKING:
    from vlm_grpo.models.encoding import Encoder

_REQUESTS_AT_ONCE = 16


def ask_server(url: str, model: str | None, collector: Collector) -> tuple[str, list[Prediction]]:
    """The served model's name, and its predictions."""
    settings = collector.inputs.settings
    at_once = settings.sampling_batch_size or _REQUESTS_AT_ONCE
    with closing(Endpoint(url, model, usage=_usage(settings))) as endpoint:
        rows, encoder = _rows(collector)
        if encoder:  # only an export records these values, so take them from the encoder
            reply_parts = {"reply_prefill": encoder.prefill, "reply_endings": encoder.replies.endings}
            endpoint.usage = endpoint.usage.model_copy(update=reply_parts)
        for example in rows:
            require_one_turn(example)

        def ask(indices: Sequence[int]) -> list[Prediction]:
            examples = [rows[index] for index in indices]
            with ThreadPoolExecutor(at_once) as pool:
                replies = list(pool.map(partial(_replies, endpoint, settings), indices, examples))
            if not encoder and any(_stops_inside_answer(one) for group in replies for one in group):
                message = (
                    "Some replies have no </answer>. A server drops this tag if it is an end token, as in GLM."
                )
                fix = "Add --model_name_or_path, so that the tag is restored."
                collector.console.report(Finding("warning", "reply-ending-lost", message, fix))
            predictions = [collector.prediction(*pair, encoder) for pair in zip(examples, replies, strict=True)]
            score_pairs(list(zip(predictions, examples, strict=True)), collector.inputs)
            return predictions

        source = source_of(settings.model_name_or_path or "", settings)
        source["model"] = f"{source['model']} served as {endpoint.model}".strip()
        return endpoint.model, collector.collect(rows, source, nullcontext(ask), at_once)


def _replies(endpoint: Endpoint, settings: Settings, index: int, example: Example) -> list[Sample]:
    replies = endpoint.reply(
        example,
        count=settings.val_num_generations,
        temperature=settings.val_temperature,
        top_p=settings.val_top_p,
        max_tokens=settings.max_completion_length,
        seed=zlib.crc32(f"{settings.seed} {index}".encode()) >> 2,
    )
    return [Sample(text=one.text, finished=one.finished) for one in replies]


def _stops_inside_answer(reply: Sample) -> bool:
    return bool(reply.finished) and reply.text.rfind("<answer>") > reply.text.rfind("</answer>")


def _rows(collector: Collector) -> tuple[Dataset, Encoder | None]:
    settings = collector.inputs.settings
    if settings.model_name_or_path:
        from vlm_grpo.tools.evaluation.local_model import measured_rows

        _, encoder, measured = measured_rows(settings, collector)
        rows = measured.rows.held_out
        return rows, encoder
    if settings.reply_box_frame == "resized":
        message = "The box frame `resized` needs the served model's processor, to compute the resized image size."
        raise InputError("setting-missing", message, "Add --model_name_or_path.")
    return collector.inputs.rows.for_training(settings, collector.console).held_out, None


def _usage(settings: Settings) -> Usage:
    own = read_usage(settings.model_name_or_path) if settings.model_name_or_path else Usage()
    names = ("min_pixels", "max_pixels", "chat_template_kwargs", "skip_special_tokens")
    given = {name: getattr(settings, name) for name in names if settings.changed(name)}
    # A server applies its own pixel limits. Different limits take effect only if the client resizes the images.
    has_other_limits = (settings.min_pixels, settings.max_pixels) != (own.min_pixels, own.max_pixels)
    return own.model_copy(update=given | ({"resize_first": True} if has_other_limits else {}))
