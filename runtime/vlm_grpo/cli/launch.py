import shlex
import shutil
import sys
from pathlib import Path

from vlm_grpo.cli import train
from vlm_grpo.cli.command import Outcome, resolve_and_report
from vlm_grpo.tracking.console import Console


def help_text() -> str:
    return """\
usage: vlm-grpo launch [--execute] [--json] SETTINGS

Check the settings, rows, images and reward files without loading a model, then print the shell-quoted training
command. With --execute, run it. scripts/launch_grpo_jsonl.sh is this command.
`vlm-grpo train --help` lists the settings."""


def run(arguments: list[str], console: Console) -> Outcome:
    settings = [argument for argument in arguments if argument != "--execute"]
    command = shlex.join([*_program(), "train", *settings])
    if "--execute" in arguments:
        console.say(command)
        return train.run(settings, console)  # which makes the same checks first
    from vlm_grpo.session import checked_inputs

    with checked_inputs(resolve_and_report(settings, console), console) as inputs:
        console.say(
            f"{len(inputs.rows.training):,} rows are usable. `vlm-grpo check` would look at the model too."
        )
        console.say("Add --execute to run this command.")
    return Outcome(command, {"command": command})


def _program() -> list[str]:
    """The short name only when it means this installation."""
    found = shutil.which("vlm-grpo")
    if found and Path(found).parent == Path(sys.executable).parent:
        return ["vlm-grpo"]
    return [sys.executable, "-m", "vlm_grpo"]
