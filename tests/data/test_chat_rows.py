"""The rows of TRL and ms-swift, and a row's final assistant turn."""

import json

import jsonschema
import pytest
from vlm_grpo.core.findings import InputError
from vlm_grpo.data.boxes import detections_in
from vlm_grpo.data.templates import DEFAULT_TEMPLATE

from tests.data.reading import examples
from tests.support.rows import picture, row, write_jsonl
from tests.support.running import ROOT, succeed

SCHEMA = json.loads((ROOT / "sub-skills/data-and-rewards/references/schemas/trl-swift.schema.json").read_text())
REPLY = "<think>Fur.</think><answer>cat</answer>"
WITH_TEMPLATE = DEFAULT_TEMPLATE.format(Question="What?")


def chat(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def read(tmp_path, record, **values):
    picture(tmp_path / "a.png")
    return examples(write_jsonl(tmp_path / "r.jsonl", [{"images": ["a.png"], **record}]), **values)[0]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": chat("<image>What?", REPLY)},
        {
            "messages": chat(
                [{"type": "image", "text": None}, {"type": "text", "text": "What?"}],
                [{"type": "text", "text": REPLY}],
            )
        },
        {"prompt": chat("What?", REPLY)},
        {"prompt": "What?", "completion": REPLY},
        {
            "prompt": chat("What?"),
            "completion": [{"role": "assistant", "content": [{"type": "text", "text": REPLY}]}],
        },
        {"query": "<image>What?", "response": REPLY},
    ],
)
def test_the_final_turn_is_the_reply_and_the_label(tmp_path, record):
    jsonschema.validate(record, SCHEMA)
    example, vlm_r1 = read(tmp_path, record), read(tmp_path, row("What?", REPLY))
    assert (example.messages, example.answer, example.reply) == (vlm_r1.messages, "cat", REPLY)
    assert vlm_r1.reply == REPLY
    labelled = read(tmp_path, record | {"solution": "<answer>dog</answer>"})
    assert (labelled.answer, labelled.reply) == ("dog", REPLY)


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"messages": chat("What?")}, WITH_TEMPLATE),
        ({"messages": chat("What?", None)}, WITH_TEMPLATE),
        ({"messages": chat("What?"), "system": "Use <think> and <answer>."}, "What?"),
        ({"messages": chat("What?"), "accu_reward_method": "mcq"}, WITH_TEMPLATE),
        ({"prompt": "What?", "messages": chat("Other?"), "query": "Other?"}, "What?"),
    ],
)
def test_which_rows_get_the_default_template(tmp_path, record, text):
    example = read(tmp_path, record | {"answer": "A"})
    assert (example.messages[-1].text, example.reply) == (text, None)


def test_history_system_and_tools(tmp_path):
    record = {
        "system": "Be brief.",
        "history": [["Hi", "Hello"]],
        "query": "What?",
        "response": 4,
        "tools": '[{"name": "f"}]',
    }
    example = read(tmp_path, record, question_template="{Question}")
    assert [message.text for message in example.messages] == ["Be brief.", "Hi", "Hello", "What?"]
    assert (example.answer, example.tools) == ("4", [{"name": "f"}])


def test_an_environment_still_gets_its_own_fields(tmp_path):
    fields = {"query": "Q", "response": "R", "messages": chat("M")}
    example = read(tmp_path, fields, env="maze")
    assert (example.columns, example.answer) == (fields, "")


ITEM = '{"bbox_2d": <bbox>, "label": "<ref-object>"}'
BOXES = [[8, 6, 32, 24], [16, 12, 64, 48]]


def grounding(question, reply, ref, bbox=BOXES, **objects):
    return {
        "messages": chat(question, reply),
        "images": ["a.png"],
        "objects": {"ref": ref, "bbox": bbox, **objects},
    }


@pytest.mark.parametrize(
    "record",
    [
        grounding("Find <ref-object>.", "<bbox><bbox>", ["cat"]),
        grounding("Find all.", "<ref-object><bbox> and <ref-object><bbox>", ["cat", "cat"]),
        grounding("Find all.", f"[{ITEM}, {ITEM}]", ["cat"] * 2),
        grounding(
            "Find <ref-object>.",
            "<bbox><bbox>",
            ["cat"],
            [[0.125, 0.125, 0.5, 0.5], [0.25, 0.25, 1, 1]],
            bbox_type="norm1",
        ),
    ],
)
def test_objects_become_a_detection_label(tmp_path, record):
    jsonschema.validate(record, SCHEMA)
    example = read(tmp_path, record)
    assert [(list(one.box), one.label) for one in detections_in(example.answer)] == [(box, "cat") for box in BOXES]
    assert (example.method, example.box_frame) == ("odLength", "pixels")
    assert "<ref-object>" not in example.question and "[8, 6, 32, 24]" in example.reply


def test_grounding_rows_fit_the_default_rewards(tmp_path):
    rows = [
        grounding("Find <ref-object>.", "<bbox>", ["the left cat"], BOXES[:1]),
        grounding("Find <ref-object>.", "<bbox><bbox>", ["cat"]),
        grounding("Find <ref-object>.", "None", ["dog"], []),
    ]
    picture(tmp_path / "a.png")
    path = write_jsonl(tmp_path / "r.jsonl", rows)
    assert [one.method for one in examples(path)] == ["iou", "odLength", "odLength"]
    result = succeed("check", "--data_only", data_file_paths=path, prompts_per_step=1)
    assert not result.codes("warning") and result.json["example"]["label"] == "[8, 6, 32, 24]"


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (grounding("Find <ref-object>.", "<bbox>", ["cat"]), "1 of <bbox>"),
        (grounding("Find.", "<bbox><bbox>", []), "names their class"),
        (grounding("Find.", "<bbox>", [], [[1, 2, 3]]), "cannot be read"),
        (grounding("Find.", "<bbox>", [], BOXES[:1], bbox_type="norm1000"), "bbox_type"),
        (grounding("Find.", "<bbox>", [], BOXES[:1], image_id=[1]), "first image"),
        ({"query": "?", "response": "x", "history": "[]x"}, "list of pairs"),
        ({"messages": chat("?")}, "no answer"),
    ],
)
def test_rows_that_cannot_be_read_are_refused(tmp_path, record, problem):
    with pytest.raises(InputError, match=problem):
        read(tmp_path, record)


def test_a_role_in_another_case_does_not_put_the_answer_into_the_prompt(tmp_path):
    turns = [{"role": "User ", "content": "What?"}, {"role": "Assistant", "content": "cat"}]
    example = read(tmp_path, {"messages": turns})
    assert ([one.role for one in example.messages], example.reply) == (["user"], "cat")
