import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image
from vlm_grpo.core.findings import InputError
from vlm_grpo.data.boxes import detections_in
from vlm_grpo.data.images import load_image

from tests.data.reading import contents, examples
from tests.support.rows import picture, row, write_jsonl
from tests.support.running import command, succeed

QUESTION = 'Detect every cat and dog. Answer with a JSON list of objects with the keys "bbox_2d" and "label".'
OBJECTS = {"a.png": [], "b.png": [((8, 6, 40, 30), "dog"), ((0, 0, 10.5, 48), "cat")]}


def coco_of(objects, size=(64, 48)):
    return {
        "images": [
            {"id": n, "file_name": name, "width": size[0], "height": size[1]} for n, name in enumerate(objects)
        ],
        "annotations": [
            {"image_id": n, "category_id": {"cat": 1, "dog": 7}[label], "bbox": [x, y, right - x, bottom - y]}
            for n, found in enumerate(objects.values())
            for (x, y, right, bottom), label in found
        ],
        "categories": [{"id": 1, "name": "cat"}, {"id": 7, "name": "dog"}],
    }


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text))
    return path


def pictures(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for seed, name in enumerate(OBJECTS):
        picture(folder / name, seed)
    return folder


def write_yolo_labels(coco, folder):
    classes = [one["id"] for one in coco["categories"]]
    for image in coco["images"]:
        width, height = image["width"], image["height"]
        lines = [
            f"{classes.index(one['category_id'])} {(x + w / 2) / width:.6f} {(y + h / 2) / height:.6f} "
            f"{w / width:.6f} {h / height:.6f}\n"
            for one in coco["annotations"]
            if one["image_id"] == image["id"]
            for x, y, w, h in [one["bbox"]]
        ]
        if lines:
            write((folder / image["file_name"].rpartition("/")[2]).with_suffix(".txt"), "".join(lines))


def objects_of(example):
    return [(one.box, one.label) for one in detections_in(example.answer)]


@pytest.fixture
def expected(tmp_path):
    folder = pictures(tmp_path / "plain")
    items = [{"bbox_2d": box, "label": label} for box, label in OBJECTS["b.png"]]
    rows = [row(QUESTION, "[]", image="a.png"), row(QUESTION, f"```json\n{json.dumps(items)}\n```", image="b.png")]
    return contents(examples(write_jsonl(folder / "rows.jsonl", rows), reward_method="odLength"))


@pytest.fixture
def yolo(tmp_path):
    pictures(tmp_path / "set/images/train")
    write_yolo_labels(coco_of(OBJECTS), tmp_path / "set/labels/train")
    return write(tmp_path / "set/data.yaml", "train: images/train\nval: images/train\nnames: [cat, dog]\n")


def test_bccd_as_coco_yolo_and_jsonl_gives_the_same_examples(shared, tmp_path):
    bccd = shared / "data/bccd"
    coco = json.loads((bccd / "coco_val.json").read_text())
    (tmp_path / "images/val").mkdir(parents=True)
    for image in coco["images"]:
        shutil.copy(bccd / image["file_name"], tmp_path / "images/val")
    write_yolo_labels(coco, tmp_path / "labels/val")
    write(tmp_path / "data.yaml", {"val": "images/val", "names": [one["name"] for one in coco["categories"]]})
    jsonl = contents(examples(bccd / "ovd_val.jsonl", reward_method="odLength"))
    assert len(jsonl) == 87
    assert contents(examples(bccd / "coco_val.json")) == jsonl
    assert contents(examples(tmp_path / "data.yaml", held_out=True)) == jsonl


@pytest.mark.parametrize(
    ("file", "images", "named"),
    [
        ("annotations/instances_train2017.json", "train2017", "annotations/instances_train2017.json"),
        ("annotations/instances_default.json", "images/default", "annotations/instances_default.json"),
        ("train/_annotations.coco.json", "train", ""),
        ("labels.json", "data", "labels.json"),
    ],
    ids=["coco", "cvat", "roboflow", "fiftyone"],
)
@pytest.mark.parametrize("style", [{}, {"indent": 2, "sort_keys": True}])
def test_coco_layouts(tmp_path, expected, file, images, named, style):
    pictures(tmp_path / "set" / images)
    write(tmp_path / "set" / file, json.dumps(coco_of(OBJECTS), **style))
    assert contents(examples(tmp_path / "set" / named)) == expected


def test_coco_leaves_out_crowds_empty_boxes_and_the_parent_category(tmp_path, expected, monkeypatch):
    monkeypatch.setattr("vlm_grpo.data.jsonl.MAX_ROW_BYTES", 1000)  # the file is one line above the limit
    coco = coco_of(OBJECTS)
    coco["categories"] = [
        {"id": 0, "name": "pets"},
        *({**one, "supercategory": "pets"} for one in coco["categories"]),
    ]
    coco["annotations"] += [
        {
            "image_id": 1,
            "category_id": 1,
            "bbox": [1, 1, 9, 9],
            "iscrowd": 1,
            "segmentation": {"counts": [1] * 40000},
        },
        {"image_id": 1, "category_id": 1, "bbox": [5, 5, 3, 0]},
    ]
    path = write(pictures(tmp_path / "set") / "coco.json", coco)
    assert contents(examples(path)) == expected
    result = succeed("check", "--data_only", data_file_paths=path, prompts_per_step=1)
    assert not result.codes("warning")
    assert "Left out 1 crowd regions (iscrowd) and 1 boxes with no area" in result.stderr
    shown = result.json["example"]
    assert (shown["line"], shown["method"], shown["box_frame"]) == (2, "odLength", "pixels")
    assert shown["prompt"][0]["content"].startswith(f"<image>{QUESTION} First output")
    assert shown["reply"] == f"<think>a</think><answer>{shown['label']}</answer>"


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda coco: coco.pop("categories"), "no list of `categories`"),
        (lambda coco: coco["annotations"][0].update(category_id=3), "unknown image or category"),
        (lambda coco: coco["annotations"][0].update(bbox=[1, 2]), "has no bbox"),
        (lambda coco: coco["annotations"][0].update(bbox=[70, 2, 5, 5]), "is outside the image"),
        (lambda coco: coco["images"][1].update(id=0), "Two images have the id"),
        (lambda coco: coco["images"][1].update(width=128, height=96), "128x96, but it is 64x48"),
    ],
)
def test_broken_coco_is_refused(tmp_path, change, problem):
    change(coco := coco_of(OBJECTS))
    with pytest.raises(InputError, match=problem):
        examples(write(pictures(tmp_path) / "coco.json", coco))


