import pytest
from vlm_grpo.config.components import AdvantageConfig
from vlm_grpo.models.group import Completion, Episode, Group
from vlm_grpo.rewards.scorer import Score
from vlm_grpo.training.learner.advantages import assign_advantages

from tests.support.running import settings_of


def advantages(rewards, estimator):
    """None stands for an episode whose environment failed."""
    completions = [
        Completion([1, 2], [True] * 2, [0.0] * 2, True, 0, score=Score(0.4 if reward is None else reward))
        for reward in rewards
    ]
    for completion, reward in zip(completions, rewards, strict=True):
        completion.episode = Episode(problem="It raised.") if reward is None else None
    assign_advantages(
        [Group(None, completions, greedy_reward=0.25)], AdvantageConfig.of(settings_of(adv_estimator=estimator)), 0
    )
    return [completion.advantage for completion in completions]


@pytest.mark.parametrize("estimator", ["grpo", "grpo_passk", "dr_grpo", "rloo", "remax", "reinforce_plus_plus"])
def test_a_failed_episode_changes_no_other_advantage(estimator):
    first, second = advantages([1, 0], estimator)
    assert first > 0 and advantages([None, 1, None, 0], estimator) == pytest.approx([0, first, 0, second])
    assert advantages([None, None], estimator) == [0, 0]
    assert advantages([1, None], estimator) == [0.75 if estimator == "remax" else 0, 0]
