"""Scoring saved replies with the trainer's rewards. No torch, and no image unless its size is needed."""

import os
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from vlm_grpo.data.example import Example, Media, Message
from vlm_grpo.evaluation.matching import match
from vlm_grpo.evaluation.predictions import Prediction, Sample, box_method, describe_row
from vlm_grpo.evaluation.request import REWARDS, TEMPLATES
from vlm_grpo.evaluation.rows import Inputs
from vlm_grpo.evaluation.saved import Saved
from vlm_grpo.findings import Finding, InputError
from vlm_grpo.rewards.scorer import Attempt, Score
from vlm_grpo.tracking.console import Console

_ROWS_AT_ONCE = 256
Pair = tuple[Prediction, Example]


def score_saved(saved: Saved, inputs: Inputs, console: Console, is_baseline: bool = False) -> list[Prediction]:
    predictions, settings = saved.predictions, inputs.settings
    regrades = inputs.has_data_files or any(map(settings.changed, [*REWARDS, "box_frame"]))
    if saved.is_scored and (not regrades or predictions[0].is_episode):
        return predictions if is_baseline else [predictions[place] for place in inputs.chosen(len(predictions))]
    if inputs.has_data_files or (inputs.annotations and any(one.answer is None for one in predictions)):
        pairs = _with_rows(saved, inputs, console, is_baseline)
    else:
        pairs = _on_their_own(predictions, inputs)
        pairs = pairs if is_baseline else [pairs[place] for place in inputs.chosen(len(pairs))]
    inputs.scorer.box_syntax = predictions[0].box_syntax
    pairs = [(_with_view(one, example, inputs, is_baseline), example) for one, example in pairs]
    with console.counting("Scoring", len(pairs)) as advance:
        for start in range(0, len(pairs), _ROWS_AT_ONCE):
            score_pairs(pairs[start : start + _ROWS_AT_ONCE], inputs)
            advance(by=len(pairs[start : start + _ROWS_AT_ONCE]))
    scored = [one for one, _ in pairs]
    accuracy = fmean(one.completions[0].score.correct for one in scored)
    claimed = saved.claimed_accuracy
    if claimed is not None and len(scored) == len(predictions) and abs(claimed - accuracy) > 1e-4:
        message = f"The file states an accuracy of {claimed:.4f}, and its replies score {accuracy:.4f} here."
        fix = "Check --box_frame and --reply_box_frame. A small gap is normal: the trainer's parser reads them."
        console.report(Finding("note", "accuracy-differs", message, fix, saved.name))
    return scored


def score_pairs(pairs: Sequence[Pair], inputs: Inputs) -> None:
    attempts, samples = [], []
    for prediction, example in pairs:
        columns = {"image_grid_thw": prediction.image_grid_thw} if prediction.image_grid_thw else {}
        for sample in prediction.completions:
            tokens = range(len(sample.text.split())) if sample.token_ids is None else sample.token_ids
            attempts.append(Attempt(example, sample.text, tokens, prediction.view, columns))
            samples.append(sample)
    for sample, score in zip(samples, inputs.scorer.score(attempts, inputs.settings.seed), strict=True):
        # Built-in rewards say so themselves, but reward files do not.
        sample.score = score if sample.text.strip() else replace(score, parsed=False)


def require_one_turn(example: Example) -> None:
    if example.env:
        message = f"This row is an episode of {example.env}, which only a model's own weights can play."
        raise example.origin.error("setting-unsupported", message, "Evaluate the model itself, or add --env none.")


def _on_their_own(predictions: list[Prediction], inputs: Inputs) -> list[Pair]:
    for one in predictions:
        if one.answer is None:
            fix = "Add ground_truth to each row, or pass --data_file_paths or --coco_annotations."
            raise one.origin.error("bad-predictions", "There is no truth to score this reply against.", fix)
    named = inputs.request.settings.reward_method
    guessed = box_method([str(one.answer) for one in predictions]) or "default"
    pairs = []
    for one in predictions:
        question = one.question or ""
        asked = Message("user", (*map(Media, one.images), question))
        method = named[0] if named else one.method or guessed
        example = Example((asked,), question, str(one.answer), one.origin, method, one.columns)
        pairs.append(_paired([one], example, inputs))
    return pairs


