import contextlib
import io
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from vlm_grpo.tools.evaluation.detection import suppress, weighted_ap
from vlm_grpo.tools.evaluation.predictions import CocoDetection

from tests.support.rows import read_jsonl, write_jsonl
from tests.support.running import command, succeed


def pycocotools(annotations, results):
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = annotations
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes([dict(one) for one in results]), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation


def perturbed(annotations, confidences=False):
    """The true boxes, slightly moved. A few are dropped, duplicated or relabelled."""
    random, results = np.random.default_rng(0), []
    categories = [one["id"] for one in annotations["categories"]]
    for one in annotations["annotations"]:
        for _ in range(random.choice([0, 1, 2], p=[0.1, 0.8, 0.1])):
            bbox = np.array(one["bbox"]) + random.normal(0, 0.06, 4) * (one["bbox"][2:] * 2)
            category = int(random.choice(categories)) if random.random() < 0.1 else one["category_id"]
            score = random.random() if confidences else 1.0
            results.append(
                {"image_id": one["image_id"], "category_id": category, "bbox": bbox.tolist(), "score": score}
            )
    return results


def as_replies(annotations, results, scale=1.0):
    names = {one["id"]: one["name"] for one in annotations["categories"]}
    for image in annotations["images"]:
        items = [
            {"bbox_2d": [scale * value for value in (x, y, x + w, y + h)], "label": names[one["category_id"]]}
            for one in results
            for x, y, w, h in [one["bbox"]]
            if one["image_id"] == image["id"]
        ]
        yield {"id": image["id"], "response": f"<answer>```json\n{json.dumps(items)}\n```</answer>"}


def assert_same_ap(report, evaluation):
    assert 0.05 < report["ap"] < 0.9
    assert [report["ap"], report["ap50"], report["ap75"]] == pytest.approx(evaluation.stats[:3], abs=1e-9)
    assert report["intervals"]["ap"][0] < report["ap"] < report["intervals"]["ap"][1]


def save(path, value):
    path.write_text(json.dumps(value))
    return path


@pytest.fixture
def scenes():
    """Annotations with a crowd box, an image without boxes, a category without boxes, and ids that start at 0."""
    random = np.random.default_rng(1)
    boxes = [[*random.uniform(0, 300, 2), *random.uniform(30, 150, 2)] for _ in range(50)]
    return {
        "images": [{"id": n, "file_name": f"{n}.png", "width": 500, "height": 500} for n in range(12)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(["cat", "dog", "owl"])],
        "annotations": [
            {"id": n, "image_id": n % 11, "category_id": n % 2, "bbox": box, "area": 1e4, "iscrowd": int(n == 7)}
            for n, box in enumerate(boxes)
        ],
    }


@pytest.mark.slow
def test_ap_on_bccd_equals_pycocotools_own_from_rows_and_from_the_coco_file(shared, tmp_path):
    folder = shared / "data/bccd"
    annotations = json.loads((folder / "coco_val.json").read_text())
    results = perturbed(annotations)
    replies = write_jsonl(tmp_path / "replies.jsonl", list(as_replies(annotations, results))[::-1])
    expected = pycocotools(annotations, results)
    for truth in ({"data_file_paths": folder / "ovd_val.jsonl"}, {"coco_annotations": folder / "coco_val.json"}):
        result = succeed("eval", predictions=replies, **truth)
        assert_same_ap(result.json, expected)
        assert result.json["parse_rate"] == 1 and not result.codes("warning")


def test_coco_results_keep_their_confidences_after_saving(scenes, tmp_path):
    results, truth = perturbed(scenes, confidences=True), save(tmp_path / "truth.json", scenes)
    given = save(tmp_path / "results.json", results)
    result = succeed("eval", predictions=given, coco_annotations=truth, output_dir=tmp_path / "out")
    assert_same_ap(result.json, pycocotools(scenes, results))
    assert result.codes() == ["annotation-zero"] and result.json["ap_by_label"].keys() == {"cat", "dog"}
    assert succeed("eval", predictions=tmp_path / "out", coco_annotations=truth).json["ap"] == result.json["ap"]
    assert len(read_jsonl(tmp_path / "out/predictions.jsonl")) == 12


