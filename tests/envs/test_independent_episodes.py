"""With max_staleness, an episode waits for no other, neither in its environment nor in the sampler."""

import contextlib
import threading

from vlm_grpo.config.components import DataConfig
from vlm_grpo.core.stopwatch import Stopwatch
from vlm_grpo.data.dataset import open_training_rows
from vlm_grpo.generation.sampler import SampledTurn, TurnSampler
from vlm_grpo.rollout.worker import LocalRolloutWorker, RolloutTask

from tests.support.episodes import reward_sources
from tests.support.running import Parts

WAITING = """
import pathlib, time

class Waiting:
    def __init__(self, env_config):
        self.file, self.turns = pathlib.Path(env_config["file"]), 0

    def init(self, prompt):
        return [{"role": "user", "content": "Go."}]

    def step(self, action):
        self.turns += 1
        while action == "w" and not self.file.exists():
            time.sleep(0.01)
        if action == "f" and self.turns == 3:
            self.file.touch()
        return {"observations": [{"role": "user", "content": "Next."}], "reward": 1.0, "done": self.turns == 3}
"""


class Scripted:
    """Episode 0 waits in its environment, and episode 1 in the sampler, until episode 2 takes its last turn."""

    def __init__(self, encoder):
        self._encoder, self._last_turn = encoder, threading.Event()

    def prepare(self, requests):
        ((*_, member, turn),) = (request.seed for request in requests)
        ids = [*self._encoder.tokenizer.encode("wsf"[member]), self._encoder.end_ids[0]]

        def generate():
            if (member, turn) == (2, 2):
                self._last_turn.set()
            assert member != 1 or self._last_turn.wait(20)
            return [[SampledTurn(ids, [-1.0] * 2, True, versions=[5 + turn] * 2)]]

        return generate


def test_one_episode_finishes_while_the_others_wait_in_their_first_turn(tiny, tmp_path):
    (tmp_path / "waiting.py").write_text(WAITING)
    values = {"env": f"{tmp_path}/waiting.py:Waiting", "env_config": {"file": str(tmp_path / "done")}}
    parts = Parts(tiny("qwen3_vl"), "generated@1", **values, max_turns=3, env_timeout=20)
    with (
        contextlib.closing(open_training_rows(DataConfig.of(parts.settings))) as rows,
        reward_sources(parts.settings) as rewards,
    ):
        sampler = TurnSampler(Scripted(parts.encoder), parts.encoder)
        worker = LocalRolloutWorker(rows, parts.encoder, sampler, rewards, has_independent_episodes=True)
        (group,) = worker.rollout([RolloutTask(0, 3, (0, 0, 0))], 9, 0, Stopwatch())

    assert [(one.episode.ending, one.score.total, one.policy_version) for one in group.completions] == [
        ("done", 3, 5)
    ] * 3
    for one in group.completions:
        sampled = [
            version for version, is_sampled in zip(one.token_versions, one.loss_mask, strict=True) if is_sampled
        ]
        assert sampled == [5, 5, 6, 6, 7, 7]
