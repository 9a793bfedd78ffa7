"""ms-swift's reward classes: importing their files without ms-swift, and the arguments that they expect."""

import importlib.util
import inspect
import logging
import re
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

from vlm_grpo.core.stand_ins import StandInPackage


class ORM:
    def __init__(self, args: Any = None, **_: Any) -> None:
        self.args = args


class AsyncORM(ORM):
    pass


class _Missing(type):
    """Any other name of ms-swift. A file may subclass it or register something in it, but cannot call it."""

    def __setitem__(cls, name: str, value: Any) -> None:
        """Registers a scheduler or a reward model, which only a setting that is refused could select."""

    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        raise ModuleNotFoundError(f"{cls.__name__} needs ms-swift", name="ms-swift")


@cache
def _stand_in(name: str) -> Any:
    known = {
        "ORM": ORM,
        "AsyncORM": AsyncORM,
        "orms": {},
        "get_logger": lambda *_, **__: logging.getLogger("swift"),
    }
    return known[name] if name in known else _Missing(name, (), {})


def allow_swift_imports(file: Path) -> None:
    """Only for a file with reward classes, because any other file may handle the ImportError itself."""
    has_classes = file.is_file() and re.search(rb"\b(ORM|AsyncORM|orms)\b", file.read_bytes())
    if has_classes and "swift" not in sys.modules and not importlib.util.find_spec("swift"):
        sys.meta_path.append(StandInPackage("swift", _stand_in))


def is_swift_reward(reward: Any) -> bool:
    """`reward` is a class or one of its instances."""
    classes = (reward if inspect.isclass(reward) else type(reward)).__mro__
    return any(one.__name__ in ("ORM", "AsyncORM") for one in classes)


def instance_of(reward_class: type, options: Mapping[str, Any]) -> Any:
    """ms-swift 4 passes its training arguments as `args`. Classes for earlier releases take none."""
    takes_args = "args" in inspect.signature(reward_class).parameters
    return reward_class(args=SimpleNamespace(**options)) if takes_args else reward_class()


def swift_columns(columns: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
    """In ms-swift a completion is text, and `messages` is the conversation with the reply as its last turn."""
    messages = [
        [{"role": turn["role"], "content": _with_markers(turn["content"])} for turn in prompt] + replies
        for prompt, replies in zip(columns["prompts"], columns["completions"], strict=True)
    ]
    return {
        **columns,
        "completions": [replies[-1]["content"] for replies in columns["completions"]],
        "messages": messages,
        "images": [[{"bytes": None, "path": path} for path in paths] for paths in columns["image_path"]],
        "response_token_ids": columns["completion_ids"],
    }


def _with_markers(parts: list[dict[str, str]]) -> str:
    return "".join(part.get("text", f"<{part['type']}>") for part in parts)
