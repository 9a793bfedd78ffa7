"""The keys and reward signatures of EasyR1's releases since 0.3.0."""

import pytest

from tests.support.rows import picture, read_jsonl, row, write_jsonl
from tests.support.running import command, succeed

RELEASE_0_3_0 = """\
data:
  format_prompt: ./examples/format_prompt/r1v_format.jinja
worker:
  actor:
    ulysses_sequence_parallel_size: 1
    optim: {warmup_style: cosine}
  rollout:
    n: 5
  reward:
    reward_type: function
    score_function: ./examples/score_function/r1v.py:compute_score
    score_function_kwargs: {format_weight: 0.2}
trainer:
  total_episodes: 4
  experiment_name: for-${trainer.total_episodes}
"""
RIGHT_AND_WRONG = [{"response": reply, "ground_truth": "48"} for reply in ("48", "12")]


def config(tmp_path, *words, text=RELEASE_0_3_0):
    (tmp_path / "config.yaml").write_text(text)
    return command("config", f"config={tmp_path / 'config.yaml'}", *words)


def score(tmp_path, source, rows=RIGHT_AND_WRONG, **values):
    (tmp_path / "mine.py").write_text(source)
    return command(
        "score", write_jsonl(tmp_path / "rows.jsonl", rows), reward_funcs=tmp_path / "mine.py", **values
    )


def test_the_keys_of_the_first_release(tmp_path):
    result = config(tmp_path, "worker.reward.score_function_kwargs.format_weight=0.3")
    expected = {"num_train_epochs": 4, "run_name": "for-4", "format_prompt": "r1v", "reward_funcs": ["r1v"]}
    expected |= {"reward_function_kwargs": {"format_weight": 0.3}, "lr_scheduler_type": "constant"}
    assert {name: result.json["settings"][name] for name in expected} == expected
    assert result.codes() == ["example-replaced"] * 2 + ["setting-no-effect"] and "warmup_style" in result.stderr


def test_an_override_replaces_a_renamed_key_but_a_file_may_not_use_both_names(tmp_path):
    assert config(tmp_path, "trainer.total_epochs=7").json["settings"]["num_train_epochs"] == 7
    assert config(tmp_path, text=RELEASE_0_3_0 + "  total_epochs: 7\n").error["code"] == "settings-conflict"


@pytest.mark.parametrize(("theirs", "ours"), [("function", "sequential"), ("batch", "batch"), ("null", None)])
def test_the_reward_type_key(tmp_path, theirs, ours):
    result = config(tmp_path, f"worker.reward.reward_type={theirs}", "worker.reward.reward_function=mine.py")
    assert result.json["settings"]["reward_type"] == ours


def test_a_score_function_takes_one_reply_also_without_reward_type():
    assert (
        succeed("config", "worker.reward.score_function=mine.py:f", "worker.rollout.n=2").json["settings"][
            "reward_type"
        ]
        == "sequential"
    )


def test_a_config_of_release_0_3_2_is_checked_with_its_own_reward_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "reward.py").write_text(
        "import re\n"
        "def compute_score(reward_inputs):\n"
        "    numbers = [re.findall('-?[0-9.]+', one['response']) for one in reward_inputs]\n"
        "    return [{'overall': float(n == [one['ground_truth']])} for n, one in zip(numbers, reward_inputs)]"
    )
    write_jsonl(tmp_path / "train.jsonl", [{"prompt": "What is 2 + 2?", "answer": "4"}])
    text = "data: {train_files: train.jsonl, rollout_batch_size: 1}\nworker:\n  actor: {global_batch_size: 1}\n"
    text += "  rollout: {n: 5}\n  reward: {reward_type: batch, reward_function: './reward.py:compute_score'}"
    assert config(tmp_path, text=text).json["settings"]["reward_type"] == "batch"
    assert succeed("check", "--data_only", "config=config.yaml").codes("warning") == []


@pytest.mark.parametrize(("name", "reward_type"), [("scale", "batch"), ("target", None)])
def test_a_second_parameter_that_the_keywords_fill_is_not_the_label(tmp_path, name, reward_type):
    source = f"def main(rows, {name}):\n    return [{name} * (one['response'] == '48') for one in rows]"
    result = score(tmp_path, source, reward_type=reward_type, reward_function_kwargs={name: 3})
    assert result.json["scores"] == [3, 0]


def test_a_files_reward_type_makes_solution_the_label(tmp_path):
    source = "REWARD_TYPE = 'sequential'\ndef main(predict, solution):\n    return predict == solution"
    assert score(tmp_path, source).json["scores"] == [1, 0]


@pytest.mark.parametrize(
    ("signature", "result", "reward_type"),
    [
        ("predict_str, ground_truth, w=0.1", "{'overall': predict_str == ground_truth}", None),
        ("predicts, ground_truths, w=0.1", "[{'overall': p == t} for p, t in zip(predicts, ground_truths)]", None),
        ("said: list[str], gt", "[p == t for p, t in zip(said, gt)]", None),
        ("said, gt", "[p == t for p, t in zip(said, gt)]", "batch"),
        ("a, b", "[p == t for p, t in zip(a, b)]", "batch"),
        ("solution_str, answer_text", "solution_str == answer_text", "sequential"),
        ("predict, solution", "predict == solution", "sequential"),
        ("one", "one['response'] == one['ground_truth']", "sequential"),
        ("rows, answer=None", "[one['response'] == one['ground_truth'] for one in rows]", None),
    ],
)
def test_every_signature_scores_right_above_wrong(tmp_path, signature, result, reward_type):
    source = f"def main({signature}):\n    return {result}\n"
    assert score(tmp_path, source, reward_type=reward_type).json["scores"] == [1, 0]


