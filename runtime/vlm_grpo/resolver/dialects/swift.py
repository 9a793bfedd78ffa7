"""ms-swift's `--external_plugins`: files that register reward classes, which `--reward_funcs` then names."""

import os
import re
from pathlib import Path

from vlm_grpo.config.fields import Words
from vlm_grpo.core.files import read_text
from vlm_grpo.core.findings import Finding
from vlm_grpo.resolver.dialects.keys import typed
from vlm_grpo.resolver.layers import Layers
from vlm_grpo.rewards.catalog import REWARD_NAMES, plugin_name

_NAME = "external_plugins"


def translate_external_plugins(layers: Layers) -> None:
    """Turns each registered name into FILE.py:name. The files are not run here."""
    place = layers.place(_NAME)
    files = typed(layers.values.pop(_NAME, None) or [], Words, place, "Pass the paths of Python files.")
    if not files:
        return
    texts = {file: read_text(Path(os.path.expanduser(file)), "plugin file") for file in files}
    rewards = typed(layers.values.get("reward_funcs") or [], Words, layers.place("reward_funcs"), "Pass names.")
    located = [_located(reward, texts) for reward in rewards]
    if located != rewards:
        layers.values["reward_funcs"] = located
    for file in files:
        if not any(reward.startswith(f"{file}:") for reward in located):
            message = f"The plugin {file} has no effect: reward_funcs names none of its rewards."
            fix = "Add its reward to --reward_funcs. Other kinds of plugin are not used."
            layers.findings.append(place.finding(Finding("warning", "setting-no-effect", message, fix)))


def _located(reward: str, texts: dict[str, str]) -> str:
    name = re.escape(reward)
    by_item, by_update = rf"\[\s*['\"]{name}['\"]\s*\]\s*=", rf"\.update\([^)]*\b{name}(['\"]\s*:|\s*=)"
    registration = re.compile(rf"(?m)^\s*orms({by_item}|{by_update})")
    files = [file for file, text in texts.items() if registration.search(text)]
    if not files and len(texts) == 1 and reward not in REWARD_NAMES and not plugin_name(reward):
        files = list(texts)  # the file may register the name in another way
    return f"{files[-1]}:{reward}" if files else reward
