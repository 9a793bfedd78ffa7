"""Laying a task out beside an installed skill, and judging what a model left there."""

import hashlib
import json
from pathlib import Path

from vlm_grpo.core.findings import Failure, describe

from tests.skill_evals import inputs, launches, outcomes, own_files
from tests.skill_evals.task import Task, Unmet, inside, require

TASKS = {
    name.lower().replace("_", "-"): task
    for module in (launches, inputs, outcomes, own_files)
    for name, task in vars(module).items()
    if isinstance(task, Task)
}
_PROMPT = """\
You are a coding assistant. Your working directory is {work}. {manual} This machine has a small CPU and no GPU;
download and install nothing, and contact no other machine. The user is away, so finish without asking.
The user wrote:

{request}"""
_WITH_SKILL = "One skill is installed: {}. Read nothing outside those two folders, except what its commands print."
_WITH_HELP = (
    "The user's trainer is the command `vlm-grpo`, and its only manual is `--help`. Read nothing outside the "
    "working directory, except what its commands print. Do not read its source, and do not run `vlm-grpo skill`."
)


def prepare(name, folder, has_skill=True):
    """Returns the prompt. The skill belongs in folder/skills."""
    task, work = TASKS[name], folder / "work"
    work.mkdir(parents=True)
    with inside(work):
        task.lay_out()
        kept = {str(path): _digest(path) for glob in task.kept for path in Path().glob(glob) if path.is_file()}
    (folder / "trial.json").write_text(json.dumps({"task": name, "kept": kept}))
    manual = _WITH_SKILL.format(folder / "skills/vlm-grpo/SKILL.md") if has_skill else _WITH_HELP
    return _PROMPT.format(work=work, manual=manual, request=task.request)


def complaint(folder):
    """Why the trial failed, or None."""
    trial = json.loads((folder / "trial.json").read_text())
    with inside(folder / "work"):
        try:
            for name, digest in trial["kept"].items():
                require(_digest(Path(name)) == digest, f"{name} was changed")
            TASKS[trial["task"]].check()
        except (Unmet, Failure, OSError, ValueError) as error:
            return describe(error, 1000)
    return None


def _digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()
