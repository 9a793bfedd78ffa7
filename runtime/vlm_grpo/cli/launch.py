import shlex
import shutil
import sys
from pathlib import Path

from vlm_grpo.cli import train
from vlm_grpo.cli.command import resolve_and_report
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Outcome


def help_text() -> str:
    return """\
usage: vlm-grpo launch [--execute] [--json] SETTINGS

Check the settings, rows, images and reward files without loading a model, then print the shell-quoted training
command. With --execute, also start the training. scripts/launch_grpo_jsonl.sh is a wrapper for `vlm-grpo launch`.
`vlm-grpo train --help` lists the settings."""


def run(arguments: list[str], console: Console) -> Outcome:
    settings = [argument for argument in arguments if argument != "--execute"]
    command = shlex.join([*_program(), "train", *settings])
    if "--execute" in arguments:
        console.say(command)
        return train.run(settings, console)  # `train` starts with the same checks
    from vlm_grpo.training.session import checked_inputs

    with checked_inputs(resolve_and_report(settings, console), console) as inputs:
        console.say(
            f"{len(inputs.rows.training):,} rows are usable. To check the model too, run `vlm-grpo check`."
        )
        console.say("Add --execute to run this command.")
    return Outcome(command, {"command": command})


def _program() -> list[str]:
    """Returns `vlm-grpo` only if the program of that name on PATH belongs to this installation."""
    found = shutil.which("vlm-grpo")
    if found and Path(found).parent == Path(sys.executable).parent:
        return ["vlm-grpo"]
    return [sys.executable, "-m", "vlm_grpo"]
