"""How many CPU cores there are to use."""

import math
import os
from pathlib import Path

_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores_of_rank(quota_file: Path = _QUOTA_FILE) -> int:
    """This rank's share of the machine's cores, or of its container's CPU quota."""
    quota, period = quota_file.read_text().split() if quota_file.is_file() else ("max", "")
    cores = usable_cores() if quota == "max" else min(usable_cores(), math.ceil(int(quota) / int(period)))
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
