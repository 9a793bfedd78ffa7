import json
import random
import subprocess
import sys

import pytest
from vlm_grpo.config.recipes import RECIPES
from vlm_grpo.resolver.resolve import resolve
from vlm_grpo.tools.evaluation.leniency import LenientReader
from vlm_grpo.tools.evaluation.predictions import Prediction, Sample
from vlm_grpo.tools.evaluation.request import PLACEMENT, USED, Options, resolve_request
from vlm_grpo.tools.evaluation.text import report_text

from tests.support.rows import picture, read_jsonl, row, write_jsonl
from tests.support.running import command, succeed

BOX = [100, 50, 300, 150]


def tagged(box):
    return f'<think>a</think><answer>{{"bbox_2d": {box}}}</answer>'


def replies(path, texts, truth="B", **more):
    return write_jsonl(path, [{"response": text, "ground_truth": truth, **more} for text in texts])


@pytest.fixture
def vlm_r1_results(tmp_path):
    """The model saw the 400x200 image at 800x100: a hit, a box with IoU 0.4, and no box."""
    outputs = [tagged([200, 25, 600, 75]), tagged([200, 25, 360, 75]), "[200, 25, 600, 75]"]
    sizes = {"input_size": [100, 800], "image_size": [200, 400]}
    results = [
        {"image": f"{n}.jpg", "question": "Where?", "ground_truth": BOX, "model_output": output, **sizes}
        for n, output in enumerate(outputs)
    ]
    path = tmp_path / "rec_results.json"
    path.write_text(json.dumps({"accuracy": 100 / 3, "results": results}, indent=2), encoding="utf-16")
    return path


def test_vlm_r1s_results_are_scored_without_torch_or_images(vlm_r1_results):
    script = "import sys; sys.modules['torch'] = None; from vlm_grpo.cli.main import run; run()"
    words = [sys.executable, "-c", script, "eval", "--predictions", vlm_r1_results, "--json"]
    report = json.loads(subprocess.run(words, capture_output=True, check=True).stdout)
    figures = [report[key] for key in ("accuracy", "parse_rate", "accuracy_among_parsed", "mean_iou")]
    assert figures == pytest.approx([1 / 3, 2 / 3, 1 / 2, 1.4 / 3]) and report["findings"] == []
    assert report["lenient_accuracy"] == pytest.approx(2 / 3)


def test_the_scale_of_vlm_r1s_baseline_script_is_recovered_and_its_claim_checked(tmp_path):
    result = {"ground_truth": BOX, "model_output": "At [200, 25, 600, 75].", "extracted_answer": BOX, "correct": 0}
    (tmp_path / "a.json").write_text(json.dumps({"accuracy": 0, "results": [result]}))
    done = succeed("eval", predictions=tmp_path / "a.json")
    assert done.json["mean_iou"] == pytest.approx(1) and done.codes() == ["accuracy-differs"]


def test_our_own_file_gives_the_same_figures_and_can_be_scored_again(vlm_r1_results, tmp_path):
    first = succeed("eval", predictions=vlm_r1_results, output_dir=tmp_path / "out").json
    for again in ({}, {"reward_timeout": 20}):
        assert succeed("eval", predictions=tmp_path / "out", **again).json | {"name": ""} == first | {"name": ""}
    assert succeed("eval", predictions=tmp_path / "out", reply_box_frame="pixels").json["accuracy"] == 0
    before = (tmp_path / "out/predictions.jsonl").read_bytes()
    refused = command("eval", predictions=tmp_path / "out", output_dir=tmp_path / "out", overwrite_output_dir=True)
    assert refused.error["code"] == "output-dir-in-use"
    assert (tmp_path / "out/predictions.jsonl").read_bytes() == before


def test_a_partial_score_does_not_count_as_correct(tmp_path):
    texts = ["white blood cell", "<think>a</think><answer>no</answer>", "Red blood cell.", ""]
    report = succeed("eval", predictions=replies(tmp_path / "a.jsonl", texts, "red blood cell")).json
    assert (report["accuracy"], report["parse_rate"]) == (0.25, 0.75) and report["reward"] > 0.6


