"""A maze that the model sees from above and walks through, one cell per turn."""

import random
from typing import Any

from PIL import Image, ImageDraw

from vlm_grpo.envs.actions import FrameGame, action_pair, action_word
from vlm_grpo.envs.base import configured

Cell = tuple[int, int]  # x to the right, y down

# A tuple action refers to a move by its index in this dict.
MOVES = {"right": (1, 0), "up": (0, -1), "left": (-1, 0), "down": (0, 1)}
_HOW_TO_ACT = {
    "keyword": "End your reply with <action>WORD</action>, where WORD is left, right, up, down or stop.",
    "tuple": "End your reply with ('move', D), where D is 0 for right, 1 for up, 2 for left or 3 for down, "
    "or with ('stop', 'stop').",
}
_MAX_SIZE, _MAX_CELL_PIXELS = 51, 100


class Maze(FrameGame):
    def __init__(self, env_config: dict[str, Any], extras: dict[str, Any]) -> None:
        config = configured(env_config, size=9, cell_pixels=25, actions="keyword", format_weight=0.0)
        super().__init__(config, extras)
        self._size, self._pixels = size, pixels = config["size"], config["cell_pixels"]
        if type(size) is not int or size not in range(5, _MAX_SIZE + 1, 2):
            raise ValueError(f"size counts the outer walls, and must be odd and from 5 to {_MAX_SIZE}")
        if type(pixels) is not int or not 4 <= pixels <= _MAX_CELL_PIXELS:
            raise ValueError(f"cell_pixels must be from 4 to {_MAX_CELL_PIXELS}")
        if config["actions"] not in list(_HOW_TO_ACT):
            raise ValueError("actions must be keyword or tuple")
        rng = random.Random(extras["seed"])
        self.floor = carve(size, rng)
        self.position = (rng.choice((1, size - 2)), rng.choice((1, size - 2)))
        self.goal = (size - 1 - self.position[0], size - 1 - self.position[1])
        self.how_to_act = _HOW_TO_ACT[config["actions"]]
        self.task = (
            f"The picture shows a {size}x{size} maze with grey walls and a white floor. You are the blue circle. "
            "Walk to the red square, one cell a turn, and stop on it."
        )

    def frame(self) -> Image.Image:
        image = Image.new("RGB", (self._size * self._pixels,) * 2, "grey")
        pen = ImageDraw.Draw(image)
        for cell in self.floor:
            pen.rectangle(self._box(cell), "red" if cell == self.goal else "white")
        pen.ellipse(self._box(self.position, self._pixels // 6), "blue")
        return image

    def read_action(self, reply: str) -> str | None:
        if self.env_config["actions"] == "keyword":
            return word if (word := action_word(reply)) in (*MOVES, "stop") else None
        name, value = action_pair(reply) or (None, None)
        if name == "move" and type(value) is int and 0 <= value < len(MOVES):
            return list(MOVES)[value]
        return "stop" if name == value == "stop" else None

    def act(self, action: str) -> tuple[str, float, bool]:
        if action == "stop":
            self.success = self.position == self.goal
            return "", float(self.success), True
        target = _moved(self.position, MOVES[action])
        if target not in self.floor:
            return "A wall is in the way.", 0.0, False
        self.position = target
        return f"You moved {action}.", 0.0, False

    def _box(self, cell: Cell, inset: int = 0) -> tuple[int, int, int, int]:
        x, y, far = cell[0] * self._pixels, cell[1] * self._pixels, self._pixels - 1 - inset
        return x + inset, y + inset, x + far, y + far


def carve(size: int, rng: random.Random) -> set[Cell]:
    """The floor cells of a uniformly random maze without loops (Wilson's algorithm).

    Rooms are the cells with odd coordinates.
    """
    rooms = [(x, y) for x in range(1, size, 2) for y in range(1, size, 2)]
    floor = {rooms[0]}
    for start in rooms:
        # Keeping only the last way out of each room erases the loops of the walk.
        exits, room = {}, start
        while room not in floor:
            ways = [move for move in MOVES.values() if all(0 < v < size for v in _moved(room, move, 2))]
            exits[room] = rng.choice(ways)
            room = _moved(room, exits[room], 2)
        room = start
        while room not in floor:
            floor |= {room, _moved(room, exits[room])}
            room = _moved(room, exits[room], 2)
    return floor


def _moved(cell: Cell, move: Cell, cells: int = 1) -> Cell:
    return cell[0] + cells * move[0], cell[1] + cells * move[1]
