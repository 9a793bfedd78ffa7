"""The memory of this machine."""

import os
import re
from pathlib import Path

# The line in /proc/self/cgroup, the folder, the file with the limit, and the memory that cannot be freed.
_CGROUP_VERSIONS = (
    ("0:", "/sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    (r"\d+:memory", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def host_memory_bytes() -> int:
    """In a container, this is the container's limit."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if os.access(limit, os.R_OK) and limit.read_text().strip().isdigit():
            memory = min(memory, int(limit.read_text()))
    return memory


def available_host_bytes() -> int:
    """The memory that this process could still take. A container or a Slurm job has its own limit, as a cgroup."""
    import psutil  # `env` imports this module before any package is installed

    available, listing = psutil.virtual_memory().available, Path("/proc/self/cgroup")
    groups = listing.read_text() if listing.exists() else ""
    for line, root, limit_name, used_names in _CGROUP_VERSIONS:
        for own in re.findall(rf"(?m)^{line}:/(.*)$", groups):
            for file in (Path(root, part, limit_name) for part in (own, *Path(own).parents)):
                if file.exists() and (limit := file.read_text().strip()).isdigit():
                    stat = file.with_name("memory.stat")
                    used = dict(one.split() for one in stat.read_text().splitlines()) if stat.exists() else {}
                    available = min(available, int(limit) - sum(int(used.get(name, 0)) for name in used_names))
    return int(available)
