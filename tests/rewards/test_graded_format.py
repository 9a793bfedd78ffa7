"""Partial credit for the <think> and <answer> tags."""

import itertools

import pytest
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.reply import Reply
from vlm_grpo.rewards.task_reward import TaskRule

from tests.support.rows import row, write_jsonl
from tests.support.running import succeed

TAGS = ("<think>", "</think>", "<answer>", "</answer>")


def score(text, name="graded_format"):
    return GRADERS[name].grade(Reply(text, "")).score


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a cat", 0),
        ("<think>hm", 0.2),
        ("<answer>cat</answer>", 0.4),
        ("<think>hm</think><answer>cat", 0.6),
        ("<think>hm</think> so <answer>cat</answer>", 0.8),
        ("<think>hm</think>\n<answer>cat</answer>", 1),
        ("<answer>cat</answer><think>hm</think>", 0.4),
        ("</answer><answer></think><think>", 0.2),
        ("<answer>cat</answer>" * 2, 0),
    ],
)
def test_each_tag_in_its_place_earns_a_fifth(text, expected):
    assert score(text) == expected


def test_full_marks_are_those_of_format_and_a_repeated_tag_earns_no_partial_credit():
    for pieces in (one for size in range(6) for one in itertools.product((*TAGS, "a"), repeat=size)):
        text = "".join(pieces)
        before = score(text)
        assert (before == 1) == (score(text, "format") == 1) and 0 <= before <= 1
        for tag, place in itertools.product(set(pieces) - {"a"}, range(len(pieces) + 1)):
            repeated = "".join((*pieces[:place], tag, *pieces[place:]))
            assert score(repeated) <= before or score(repeated, "format") == 1


def test_it_is_a_format_reward_for_check_and_for_accuracy(tmp_path):
    assert TaskRule().roles(["mine", "graded_format"]).task == ["mine"]
    values = {"data_file_paths": write_jsonl(tmp_path / "rows.jsonl", [row()]), "prompts_per_step": 1}
    values |= {"reward_funcs": ["accuracy", "graded_format"]}
    assert succeed("check", "--data_only", **values).codes() == []
    unasked = succeed("check", "--data_only", **values, question_template="{Question}")
    assert unasked.codes() == ["format-not-asked"]
