"""Scores saved replies with the trainer's rewards. No torch. An image is opened only if its size is needed."""

import os
from collections.abc import Hashable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.data.example import Example, Media, Message
from vlm_grpo.rewards.image_view import image_view_of
from vlm_grpo.rewards.scorer import Attempt
from vlm_grpo.tools.evaluation.matching import match
from vlm_grpo.tools.evaluation.predictions import Prediction, Sample, box_method, describe_row
from vlm_grpo.tools.evaluation.request import REWARDS, TEMPLATES
from vlm_grpo.tools.evaluation.rows import Inputs
from vlm_grpo.tools.evaluation.saved import Saved
from vlm_grpo.training.preflight.label_form import choose_label_forms

_ROWS_AT_ONCE = 256
Pair = tuple[Prediction, Example]


def score_saved(saved: Saved, inputs: Inputs, console: Console, is_baseline: bool = False) -> list[Prediction]:
    predictions, settings = saved.predictions, inputs.settings
    regrades = inputs.has_data_files or any(map(settings.changed, [*REWARDS, "box_frame"]))
    if saved.is_scored and (not regrades or predictions[0].is_episode):
        return predictions if is_baseline else [predictions[index] for index in inputs.chosen(len(predictions))]
    if inputs.has_data_files or (inputs.annotations and any(one.answer is None for one in predictions)):
        pairs = _with_rows(saved, inputs, console, is_baseline)
    else:
        pairs = _without_rows(saved, inputs)
        pairs = pairs if is_baseline else [pairs[index] for index in inputs.chosen(len(pairs))]
    choose_label_forms(inputs.scorer, (example for _, example in pairs), console.report)
    inputs.scorer.box_syntax = predictions[0].box_syntax
    kept = _rows_with_kept_scores(saved, pairs, inputs, console)
    pairs = [
        (kept.get(index) or _with_view(one, example, inputs, is_baseline), example)
        for index, (one, example) in enumerate(pairs)
    ]
    # A row without a reply has no score to keep.
    graded = [pair for index, pair in enumerate(pairs) if index not in kept or not _has_reply(pair[0])]
    with console.counting("Scoring", len(graded)) as advance:
        for start in range(0, len(graded), _ROWS_AT_ONCE):
            score_pairs(graded[start : start + _ROWS_AT_ONCE], inputs)
            advance(by=len(graded[start : start + _ROWS_AT_ONCE]))
    scored = [one for one, _ in pairs]
    accuracy = fmean(one.completions[0].score.correct for one in scored)
    claimed = saved.claimed_accuracy if all(one.completions[0].score.judged for one in scored) else None
    if claimed is not None and len(scored) == len(predictions) and abs(claimed - accuracy) > 1e-4:
        message = (
            f"The file states an accuracy of {claimed:.4f}, but vlm-grpo scores its replies at {accuracy:.4f}."
        )
        fix = (
            "Check --box_frame and --reply_box_frame. "
            "A small gap is normal, because vlm-grpo parses the replies with its own parser."
        )
        console.report(Finding("note", "accuracy-differs", message, fix, saved.name))
    return scored


def score_pairs(pairs: Sequence[Pair], inputs: Inputs) -> None:
    attempts, samples = [], []
    for prediction, example in pairs:
        columns: dict[str, Any] = {"image_view": image_view_of(prediction.view) if prediction.image_size else None}
        columns |= {"image_grid_thw": prediction.image_grid_thw} if prediction.image_grid_thw else {}
        for sample in prediction.completions:
            tokens = range(len(sample.text.split())) if sample.token_ids is None else sample.token_ids
            attempts.append(Attempt(example, sample.text, tokens, prediction.view, columns))
            samples.append(sample)
    for sample, score in zip(samples, inputs.scorer.score(attempts, inputs.settings.seed), strict=True):
        # An empty reply counts as unparsed. Built-in rewards record that themselves, but reward files do not.
        sample.score = score if sample.text.strip() else replace(score, parsed=False)


