"""The real vLLM on the CPU, in the environment that tests/vllm_cpu/make_env.sh makes."""

import multiprocessing
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.network import isolated
from tests.support.running import ROOT

KEY = "key-of-the-servers"
IMAGES = {"max_pixels": 64 * 96}  # the servers of the tests are started with these


def vllm_bin():
    """The folder of that environment's `python` and `vllm`."""
    folder = Path(os.environ.get("VLM_GRPO_VLLM_ENV") or ROOT / ".venv-vllm").absolute()
    if not (folder / ".installed").exists():
        pytest.skip("needs the vLLM environment: run tests/vllm_cpu/make_env.sh .venv/bin/python")
    return folder / "bin"


def with_vllm(*command):
    """The command, with that environment first on PATH and loopback alone.

    Nothing outside can reach into its network, so a server and its clients must start from one command.
    """
    variables = {
        "PATH": f"{vllm_bin()}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT / "runtime", ROOT, ROOT / "tests/vllm_cpu/src"))),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a server then needs two processes, not three
        "PYTHONDONTWRITEBYTECODE": "",  # it was installed uncompiled, and only a small part is ever imported
        "VLLM_CACHE_ROOT": vllm_bin().parent / "cache",
    }
    return isolated([*(f"{name}={value}" for name, value in variables.items()), *command])


def pytest_with_vllm(tmp_path, *arguments):
    """The exit status of pytest in that environment. Nothing that it starts is left running."""
    options = ["-v", "--durations=10", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/cases"]
    command = with_vllm("python", "-m", "pytest", *options, *arguments)
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as cases:
        try:
            return cases.wait(timeout=1800)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(cases.pid, signal.SIGKILL)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_healthy(url, is_running, seconds=600):
    deadline = time.monotonic() + seconds
    while is_running() and time.monotonic() < deadline:
        try:
            httpx.get(f"{url}/health", trust_env=False).raise_for_status()
        except httpx.HTTPError:
            time.sleep(0.3)
        else:
            return
    raise AssertionError(f"The server at {url} did not come up.")


class Server:
    """`vllm serve`, forked to save its imports."""

    def __init__(self, command_line):
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        words = shlex.split(f"VLLM_API_KEY={KEY} {command_line} --port {port}")
        self._process = multiprocessing.get_context("fork").Process(target=self._serve, args=(words,))
        self._process.start()

    @staticmethod
    def _serve(words):
        from vllm.entrypoints.cli.main import main

        os.environ.update(word.split("=") for word in words[: words.index("vllm")])
        sys.argv = words[words.index("vllm") :]
        main()

    def wait(self):
        wait_until_healthy(self.url, self._process.is_alive)

    def kill(self):
        if self._process.is_alive():
            parent = psutil.Process(self._process.pid)
            for process in [parent, *parent.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.join()
