"""VLM-R1's rewards for boxes. Boxes in replies and labels are first converted to pixels of the original image."""

import contextlib
import io
import re
from dataclasses import replace

from vlm_grpo.data.boxes import (
    CORNER_BOX,
    LIST_BOX,
    Box,
    Detection,
    Frame,
    View,
    boxes_in,
    detections_in,
    has_area,
    iou,
)
from vlm_grpo.rewards.extraction import (
    after_reasoning,
    comparable,
    given_answers,
    last_answer,
    normalise_unicode,
    offers_alternatives,
)
from vlm_grpo.rewards.reply import UNPARSED, Grade, Reply

_MATCH_IOU = 0.5


def is_one_box(truth: str) -> bool:
    boxes = boxes_in(truth)
    return len(boxes) == 1 and has_area(boxes[0])


def is_detection_list(truth: str) -> bool:
    found = detections_in(truth)
    return found is not None and all(item.box and has_area(item.box) and item.label is not None for item in found)


def box_iou(reply: Reply) -> Grade:
    blocks, outside = given_answers(reply.text), after_reasoning(reply.text)
    # Qwen2-VL writes its corner pairs without <answer> tags, even if the prompt asks for the tags.
    may_skip_tags = not reply.tags_asked or (reply.box_syntax == "corners" and CORNER_BOX.search(outside))
    answer = blocks[0] if blocks else outside if may_skip_tags else ""
    boxes = boxes_in(normalise_unicode(answer))
    if not boxes or (len(set(boxes)) > 1 and offers_alternatives(answer)):
        return UNPARSED
    view = reply.view
    return Grade(
        iou(view.convert(boxes[0], view.reply_frame), view.convert(boxes_in(reply.truth)[0], view.label_frame))
    )


def box_format(reply: Reply) -> Grade:
    """Requires a <think> block, followed by an answer block that holds a box in the model family's syntax."""
    thinking = reply.text.find("<think>")
    opening = "<answer>" if reply.box_syntax == "box_tokens" else r"</think>\s*<answer>"
    start = re.compile(opening).search(reply.text, thinking) if thinking >= 0 else None
    end = reply.text.rfind("</answer>")
    if not start or end < start.end():
        return UNPARSED
    answer = reply.text[start.end() : end]
    in_braces = LIST_BOX.search(answer.partition("{")[2].rpartition("}")[0])
    found = {
        "json": in_braces,
        "corners": in_braces or CORNER_BOX.search(answer),
        "list": LIST_BOX.search(answer),
        "box_tokens": True,
    }
    return Grade(1.0) if found[reply.box_syntax] else UNPARSED


def mean_ap(reply: Reply) -> Grade:
    return _ap_grade(
        reply, detections_in(reply.text) if "```" in reply.text else detections_in(last_answer(reply.text))
    )


def answer_ap(reply: Reply) -> Grade:
    return _ap_grade(reply, _predicted_detections(reply))


def answer_ap50(reply: Reply) -> Grade:
    return _ap_grade(reply, _predicted_detections(reply), at_50=True)


def length_scaled_ap(reply: Reply) -> Grade:
    predicted = _predicted_detections(reply)
    grade = _ap_grade(reply, predicted)
    return replace(grade, score=grade.score * min(1, len(_truths(reply)) / len(predicted))) if predicted else grade


def weighted_sum(reply: Reply) -> Grade:
    predicted, truths = detections_in(last_answer(reply.text), fence=0), _truths(reply)
    if predicted is None:
        return UNPARSED
    if not predicted or not truths:
        return Grade(float(not predicted and not truths))
    predicted = _in_pixels(predicted, reply.view, reply.view.reply_frame)
    overlaps = [
        (iou(item.box, truth.box), i, j)
        for i, item in enumerate(predicted)
        for j, truth in enumerate(truths)
        if item.box and truth.box
    ]
    matches: dict[int, int] = {}
    total = 0.0
    for overlap, i, j in sorted(overlaps, key=lambda entry: -entry[0]):
        if overlap >= _MATCH_IOU and i not in matches and j not in matches.values():
            matches[i] = j
            total += overlap if comparable(str(predicted[i].label)) == comparable(str(truths[j].label)) else 0.0
    completeness = (len(matches) / len(truths) + len(matches) / len(predicted)) / 2
    return Grade(0.7 * total / len(truths) + 0.3 * completeness)


def _predicted_detections(reply: Reply) -> list[Detection] | None:
    if blocks := given_answers(reply.text):
        return detections_in(blocks[-1])
    return None if reply.tags_asked else detections_in(after_reasoning(reply.text))


def _truths(reply: Reply) -> list[Detection]:
    return _in_pixels(detections_in(reply.truth) or [], reply.view, reply.view.label_frame)


def _in_pixels(detections: list[Detection], view: View, frame: Frame) -> list[Detection]:
    """Converts the boxes to pixels, and normalises the Unicode of the class labels."""
    return [
        replace(
            item,
            box=item.box and view.convert(item.box, frame),
            label=item.label and normalise_unicode(item.label),
        )
        for item in detections
    ]


def _ap_grade(reply: Reply, predicted: list[Detection] | None, at_50: bool = False) -> Grade:
    truths = _truths(reply)
    if predicted is None:
        return UNPARSED
    if not predicted or not truths:
        return Grade(float(not predicted and not truths))
    labels = {truth.label for truth in truths}
    known = [item for item in _in_pixels(predicted, reply.view, reply.view.reply_frame) if item.label in labels]
    # COCO ignores classes that are not in the image, so listing each box under every class would cost nothing. The
    # score is therefore scaled by the share of predictions whose class is in the image.
    return Grade(_coco_ap(known, truths, at_50) * len(known) / len(predicted) if known else 0.0)


def _coco_ap(predicted: list[Detection], truths: list[Detection], at_50: bool) -> float:
    """COCO's AP on one image. All confidences are 1, so the predictions are ranked by their order in the list."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    ids = {label: number for number, label in enumerate(dict.fromkeys(truth.label for truth in truths), 1)}

    def annotation(number: int, box: Box, label: str | None) -> dict[str, object]:
        width, height = max(0.0, box[2] - box[0]), max(0.0, box[3] - box[1])
        fields = {"bbox": [box[0], box[1], width, height], "area": width * height, "iscrowd": 0, "score": 1.0}
        return {"id": number, "image_id": 1, "category_id": ids[label], **fields}

    def coco(detections: list[Detection]) -> COCO:
        index = COCO()
        annotations = [annotation(n, item.box, item.label) for n, item in enumerate(detections, 1) if item.box]
        index.dataset = {
            "images": [{"id": 1}],
            "categories": [{"id": n} for n in ids.values()],
            "annotations": annotations,
        }
        index.createIndex()
        return index

    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints progress on every call
        evaluation = COCOeval(coco(truths), coco(predicted), "bbox")
        evaluation.params.areaRng, evaluation.params.maxDets = [[0, float("inf")]], [max(100, len(truths))]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"]
    return round(float((precision[0] if at_50 else precision).mean()), 12)
