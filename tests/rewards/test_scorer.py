import textwrap
from contextlib import closing

import pytest
from vlm_grpo.config.components import RewardConfig
from vlm_grpo.data.example import Example, Origin
from vlm_grpo.rewards.scorer import Attempt, Scorer

from tests.support.rewards import ENDLESS
from tests.support.rows import read_jsonl, row, write_jsonl
from tests.support.running import command, settings_of, succeed


def attempt(text, answer):
    return Attempt(Example((), "?", answer, Origin("rows.jsonl", 1)), text)


def scores(attempts, **values):
    with closing(Scorer(RewardConfig.of(settings_of(**values)))) as scorer:
        return scorer.score(attempts)


def plugin(tmp_path, source):
    (tmp_path / "mine.py").write_text(textwrap.dedent(source).lstrip())
    return f"{tmp_path / 'mine.py'}:reward"


def test_rewards_are_weighted_and_summed():
    (score,) = scores([attempt("<think></think><answer>4.0</answer>", "4")], reward_weights=[2, 0.5])
    assert (score.total, score.parts) == (2.5, {"accuracy": 1, "format": 1})


def test_a_reply_that_hangs_the_verifier_counts_as_a_timeout_and_the_next_is_scored():
    hung, fine = scores([attempt(ENDLESS, "4"), attempt(r"\frac{8}{2}", "4")], reward_timeout=1)
    assert (hung.total, hung.timeouts, fine.total, fine.timeouts) == (0, 1, 1, 0)


def test_a_reply_is_never_run_as_code(tmp_path):
    marker = tmp_path / "ran"
    replies = [f"__import__('os').mkdir('{marker}')", f"$\\text{{__import__('os').mkdir('{marker}')}}$"]
    assert [score.total for score in scores([attempt(reply, "4") for reply in replies])] == [0, 0]
    assert not marker.exists()


def test_a_reward_file_is_called_as_vlm_r1_calls_it(run, tmp_path, mixed):
    (tmp_path / "beside.py").write_text("import json")
    run["reward_funcs"] = plugin(
        tmp_path,
        f"""
        from beside import json

        def reward(completions, solution, **columns):
            print("this must not reach stdout")
            seen = [completions, solution, columns]
            json.dump(seen, open({str(tmp_path / "seen.json")!r}, "w"), default=lambda a: a.tolist())
            return [True] * len(completions)
        """,
    )
    rows = [row("Text?", 5), row("<image>Picture?", "x", image=str(mixed.parent / "b.png"), level="hard")]
    succeed("train", **run | {"data_file_paths": write_jsonl(tmp_path / "r.jsonl", rows), "max_steps": 1})
    ((completions, solutions, columns),) = read_jsonl(tmp_path / "seen.json")
    text, image = columns["problem"].index("Text?"), columns["problem"].index("Picture?")
    assert len(completions) == 8 and completions[0][0].keys() == {"role", "content"}
    assert (solutions[text], columns["level"][text], columns["level"][image]) == (
        "<answer> 5 </answer>",
        None,
        "hard",
    )
    assert columns["image_path"][image] == [rows[1]["image"]] and columns["image_grid_thw"][image] == [1, 8, 4]
    assert columns["prompts"][image][0]["content"] == [{"type": "image"}, {"type": "text", "text": "Picture?"}]


def test_none_means_that_a_reward_does_not_apply(tmp_path):
    name = plugin(tmp_path, "async def reward(completions): return [None, 2]")
    first, second = scores([attempt("a", "a"), attempt("a", "a")], reward_funcs=["accuracy", name])
    assert (first.parts, second.total) == ({"accuracy": 1}, 3)


@pytest.mark.parametrize(
    ("body", "code", "line", "fragment"),
    [
        ("return 1 / 0", "reward-raised", 3, "ZeroDivisionError"),
        ("raise SystemExit(0)", "reward-raised", 3, "SystemExit"),
        ("return [float('nan')] * len(completions)", "reward-bad-result", 2, "nan"),
        ("return ['1'] * len(completions)", "reward-bad-result", 2, "'1'"),
        ("return [1.0]", "reward-bad-result", 2, "1 values for 8"),
        ("return 1.0", "reward-bad-result", 2, "not a list"),
        ("os._exit(7)", "reward-raised", None, "exit status 7"),
        ("time.sleep(60)", "reward-timeout", None, "2 s"),
    ],
)
@pytest.mark.slow
def test_a_failing_reward_stops_the_run_and_its_file_and_line_are_reported(
    run, tmp_path, body, code, line, fragment
):
    run["reward_funcs"] = plugin(tmp_path, f"import os, time\ndef reward(completions, **_):\n    {body}")
    result = command("train", **run, reward_plugin_timeout=2)
    assert (result.status, result.error["code"], result.error.get("line")) == (1, code, line)
    assert fragment in result.error["message"] and "rows.jsonl:" in result.error["message"]
    assert result.error["file"] == str(tmp_path / "mine.py")


def test_the_steps_before_a_reward_failed_are_saved(run, tmp_path):
    source = "calls = iter([1, 1])\ndef reward(completions): return [next(calls)] * len(completions)"
    assert command("train", **run | {"reward_funcs": plugin(tmp_path, source), "max_steps": 5}).status == 1
    assert (run["output_dir"] / "checkpoint-2").is_dir()


@pytest.mark.parametrize(
    ("source", "code", "line"),
    [
        ("def rewards(): pass", "reward-unknown", None),
        ("x = 1\ndef reward(:", "reward-raised", 2),
        ("\n\nx = 1\nimport not_installed", "reward-raised", 2),
    ],
)
def test_a_reward_file_that_cannot_load_is_bad_input(run, tmp_path, source, code, line):
    result = command("train", **run | {"reward_funcs": plugin(tmp_path, source), "model_name_or_path": tmp_path})
    assert (result.status, result.error["code"], result.error.get("line")) == (2, code, line)