def test_a_gain_from_the_box_frame_is_attributed_to_format(tmp_path):
    values = {"truth": BOX, "image_size": [400, 200]}
    base = replies(tmp_path / "base.jsonl", ["[0.25, 0.25, 0.75, 0.75]"] * 16 + ["[0, 0, 9, 9]"] * 4, **values)
    trained = replies(tmp_path / "trained.jsonl", [tagged(BOX)] * 17 + [tagged([0, 0, 9, 9])] * 3, **values)
    result = succeed("eval", predictions=trained, baseline_predictions=base)
    baseline, difference = result.json["baseline"], result.json["difference"]
    assert (baseline["accuracy"], baseline["parse_rate"], baseline["lenient_accuracy"]) == (0, 1, 0.8)
    assert [difference[key] for key in ("accuracy", "from_format", "from_answers")] == pytest.approx(
        [0.85, 0.8, 0.05]
    )
    assert result.codes() == ["reply-frame", "format-gain"] and "--reply_box_frame unit" in result.stderr
    assert "+0.800 format alone" in report_text(result.json)


def test_a_gain_is_split_into_format_answering_and_answers(tmp_path):
    base = replies(tmp_path / "base.jsonl", ["It is a bag.", "", *["shoe"] * 6, "bag", "bag"], "bag")
    trained = replies(tmp_path / "trained.jsonl", ["bag"] * 9 + ["shoe"], "bag")
    result = succeed("eval", predictions=trained, baseline_predictions=base, reward_method="all_match")
    difference = result.json["difference"]
    parts = [difference[key] for key in ("accuracy", "from_format", "from_answering", "from_answers")]
    assert parts == pytest.approx([0.7, 0.1, 0.1, 0.5]) and result.codes() == []
    assert (difference["better_rows"], difference["worse_rows"]) == (8, 1)
    assert difference["intervals"]["reward"] == difference["intervals"]["accuracy"]


@pytest.mark.parametrize(
    ("reply", "truth", "right"),
    [
        ("I see a Bag, in red", "bag", True),
        ("a bag and a shoe", "bag", False),
        ("It isn't a bag", "bag", False),
        ("a handbag", "bag", False),
        ("2 and 3 make 1,005.", "1005", True),
        ("5 less 2 is 3", "5", False),
        ("4 or 5", "5", False),
        ("I choose (B) here", "B", True),
        ("x - y", "x + y", False),
    ],
)
def test_lenient_grading_accepts_other_formats_but_not_ambiguous_answers(reply, truth, right):
    rows = [Prediction(file="", line=1, answer=one, completions=[Sample(text=reply)]) for one in (truth, "shoe")]
    assert LenientReader(rows).read(rows[0], rows[0].completions[0]).right == right


def test_samples_of_a_row_give_pass_at_k_and_rows_without_any_count_as_wrong(tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [row("Which?", "B", id=name) for name in "xyz"])
    other = write_jsonl(tmp_path / "other.jsonl", [row("And?", "C", id="w")])
    given = [{"id": "y", "responses": ["A", "B"]}, {"id": "x", "response": "B"}, {"id": "x", "response": "B"}]
    given += [{"id": name, "responses": ["A", "A"]} for name in "zw"]
    values = {"data_file_paths": f"{rows}:{other}", "reward_method": "mcq:mcq"}
    report = succeed("eval", predictions=write_jsonl(tmp_path / "a.jsonl", given), **values).json
    assert (report["accuracy"], report["pass@1"], report["pass@2"]) == (0.375, 0.375, 0.5)
    assert [one["accuracy"] for one in report["by_file"].values()] == [0.5, 0]
    partial = write_jsonl(tmp_path / "b.jsonl", given[1:2])
    result = succeed("eval", predictions=partial, **values)
    assert result.json["accuracy"] == 0.25 and "predictions-missing" in result.codes("warning")
    result = succeed("eval", predictions=tmp_path / "a.jsonl", baseline_predictions=partial, **values)
    assert (result.json["difference"]["rows"], result.json["difference"]["accuracy"]) == (1, 0)


