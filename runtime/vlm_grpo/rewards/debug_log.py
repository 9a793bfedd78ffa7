"""VLM-R1's reward log. With DEBUG_MODE=true, every graded reply is appended to LOG_PATH or a file beside it."""

import os
from collections.abc import Iterable
from pathlib import Path

from vlm_grpo.core.findings import InputError, printable
from vlm_grpo.data.example import Example


def debug_log_path() -> Path | None:
    if os.environ.get("DEBUG_MODE") != "true":
        return None
    if not os.environ.get("LOG_PATH"):
        raise InputError(
            "setting-missing", "DEBUG_MODE is true, but LOG_PATH is not set.", "Set LOG_PATH to a .txt file."
        )
    return Path(os.environ["LOG_PATH"]).expanduser()


def append_gradings(log: Path, reward: str, gradings: Iterable[tuple[Example, str, float | None]]) -> None:
    names = {
        **dict.fromkeys(("format", "graded_format"), f"{log.name.removesuffix('.txt')}_format.txt"),
        "length": f"{log.name}_cosine.txt",
        "repetition": f"{log.name}_repetition.txt",
    }
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.with_name(names.get(reward, log.name)).open("a", encoding="utf-8") as stream:
        for example, text, score in gradings:
            fields = {
                "image_path": ", ".join(media.label for media in example.media),
                "problem": example.question,
                "Content": text,
                "Solution": example.answer,
            }
            stream.write(f"------------- {reward} reward: {score} -------------\n")
            # Continuation lines are indented, so that the text of a reply cannot look like a new entry.
            stream.writelines(f"{k}: {printable(v)}".replace("\n", "\n    ") + "\n" for k, v in fields.items())
