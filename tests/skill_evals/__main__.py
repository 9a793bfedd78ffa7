"""Give a task to a model that has only the installed skill, and check the outcome. Run it from the checkout.

python -m tests.skill_evals prepare DIR [TASK ...]   lays each out in DIR/TASK, and prints its prompt
python -m tests.skill_evals check DIR [TASK ...]     prints PASS or FAIL for each; exits with 1 if any fails
"""

import argparse
import sys
from pathlib import Path

from vlm_grpo.tools.skill.bundle import NAME, bundle_files
from vlm_grpo.tools.skill.installing import carry_out, plan_install

from tests.skill_evals.trials import TASKS, complaint, prepare

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("action", choices=["prepare", "check"])
parser.add_argument("folder", metavar="DIR", type=lambda name: Path(name).resolve())
parser.add_argument("tasks", metavar="TASK", nargs="*", help=f"default: all of {', '.join(TASKS)}")
parser.add_argument("--without_skill", action="store_true", help="the model gets only the command's --help")
given = parser.parse_args()
if unknown := set(given.tasks) - set(TASKS):
    parser.error(f"no such task: {', '.join(unknown)}")
folders = {name: given.folder / name for name in given.tasks or TASKS}

if given.action == "prepare":
    if used := [str(folder) for folder in folders.values() if folder.exists()]:
        parser.error(f"a trial needs a fresh folder, and these exist: {', '.join(used)}")
    files = bundle_files()
    for name, folder in folders.items():
        skill = folder / "skills" / NAME
        if not given.without_skill:
            carry_out(plan_install(files, skill), files, skill)
        print(f"# {name}\n\n{prepare(name, folder, not given.without_skill)}\n")
else:
    complaints = {
        name: complaint(folder) if folder.exists() else "not prepared" for name, folder in folders.items()
    }
    for name, reason in complaints.items():
        print(f"FAIL {name}: {reason}" if reason else f"PASS {name}")
    sys.exit(any(complaints.values()))
