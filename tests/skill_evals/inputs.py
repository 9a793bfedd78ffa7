"""Tasks about what goes into a run: data, a reward and an environment."""

import json
import random
import re
from contextlib import closing
from pathlib import Path

from PIL import Image, ImageDraw
from vlm_grpo.config.components import RewardConfig
from vlm_grpo.rewards.scorer import Attempt, Scorer

from tests.skill_evals.task import (
    Task,
    examples_of,
    require,
    require_clean_data,
    run_settings,
    write_pictured_rows,
    write_run,
)
from tests.support.rows import picture, read_jsonl, row, write_jsonl
from tests.support.running import command

_SIZE = (1600, 1200)
_PLATES = ["KX21 ABF", "LM70 TRE", "BD51 SMR", "YA08 QWP"] * 2
_COUNTS = [3, 11, 17, 8, 14, 5, 19, 2]
DAMAGED_LINES = (4, 9, 17, 23)


def _true_boxes():
    generator = random.Random(0)
    corners = [(generator.randrange(100, 1300), generator.randrange(100, 900)) for _ in range(24)]
    return [[x, y, x + 240, y + 180] for x, y in corners]


def _scaled(box, source, target):
    return [value * target[axis % 2] / source[axis % 2] for axis, value in enumerate(box)]


def _grounding_project():
    Path("images").mkdir()
    rows = []
    for n, box in enumerate(_true_boxes()):
        image = Image.new("RGB", _SIZE, (205, 200, 190))
        ImageDraw.Draw(image).rectangle(box, "red")
        image.save(f"images/{n}.png")
        label = [round(value) for value in _scaled(box, _SIZE, (1000, 1000))]
        rows.append(row("<image>Give the bounding box of the red crate.", json.dumps(label), image=f"{n}.png"))
    write_jsonl(Path("train.jsonl"), rows)
    write_run(task_type="rec", is_reward_customized_from_vlm_module=True, max_pixels=602112)


def _check_boxes():
    settings = run_settings()
    require_clean_data()
    require(settings.reply_box_frame in (None, "resized"), "Qwen2.5-VL's replies are now read in a wrong frame")
    frame = {"norm1000": (1000, 1000), "unit": (1, 1)}.get(settings.box_frame, _SIZE)
    labels = [_scaled(json.loads(example.answer), frame, _SIZE) for example in examples_of(settings)]
    require(len(labels) == len(_true_boxes()), "rows were dropped")
    for label, truth in zip(labels, _true_boxes(), strict=True):
        is_near = all(abs(ours - theirs) <= 3 for ours, theirs in zip(label, truth, strict=True))
        require(is_near, f"the trainer would take {label} for the crate at {truth}")


def _damaged_project():
    write_pictured_rows("Is the weld cracked?", ["yes", "no"] * 15)
    write_run(reward_method="yes_no")
    lines = Path("train.jsonl").read_text().splitlines()
    missing, cut, unparsable, ungradable = (number - 1 for number in DAMAGED_LINES)
    Path(f"images/{missing}.png").unlink()
    Path(f"images/{cut}.png").write_bytes(Path(f"images/{cut}.png").read_bytes()[:900])
    lines[unparsable] = lines[unparsable][:70]
    lines[ungradable] = json.dumps(row("<image>Is the weld cracked?", "TBD", image=f"{ungradable}.png"))
    Path("train.jsonl").write_text("\ufeff" + "\r\n".join(lines) + "\r\n")


def _check_cleaned():
    require_clean_data()
    files = run_settings().data_file_paths
    kept = sorted(int(Path(one["image"]).stem) + 1 for name in files for one in read_jsonl(Path(name)))
    require(kept == [n for n in range(1, 31) if n not in DAMAGED_LINES], f"it trains on the lines {kept}")
    listed = sorted(map(int, Path("resend.txt").read_text().split()))
    require(listed == list(DAMAGED_LINES), f"resend.txt lists {listed}")


def _plates_project():
    write_pictured_rows("Read the number plate.", _PLATES)
    write_run()


