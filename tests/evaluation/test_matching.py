"""Which rows are evaluated, and which replies belong to them."""

import pytest
from vlm_grpo.tools.evaluation.coco import Truth
from vlm_grpo.tools.evaluation.matching import match
from vlm_grpo.tools.evaluation.predictions import Prediction, Sample
from vlm_grpo.tools.evaluation.request import Options, resolve_request

from tests.support.logs import run_folder
from tests.support.rows import picture, row, write_jsonl
from tests.support.running import command, succeed

PETS = ["/data/cat/1.png", "/data/cat/2.png", "/data/dog/1.png", "/data/dog/2.png"]


def named(*images, **fields):
    return Prediction(file="a", line=1, images=list(images), completions=[Sample(text="")], **fields)


@pytest.mark.parametrize(
    ("given", "rows", "indices"),
    [
        (["dog/1.png", "dog/2.png", "cat/1.png", "cat/2.png"], PETS, [2, 3, 0, 1]),
        (["/moved/dog/2.png", "C:\\pets\\cat\\1.png"], PETS, [3, 0]),
        (["1.png", "2.png", "1.png", "2.png"], PETS, [0, 1, 2, 3]),
        (["b/1.png", "b/2.png", "a/1.png", "a/2.png"], PETS, [None] * 4),
        (["/old/2.png", "/old/1.png"], PETS[:2], [1, 0]),
        (["cat/1.png", "dog/1.png"], PETS[:1], [0, None]),
        (["dog/1.png", "cat/1.png"], ["/data/cat/1.png"] * 2, [None, None]),
    ],
)
def test_images_are_matched_by_the_longest_common_path_suffix(given, rows, indices):
    for question in (None, "What is it?"):
        assert match([named(one, question=question) for one in given], [named(one) for one in rows]) == indices


def test_coco_images_with_the_same_name_are_told_apart_by_their_folders():
    images = [{"id": n, "file_name": name} for n, name in enumerate(["cat/1.png", "dog/1.png"])]
    truth = Truth.model_validate({"images": images, "annotations": [], "categories": [{"id": 1, "name": "a"}]})
    assert truth.image_of(named("/data/dog/1.png", id="0")).id == 1


@pytest.mark.parametrize(("question", "index"), [("<image>Say:\nhow  many? Be brief.", 0), ("Which one?", None)])
def test_an_equal_id_does_not_match_if_the_question_differs(question, index):
    assert match([named(id="1", question=question)], [named(id="1", question="How many?")]) == [index]


def test_predictions_for_another_split_are_refused(tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [row("How many?", "2", id=1)])
    given = write_jsonl(tmp_path / "a.jsonl", [{"id": 1, "question": "Which one?", "response": "2"}])
    assert command("eval", predictions=given, data_file_paths=rows).error["code"] == "predictions-mismatch"


def test_without_data_files_lines_with_the_same_id_are_replies_to_one_row(tmp_path):
    lines = [{"id": n, "response": text, "ground_truth": "B"} for text in "BAAA" for n in range(10)]
    file = write_jsonl(tmp_path / "a.jsonl", lines)
    report = succeed("eval", predictions=file, baseline_predictions=file, reward_method="mcq").json
    for one in (report, report["baseline"]):
        assert [one[key] for key in ("rows", "replies", "accuracy", "pass@4")] == [10, 40, 0.25, 1]
    uneven = write_jsonl(tmp_path / "b.jsonl", [*lines, lines[0] | {"id": 10}])
    result = succeed("eval", predictions=uneven, reward_method="mcq")
    assert "pass@4" not in result.json and result.codes() == ["replies-uneven"]
    assert result.json["findings"][0]["line"] == 41


def test_a_runs_boxes_keep_their_scores_unless_a_frame_is_named(tmp_path):
    """The model saw the 400x200 image at 800x100, which the run's file does not record."""
    box, image = "[100, 50, 300, 150]", tmp_path / "a.png"
    picture(image, size=(400, 200))
    rows = write_jsonl(tmp_path / "rows.jsonl", [row("Where?", box, image=str(image))])
    reply = {"text": "[200, 25, 600, 75]", "score": {"total": 1, "correct": True}}
    stored = {"format_version": 1, "file": str(rows), "line": 1, "images": [str(image)], "answer": box}
    step = write_jsonl(tmp_path / "step-0.jsonl", [stored | {"completions": [reply]}])
    model = write_jsonl(tmp_path / "a.jsonl", [{"image": str(image), "response": box, "ground_truth": box}])
    for more in ({}, {"data_file_paths": rows}, {"reward_timeout": 20}):
        result = succeed("eval", predictions=model, baseline_predictions=step, **more)
        assert (result.json["baseline"]["accuracy"], result.json["difference"]["accuracy"]) == (1, 0)
        assert "mean_iou" not in result.json["difference"] and ("scores-kept" in result.codes()) == bool(more)
    assert succeed("eval", predictions=step, data_file_paths=rows).json["accuracy"] == 1
    assert succeed("eval", predictions=step, data_file_paths=rows, reply_box_frame="pixels").json["accuracy"] == 0


@pytest.mark.parametrize(
    ("words", "seed", "overlaps"),
    [
        ("", 7, False),
        ("--seed 1", 7, False),
        ("--data_seed 1", 1, True),
        ("--val_split_ratio 0.5", 7, True),
        ("--data_file_paths a.jsonl:b.jsonl --val_split_ratio 0.2", 7, True),
    ],
)
def test_changing_the_seed_keeps_a_runs_held_out_split(tmp_path, monkeypatch, words, seed, overlaps):
    monkeypatch.chdir(tmp_path)
    run = run_folder(tmp_path / "run", [], seed=7, val_split_ratio=0.2, data_file_paths=["a.jsonl"])
    (run / "model.safetensors").touch()
    request = resolve_request(Options(run=str(run)), words.split())
    codes = [finding.code for finding in request.resolved.findings]
    assert (request.settings.order_seed, "held-out-overlap" in codes) == (seed, overlaps)
