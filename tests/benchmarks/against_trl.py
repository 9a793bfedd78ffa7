"""Seconds a step of TRL's GRPOTrainer and of vlm-grpo on the same work, each in its own process, and the floor.

    pip install -e '.[benchmark]' && python tests/benchmarks/against_trl.py A B C

Run it on an idle machine. references/performance.md has the method and the figures.
"""

import argparse
import json
import sys
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.benchmarks.sides import in_own_process
from tests.benchmarks.workloads import WORKLOADS

# Of weights, reference, gradients and optimizer state on a GPU, by whether the optimizer is in fp32.
BYTES_A_PARAMETER = {"ours": {True: 20, False: 14}, "trl": {True: 18, False: 10}}
FP32_OPTIMIZER_GB = 100  # what a card needs for both sides of G
# What our trainer does for itself on the CPU: freed memory is kept, in huge pages.
KEPT_HEAP = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}


def summary(runs):
    """A run's first step is a warm-up."""
    counted = [phases for run in runs for phases in run["phases"][1:]]
    phases = {name: median(one[name] for one in counted) for name in counted[0]}
    return {
        "median_seconds": phases["step"],
        "seconds": [seconds for run in runs for seconds in run["seconds"]],
        "phases": phases,
        "peak_gb": max(run["peak_gb"] for run in runs),
        "setup": runs[0]["setup"],
    }


def compare(name, folder, arguments):
    workload, steps = WORKLOADS[name], arguments.steps
    work = in_own_process("ready", workload, folder, steps=steps + 2)
    if workload.on_gpu:
        has_room = work["device_gb"] >= FP32_OPTIMIZER_GB
        precision = arguments.optimizer or ("fp32" if has_room else "bf16")
        workload = replace(workload, fp32_optimizer=precision == "fp32")
    # Ours runs before TRL and after, so that a drift in the machine's speed reaches both.
    ours, sides = [in_own_process("ours", workload, folder, steps=steps + 2)], {}
    if not arguments.without_trl:
        heap = {} if workload.on_gpu or arguments.trl_default_heap else KEPT_HEAP
        sides["trl"] = summary([in_own_process("trl", workload, folder, heap, steps=steps, options=arguments.trl)])
        ours.append(in_own_process("ours", workload, folder, steps=steps + 2))
    sides["ours"] = summary(ours) | {"sampler_gap": max(run["sampler_gap"] for run in ours)}
    for side, found in sides.items() if workload.on_gpu else ():
        state_gb = work["parameters"] * BYTES_A_PARAMETER[side][workload.fp32_optimizer] / 1e9
        found["above_state_gb"] = found["peak_gb"] - state_gb
    rates = [one for run in ours for one in run["rates"][1:]]
    rate = {kind: median(one[kind] for one in rates) for kind in ("operations", "bytes")}
    floor, seconds = sum(work[kind] / rate[kind] for kind in rate), sides["ours"]["median_seconds"]
    return {
        "workload": name,
        **({"speedup": sides["trl"]["median_seconds"] / seconds} if "trl" in sides else {}),
        "times_the_floor": seconds / floor,
        **sides,
        "floor": {"seconds": floor, "gflops": rate["operations"] / 1e9, "gb_a_second": rate["bytes"] / 1e9},
        "work": work,
        "versions": {
            package: version(package) for package in ("transformers", "torch", *(sides.keys() & {"trl"}))
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS, help="one line of JSON is printed for each")
    parser.add_argument("--steps", type=int, default=4, help="of TRL, with one warm-up; ours takes two more")
    parser.add_argument("--trl", type=json.loads, default={}, help="further arguments of GRPOConfig, as JSON")
    parser.add_argument("--trl_default_heap", action="store_true", help="slower, and takes less memory")
    parser.add_argument("--optimizer", choices=("fp32", "bf16"), help="on a GPU. Default: fp32 where it fits")
    parser.add_argument("--without_trl", action="store_true", help="only ours and the floor")
    arguments = parser.parse_args()
    if arguments.steps < 2:
        parser.error("--steps must be at least 2")
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(compare(name, Path(folder), arguments)), flush=True)


if __name__ == "__main__":
    main()
