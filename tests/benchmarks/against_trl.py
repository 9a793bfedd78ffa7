"""Seconds a step of TRL's GRPOTrainer and of vlm-grpo on the same work, each in its own process, and the floor.

    pip install -e '.[benchmark]' && python tests/benchmarks/against_trl.py A B C

Where TRL is not installed, our own plain path is the baseline. Run it on an idle machine.
references/performance.md has the method and the figures.
"""

import argparse
import importlib.util
import json
import math
import os
import sys
import tempfile
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.benchmarks.sides import JobFailed, in_own_process
from tests.benchmarks.workloads import WORKLOADS

# Of weights, reference, gradients and optimizer state on a GPU, by whether the optimizer is in fp32.
BYTES_A_PARAMETER = {"ours": {True: 20, False: 14}, "plain": {True: 20, False: 14}, "trl": {True: 18, False: 10}}
FP32_OPTIMIZER_GB = 100  # what a card needs for both sides of G
# What our trainer does for itself on the CPU: freed memory is kept, in huge pages.
KEPT_HEAP = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
# And on CUDA.
EXPANDABLE_SEGMENTS = {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
ALLOCATOR_VARIABLES = {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}
BASELINES = {
    "trl": "TRL's GRPOTrainer",
    "plain": "vlm-grpo's own plain path (--share_prompt false), since TRL is not installed",
    None: "none (--without_trl)",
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
    """A job that fails or runs out of time is listed in `failures`, and the others still run."""
    workload, steps, failures = WORKLOADS[name], arguments.steps, []
    deadline = time.monotonic() + (arguments.seconds or math.inf)

    def run(job, share_of_time, environment=None, **values):
        seconds = max(0, deadline - time.monotonic()) * share_of_time if arguments.seconds else None
        try:
            return in_own_process(job, workload, folder, environment, seconds, **values)
        except JobFailed as failure:
            print(failure, file=sys.stderr)
            failures.append(str(failure))
            return failure.partial

    has_trl = not arguments.without_trl and importlib.util.find_spec("trl") is not None
    baseline = "trl" if has_trl else None if arguments.without_trl else "plain"
    packages = ("transformers", "torch", *(["trl"] if has_trl else []))
    result = {"workload": name, "baseline": BASELINES[baseline], "failures": failures}
    result["versions"] = {package: version(package) for package in packages}
    print(f"The baseline is {BASELINES[baseline]}.", file=sys.stderr)
    if not (work := run("ready", 0.5, steps=steps + 2)):
        return result
    if workload.on_gpu:
        has_room = work["device_gb"] >= FP32_OPTIMIZER_GB
        precision = arguments.optimizer or ("fp32" if has_room else "bf16")
        workload = replace(workload, fp32_optimizer=precision == "fp32")
    # Ours runs before the baseline and after, so that a drift in the machine's speed reaches both.
    started = time.monotonic()
    runs = {"ours": [run("ours", 0.6 if baseline else 1, steps=steps + 2)]}
    took = time.monotonic() - started
    if baseline == "trl":
        on_cpu = {} if arguments.trl_default_heap else KEPT_HEAP
        allocator = {} if ALLOCATOR_VARIABLES & os.environ.keys() else EXPANDABLE_SEGMENTS
        runs["trl"] = [run("trl", 1, allocator if workload.on_gpu else on_cpu, steps=steps, options=arguments.trl)]
    elif baseline:
        runs["plain"] = [run("plain", 1, steps=steps)]
    if baseline and not failures and deadline - time.monotonic() > 1.5 * took:
        runs["ours"].append(run("ours", 1, steps=steps + 2))
    if arguments.untuned:
        runs["untuned"] = [run("untuned", 1, steps=steps + 2)]
    runs = {side: done for side, tried in runs.items() if (done := list(filter(None, tried)))}
    return result | figures(workload, work, runs) | {"work": work}


def figures(workload, work, runs):
    sides = {side: summary(done) for side, done in runs.items()}
    for side, found in sides.items() if workload.on_gpu else ():
        state_gb = work["parameters"] * BYTES_A_PARAMETER[side][workload.fp32_optimizer] / 1e9
        found["above_state_gb"] = found["peak_gb"] - state_gb
    if "ours" not in sides:
        return sides
    sides["ours"]["sampler_gap"] = max(run["sampler_gap"] for run in runs["ours"])
    rates = [one for run in runs["ours"] for one in run["rates"][1:]]
    rate = {kind: median(one[kind] for one in rates) for kind in ("operations", "bytes")}
    floor, seconds = sum(work[kind] / rate[kind] for kind in rate), sides["ours"]["median_seconds"]
    ratios = {"trl": "speedup", "plain": "speedup_over_plain"}
    return {
        **{key: sides[side]["median_seconds"] / seconds for side, key in ratios.items() if side in sides},
        **(
            {"untuned_speedup": sides["trl"]["median_seconds"] / sides["untuned"]["median_seconds"]}
            if {"trl", "untuned"} <= sides.keys()
            else {}
        ),
        "times_the_floor": seconds / floor,
        **sides,
        "floor": {"seconds": floor, "gflops": rate["operations"] / 1e9, "gb_a_second": rate["bytes"] / 1e9},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS, help="one line of JSON is printed for each")
    parser.add_argument(
        "--steps", type=int, default=4, help="of the baseline, with one warm-up; ours takes two more"
    )
    parser.add_argument("--trl", type=json.loads, default={}, help="further arguments of GRPOConfig, as JSON")
    parser.add_argument("--trl_default_heap", action="store_true", help="slower, and takes less memory")
    parser.add_argument("--optimizer", choices=("fp32", "bf16"), help="on a GPU. Default: fp32 where it fits")
    parser.add_argument("--without_trl", action="store_true", help="only ours and the floor")
    parser.add_argument("--untuned", action="store_true", help="also time ours without the code in models/cpu")
    parser.add_argument("--seconds", type=float, help="a time limit for each workload. Steps taken by then count")
    arguments = parser.parse_args()
    if arguments.untuned and any(WORKLOADS[name].on_gpu for name in arguments.workloads):
        parser.error("--untuned is for the CPU's workloads")
    if arguments.steps < 2:
        parser.error("--steps must be at least 2")
    if (arguments.trl or arguments.trl_default_heap) and (
        arguments.without_trl or not importlib.util.find_spec("trl")
    ):
        parser.error("--trl and --trl_default_heap need TRL")
    status = 0
    for name in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            result = compare(name, Path(folder), arguments)
        print(json.dumps(result), flush=True)
        status |= bool(result["failures"])
    return status


if __name__ == "__main__":
    sys.exit(main())