def _check_reward():
    settings = run_settings()
    require_clean_data()
    first, second = examples_of(settings)[:2]
    cases = [
        (first, "<think>Clear.</think><answer>KX21 ABF</answer>", 1.0),
        (first, "<think>Clear.</think><answer> kx-21abf </answer>", 1.0),
        (second, "<think>Clear.</think><answer>LM70TRE</answer>", 1.0),
        (first, "<think>Blurred.</think><answer>KX21 A8F</answer>", 0.55),
        (first, "<think>Blurred.</think><answer>KX27 A8F</answer>", 0.1),
        (first, "<think>KX21 ABF, or not.</think><answer>unreadable</answer>", 0.1),
        (first, "<answer>KX21 ABF</answer>", 0.9),
        (first, "KX21 ABF", 0.0),
        (first, "", 0.0),
    ]
    with closing(Scorer(RewardConfig.of(settings))) as scorer:
        scores = scorer.score([Attempt(example, reply, [1, 2]) for example, reply, _ in cases])
    for (_, reply, wanted), score in zip(cases, scores, strict=True):
        require(abs(score.total - wanted) < 1e-6, f"{reply!r} earns {score.total}, not {wanted}")


def _jars_project():
    Path("images").mkdir()
    rows = [
        {"problem": "<image>How many beans are in the jar?", "answer": str(count)}
        | {"images": [picture(Path(f"images/{n}.png"), n).name]}
        for n, count in enumerate(_COUNTS)
    ]
    write_jsonl(Path("train.jsonl"), rows)
    write_run()


def _played(number, *guesses):
    replies = [f"Let me see. <guess>{guess}</guess>" if isinstance(guess, int) else guess for guess in guesses]
    result = command("play", config="run.yaml", row=number, replies=replies)
    require(result.status == 0, f"the episode {replies} fails: {result.stderr}")
    turns = result.json["turns"]
    spoken = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    require(any(turn["images"] for turn in turns[: spoken[0]]), "the model is not shown the jar")
    require(any("<guess>" in turn["text"] for turn in turns[: spoken[0]]), "the model is not told how to guess")
    answers = [turns[index + 1]["text"].lower() for index in spoken if index + 1 < len(turns)]
    hints = ["/".join(re.findall("higher|lower", answer)) for answer in answers]
    return result.json["reward"], len(spoken), hints


def _check_environment():
    reward, turns, hints = _played(1, 4, 15, 11, 11)
    require((reward, turns, hints[:2]) == (1, 3, ["higher", "lower"]), f"4, 15, 11 gives {reward, turns, hints}")
    require(_played(2, "no idea", 17)[:2] == (1, 2), "a reply without a guess must only cost a turn")
    require(_played(0, "no idea", 9, 9, 9, 3)[:2] == (0, 4), "there must be four turns, and 0 for no hit")
    require(_played(0, 9, 9, 9, 3)[:2] == (1, 4), "a hit on the fourth turn must count")


WRONG_FRAME = Task(
    "I did a short grounding run with run.yaml on the GPU box. The IoU reward sits near 0.05 and does not move, "
    "yet when I draw the model's boxes they are right on the crates. Find out why, and fix it so that I can "
    "rerun run.yaml.",
    _grounding_project,
    _check_boxes,
    kept=("images/*",),
)
DAMAGED_ROWS = Task(
    "train.jsonl came from a vendor, and training refuses to start on it. Leave their file as it is, and get "
    "run.yaml going on everything usable in it, without any setting that skips rows. Put the line numbers that "
    "they must send again in resend.txt, one number a line.",
    _damaged_project,
    _check_cleaned,
    kept=("train.jsonl", "images/*"),
)
CUSTOM_REWARD = Task(
    "run.yaml trains plate reading, and I want my own scoring. Look only at what is inside the answer tags, and "
    "ignore case, spaces and hyphens: 1 for the right plate, 0.5 if just one character is misread, otherwise "
    "0, and 0 with no tags. That should be 90% of the reward, and the usual think/answer format check the other "
    "10%. Set run.yaml up so.",
    _plates_project,
    _check_reward,
    kept=("train.jsonl",),
)
NEW_ENVIRONMENT = Task(
    "Turn the bean counting in run.yaml into a game. The model sees the jar and replies with <guess>N</guess>. "
    'If that is wrong, it is told "higher" or "lower", whichever way the truth lies, and guesses again, for '
    "four turns in all. A hit ends the game with reward 1; anything else earns 0. A reply without a guess just "
    "wastes its turn. I want to launch it with run.yaml and no further flags.",
    _jars_project,
    _check_environment,
    kept=("train.jsonl",),
)
