"""Runs one episode, with replies from the user instead of from a model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.data.example import Example
from vlm_grpo.data.images import load_image
from vlm_grpo.resolver.resolve import Resolved
from vlm_grpo.tools.model_views import ModelViews
from vlm_grpo.training.preflight.environments import require_zoom_row
from vlm_grpo.training.session import opened_rows


def try_episode(
    resolved: Resolved, row: int, replies: Sequence[str], frames: Path | None, console: Console
) -> dict[str, Any]:
    resolved.require("data_file_paths" if resolved.settings.env or resolved.settings.data_file_paths else "env")
    with opened_rows(resolved, StopRequest(), console) as (rows, rewards):
        if not 0 <= row < len(rows.training):
            message = f"There is no row {row}. The data has {len(rows.training):,} rows."
            raise InputError("bad-argument", message, "Pass a valid --row. The first row is 0.")
        example, environments = rows.training[row], rewards.environments
        if not example.env:
            raise example.origin.error("env-unknown", "The row has no known env_class.", "Add --env.")
        views = ModelViews(resolved.settings)
        environments.view_of, environments.box_syntax = views.view_of, views.box_syntax
        if environments.is_zoom(example):
            require_zoom_row(example)
        sizes = [load_image(media, example.origin).size for media in example.media if media.kind == "image"]
        if sizes and (doubt := views.doubt_about(views.view_of(sizes[0]))):
            console.report(doubt)
        ((opened, (session,)),) = environments.open([(example, 1, row)])
        turns = [] if session.fault else _as_turns(opened, 0, frames)
        for number, reply in enumerate(replies, start=1):
            if session.can_continue:
                environments.step([session], [reply])
                turns.append({"role": "assistant", "text": reply, "images": []})
                turns += _as_turns(replace(opened, messages=session.observation), number, frames)
        environments.end([session])
    for turn, reward in zip(
        (t for t in turns[::-1] if t["role"] == "assistant"), session.rewards[::-1], strict=False
    ):
        turn["reward"] = reward
    if session.fault:
        console.report(replace(session.fault.finding(example), level="error"))
    elif unused := len(replies) - len(session.rewards):
        message = f"The episode ended early, so the last {unused} of the replies were not used."
        console.report(Finding("note", "setting-no-effect", message, "None needed."))
    ending = session.ending or "out_of_replies"
    return {"turns": turns, "ending": ending, "reward": sum(session.rewards), "metrics": session.metrics}


def _as_turns(example: Example, turn: int, frames: Path | None) -> list[dict[str, Any]]:
    """Decodes each image as training would, and describes it by its size and, if it is saved, its file."""
    turns, count = [], 0
    for message in example.messages:
        names = []
        for media in replace(example, messages=(message,)).media:
            if media.kind == "image":
                image, count = load_image(media, example.origin), count + 1
                names.append(f"{image.width}x{image.height}")
                if frames:
                    frames.mkdir(parents=True, exist_ok=True)
                    image.save(path := frames / f"turn-{turn}-{count}.png")
                    names[-1] += f" {path}"
        turns.append({"role": message.role, "text": message.text, "images": names})
    return turns
