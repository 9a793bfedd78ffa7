"""Process setup: the command line of a helper process, CPU core counts and OpenMP spin-waiting."""

import math
import os
import sys
from pathlib import Path

# `python -c` puts the working directory first in sys.path, where a folder such as wandb/ would hide the real
# package. This code moves the working directory to the end. It also appends the folder that contains vlm_grpo,
# because that folder may be only on the parent process's sys.path.
_BOOT = """\
import importlib, sys
sys.path[:] = [entry for entry in sys.path if entry] + [sys.argv.pop(1), ""]
importlib.import_module(sys.argv.pop(1)).main()
"""


def python_command(module: str, *arguments: object) -> list[str]:
    """The command that runs the module's `main()`."""
    return [sys.executable, "-u", "-c", _BOOT, str(Path(__file__).parents[2]), module, *map(str, arguments)]


# The number of usable CPU cores.


_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores_of_rank(quota_file: Path = _QUOTA_FILE) -> int:
    """This rank's share of the machine's cores, or of its container's CPU quota."""
    quota, period = quota_file.read_text().split() if quota_file.is_file() else ("max", "")
    cores = usable_cores() if quota == "max" else min(usable_cores(), math.ceil(int(quota) / int(period)))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def is_under_torchrun() -> bool:
    return "WORLD_SIZE" in os.environ and "LOCAL_RANK" in os.environ


# How long torch's CPU threads wait for each other before they sleep.

# By default, a GNU OpenMP thread spins 300,000 times (some milliseconds) before it sleeps. If another process is
# busy, the spinning thread occupies the core needed by the thread that it is waiting for. This delay repeats for
# each of the thousands of operations in a step.
_SPIN_COUNT = "1000"


def limit_spin_waiting() -> None:
    """Call this before torch is first imported, when OpenMP reads the variable. Child processes inherit it."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPIN_COUNT)
