"""ms-swift's reward classes, without ms-swift, and TRL's trainer_state."""

from contextlib import closing

import pytest
from vlm_grpo.config.components import DataConfig, RewardConfig
from vlm_grpo.core.findings import Failure
from vlm_grpo.data.dataset import open_training_rows
from vlm_grpo.rewards.scorer import Attempt, Scorer

from tests.support.rows import picture, write_jsonl
from tests.support.running import metrics_of, settings_of, succeed

PLUGIN = """
from swift.plugin import ORM, orms
from swift.plugin.multi_turn import MultiTurnScheduler, multi_turns
from swift.rewards import AsyncORM
from swift.infer_engine import TransformersEngine
from swift.utils import get_logger

get_logger().info("loaded")

class Exact(ORM):
    def __init__(self):
        self.points = 1.0

    def __call__(self, texts, solution, **kwargs):
        assert kwargs["messages"][0] == [
            {"role": "user", "content": "<image>How many?"}, {"role": "assistant", "content": texts[0]}
        ]
        assert kwargs["images"][0][0]["path"].endswith("a.png")
        return [self.points * (text == truth) for text, truth in zip(texts, solution)]

class Room(AsyncORM):
    async def __call__(self, completions, response_token_ids, **kwargs):
        return [self.args.max_completion_length - len(ids) for ids in response_token_ids]

class Late(ORM):
    def __call__(self, completions, **kwargs):
        state = kwargs.get("trainer_state")
        return [state.global_step / state.max_steps] * len(completions)

class Judge(ORM):
    def __init__(self, args=None):
        self.engine = TransformersEngine("judge")

class Turns(MultiTurnScheduler):
    pass

def by_row(completions, **columns):
    rows = [{name: values[index] for name, values in columns.items()} for index in range(len(completions))]
    return [row["trainer_state"]["max_steps"] for row in rows]

orms["my_exact"] = Exact
orms.update({'accuracy': Room})

def my_exact(text, truth):
    raise AssertionError('a helper with the registered name')

multi_turns["turns"] = Turns
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    return tmp_path / "plugin.py"


def totals(plugin, *rewards):
    row = {"messages": [{"role": "user", "content": "<image>How many?"}], "solution": "3"}
    rows = write_jsonl(
        plugin.with_name("rows.jsonl"), [row | {"images": [picture(plugin.with_name("a.png")).name]}]
    )
    settings = settings_of(
        data_file_paths=rows, question_template="{Question}", external_plugins=plugin, reward_funcs=list(rewards)
    )
    with closing(open_training_rows(DataConfig.of(settings))) as examples:
        attempts = [Attempt(examples[0], text, [1, 2]) for text in ("3", "4")]
    with closing(Scorer(RewardConfig.of(settings))) as scorer:
        scorer.load_plugins()
        return [score.total for score in scorer.score(attempts)]


def test_a_class_is_found_by_its_registered_name_or_its_own(plugin):
    assert totals(plugin, "my_exact") == totals(plugin, f"{plugin}:Exact") == [1, 0]


def test_a_registered_name_replaces_a_built_in_one_and_gets_args(plugin):
    assert totals(plugin, "accuracy", "format") == [254, 254]


def test_a_function_that_indexes_every_keyword_still_works(plugin):
    assert totals(plugin, f"{plugin}:by_row") == [1, 1]


@pytest.mark.parametrize(("reward", "fix"), [("Judge", "Install ms-swift"), ("my_exakt", "Did you mean my_exact")])
def test_a_reward_that_cannot_load_says_why(plugin, reward, fix):
    with pytest.raises(Failure) as failure:
        totals(plugin, reward)
    assert fix in failure.value.findings[0].fix


def test_a_file_without_reward_classes_still_sees_that_swift_is_missing(plugin):
    plugin.write_text("try:\n    import swift\nexcept ImportError:\n    def main(completions): return [2, 2]")
    assert totals(plugin, f"{plugin}:main") == [2, 2]


def test_a_plugin_that_no_reward_names_is_reported(plugin):
    assert succeed("config", external_plugins=plugin, reward_funcs="format").codes() == ["setting-no-effect"]


def test_trainer_state_follows_the_run_and_its_resumption(run, plugin):
    run |= {"external_plugins": plugin, "reward_funcs": "Late", "max_steps": 2}
    succeed("train", **run)
    succeed("train", **run | {"max_steps": 4, "resume_from_checkpoint": True})
    assert [step["reward"] for step in metrics_of(run)] == [0, 0.5, 0.5, 0.75]
