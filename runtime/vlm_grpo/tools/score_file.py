"""`vlm-grpo score`: scores a file of written or saved replies."""

import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from vlm_grpo.config.components import RewardConfig
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import InputError, did_you_mean, excerpt
from vlm_grpo.data.boxes import View
from vlm_grpo.data.containers import open_file
from vlm_grpo.data.example import Example, Origin
from vlm_grpo.data.row_parts import answer_text
from vlm_grpo.resolver.resolve import Resolved
from vlm_grpo.rewards.catalog import GRADERS, REWARD_NAMES
from vlm_grpo.rewards.image_view import image_view_of
from vlm_grpo.rewards.scorer import Attempt, Score, Scorer
from vlm_grpo.tools.model_views import ModelViews
from vlm_grpo.training.preflight.label_form import choose_label_forms
from vlm_grpo.training.preflight.scan import Problems


class _Row(BaseModel):
    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True)

    response: str
    ground_truth: Any = ""
    method: str | None = None
    problem: str = ""
    response_length: int | None = Field(None, ge=0, le=10**7)
    image_size: tuple[PositiveInt, PositiveInt] | None = None
    resized_size: tuple[PositiveInt, PositiveInt] | None = None


def score_file(path: Path, resolved: Resolved, console: Console) -> list[tuple[Origin, Score]]:
    os.environ.update(resolved.environment)
    with closing(open_file(path)) as container:
        rows = [
            (container.origin(i), _parse(container.record(i), container.origin(i))) for i in range(len(container))
        ]
    if not rows:
        raise InputError("no-rows", "The file has no rows.", "See `vlm-grpo score --help`.", str(path))
    scores: dict[int, Score] = {}
    problems, views = Problems(), ModelViews(resolved.settings)
    for method in dict.fromkeys(row.method for _, row in rows):
        settings = resolved.settings
        if method:
            settings = settings.with_values(reward_funcs=[method], reward_weights=[])
        indices = [index for index, (_, row) in enumerate(rows) if row.method == method]
        with closing(Scorer(RewardConfig.of(settings))) as scorer:
            scorer.load_plugins()
            scorer.box_syntax = views.box_syntax
            attempts = [_attempt(*rows[index], scorer, views, problems) for index in indices]
            choose_label_forms(scorer, (attempt.example for attempt in attempts), console.report)
            scores |= zip(indices, scorer.score(attempts), strict=True)
    for index, (origin, _) in enumerate(rows):
        if scores[index].timeouts or scores[index].errors:
            problems.add(
                origin.warning("reward-unscored", "The reward timed out or failed.", "Raise --reward_timeout.")
            )
        elif scores[index].unscored:
            message = "Every reward returned None, so training would leave this reply out."
            problems.add(origin.warning("reward-unscored", message, "To count it as wrong, return 0."))
    for finding in problems.findings():
        console.report(finding)
    return [(origin, scores[index]) for index, (origin, _) in enumerate(rows)]


def _parse(record: Any, origin: Origin) -> _Row:
    try:
        row = _Row.model_validate(record)
    except ValidationError as error:
        problem = error.errors()[0]
        message = f"{'.'.join(map(str, problem['loc'])) or 'The row'}: {problem['msg']}."
        raise origin.error(
            "bad-row", message, "Write each row with the keys method, response and ground_truth."
        ) from error
    # A data file never names code to run: reward files come from the command line only.
    if row.method and row.method not in REWARD_NAMES:
        fix = (
            f"{did_you_mean(row.method, REWARD_NAMES)}Use one of {', '.join(REWARD_NAMES)}, or pass "
            "--reward_funcs."
        )
        raise origin.error("reward-unknown", f"Unknown method {excerpt(row.method)}.", fix)
    return row


def _attempt(origin: Origin, row: _Row, scorer: Scorer, views: ModelViews, problems: Problems) -> Attempt:
    truth = answer_text(row.ground_truth, origin)
    method = "weighted_sum" if "bbox_2d" in truth else "default"
    columns = (row.model_extra or {}) | ({"image_size": list(row.image_size)} if row.image_size else {})
    example = Example((), row.problem, truth, origin, method, columns, raw_answer=row.ground_truth)
    try:
        scorer.check_label(example)
    except InputError as error:
        if (finding := error.findings[0]).code != "label-unusable":
            raise
        problems.add(
            origin.warning(finding.code, f"{finding.message} No reply can earn a reward on this row.", finding.fix)
        )
    view = _view(
        origin, row, any(GRADERS[name].boxes for name in scorer.graders_of(example)), scorer, views, problems
    )
    length = len(row.response.split()) if row.response_length is None else row.response_length
    return Attempt(
        example, row.response, range(length), view or View(), {"image_view": view and image_view_of(view)}
    )


def _view(
    origin: Origin, row: _Row, has_boxes: bool, scorer: Scorer, views: ModelViews, problems: Problems
) -> View | None:
    config = scorer.config
    if row.image_size:
        view = views.view_of(row.image_size, row.resized_size)
        may_convert = has_boxes or scorer.builtin_rewards != config.reward_funcs
        if may_convert and (doubt := views.doubt_about(view)):
            problems.add(replace(doubt, file=origin.file, line=origin.line))
        return view
    label_frame, fix = config.box_frame or "pixels", "Add image_size to the row."
    if has_boxes and label_frame != (config.reply_box_frame or "pixels"):
        raise origin.error("bad-row", "Converting boxes to another frame needs the image's size.", fix)
    if has_boxes and label_frame != views.reply_frame:
        message = f"The row has no image size, so its reply is not converted from the frame {views.reply_frame}."
        problems.add(origin.warning("box-frame", message, fix))
    return None