def test_rows_with_fields_of_coco_stay_rows(tmp_path):
    record = {"q": "Which?", "answer": "x", "annotations": [{"id": 1}], "categories": [{"id": 1}]}
    assert len(examples(write_jsonl(tmp_path / "r.jsonl", [record] * 2), prompt_key="q")) == 2
    assert examples(write(tmp_path / "r.json", record | {"prompt": "One?"}))[0].question == "One?"


def rotated_picture(path, orientation):
    """A white box at [8, 4, 24, 12] of the stored pixels."""
    image, exif = Image.new("RGB", (64, 48)), Image.Exif()
    image.paste("white", (8, 4, 24, 12))
    exif[ExifTags.Base.Orientation] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, exif=exif)


def white_box(example):
    ys, xs = np.nonzero(np.asarray(load_image(example.media[0], example.origin))[..., 0] > 127)
    return xs.min(), ys.min(), xs.max() + 1, ys.max() + 1


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_does_not_shift_boxes(tmp_path, orientation):
    rotated_picture(tmp_path / "images/a.jpg", orientation)
    turns = [{"role": "user", "content": "Find it."}, {"role": "assistant", "content": "<bbox>"}]
    swift = {"messages": turns, "images": ["images/a.jpg"], "objects": {"bbox": [[8, 4, 24, 12]]}}
    (example,) = examples(write_jsonl(tmp_path / "swift.jsonl", [swift]))
    box = tuple(map(int, white_box(example)))
    assert tuple(json.loads(example.answer)) == box
    as_shown = coco_of({"a.jpg": [(box, "cat")]}, (48, 64) if orientation > 4 else (64, 48))
    write_yolo_labels(as_shown, tmp_path / "labels")
    files = [write(tmp_path / "shown.json", as_shown), write(tmp_path / "d.yaml", "train: images\nnames: [cat]")]
    if orientation > 4:
        files.append(write(tmp_path / "stored.json", coco_of({"a.jpg": [((8, 4, 24, 12), "cat")]})))
    for file in files:
        (example,) = examples(file)
        assert objects_of(example) == [(box, "cat")]
        assert bool(example.warnings) == (file.name == "shown.json" and orientation in (2, 3, 4))