def require_one_turn(example: Example) -> None:
    if example.env:
        message = (
            f"This row is an episode of {example.env}, and episodes can be run only with a locally loaded model."
        )
        raise example.origin.error("setting-unsupported", message, "Evaluate the model itself, or add --env none.")


def _rows_with_kept_scores(
    saved: Saved, pairs: Sequence[Pair], inputs: Inputs, console: Console
) -> dict[int, Prediction]:
    """The rows that keep their stored scores, by index.

    A run's validation files record no box frame and no image sizes, so their boxes cannot be scored again.
    """
    is_named = inputs.settings.reply_box_frame not in (None, "resized")
    if not saved.is_scored or is_named or any(one.reply_box_frame for one in saved.predictions):
        return {}
    # Removing the method also excludes these rows from IoU and AP.
    kept = {index: one.model_copy(update={"method": None}) for index, (one, _) in enumerate(pairs) if one.boxes}
    if kept:
        message = (
            "The file records no box frame, "
            f"so {len(kept):,} rows keep their stored scores and have no IoU or AP. "
            "Those scores come from the labels and rewards of the run that wrote the file."
        )
        fix = (
            "To score these rows again, evaluate the model itself, "
            "or set --reply_box_frame to pixels, norm1000 or unit."
        )
        console.report(Finding("warning", "scores-kept", message, fix, saved.name))
    return kept


def _has_reply(one: Prediction) -> bool:
    return any(sample.text for sample in one.completions)


def _by_row(saved: Saved) -> list[list[Prediction]]:
    """Group the lines that are replies to the same row.

    Such lines have equal ids, images, questions and answers. They must also identify the row, by its id or by its
    image and question.
    """
    rows: dict[Hashable, list[Prediction]] = {}
    for index, one in enumerate(saved.predictions):
        is_named = one.columns.get("id") is not None or (one.question and (one.images or one.id))
        key = (one.id, *one.images, one.question, one.answer) if is_named and saved.may_repeat_rows else index
        rows.setdefault(key, []).append(one)
    return list(rows.values())


def _without_rows(saved: Saved, inputs: Inputs) -> list[Pair]:
    predictions = saved.predictions
    for one in predictions:
        if one.answer is None:
            fix = "Add ground_truth to each row, or pass --data_file_paths or --coco_annotations."
            raise one.origin.error("bad-predictions", "There is no ground truth to score this reply against.", fix)
    named = inputs.request.settings.reward_method
    guessed = box_method([str(one.answer) for one in predictions]) or "default"
    pairs = []
    for lines in _by_row(saved):
        one = lines[0]
        question = one.question or ""
        asked = Message("user", (*map(Media, one.images), question))
        method = named[0] if named else one.method or guessed
        example = Example(
            (asked,), question, str(one.answer), one.origin, method, one.columns, raw_answer=one.raw_answer
        )
        pairs.append(_paired(lines, example, inputs))
    return pairs


def _with_rows(saved: Saved, inputs: Inputs, console: Console, is_baseline: bool) -> list[Pair]:
    settings = inputs.settings
    rows = (inputs.checked(console) if settings.skip_bad_rows else inputs).rows.for_training(settings, console)
    examples = list(rows.held_out)
    described = [Prediction(**describe_row(one, inputs.scorer), completions=[Sample(text="")]) for one in examples]
    if not inputs.has_data_files:  # COCO files have no questions, so do not match on the generated ones
        described = [one.model_copy(update={"question": None}) for one in described]
    replies: dict[int, list[Prediction]] = {}
    unmatched = []
    for one, index in zip(saved.predictions, match(saved.predictions, described), strict=True):
        if index is None:
            unmatched.append(one)
        else:
            replies.setdefault(index, []).append(one)
    if unmatched:
        message = (
            f"{len(unmatched):,} of {len(saved.predictions):,} predictions "
            f"match none of the {len(examples):,} rows."
        )
        fix = (
            "Pass the rows that the predictions were made for. "
            "Each prediction needs its row's id, or its row's image and question. "
            "If a prediction has an image or a question, that value must match the row's."
        )
        if not replies or not (is_baseline or rows.skipped or settings.val_split_ratio):
            raise unmatched[0].origin.error("predictions-mismatch", message, fix)
        console.report(unmatched[0].origin.warning("predictions-mismatch", f"{message} They are left out.", fix))
    # Rows that the baseline lacks are left out of the comparison. Counting them as wrong would favor the model.
    indices = sorted(replies) if is_baseline else inputs.chosen(len(examples))
    if missing := [index for index in indices if index not in replies]:
        message = f"{len(missing):,} of {len(indices):,} rows have no prediction, and count as wrong."
        fix = "Generate the missing predictions, or pass only the rows that have predictions."
        console.report(examples[missing[0]].origin.warning("predictions-missing", message, fix))
    inputs.scorer.column_names = {name for example in examples for name in example.columns}
    samples = min(sum(len(one.completions) for one in some) for some in replies.values())
    return [
        _paired(replies.get(index) or [described[index]] * samples, examples[index], inputs) for index in indices
    ]