def test_the_error_for_an_unsupported_signature_lists_the_supported_ones(tmp_path):
    error = score(tmp_path, "def main(a, b): ...").error
    assert "'b'" in error["message"] and "(predicts, ground_truths)" in error["fix"]
    source = "REWARD_TYPE = 'sequential'\ndef main(one): ..."
    assert score(tmp_path, source, reward_type="batch").error["code"] == "settings-conflict"


LABELS = [{"name": "oak", "letter": "B"}, ["a", "b"], 3, 2.0, False, " <answer>B</answer> "]


def test_a_scored_reply_has_its_label_unchanged(tmp_path):
    source = "def main(reward_input):\n    return repr(reward_input['ground_truth']) == reward_input['response']"
    rows = [{"response": repr(label), "ground_truth": label} for label in LABELS]
    assert score(tmp_path, source, rows).json["scores"] == [1] * len(LABELS)


def test_saved_predictions_keep_their_labels_through_two_evaluations(tmp_path):
    (tmp_path / "mine.py").write_text("def main(predict, ground_truth):\n    return repr(ground_truth) == predict")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"response": repr(one), "ground_truth": one} for one in LABELS])
    for predictions, folder in ((rows, tmp_path / "first"), (tmp_path / "first", tmp_path / "second")):
        succeed("eval", predictions=predictions, reward_funcs=tmp_path / "mine.py", output_dir=folder)
        scored = read_jsonl(folder / "predictions.jsonl")
        assert [one["completions"][0]["score"]["total"] for one in scored] == [1] * len(LABELS)


def test_a_data_row_has_its_label_unchanged(tmp_path):
    log = tmp_path / "seen.txt"
    (tmp_path / "mine.py").write_text(
        f"def main(predicts, ground_truths):\n    open({str(log)!r}, 'w').write(repr(ground_truths))\n"
        "    return [0] * len(predicts)"
    )
    rows = [*({"problem": "?", "answer": label} for label in LABELS), row(answer="<answer> cat </answer>")]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    succeed("check", "--data_only", data_file_paths=path, reward_funcs=tmp_path / "mine.py")
    assert repr([*LABELS, "cat"])[1:-1] in log.read_text()


def test_a_reward_file_gets_the_image_size_from_score_as_from_data(tmp_path):
    source = "def main(completions, image_size):\n    assert image_size == [[64, 48]]\n    return [1]"
    assert score(tmp_path, source, [{"response": "a", "image_size": [64, 48]}]).json["scores"] == [1]
    path = write_jsonl(tmp_path / "data.jsonl", [row(image=picture(tmp_path / "a.png").name)])
    succeed("check", "--data_only", data_file_paths=path, reward_funcs=tmp_path / "mine.py")


def test_the_error_of_a_reward_file_that_needs_text_suggests_labels_as_text(tmp_path):
    source = "def main(reward_input):\n    return reward_input['ground_truth'] in reward_input['response']"
    rows = [{"response": reply, "ground_truth": 48} for reply in ("48", "12")]
    refused = score(tmp_path, source, rows, labels_as_text=False)
    assert "as int. If it needs text, add --labels_as_text" in refused.error["fix"]
    assert score(tmp_path, source, rows, labels_as_text=True).json["scores"] == [1, 0]


@pytest.mark.parametrize(
    ("label", "expected", "warnings"),
    [
        ({"name": "oak", "letter": "B"}, "ground_truth['letter']", []),
        ({"id": 7, "aliases": ["oak", "quercus"]}, "ground_truth['aliases'][1]", []),
        ({"name": "oak", "letter": "B"}, "'ash'", ["reward-flat"]),
    ],
)
def test_check_tries_the_values_inside_a_label_on_a_reward_file(tmp_path, label, expected, warnings):
    (tmp_path / "mine.py").write_text(f"def main(predict, ground_truth):\n    return predict == {expected}")
    path = write_jsonl(tmp_path / "rows.jsonl", [{"problem": "Which tree?", "answer": label}])
    result = succeed("check", "--data_only", data_file_paths=path, reward_funcs=tmp_path / "mine.py")
    assert result.codes("warning") == warnings


@pytest.mark.parametrize(
    ("expression", "label", "scores", "codes"),
    [
        ("truth in reply", 48, [1, 0], ["settings-inferred"]),
        ("(truth == reply) + 0.5 * ('<answer>' in reply)", 48, [1, 0], ["settings-inferred"]),
        ("truth == reply", "<answer>48</answer>", [1, 0], ["settings-inferred"]),
        ("json.loads(truth)['sum'] == reply", {"sum": "48"}, [1, 0], ["settings-inferred"]),
        ("reply == (truth if isinstance(truth, str) else truth['sum'])", {"sum": "48"}, [1, 0], []),
        ("isinstance(truth, int)", 48, [1, 1], []),
    ],
)
def test_a_reward_file_gets_text_if_only_text_works(tmp_path, expression, label, scores, codes):
    source = f"import json\ndef main(reply, truth):\n    return {expression}"
    rows = [{"response": reply, "ground_truth": label} for reply in ("48", "12")]
    result = score(tmp_path, source, rows)
    assert (result.json["scores"], result.codes()) == (scores, codes)


def test_a_section_that_yaml_reads_as_text_is_not_called_unknown(tmp_path):
    (tmp_path / "config.yaml").write_text("data:\n  train_files:rows.jsonl\nworker:\n  rollout:\n    n: 5\n")
    error = command("config", f"config={tmp_path / 'config.yaml'}").error
    assert error["line"] == 1 and "a section of keys" in error["message"] and "space after" in error["fix"]