def _with_rows(saved: Saved, inputs: Inputs, console: Console, is_baseline: bool) -> list[Pair]:
    settings = inputs.settings
    rows = (inputs.checked(console) if settings.skip_bad_rows else inputs).rows.for_training(settings, console)
    examples = list(rows.held_out)
    described = [Prediction(**describe_row(one, inputs.scorer), completions=[Sample(text="")]) for one in examples]
    replies: dict[int, list[Prediction]] = {}
    strays = []
    for one, place in zip(saved.predictions, match(saved.predictions, described), strict=True):
        if place is None:
            strays.append(one)
        else:
            replies.setdefault(place, []).append(one)
    if strays:
        message = (
            f"{len(strays):,} of {len(saved.predictions):,} predictions fit none of the {len(examples):,} rows."
        )
        fix = "Give the rows that were answered, and in each prediction its row's id, or its image and question."
        if not replies or not (is_baseline or rows.skipped or settings.val_split_ratio):
            raise strays[0].origin.error("predictions-mismatch", message, fix)
        console.report(strays[0].origin.warning("predictions-mismatch", f"{message} They are left out.", fix))
    # Rows that a baseline lacks are left out of the comparison: counted as wrong, they would flatter the model.
    places = sorted(replies) if is_baseline else inputs.chosen(len(examples))
    if missing := [place for place in places if place not in replies]:
        message = f"{len(missing):,} of {len(places):,} rows have no prediction, and count as wrong."
        fix = "Finish the predictions, or give only the rows that they answer."
        console.report(examples[missing[0]].origin.warning("predictions-missing", message, fix))
    inputs.scorer.column_names = {name for example in examples for name in example.columns}
    samples = min(sum(len(one.completions) for one in some) for some in replies.values())
    return [
        _paired(replies.get(place) or [described[place]] * samples, examples[place], inputs) for place in places
    ]


def _paired(replies: list[Prediction], example: Example, inputs: Inputs) -> Pair:
    """Several predictions for one row are samples of it."""
    require_one_turn(example)
    inputs.scorer.check_label(example)
    first, row = replies[0], describe_row(example, inputs.scorer)
    tags_asked = first.tags_asked
    if tags_asked is None:  # what others asked is unknown, unless the user names a template
        has_template = any(map(inputs.settings.changed, TEMPLATES))
        tags_asked = "<answer>" in (first.question or "") or (has_template and row["tags_asked"])
    if tags_asked != row["tags_asked"]:
        question = f"{example.question} Answer in <answer> </answer> tags." if tags_asked else example.question
        example = replace(example, messages=(Message("user", (*example.media, question)),))
    samples = [s.model_copy(update={"score": Score()}) for one in replies for s in one.completions]
    fields = row | {"id": row["id"] or first.id, "tags_asked": tags_asked, "completions": samples}
    return first.model_copy(update=fields), example


def _with_view(one: Prediction, example: Example, inputs: Inputs, is_baseline: bool) -> Prediction:
    if not one.boxes:
        return one
    settings = inputs.settings
    keeps_frame = is_baseline or one.completions[0].detections is not None
    frames = (one.reply_box_frame, settings.reply_box_frame)
    view: dict[str, Any] = {
        "box_frame": settings.box_frame or one.box_frame or "pixels",
        "reply_box_frame": next(filter(None, frames if keeps_frame else frames[::-1]), "pixels"),
        "image_size": one.image_size or _image_size(one, example, inputs),
    }
    in_use = {view["box_frame"], view["reply_box_frame"], *(["pixels"] if inputs.annotations else [])}
    if not view["image_size"] and in_use <= {"norm1000", "unit"}:
        view["image_size"] = (1000, 1000)  # overlaps do not depend on it
    lacks_resized = "resized" in in_use and not one.resized_size and one.reply_box_frame != "resized"
    if one.completions[0].text and (lacks_resized or (len(in_use) > 1 and not view["image_size"])):
        message = f"Boxes cannot go between the frames {' and '.join(sorted(in_use))} without the image's sizes."
        fix = "Add image_size and resized_size as [width, height], or correct --box_frame and --reply_box_frame."
        raise InputError("bad-predictions", message, fix, one.file, one.line)
    return one.model_copy(update=view)


def _image_size(one: Prediction, example: Example, inputs: Inputs) -> tuple[int, int] | None:
    image = inputs.annotations.image_of(one) if inputs.annotations else None
    if image and image.width > 0 and image.height > 0:
        return image.width, image.height
    at_hand = all(isinstance(media.source, bytes) or os.path.isfile(media.source) for media in example.media)
    return next(iter(inputs.rows.image_sizes.of(example)), None) if at_hand else None
