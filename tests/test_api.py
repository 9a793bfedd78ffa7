import re
import textwrap

import pytest
from PIL import Image
from vlm_grpo.api import Failure, train

from tests.support.rows import read_jsonl
from tests.support.running import REWARDS, ROOT, command, succeed


def test_the_manuals_example_trains(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = textwrap.dedent(
        re.search(r"```python\n(.*?)```", (ROOT / "sub-skills/core-apis/SKILL.md").read_text(), re.S)[1]
    )
    assert len([line for line in code.splitlines() if line.strip()]) <= 10
    namespace = {}
    exec(code.replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(tiny("idefics3"))), namespace)
    result = namespace["result"]
    assert (
        result.step == 2
        and "rewards/names_colour" in read_jsonl(tmp_path / result.output_dir / "metrics.jsonl")[0]
    )


def test_functions_and_built_in_rewards_can_be_combined(run):
    seen = []
    rewards = [lambda completions, **_: seen.extend(completions) or [1.0] * len(completions), "format"]
    train(**run | {"reward_funcs": rewards})
    assert len(seen) == 16 and read_jsonl(run["output_dir"] / "metrics.jsonl")[0]["rewards/lambda"] == 1


def test_eval_asks_for_a_reward_file_if_the_run_used_a_function(run, tmp_path):
    train(**run | {"reward_funcs": lambda completions: [1] * len(completions), "val_split_ratio": 0.3})
    error = command("eval", run["output_dir"], output_dir=tmp_path / "evaluation").error
    assert "Python function" in error["message"] and "--reward_funcs" in error["fix"]
    succeed("eval", run["output_dir"], output_dir=tmp_path / "evaluation", reward_funcs=f"{REWARDS}:spread")


def test_rows_from_python_are_saved_in_the_run_folder(run, tmp_path, monkeypatch):
    rows = [
        {"problem": f"Is it {c}?", "image": Image.new("RGB", (64, 64), c), "answer": c} for c in ("red", "blue")
    ]
    run = {name: value for name, value in run.items() if name != "data_file_paths"} | {"rows": rows}
    run |= {"val_rows": [rows[0] | {"problem": "Which?"}], "reward_funcs": f"{REWARDS}:spread"}
    with pytest.raises(Failure):
        train(**run, learning_rat=1)
    assert not run["output_dir"].exists()
    train(**run)
    monkeypatch.chdir(tmp_path)
    succeed("eval", run["output_dir"], output_dir=tmp_path / "evaluation")
    succeed("report", run["output_dir"])
    assert "data:image/" in (run["output_dir"] / "report.html").read_text()
    assert train(**run | {"max_steps": 3}, resume_from_checkpoint=True).step == 3


def test_failures_carry_their_findings(run):
    with pytest.raises(Failure, match="learning_rate"):
        train(**run, learning_rat=1)
    with pytest.raises(Failure, match="ZeroDivisionError") as caught:
        train(**run | {"reward_funcs": lambda completions: 1 / 0})
    assert caught.value.findings[0].file == __file__
