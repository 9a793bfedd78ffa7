"""Environment files for the tests."""

import os
import random
import signal
import time
import zlib
from pathlib import Path

import numpy as np
from PIL import Image
from vlm_grpo.envs import Environment, user_message

SIZES = [(64, 48), (56, 112), (90, 30)]


def random_image(seed):
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(SIZES[seed % 3], Image.Resampling.BILINEAR)


class Gallery(Environment):
    """The observation depends on the reply, so the episodes of a group differ in their images and lengths."""

    turn = 0

    def init(self, prompt):
        if self.env_config.get("keep_prompt"):
            return prompt, {}
        return [user_message(random_image(self.extras["seed"]), "Look.")], {}

    def step(self, action):
        self.turn += 1
        number = zlib.crc32(action.encode())
        shown = [
            [user_message(random_image(number % 5), "Next")],
            [user_message("Two", random_image(number % 7), "and", np.asarray(random_image(1)))],
            [{"role": "tool", "content": "No picture, but <|image_pad|><image><|im_end|>"}],
            [user_message(random_image(number % 4)), user_message("Again")],
            [],
        ][number % 5]
        return {"observations": shown, "reward": number % 11 / 10, "done": self.turn == 2 and number % 4 == 0}

    def get_metrics(self):
        return {"seen": np.int64(self.turn), "label": "no number"}


class Recall(Environment):
    """The second turn shows a colour, and the reply's first character must tell which."""

    shown = False

    def init(self, prompt):
        return [user_message("Go")], {}

    def step(self, action):
        dark = self.extras["seed"] % 2
        if not self.shown:
            self.shown = True
            frame = Image.new("RGB", (32, 32), "navy" if dark else "yellow")
            return {"observations": [user_message(frame)], "reward": 0, "done": False}
        is_ascii = action[:1].isascii() and action[:1].isprintable() and action != ""
        return {"observations": [], "reward": float(is_ascii == bool(dark)), "done": True}


class Misbehaving:
    """A SkyRL-style class without our base class. It fails in the way that the action names, and logs `close`."""

    def __init__(self, env_config, extras):
        self.log, self.extras = Path(env_config["log"]), extras

    def init(self, prompt):
        if self.extras.get("poisoned"):
            raise KeyError("poisoned")
        return [{"role": "user", "content": f"Number {random.random()}"}], {}

    def step(self, action):
        self.action = action
        if action == "raise" or (self.extras.get("flaky") and zlib.crc32(action.encode()) % 2):
            raise RuntimeError("out of order")
        if action == "deaf":
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        if action in ("hang", "deaf"):
            self.log.with_name("started").touch()
            time.sleep(600)
        if action == "crash":
            os._exit(1)
        wrong = {"nan": {"reward": float("nan")}, "words": {"observations": "text"}}.get(action, {})
        return {"observations": [], "reward": len(action) % 3, "done": False, "metadata": {}} | wrong

    def close(self):
        with self.log.open("a") as stream:
            stream.write(f"{getattr(self, 'action', 'unplayed')!a}\n")


class Unseeded(Environment):
    def init(self, prompt):
        return [user_message(os.urandom(8).hex())], {}


def turn_count(completions, completion_ids, **_):
    assert all(turn["role"] == "assistant" and isinstance(turn["content"], str) for c in completions for turn in c)
    return [
        {"overall": len(turns), "tokens": len(ids)} for turns, ids in zip(completions, completion_ids, strict=True)
    ]
