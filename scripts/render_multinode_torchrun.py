#!/usr/bin/env python3
"""Check a host map, and print each node's torchrun command or an sbatch file. --help says more."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    # This interpreter if it has the runtime, or else the one that the shell scripts would take.
    script = 'source "$0" && exec_runtime "$@"'
    common = str(Path(__file__).resolve().with_name("_common.sh"))
    program = [sys.executable, "-m", "vlm_grpo"] if find_spec("vlm_grpo") else ["bash", "-c", script, common]
    os.execvp(program[0], [*program, "multinode", *sys.argv[1:]])
