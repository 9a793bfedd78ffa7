"""The environments and their processes, without a model."""

import contextlib
import json
import random
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image
from vlm_grpo.cli import play, prepare
from vlm_grpo.config.components import DataConfig, EnvironmentConfig
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import InputError, RunError
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.data.example import Example, Message, Origin
from vlm_grpo.envs.actions import action_pair
from vlm_grpo.envs.cpu_time import within_cpu_time
from vlm_grpo.envs.geometry3k import Geometry3k
from vlm_grpo.envs.maze import MOVES, Maze, carve
from vlm_grpo.envs.messages import from_chat
from vlm_grpo.envs.pool import Environments

from tests.support.episodes import GAMES, images_of
from tests.support.rewards import ENDLESS
from tests.support.rows import picture, write_jsonl
from tests.support.running import ROOT, command, flags, settings_of, succeed

TAGS = "<observation>a</observation><justification>b</justification>"


def example(env, **columns):
    return Example((Message("user", ("Hello",)),), "Hello", "", Origin("rows", 1), columns=columns, env=env)


def run_episode(**values):
    return play.run(flags(**values), Console()).fields


def path_to_goal(maze):
    paths = {maze.position: []}
    while maze.goal not in paths:
        for (x, y), path in list(paths.items()):
            for word, (dx, dy) in MOVES.items():
                if (x + dx, y + dy) in maze.floor:
                    paths.setdefault((x + dx, y + dy), [*path, word])
    return paths[maze.goal]


def maze_of(seed=0, **config):
    return Maze(config, {"seed": seed, "max_turns": 18})