def _paired(replies: list[Prediction], example: Example, inputs: Inputs) -> Pair:
    """Merge the predictions for one row into one prediction with several replies."""
    require_one_turn(example)
    inputs.scorer.check_label(example)
    first, row = replies[0], describe_row(example, inputs.scorer)
    tags_asked = first.tags_asked
    if tags_asked is None:  # another program's prompt is unknown, unless the user names a template
        has_template = any(map(inputs.settings.changed, TEMPLATES))
        tags_asked = "<answer>" in (first.question or "") or (has_template and row["tags_asked"])
    if tags_asked != row["tags_asked"]:
        question = f"{example.question} Answer in <answer> </answer> tags." if tags_asked else example.question
        example = replace(example, messages=(Message("user", (*example.media, question)),))
    samples = [sample.model_copy() for one in replies for sample in one.completions]
    fields = row | {"id": row["id"] or first.id, "tags_asked": tags_asked, "completions": samples}
    return first.model_copy(update=fields), example


def _with_view(one: Prediction, example: Example, inputs: Inputs, is_baseline: bool) -> Prediction:
    settings, scorer = inputs.settings, inputs.scorer
    files_get_sizes = set(settings.reward_funcs) - {*scorer.builtin_rewards, *scorer.easyr1_rewards}
    if not (one.boxes or files_get_sizes):
        return one
    keeps_frame = is_baseline or one.completions[0].detections is not None
    frames = (one.reply_box_frame, settings.reply_box_frame)
    view: dict[str, Any] = {
        "box_frame": settings.box_frame or one.box_frame or "pixels",
        "reply_box_frame": next(filter(None, frames if keeps_frame else frames[::-1]), "pixels"),
        "image_size": one.image_size or _image_size(one, example, inputs),
    }
    if not one.boxes:  # a reward file may or may not need the sizes
        return one.model_copy(update=view) if view["image_size"] else one
    in_use = {view["box_frame"], view["reply_box_frame"], *(["pixels"] if inputs.annotations else [])}
    if not view["image_size"] and in_use <= {"norm1000", "unit"}:
        view["image_size"] = (1000, 1000)  # in these frames, IoU does not depend on the image size
    lacks_resized = "resized" in in_use and not one.resized_size and one.reply_box_frame != "resized"
    if one.completions[0].text and (lacks_resized or (len(in_use) > 1 and not view["image_size"])):
        message = (
            f"Boxes cannot be converted between the frames {' and '.join(sorted(in_use))} "
            "without the image's sizes."
        )
        fix = "Add image_size and resized_size as [width, height], or correct --box_frame and --reply_box_frame."
        raise InputError("bad-predictions", message, fix, one.file, one.line)
    return one.model_copy(update=view)


def _image_size(one: Prediction, example: Example, inputs: Inputs) -> tuple[int, int] | None:
    image = inputs.annotations.image_of(one) if inputs.annotations else None
    if image and image.width > 0 and image.height > 0:
        return image.width, image.height
    is_available = all(isinstance(media.source, bytes) or os.path.isfile(media.source) for media in example.media)
    return next(iter(inputs.rows.image_sizes.of(example)), None) if is_available else None
