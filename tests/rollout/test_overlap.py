"""Work that overlaps with the model's passes: decoding the next step's images, and computing rewards."""

import threading

import pytest
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.training import source_setup
from vlm_grpo.training.learner.learner import Learner

from tests.support.running import assert_same_weights, command, metrics_of, succeed

WAITING_REWARD = """
import os, time

def waits(completion_ids, **_):
    deadline = time.monotonic() + 20
    while not os.path.exists({flag!r}):
        assert time.monotonic() < deadline, "the reference did not run meanwhile"
        time.sleep(0.01)
    return [sum(ids) % 7 / 7 for ids in completion_ids]
"""


@pytest.fixture
def encodings(monkeypatch):
    """Turns on lookahead, as on an accelerator. Records whether each prompt was encoded ahead of its step."""
    ahead, encode = [], Encoder.encode

    def watched(self, example):
        ahead.append(threading.current_thread() is not threading.main_thread())
        return encode(self, example)

    monkeypatch.setattr(source_setup, "has_idle_host", lambda _: True)
    monkeypatch.setattr(Encoder, "encode", watched)
    return ahead


def test_lookahead_and_overlapped_rewards_do_not_change_the_weights(run, tmp_path, request, monkeypatch):
    run |= {"max_steps": 4}
    with monkeypatch.context() as patch:
        patch.setattr(source_setup, "_overlaps_reference_with_rewards", lambda *_: False)
        succeed("train", **run | {"output_dir": tmp_path / "in turn"})
    ahead = request.getfixturevalue("encodings")
    succeed("train", **run)
    assert_same_weights(run["output_dir"], tmp_path / "in turn")
    # The memory estimate encodes one prompt. After that, only the first step waits for its two prompts.
    assert ahead.count(False) == 1 + 2 and ahead.count(True) >= 6
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(("lookahead", "rewards"))]


def test_a_row_that_fails_in_lookahead_stops_the_step_that_uses_it(run, encodings, monkeypatch):
    encode = Encoder.encode

    def failing(self, example):
        if threading.current_thread() is not threading.main_thread():
            raise example.origin.error("image-missing", "It has gone.", "Restore it.")
        return encode(self, example)

    monkeypatch.setattr(Encoder, "encode", failing)
    assert command("train", **run).error["code"] == "image-missing"
    assert len(metrics_of(run)) == 1 and (run["output_dir"] / "checkpoint-1").is_dir()


def test_the_reference_runs_once_and_overlaps_with_the_reward(run, tmp_path, monkeypatch):
    flag, file, score, passes = tmp_path / "scored", tmp_path / "reward.py", Learner._score, []
    file.write_text(WAITING_REWARD.format(flag=str(flag)))

    def watched(self, policy, batches):
        passes.extend(group for batch in batches for group in batch if policy is self.reference)
        flag.touch()
        return score(self, policy, batches)

    monkeypatch.setattr(Learner, "_score", watched)
    succeed("train", **run | {"reward_funcs": f"{file}:waits"})
    assert len(passes) == 4 and metrics_of(run)[1]["kl"] > 0
