"""The memory of this machine."""

import os
from pathlib import Path


def host_memory_bytes() -> int:
    """In a container, this is the container's limit."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if os.access(limit, os.R_OK) and limit.read_text().strip().isdigit():
            memory = min(memory, int(limit.read_text()))
    return memory
