import json
from contextlib import closing

import pytest
from vlm_grpo.config.components import DataConfig
from vlm_grpo.core.findings import InputError
from vlm_grpo.data import jsonl
from vlm_grpo.data.dataset import open_training_rows
from vlm_grpo.data.jsonl import json_problem
from vlm_grpo.data.order import rows_of_rollout

from tests.support.rows import picture, row, write_jsonl
from tests.support.running import command, settings_of


def examples(path, **values):
    with closing(open_training_rows(DataConfig.of(settings_of(data_file_paths=path, **values)))) as dataset:
        return list(dataset)


def test_a_row_becomes_its_images_then_the_templated_question(tmp_path):
    rows = [row("Is <image>this it?", "<answer> yes </answer>", image=["a.png", "sub\\b.png"], id=7)]
    (example,) = examples(write_jsonl(tmp_path / "r.jsonl", rows), image_folders="pictures")
    assert [media.source for media in example.media] == ["pictures/a.png", "pictures/sub/b.png"]
    assert [part["type"] for part in example.chat()[0]["content"]] == ["image", "image", "text"]
    assert example.messages[0].text.startswith("Is this it? First output the thinking process in <think>")
    assert (example.question, example.answer, example.columns) == ("Is this it?", "yes", {"id": 7})


def test_each_file_has_its_folder_and_method_and_a_row_can_override(tmp_path):
    first = write_jsonl(tmp_path / "1.jsonl", [row(), row(image="a.png", accu_reward_method="default")])
    second = write_jsonl(tmp_path / "2.jsonl", [row(image="a.png")])
    found = examples(f"{first}:{second}", image_folders="x:y", reward_method="mcq:all_match")
    assert [(e.method, [m.source for m in e.media]) for e in found] == [
        ("mcq", []),
        ("default", ["x/a.png"]),
        ("all_match", ["y/a.png"]),
    ]


def test_braces_in_templates_and_questions_are_text(tmp_path):
    path = write_jsonl(tmp_path / "r.jsonl", [row("{x} {Question}")])
    assert (
        examples(path, question_template='{Question} as {"a": 1}')[0].messages[0].text
        == '{x} {Question} as {"a": 1}'
    )


@pytest.mark.parametrize(("answer", "text"), [(0, "0"), ([1, 2], "[1, 2]"), ({"a": "é"}, '{"a": "é"}')])
def test_answers_that_are_not_text_become_json(tmp_path, answer, text):
    assert examples(write_jsonl(tmp_path / "r.jsonl", [row(answer=answer)]))[0].answer == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_encoding_and_line_ending_is_read(tmp_path, encoding, newline):
    lines = ["", json.dumps(row("Où\u2028?"), ensure_ascii=False), "  ", json.dumps(row("猫"), ensure_ascii=False)]
    (tmp_path / "r.jsonl").write_bytes(newline.join(lines).encode(encoding))
    assert [(e.question, e.origin.line) for e in examples(tmp_path / "r.jsonl")] == [("Où\u2028?", 2), ("猫", 4)]


BAD_LINES = {
    "cut": (b'{"conversations": [', "bad-json"),
    "latin-1": (json.dumps(row("é"), ensure_ascii=False).encode("latin-1"), "bad-encoding"),
    "half an emoji": (json.dumps(row("\ud83d")).encode(), "bad-encoding"),
    "nothing asked": (json.dumps(row(" ")).encode(), "bad-row"),
    "no object": (b"[1]", "bad-row"),
    "no answer": (b'{"conversations": [{"from": "human", "value": "?"}]}', "bad-row"),
    "null answer": (json.dumps(row(answer=None)).encode(), "bad-row"),
    "empty answer": (json.dumps(row(answer=" ")).encode(), "label-unusable"),
    "no letter": (json.dumps(row(accu_reward_method="mcq")).encode(), "label-unusable"),
    "unknown method": (json.dumps(row(accu_reward_method="mqc")).encode(), "reward-unknown"),
    "number as image": (json.dumps(row(image=3)).encode(), "bad-row"),
    "missing image": (json.dumps(row(image="none.png")).encode(), "image-missing"),
    "cut image": (json.dumps(row(image="cut.jpg")).encode(), "image-broken"),
    "deep": (b'{"a":' + b"[" * 100 + b"]" * 100 + b"}", "row-too-deep"),
    "very deep": (b'{"a":' + b"[" * 100_000, "row-too-deep"),
}


@pytest.mark.parametrize("case", BAD_LINES)
@pytest.mark.slow
def test_a_bad_row_is_reported_with_its_line_before_any_model_loads(tmp_path, case):
    line, code = BAD_LINES[case]
    complete = picture(tmp_path / "cut.jpg", size=(300, 300)).read_bytes()
    (tmp_path / "cut.jpg").write_bytes(complete[: len(complete) * 3 // 4])
    path = tmp_path / "r.jsonl"
    path.write_bytes(json.dumps(row()).encode() + b"\n\n" + line + b"\n")
    result = command("train", model_name_or_path=tmp_path, data_file_paths=path, output_dir=tmp_path / "run")
    assert (result.status, result.error["code"]) == (2, code)
    assert (result.error["file"], result.error["line"]) == (str(path), 3)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("```json", "Markdown fence"),
        ("// rows", "comment"),
        ('{"a": 1,}', "trailing comma"),
        ('{"a": 1},', "trailing comma"),
    ],
)
def test_a_line_that_is_not_json_names_its_cause(tmp_path, line, cause):
    (tmp_path / "r.jsonl").write_text(line + "\n")
    with pytest.raises(InputError, match=cause):
        examples(tmp_path / "r.jsonl")


def test_many_bad_rows_are_counted_not_listed(tmp_path):
    path = write_jsonl(tmp_path / "r.jsonl", [row(image=f"{n}.png") for n in range(300)])
    result = command("train", model_name_or_path=tmp_path, data_file_paths=path, output_dir=tmp_path / "run")
    assert len(result.codes()) == 6 and "295 more rows" in result.stderr


@pytest.mark.parametrize(("content", "code"), [(None, "file-missing"), ("\n", "no-rows")])
def test_a_missing_or_empty_file_is_refused(tmp_path, content, code):
    if content:
        (tmp_path / "r.jsonl").write_text(content)
    with pytest.raises(InputError, match=code):
        examples(tmp_path / "r.jsonl")


def test_a_line_over_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_ROW_BYTES", 200)
    with pytest.raises(InputError, match=r"row-too-large.*:2"):
        examples(write_jsonl(tmp_path / "r.jsonl", [row(), row("x" * 200)]))


def test_a_file_rewritten_during_a_run_is_noticed(tmp_path):
    path = write_jsonl(tmp_path / "r.jsonl", [row(), row()])
    with closing(open_training_rows(DataConfig.of(settings_of(data_file_paths=path)))) as dataset:
        write_jsonl(path, [row("other")] * 3)
        with pytest.raises(InputError, match="data-changed"):
            dataset[1]


def test_each_epoch_is_a_new_order_without_repeats():
    epochs = [[i for n in range(start, start + 3) for i in rows_of_rollout(n, 10, 3, seed=1)] for start in (0, 3)]
    assert [len(set(epoch)) for epoch in epochs] == [9, 9] and epochs[0] != epochs[1]


@pytest.mark.parametrize("line", ['{"a": "half', '{"a": "half\n', '{"a": "half\r\n', '{"a": [1, '])
def test_a_truncated_line_is_reported_as_cut_short(line):
    with pytest.raises(json.JSONDecodeError) as raised:
        json.loads(line)
    assert json_problem(raised.value) == "it is cut short"
