#!/usr/bin/env python3
"""Check a host map, and print each node's torchrun command or an sbatch file. See --help."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

if __name__ == "__main__":
    # Use this interpreter if it has vlm_grpo. Otherwise find vlm-grpo in the same way as the shell scripts.
    script = 'source "$0" && exec_runtime "$@"'
    common = str(Path(__file__).resolve().with_name("_common.sh"))
    program = [sys.executable, "-m", "vlm_grpo"] if find_spec("vlm_grpo") else ["bash", "-c", script, common]
    os.execvp(program[0], [*program, "multinode", *sys.argv[1:]])
