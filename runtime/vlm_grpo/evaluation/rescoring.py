"""Scoring saved replies with the trainer's rewards. No torch, and no image unless its size is needed."""

import os
from collections.abc import Hashable, Sequence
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
from vlm_grpo.preflight.label_form import choose_label_forms
from vlm_grpo.rewards.scorer import Attempt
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
        pairs = _on_their_own(saved, inputs)
        pairs = pairs if is_baseline else [pairs[place] for place in inputs.chosen(len(pairs))]
    choose_label_forms(inputs.scorer, (example for _, example in pairs), console.report)
    inputs.scorer.box_syntax = predictions[0].box_syntax
    kept = _keeping_scores(saved, pairs, inputs, console)
    pairs = [
        (kept.get(place) or _with_view(one, example, inputs, is_baseline), example)
        for place, (one, example) in enumerate(pairs)
    ]
    # A row without a reply has no score to keep.
    graded = [pair for place, pair in enumerate(pairs) if place not in kept or not _has_reply(pair[0])]
    with console.counting("Scoring", len(graded)) as advance:
        for start in range(0, len(graded), _ROWS_AT_ONCE):
            score_pairs(graded[start : start + _ROWS_AT_ONCE], inputs)
            advance(by=len(graded[start : start + _ROWS_AT_ONCE]))
    scored = [one for one, _ in pairs]
    accuracy = fmean(one.completions[0].score.correct for one in scored)
    claimed = saved.claimed_accuracy if all(one.completions[0].score.judged for one in scored) else None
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


def _keeping_scores(
    saved: Saved, pairs: Sequence[Pair], inputs: Inputs, console: Console
) -> dict[int, Prediction]:
    """By place, the rows whose boxes cannot be read again: a run's own files record no frame and no sizes."""
    is_named = inputs.settings.reply_box_frame not in (None, "resized")
    if not saved.is_scored or is_named or any(one.reply_box_frame for one in saved.predictions):
        return {}
    # Without a method, no IoU or AP is computed from them either.
    kept = {place: one.model_copy(update={"method": None}) for place, (one, _) in enumerate(pairs) if one.boxes}
    if kept:
        message = (
            f"The file records no box frame, so {len(kept):,} rows keep the scores that its run gave them, "
            "by that run's labels and rewards, and have no IoU or AP."
        )
        fix = "For those, evaluate the model itself, or pass --reply_box_frame as pixels, norm1000 or unit."
        console.report(Finding("warning", "scores-kept", message, fix, saved.name))
    return kept


def _has_reply(one: Prediction) -> bool:
    return any(sample.text for sample in one.completions)


def _by_row(saved: Saved) -> list[list[Prediction]]:
    """Lines are samples of one row when they agree in all, and name it: by id, or by image and question."""
    rows: dict[Hashable, list[Prediction]] = {}
    for place, one in enumerate(saved.predictions):
        is_named = one.columns.get("id") is not None or (one.question and (one.images or one.id))
        key = (one.id, *one.images, one.question, one.answer) if is_named and saved.may_repeat_rows else place
        rows.setdefault(key, []).append(one)
    return list(rows.values())


def _on_their_own(saved: Saved, inputs: Inputs) -> list[Pair]:
    predictions = saved.predictions
    for one in predictions:
        if one.answer is None:
            fix = "Add ground_truth to each row, or pass --data_file_paths or --coco_annotations."
            raise one.origin.error("bad-predictions", "There is no truth to score this reply against.", fix)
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
    if not inputs.has_data_files:  # the annotations ask nothing: their questions are our own wording
        described = [one.model_copy(update={"question": None}) for one in described]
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
        fix = (
            "Give the rows that were answered, and in each prediction its row's id, or its image and question. "
            "An image or a question that it names must be its row's."
        )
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
    samples = [sample.model_copy() for one in replies for sample in one.completions]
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