def test_boxes_are_converted_and_a_baseline_in_the_wrong_frame_is_reported(scenes, tmp_path):
    results, truth = perturbed(scenes), save(tmp_path / "truth.json", scenes)
    pixels = write_jsonl(tmp_path / "pixels.jsonl", as_replies(scenes, results))
    thousandths = write_jsonl(tmp_path / "thousandths.jsonl", as_replies(scenes, results, scale=2))
    converted = succeed("eval", predictions=thousandths, coco_annotations=truth, reply_box_frame="norm1000").json
    assert_same_ap(converted, pycocotools(scenes, results))
    result = succeed("eval", predictions=pixels, baseline_predictions=thousandths, coco_annotations=truth)
    difference = result.json["difference"]
    assert difference["ap"] == pytest.approx(converted["ap"], abs=0.01) and difference["intervals"]["ap"][0] > 0
    assert result.codes("warning") == ["reply-frame", "format-gain"]


def test_a_resample_has_the_ap_of_a_file_with_those_images(scenes):
    scenes["annotations"] = scenes["annotations"][1:]  # pycocotools ignores id 0, but not its copies
    results = perturbed(scenes, confidences=True)
    evaluation = pycocotools(scenes, results)
    evaluation.params.areaRng = evaluation.params.areaRng[:1]
    evaluation.evaluate()
    counts = [2, 0, 1, 3, 0, 0, 1, 1, 2, 0, 1, 1]

    def copies(entries, key):
        return [
            one | {"id": 100 * copy + one.get("id", 0), key: 100 * copy + one[key]}
            for one in entries
            for copy in range(counts[one[key]])
        ]

    drawn = {"images": copies(scenes["images"], "id"), "annotations": copies(scenes["annotations"], "image_id")}
    expected = [pycocotools(scenes, results), pycocotools(scenes | drawn, copies(results, "image_id"))]
    got = weighted_ap(evaluation, np.array([[1.0] * 12, counts])).mean(axis=1)
    assert got == pytest.approx([one.stats[0] for one in expected], abs=1e-9)


def test_nms_ap_is_not_fooled_by_giving_each_box_every_label(tmp_path):
    boxes = [[0, 0, 10, 10], [20, 0, 10, 10]]
    truth = {
        "images": [{"id": 1}],
        "categories": [{"id": 0, "name": "red car"}, {"id": 1, "name": "blue car"}],
        "annotations": [{"id": n + 1, "image_id": 1, "category_id": n, "bbox": boxes[n]} for n in (0, 1)],
    }
    results = [
        {"image_id": 1, "category_id": label, "bbox": boxes[n], "score": 0.4 if label == n else 0.9}
        for n in (0, 1)
        for label in (0, 1)
    ]
    files = {
        "predictions": save(tmp_path / "r.json", results),
        "coco_annotations": save(tmp_path / "t.json", truth),
    }
    report = succeed("eval", **files).json
    assert report["ap"] == pytest.approx(0.5) and report["nms_ap"] == 0


def test_nms_keeps_unmatched_boxes_and_the_best_box_for_each_true_box():
    def box(left, score=1.0, label=0):
        return CocoDetection(category_id=label, bbox=(left, 0, 12, 10), score=score)

    between, loser, first, unmatched = box(3, 0.8), box(6, 0.1), box(0, 0.9), box(50, 0.1)
    assert suppress([between, loser, first, unmatched], [box(0), box(6)]) == [between, first, unmatched]
    assert suppress([box(0, label=1), box(0, label=2)], [box(0)]) == [box(0, label=2)]


def test_missing_rows_and_unknown_labels_are_reported_and_no_match_gives_zero_ap(scenes, tmp_path):
    reply = json.dumps([{"bbox_2d": [1, 1, 5, 5], "label": "Cat"}])
    replies = write_jsonl(tmp_path / "replies.jsonl", [{"image": "elsewhere/3.png", "response": reply}])
    result = succeed("eval", predictions=replies, coco_annotations=save(tmp_path / "truth.json", scenes))
    assert (result.json["rows"], result.json["ap"], result.json["nms_ap"]) == (12, 0, 0)
    assert {"predictions-missing", "labels-unknown"} <= set(result.codes("warning"))


@pytest.mark.parametrize(
    ("truth", "result", "code"),
    [
        ({"images": 3}, {}, "bad-annotations"),
        ({"categories": []}, {}, "bad-annotations"),
        ({}, {"image_id": 99}, "predictions-mismatch"),
        ({}, {"bbox": [1, 2, 3]}, "bad-predictions"),
        (None, {}, "setting-missing"),
    ],
)
def test_bad_coco_files_are_refused(scenes, tmp_path, truth, result, code):
    results = save(tmp_path / "results.json", [perturbed(scenes)[0] | result])
    annotations = None if truth is None else save(tmp_path / "truth.json", scenes | truth)
    done = command("eval", predictions=results, coco_annotations=annotations, output_dir=tmp_path / "out")
    assert (done.status, done.error["code"]) == (2, code) and not (tmp_path / "out").exists()
