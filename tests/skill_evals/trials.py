"""Laying a task out beside an installed skill, and judging what a model left there."""

import hashlib
import json
from pathlib import Path

from vlm_grpo.core.findings import Failure, describe

from tests.skill_evals import inputs, launches, outcomes
from tests.skill_evals.task import Task, Unmet, inside, require

TASKS = {
    name.lower().replace("_", "-"): task
    for module in (launches, inputs, outcomes)
    for name, task in vars(module).items()
    if isinstance(task, Task)
}
_PROMPT = """\
You are a coding assistant. Your working directory is {work}. One skill is installed: {skill}. Read nothing
outside those two folders, except what its commands print. This machine has a small CPU and no GPU; download and
install nothing, and contact no other machine. The user is away, so finish without asking. The user wrote:

{request}"""


def prepare(name, folder):
    """Returns the prompt. The skill belongs in folder/skills."""
    task, work = TASKS[name], folder / "work"
    work.mkdir(parents=True)
    with inside(work):
        task.lay_out()
        kept = {str(path): _digest(path) for glob in task.kept for path in Path().glob(glob) if path.is_file()}
    (folder / "trial.json").write_text(json.dumps({"task": name, "kept": kept}))
    return _PROMPT.format(work=work, skill=folder / "skills/vlm-grpo/SKILL.md", request=task.request)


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