def test_a_maze_is_a_uniformly_random_tree_over_all_rooms():
    for size in (5, 9, 11):
        floor, rooms = carve(size, random.Random(size)), (size // 2) ** 2
        assert len(floor) == 2 * rooms - 1 and all(0 < v < size - 1 for cell in floor for v in cell)
    rng = random.Random(0)
    small = [frozenset(carve(5, rng)) for _ in range(800)]
    assert len(set(small)) == 4 and all(160 < small.count(one) < 240 for one in set(small))
    assert min(len(path_to_goal(maze_of(seed))) for seed in range(50)) == 12


def test_the_maze_shows_its_state_and_rewards_only_stopping_on_the_goal():
    maze = maze_of(3)
    assert maze.frame() == maze_of(3).frame() != maze_of(4).frame() and maze.frame().size == (225, 225)
    colours = [maze.frame().getpixel((25 * x + 12, 25 * y + 12)) for x, y in (maze.position, maze.goal, (0, 0))]
    assert colours == [(0, 0, 255), (255, 0, 0), (128, 128, 128)]
    outwards, start = "left" if maze.position[0] == 1 else "right", maze.position
    for reply, feedback in ((f"<action>{outwards}</action>", "wall"), ("Left, I think.", "no valid action")):
        assert feedback in from_chat(maze.step(reply)["observations"])[0].text and maze.position == start
    steps = [
        maze.step(f"<action>stop</action> no, <ACTION> {word.title()} </ACTION>") for word in path_to_goal(maze)
    ]
    assert not any(step["reward"] or step["done"] for step in steps)
    assert maze.step("<action>stop</action>") == {"observations": [], "reward": 1, "done": True}
    assert maze.get_metrics()["success"] and maze_of(3).step("<action>stop</action>")["reward"] == 0


def test_the_tuple_recipe_blends_task_and_format_also_when_the_turns_run_out(tmp_path):
    moves = [
        f"{TAGS}<action>('move', {list(MOVES).index(word)})</action>" for word in path_to_goal(maze_of(size=5))
    ]
    values = {"env": "maze", "env_config": {"size": 5, "actions": "tuple", "format_weight": 0.2}}
    won = run_episode(**values, replies=[*moves, "(stop, stop)"], frames=tmp_path)
    assert (won["ending"], won["reward"]) == ("done", pytest.approx(0.8 + 0.2 * 4 / 5))
    assert Image.open(tmp_path / "turn-4-1.png").size == (125, 125)
    cut = run_episode(**values, replies=moves, max_turns=2)
    assert (cut["ending"], cut["reward"], cut["metrics"]["success"]) == ("out_of_turns", 0.2, 0)


@pytest.mark.parametrize(
    ("reply", "pair"),
    [
        ("Not ('move', 0) but ('move', 2).", ("move", 2)),
        ("<action>(move, 1)</action> or ('move', 3)", ("move", 1)),
        ('("swap", ((0, 1), (2, 3)))', ("swap", ((0, 1), (2, 3)))),
        ("('move', 1) (see, what I mean)", ("move", 1)),
        ("<think>('move', 1)", None),
        ("(a, " * 5000, None),
    ],
    ids=range(6),
)
def test_the_last_pair_is_the_action(reply, pair):
    assert action_pair(reply) == pair


def call(answer, name="calc_score"):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': {'answer': answer}})}</tool_call>"


NESTED = '<tool_call>{"function": {"name": "calc_score", "arguments": "{\\"answer\\": \\"0\\"}"}}</tool_call>'


@pytest.mark.parametrize(
    ("replies", "reward", "first_attempt"),
    [
        ([r"Answer: \boxed{0}"], 1, 1),
        (["So it is\n0"], 1, 1),
        ([r"<tool_call>{oops</tool_call> \boxed{1}"], 0, 0),
        ([call(0)], 1, 1),
        ([call(1) + NESTED], 1, 1),
        ([call("1"), call("2"), r"\boxed{0.0}"], 1, 0),
        ([call("1"), call("2"), call("3")], 0, 0),
        ([call(0, "other"), '<tool_call>{"name": "calc_score", "arguments": [0]}</tool_call>', call(0)], 1, 1),
        ([""], 0, 0),
    ],
    ids=range(9),
)
def test_geometry3k(replies, reward, first_attempt):
    env = Geometry3k({}, {"ground_truth": "0", "max_turns": 3})
    *early, last = map(env.step, replies)
    feedback = [from_chat(step["observations"])[0].text for step in early]
    assert not any(step["done"] or step["reward"] for step in early) and (last["done"], last["reward"]) == (
        True,
        reward,
    )
    assert ["last turn" in text for text in feedback] == [False, True][: len(feedback)]
    assert env.get_metrics()["success"] == reward and env.get_metrics()["first_attempt_accuracy"] == first_attempt


def test_an_answer_that_sympy_cannot_evaluate_in_time_is_wrong(monkeypatch):
    Geometry3k.prepare()
    monkeypatch.setattr("vlm_grpo.envs.geometry3k._GRADING_SECONDS", 0.2)
    assert Geometry3k({}, {"ground_truth": "2", "max_turns": 3}).step(rf"\boxed{{{ENDLESS}}}")["reward"] == 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_the_time_limit_holds_if_it_first_passes_inside_a_finalizer():
    def compute():
        deadline = time.process_time() + 3
        while time.process_time() < deadline:
            sum(range(10_000))
        return "finished"

    class Slow:
        def __del__(self):
            compute()

    def grade():
        Slow()
        return compute()

    assert within_cpu_time(0.02, grade, "too slow") == "too slow"


def test_the_hub_data_set_gives_the_same_episode_with_and_without_prepare(tmp_path):
    import datasets

    features = datasets.Features(
        images=datasets.List(datasets.Image()), problem=datasets.Value("string"), answer=datasets.Value("string")
    )
    image = {"bytes": picture(tmp_path / "a.png").read_bytes(), "path": None}
    row = {"images": [image], "problem": "<image>Find $x$.", "answer": r"2 \sqrt { 3 }"}
    for split, count in {"train": 3, "validation": 2, "test": 1}.items():
        rows = datasets.Dataset.from_list([row] * count, features)
        rows.to_parquet(tmp_path / f"hub/data/{split}-00000-of-00001.parquet")
    arguments = ["geometry3k", *flags(source=tmp_path / "hub", output_dir=tmp_path / "out")]
    counts = prepare.run(arguments, Console()).fields["rows"]
    assert counts == {
        str(tmp_path / f"out/{name}.parquet"): n for name, n in (("train", 3), ("val", 2), ("test", 1))
    }
    with pytest.raises(InputError, match="--overwrite"):
        prepare.run(arguments, Console())
    replies = [call("3"), call(r"\sqrt{12}")]
    prepared = run_episode(data_file_paths=tmp_path / "out/val.parquet", replies=replies)
    assert prepared["metrics"] == {"success": 1, "first_attempt_accuracy": 0, "parsed": 1}
    assert prepared["turns"][0]["images"] == ["64x48"] and "calc_score result: 0.0" in prepared["turns"][2]["text"]
    assert run_episode(env="geometry3k", data_file_paths=f"{tmp_path}/hub@test", replies=replies) == prepared


@pytest.fixture(scope="module")
def gym():
    gymnasium = pytest.importorskip("gymnasium")

    class Corridor(gymnasium.Env):
        metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012
        observation_space = gymnasium.spaces.Discrete(9)

        def __init__(self, render_mode=None, space=None):
            self.render_mode, self.action_space = render_mode, space or gymnasium.spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            super().reset(seed=seed)
            self.place, self.shade = 0, self.np_random.integers(256)
            return 0, {}

        def step(self, action):
            self.place += int(np.sum(action))
            return self.place, float(self.place == 2), self.place == 2, False, {}

        def render(self):
            return np.full((8, 8 + self.place, 3), self.shade, np.uint8)

    class VisGymStyle(Corridor):
        def __init__(self):
            super().__init__("rgb_array")

        def get_prompt(self):
            return "Its own words."

        def step(self, action):
            return *super().step(action == "('move', 1)")[:4], {"env_feedback": f"Got {action}"}

    gymnasium.register("Corridor-v0", Corridor)
    gymnasium.register("corridor/easy", VisGymStyle, disable_env_checker=True)
    return gymnasium


def test_the_gymnasium_wrapper(gym):
    from vlm_grpo.envs.gym_wrapper import Gymnasium, VisGym

    def episode(replies, kind=Gymnasium, seed=0, row=(), **config):
        with contextlib.closing(
            kind({"id": "Corridor-v0", **config}, {"seed": seed, "max_turns": 9, **dict(row)})
        ) as env:
            opening, steps = from_chat(env.init([])[0]), [env.step(reply) for reply in replies]
            assert steps[-1]["done"] and steps[-1]["reward"] == 1 and env.get_metrics()["success"]
            return [*opening, *(message for step in steps for message in from_chat(step["observations"]))]

    numbers = [f"<action>{action}</action>" for action in (1, 7, "9" * 30, "x", 1)]
    seen = episode(numbers)
    assert [image.width for image in images_of(seen)] == [8, 9, 9, 9, 9] and "from 0 to 1" in seen[2].text
    assert seen == episode(numbers) != episode(numbers, seed=1)
    assert "one of wait, go" in episode(["<action>Go</action>"] * 2, actions=["wait", "go"])[0].text
    box = {"space": gym.spaces.Box(0, 1, (2,))}
    episode(["<action>[5, 5]</action>", "<action>[1]</action>", "<action>[1, 1.0]</action>"], kwargs=box)
    seen = episode(["I go (move, 1)"] * 2, VisGym, row={"visgym_env_id": "corridor/easy"})
    assert seen[0].text.startswith("Its own words.") and seen[1].text == "Got ('move', 1)"
    with pytest.raises(ValueError, match="may not name a module"):
        episode([], VisGym, row={"visgym_env_id": "os:Corridor-v0"})


@pytest.mark.slow
def test_a_misbehaving_environment_fails_only_its_own_episode_and_is_closed(tmp_path):
    name, log = f"{GAMES}:Misbehaving", tmp_path / "closed"
    settings = settings_of(env=name, env_config={"log": str(log)}, env_timeout=6)
    actions = ["fine", "raise", "hang", "deaf", "crash", "nan", "words"]
    with contextlib.closing(Environments(EnvironmentConfig.of(settings), StopRequest())) as environments:
        starts = [(example(name), len(actions), 5), (example(name, poisoned=True), 1, 5), (example(name), 1, 6)]
        (opened, sessions), (_, (poisoned,)), (other, _) = environments.open(starts)
        assert opened.messages[0].text == f"Number {random.Random(5).random()}" != other.messages[0].text
        assert "init failed with KeyError" in poisoned.fault.problem
        environments.step(sessions, actions)
        assert [one.ending for one in sessions] == [None, "failed", "timed_out", "timed_out", *["failed"] * 3]
        assert 'RuntimeError("out of order")' in GAMES.read_text().splitlines()[sessions[1].fault.line - 1]
        environments.step(sessions[:1], ["still fine"])
        assert sessions[0].rewards == [1, 1] and sessions[0].can_continue
        warnings = []
        environments.report = warnings.append
        with pytest.raises(RunError, match="5 batches in a row"):
            for _ in range(5):
                environments.review([(opened, poisoned)])
        assert [finding.code for finding in warnings] == ["episode-failed"]
    closed = ["hang", "nan", "raise", "still fine", "unplayed", "unplayed", "words"]
    assert sorted(log.read_text().splitlines()) == list(map(repr, closed))


@pytest.mark.slow
def test_a_hung_environment_is_closed_when_the_trainer_is_killed(tmp_path):
    log = tmp_path / "closed"
    words = flags(env=f"{GAMES}:Misbehaving", env_config={"log": str(log)}, replies="hang")
    code = "import sys; from vlm_grpo.cli import play; play.run(sys.argv[1:], play.Console())"
    with subprocess.Popen([sys.executable, "-c", code, *words], stderr=subprocess.PIPE) as trainer:
        while not (tmp_path / "started").exists() and trainer.poll() is None:
            time.sleep(0.05)
        trainer.kill()
        trainer.communicate(timeout=60)  # the pipe stays open while any of its descendants lives
    assert log.read_text() == "'hang'\n"


@pytest.mark.parametrize(
    ("values", "code", "words"),
    [
        ({"env": "mase"}, "env-unknown", "Did you mean maze?"),
        ({"env": "absent.py:Game"}, "file-missing", "absent.py"),
        ({"env": f"{GAMES}:Galery"}, "env-unknown", "Did you mean Gallery?"),
        ({"env": f"{GAMES}:Unseeded"}, "env-broken", 'extras["seed"]'),
        ({"env": f"{GAMES}:Gallery", "env_config": {"keep_prompt": True}}, "env-broken", "--data_file_paths"),
        ({"env": "maze", "env_config": {"sise": 7}}, "env-broken", "takes: size"),
        ({"env": "maze", "env_config": {"maze": {"size": 8}}}, "env-broken", "must be odd"),
        ({"env": "geometry3k"}, "setting-missing", "--data_file_paths"),
        ({"env": "maze", "max_episode_length": 100}, "settings-conflict", "one turn"),
        ({"data_file_paths": "generated@8"}, "setting-missing", "--env"),
    ],
    ids=range(10),
)
def test_mistakes_are_reported_before_launch(values, code, words):
    result = command("check", "--data_only", **values)
    assert (result.status, result.error["code"]) == (2, code) and words in result.stderr


def test_a_row_is_an_episode_only_when_its_env_class_is_known(tmp_path):
    from vlm_grpo.data.dataset import open_training_rows

    def environments(**values):
        with contextlib.closing(
            open_training_rows(DataConfig.of(settings_of(data_file_paths=path, **values)))
        ) as rows:
            return [one.env for one in rows]

    def rows_of(*names):
        row = {"prompt": [{"role": "user", "content": "2+2?"}], "reward_spec": {"ground_truth": "4"}}
        return write_jsonl(tmp_path / "rows.jsonl", [{**row, "env_class": name} for name in names])

    path = rows_of("gsm8k", "maze", "mine")
    assert environments() == [None, "maze", None] and environments(env="none") == [None] * 3
    assert environments(env_classes={"mine": f"{GAMES}:Gallery"}) == [None, "maze", "mine"]
    assert environments(env="maze") == ["maze"] * 3
    values = {"reward_funcs": "all_match", "prompts_per_step": 1}
    result = succeed("check", "--data_only", data_file_paths=rows_of("gsm8k"), max_turns=2, **values)
    assert result.codes() == ["env-unknown", "setting-no-effect"] == result.codes("note")
    result = command("check", "--data_only", data_file_paths=rows_of(f"{GAMES}:Gallery"), **values)
    assert "--env_classes" in result.error["fix"]


def test_reward_funcs_are_added_only_when_named_and_a_saved_config_remembers_which(tmp_path):
    from vlm_grpo.resolver.resolve import settings_yaml

    saved = tmp_path / "saved.yaml"
    for rewards in (["accuracy", "format"], ["format"], None):
        settings = settings_of(env="maze", reward_funcs=rewards)
        saved.write_text(settings_yaml(settings.model_dump()))
        assert settings.rewards_apply_to_episodes == bool(rewards) and settings_of(config=saved) == settings
    assert settings_of(config=saved, reward_funcs=["accuracy", "format"]).rewards_apply_to_episodes


def test_the_example_in_the_manual_runs(tmp_path):
    page = (ROOT / "sub-skills/multi-turn-environments/references/writing-environments.md").read_text()
    (tmp_path / "colours.py").write_text(page.partition("```python")[2].partition("```")[0])
    report = run_episode(env=tmp_path / "colours.py:Colours", replies=["red green blue", "black"])
    assert (report["ending"], report["reward"], report["metrics"]) == ("done", 0.5, {"success": 0})


@pytest.mark.slow
def test_the_play_command_imports_no_torch():
    code = "import sys; from vlm_grpo.cli import play; play.run(['--env', 'maze'], play.Console())"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize("script", ["try_environment.sh", "prepare_geometry3k.sh"])
@pytest.mark.slow
def test_the_scripts_reach_their_commands(script, tmp_path):
    done = subprocess.run([ROOT / "scripts" / script, "--help"], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.startswith("usage: vlm-grpo p"), done.stderr
