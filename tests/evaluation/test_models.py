import json
import os
import shutil
import signal

import pytest
from vlm_grpo.tools.evaluation.results_folder import ResultsFolder

from tests.support.loopback_server import chat, serving
from tests.support.rows import picture, read_jsonl, row, write_jsonl
from tests.support.running import ROOT, command, succeed

SAMPLED = {"val_temperature": 1.5, "val_num_generations": 4}


def results(folder, name="predictions.jsonl"):
    return [[(s["token_ids"], s["score"]) for s in one["completions"]] for one in read_jsonl(folder / name)]


@pytest.fixture(scope="module")
def trained(tiny, mixed, tmp_path_factory):
    """A run whose held-out rows are split from its data file, and the results of the run's own validation."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "even.py").write_text("def main(completion_ids): return [i[-1] % 2 for i in completion_ids]")
    values = {"model_name_or_path": tiny("qwen2_5_vl"), "data_file_paths": mixed, "val_split_ratio": 0.5}
    values |= {"reward_funcs": folder / "even.py", "question_template": "Say: {Question}", "max_pixels": 3136}
    values |= {"prompts_per_step": 2, "max_completion_length": 5, "learning_rate": 1e-2, "max_steps": 1}
    return folder / "run", succeed("train", **values, **SAMPLED, output_dir=folder / "run").json["validation"]


@pytest.fixture
def eval_settings(trained, tiny, mixed):
    values = {"model_name_or_path": tiny("qwen2_5_vl"), "data_file_paths": mixed, "max_completion_length": 5}
    return values | {"reward_funcs": trained[0].parent / "even.py", "use_cpu": True}


@pytest.mark.slow
def test_evaluating_a_run_matches_its_validation_and_records_the_settings(trained, tmp_path):
    run, (before, after) = trained
    result = succeed("eval", run, "--baseline_model", output_dir=tmp_path)
    for name, step in (("baseline.jsonl", 0), ("predictions.jsonl", 1)):
        assert results(tmp_path, name) == results(run / "validation", f"step-00000{step}.jsonl")
    assert results(tmp_path) != results(tmp_path, "baseline.jsonl")
    assert [result.json[key] for key in ("accuracy", "pass@4")] == [after["accuracy"], after["pass@4"]]
    assert result.json["difference"]["accuracy"] == pytest.approx(after["accuracy"] - before["accuracy"])
    assert set(result.codes()) <= {"difference-unclear", "replies-cut-off"}
    summary = json.loads((tmp_path / "evaluation.json").read_text())
    assert summary["settings"]["max_pixels"] == 3136 and {"vlm-grpo", "torch"} <= summary["versions"].keys()
    assert summary["report"]["intervals"] == result.json["intervals"]
    steps = [run / f"validation/step-00000{step}.jsonl" for step in (0, 1)]
    saved = succeed("eval", baseline_predictions=steps[0], predictions=steps[1]).json
    assert saved["difference"]["accuracy"] == result.json["difference"]["accuracy"]


def test_a_models_own_preprocessing_is_used_and_misleading_commands_get_warnings(trained, eval_settings, tmp_path):
    run, one = trained[0], {"val_max_rows": 1}
    assert "starting-model" in succeed("eval", config=run / "config.yaml", **one).codes("warning")
    result = succeed(
        "eval", **eval_settings | {"model_name_or_path": run / "checkpoint-1"}, **one, output_dir=tmp_path
    )
    settings = json.loads((tmp_path / "evaluation.json").read_text())["settings"]
    assert (settings["question_template"], settings["max_pixels"]) == ("Say: {Question}", 3136)
    assert "held-out-overlap" in result.codes("warning") and "differs-from-training" not in result.codes()
    assert "differs-from-training" in succeed("eval", run, max_pixels=9999, **one).codes("warning")


def test_results_do_not_depend_on_the_batch_size(eval_settings, tmp_path):
    for size in (1, 128):
        succeed("eval", **eval_settings, sampling_batch_size=size, output_dir=tmp_path / str(size))
    assert results(tmp_path / "1") == results(tmp_path / "128")
    assert len({str(one) for one in results(tmp_path / "1")}) > 2


@pytest.mark.slow
def test_an_interrupted_evaluation_continues_and_never_mixes_results(eval_settings, tiny, tmp_path, monkeypatch):
    eval_settings |= SAMPLED
    uninterrupted = succeed("eval", **eval_settings, output_dir=tmp_path / "whole").json
    append, out = ResultsFolder.append, tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(
            ResultsFolder, "append", lambda *given: (append(*given), os.kill(os.getpid(), signal.SIGTERM))
        )
        assert command("eval", **eval_settings, sampling_batch_size=8, output_dir=out).status == 143
    assert len(results(out)) == 2
    with (out / "predictions.jsonl").open("a") as stream:
        stream.write('{"format_version": 1, "fi')
    resumed = succeed("eval", **eval_settings, output_dir=out)
    assert (
        resumed.json == uninterrupted
        and results(out) == results(tmp_path / "whole")
        and "2 of 6" in resumed.stderr
    )
    others = ({"model_name_or_path": tiny("qwen2_5_vl", 1)}, {"max_completion_length": 4})
    for other in (*others, {"data_file_paths": write_jsonl(tmp_path / "rows.jsonl", [row()] * 6)}):
        assert command("eval", **eval_settings | other, output_dir=out).error["code"] == "resume-mismatch"
    assert results(out) == results(tmp_path / "whole")
    succeed("eval", **eval_settings | others[1], val_max_rows=1, output_dir=out, overwrite_output_dir=True)
    assert len(results(out)) == 1


def test_vlm_r1s_inputs_get_its_template_and_the_familys_frame(tiny, tmp_path):
    picture(tmp_path / "a.png", size=(100, 60))
    (tmp_path / "val.json").write_text(
        json.dumps([{"image": "a.png", "problem": "It", "solution": [0, 0, 50, 30]}])
    )
    values = {"model_name_or_path": tiny("qwen2_5_vl"), "data_file_paths": tmp_path / "val.json"}
    report = succeed("eval", **values, max_completion_length=2, output_dir=tmp_path / "local").json
    assert (report["parse_rate"], report["accuracy_among_parsed"], report["mean_iou"]) == (0, None, 0)
    (saved,) = read_jsonl(tmp_path / "local/predictions.jsonl")
    assert (saved["reply_box_frame"], saved["resized_size"], saved["tags_asked"]) == ("resized", [112, 56], True)
    with serving(chat("<answer>[0, 0, 56, 28]</answer>")) as (url, calls):
        report = succeed("eval", **values, endpoint=url, baseline_predictions=tmp_path / "local").json
    assert report["mean_iou"] == report["difference"]["from_answering"] == 1
    assert calls[-1].json["messages"][0]["content"][1]["text"].endswith("in JSON format.")


def test_a_closing_tag_that_the_server_dropped_is_reported(tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [row("2+1?", "3")])
    with serving(chat("<answer>3")) as (url, _):
        assert "reply-ending-lost" in succeed("eval", data_file_paths=rows, endpoint=url).codes("warning")


def test_an_exports_own_box_frame_is_used(tiny, tmp_path):
    model = shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "model")
    (model / "vlm_grpo.json").write_text('{"format_version": 1, "reply_box_frame": "unit"}')
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [row("It", [0, 0, 32, 24], image=picture(tmp_path / "a.png").name)]
    )
    with serving(chat("<answer>[0, 0, 0.5, 0.5]</answer>")) as (url, _):
        assert succeed("eval", model_name_or_path=model, data_file_paths=rows, endpoint=url).json["mean_iou"] == 1


def test_a_server_is_asked_about_a_coco_file_and_a_failure_loses_nothing(tmp_path):
    truth = {
        "images": [{"id": n, "file_name": picture(tmp_path / f"{n}.png").name} for n in (1, 2)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(["red", "blue", "green"])],
        "annotations": [{"id": n, "image_id": n, "category_id": 0, "bbox": [0, 0, 32, 24]} for n in (1, 2)],
    }
    truth["images"][1] |= {"text": ["red"], "neg_text": ["blue"]}
    (tmp_path / "coco.json").write_text(json.dumps(truth))
    values = {"coco_annotations": tmp_path / "coco.json", "reply_box_frame": "unit", "sampling_batch_size": 1}
    answer = chat('<answer>[{"bbox_2d": [0, 0, 0.5, 0.5], "label": "red"}]</answer>')
    with serving(lambda call: (400, {}) if len(calls) == 3 else answer(call)) as (url, calls):
        assert command("eval", **values, endpoint=url, output_dir=tmp_path / "out").status == 2
        report = succeed("eval", **values, endpoint=url, output_dir=tmp_path / "out").json
    assert report["ap"] == pytest.approx(1) and [call.method for call in calls].count("POST") == 3
    assert '["blue", "red"]' in calls[-1].json["messages"][0]["content"][1]["text"]


@pytest.mark.slow
def test_episodes_run_as_in_validation_and_only_with_a_local_model(tiny, tmp_path):
    values = {"model_name_or_path": tiny("qwen2_5_vl"), "env": f"{ROOT}/tests/envs/games.py:Recall"}
    values |= {"max_completion_length": 2, "val_file_paths": "generated@5", **SAMPLED}
    (expected,) = succeed(
        "train", **values, data_file_paths="generated@1", val_only=True, output_dir=tmp_path / "run"
    ).json["validation"]
    report = succeed("eval", **values, sampling_batch_size=8, output_dir=tmp_path / "out").json
    assert 0 < report["accuracy"] < 1 and report["turns"] == 2
    for key in ("accuracy", "pass@2", "rewards/env", "completion_length"):
        assert report[key] == pytest.approx(expected[key])
    assert succeed("eval", predictions=tmp_path / "out").json["intervals"] == report["intervals"]
    with serving(chat("")) as (url, _):
        assert command("eval", env=values["env"], endpoint=url).error["code"] == "setting-unsupported"


@pytest.mark.slow
def test_two_ranks_give_the_results_of_one(trained, tmp_path):
    alone = succeed("eval", trained[0], "--baseline_model", output_dir=tmp_path / "1").json
    values = {"output_dir": tmp_path / "2", "nproc_per_node": 2, "use_cpu": True}
    assert succeed("eval", trained[0], "--baseline_model", **values).json == alone
    for name in ("predictions.jsonl", "baseline.jsonl"):
        assert results(tmp_path / "2", name) == results(tmp_path / "1", name)