@pytest.mark.parametrize(
    ("text", "images"),
    [
        (
            "path: /content/gone\ntrain: images/train\nval:\nnames:\n  0: cat\n  1: dog\ndownload: exit(1)",
            "images/train",
        ),
        ("train: ../train/images\nval: ../valid/images\nnc: 2\nnames: ['cat', 'dog']", "train/images"),
        ("path: pets\ntrain: [images\\one]\nnames: [cat, dog]", "pets/images/one"),
        ("train: train.txt\nnames: [cat, dog]", "images/all"),
    ],
    ids=["ultralytics", "roboflow", "windows", "list"],
)
def test_yolo_layouts(tmp_path, expected, text, images):
    pictures(tmp_path / "set" / images)
    write_yolo_labels(coco_of(OBJECTS), tmp_path / "set" / images.replace("images", "labels"))
    write(tmp_path / "set/train.txt", "\ufeff./images/all/b.png\r\nimages/all/a.png\r\n")
    assert contents(examples(write(tmp_path / "set/data.yaml", text))) == expected
    assert contents(examples(tmp_path / "set")) == expected


def test_yolo_splits_and_names_as_written(yolo):
    write(yolo, "train: images/train\ntest: images/train\nnames: [no, 007]")
    assert examples(yolo, held_out=True)[0].origin.file == f"{yolo}@test"
    assert [label for _, label in objects_of(*examples(f"{yolo}@train[1:]"))] == ["007", "no"]
    with pytest.raises(InputError, match="no split 'val'"):
        examples(f"{yolo}@val")


@pytest.mark.parametrize(
    ("extra", "line"),
    [("", "1 .25 .5 .5 .25 .75 .75 .5 .75"), ("kpt_shape: [2, 2]", "1 .5 .5 .5 .5 .1 .1 .9 .9")],
    ids=["polygon", "pose"],
)
def test_yolo_polygons_and_poses_become_boxes(yolo, extra, line):
    write(yolo, yolo.read_text() + extra)
    write(yolo.parent / "labels/train/a.txt", f"\ufeff{line}\r\n\r\n{line}")
    assert objects_of(examples(yolo)[0]) == [((16, 12, 48, 36), "dog")]


@pytest.mark.parametrize(
    "line", ["2 .5 .5 .1 .1", "0 32 24 8 8", "0 .5 .5 .1 .1 .9", "0 0,5 0,5 0,1 0,1", "0 nan 1 1 1"]
)
def test_a_bad_yolo_line_is_named(yolo, line):
    write(yolo.parent / "labels/train/a.txt", f"0 .5 .5 .1 .1\n{line}")
    with pytest.raises(InputError, match=r"bad-row.*a\.txt:2: "):
        examples(yolo)


def test_yolo_without_any_label_file_is_refused(yolo):
    shutil.rmtree(yolo.parent / "labels")
    with pytest.raises(InputError, match="has a label file"):
        examples(yolo)


def test_the_settings_override_the_defaults_but_not_the_frame(yolo):
    example = examples(yolo, question_template="{Question} Be brief.", reward_method="od_ap50")[0]
    assert (example.messages[0].text, example.method) == (f"{QUESTION} Be brief.", "od_ap50")
    result = command("check", "--data_only", data_file_paths=yolo, box_frame="unit", skip_bad_rows=True)
    assert result.error["code"] == "settings-conflict" and "--box_frame pixels" in result.error["fix"]
