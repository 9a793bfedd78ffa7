"""Workload A's time by the size of the group, and its memory by step, on replies of 8 tokens.

python tests/benchmarks/growth.py groups
python tests/benchmarks/growth.py memory
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.benchmarks.sides import in_own_process
from tests.benchmarks.workloads import WORKLOADS, prepare


def seconds_by_group(folder, steps):
    for group in (4, 8, 16, 32):
        run = in_own_process("ours", replace(WORKLOADS["A"], group=group), folder, steps=steps)
        yield {"group": group, "median_seconds": median(run["seconds"][1:]), "peak_gb": run["peak_gb"]}


def memory_by_step(folder, steps):
    peaks = in_own_process("ours", replace(WORKLOADS["A"], tokens=8), folder, steps=steps)["host_peaks_gb"]
    for step in sorted({max(1, steps * part // 20) for part in (1, 2, 5, 10, 15, 20)}):
        yield {"step": step, "peak_gb": peaks[step - 1]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=("groups", "memory"))
    parser.add_argument("--steps", type=int, help="default: 6 for each group size, and 200 for memory")
    arguments = parser.parse_args()
    measure, steps = {"groups": (seconds_by_group, 6), "memory": (memory_by_step, 200)}[arguments.measure]
    with tempfile.TemporaryDirectory() as folder:
        prepare(WORKLOADS["A"], Path(folder), steps := arguments.steps or steps)
        for row in measure(Path(folder), steps):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
