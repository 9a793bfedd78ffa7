"""Ray, vLLM and DeepSpeed report usage and probe outside addresses, so tests give them loopback alone."""

import os
import shutil
import subprocess
from functools import cache

import pytest

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}
_UNSHARE = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]


@cache
def _has_namespaces():
    return bool(shutil.which("unshare") and shutil.which("ip")) and not subprocess.call([*_UNSHARE, "true"])


def isolated(command):
    """The command, in a network namespace of its own. It keeps the process id."""
    if not _has_namespaces():
        pytest.skip("needs a network namespace: unshare and iproute2")
    variables = [f"{name}={value}" for name, value in QUIET.items()]
    return [*_UNSHARE, "sh", "-c", 'ip link set lo up && exec env "$@"', "-", *variables, *map(str, command)]