@pytest.mark.parametrize("key", ["problem", "normal_caption"])
def test_vlm_r1s_inputs_are_read_and_sampled_as_its_scripts_do(tmp_path, key):
    rows = [{"image": f"{n}.png", key: f"thing {n}", "solution": BOX} for n in range(9)]
    (tmp_path / "refcoco_val.json").write_text(json.dumps(rows))
    for one in rows:
        picture(tmp_path / one["image"], size=(400, 200))
    given = [{"image": one["image"], "response": tagged([250, 250, 750, 750])} for one in rows]
    values = {"val_file_paths": tmp_path / "refcoco_val.json", "image_folders": tmp_path, "vlm_r1_rows": 3}
    values |= {"reply_box_frame": "norm1000", "output_dir": tmp_path / "out"}
    assert succeed("eval", predictions=write_jsonl(tmp_path / "a.jsonl", given), **values).json["mean_iou"] == 1
    random.Random(42).shuffle(rows)
    asked = {one["question"] for one in read_jsonl(tmp_path / "out/predictions.jsonl")}
    assert asked == {one[key] for one in rows[:3]}


def test_training_settings_are_accepted_and_flags_without_effect_are_reported(tmp_path):
    (tmp_path / "train.yaml").write_text("num_generations: 1\ntop_k: 1\nmax_steps: 0\nsave_only_model: true\n")
    values = {"config": tmp_path / "train.yaml", "learning_rate": 0, "temperature": 0.5, "max_pixels": 9999}
    result = succeed("eval", predictions=replies(tmp_path / "a.jsonl", ["B"]), **values, reward_method="mcq")
    named = [finding["message"] for finding in result.json["findings"]]
    assert [message.split()[-1] for message in named] == ["val_temperature.", "learning_rate.", "max_pixels."]


def test_every_recipe_and_upstream_launch_keeps_the_settings_that_affect_results(shared):
    launches = [["--recipe", name] for name in RECIPES]
    launches += json.loads((shared / "commands/vlm_r1.json").read_text()).values()
    config = f"config={shared}/commands/easyr1_config.yaml"
    launches += [
        [config, *words[1:]] for words in json.loads((shared / "commands/easyr1.json").read_text()).values()
    ]
    for words in launches:
        trained = resolve([*words, "--nproc_per_node", "8"]).settings
        evaluated = resolve_request(Options(), words).settings
        assert evaluated.model_dump(include=USED - PLACEMENT) == trained.model_dump(include=USED - PLACEMENT)


@pytest.mark.parametrize(
    ("rows", "values", "code"),
    [
        ([], {}, "no-rows"),
        ([7], {}, "bad-predictions"),
        ([{"ground_truth": "B"}], {}, "bad-predictions"),
        ([{"response": "B"}], {}, "bad-predictions"),
        ([{"response": "B", "ground_truth": "B", "method": "mine.py:main"}], {}, "reward-unknown"),
        ([{"response": "B", "ground_truth": "B", "image_size": [0, 1]}], {}, "bad-predictions"),
        ([{"response": "B", "ground_truth": BOX}], {"reply_box_frame": "unit"}, "bad-predictions"),
        ([{"response": "B", "ground_truth": "B"}], {"reward_funcs": "format"}, "settings-conflict"),
        ([{"format_version": 9}], {}, "format-too-new"),
        ([{"id": 1, "response": "B"}], {"data_file_paths": "rows.jsonl"}, "predictions-mismatch"),
        (
            [{"id": 0, "image": "b.png", "response": "B"}],
            {"data_file_paths": "rows.jsonl"},
            "predictions-mismatch",
        ),
        ([{"response": "B", "ground_truth": "B"}], {"output_dir": "mine"}, "output-dir-in-use"),
        ([], {"baseline_model": "a", "baseline_predictions": "b"}, "bad-argument"),
        ([], {"max_pixel": 3}, "setting-unknown"),
    ],
)
def test_bad_input_is_refused(tmp_path, monkeypatch, rows, values, code):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "rows.jsonl", [row("Which?", "B", id=0, image="a.png")])
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/predictions.jsonl").write_text("mine")
    done = command("eval", predictions=write_jsonl(tmp_path / "a.jsonl", rows), **values)
    assert (done.status, done.error["code"]) == (2, code)
    assert (tmp_path / "mine/predictions.jsonl").read_text() == "mine"
