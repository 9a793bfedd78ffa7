"""The GPU tests, then workload G, within a time limit. A stage that fails does not stop the next.

For a machine without a network, run --collect on a connected one, and copy the checkout with its .gpu-wheels.
That machine needs torch, torchvision, numpy, pillow, pytest and hypothesis. Its environment is not changed.

The result is on_gpu.json, in $OUT or else in runs/. Other arguments go to against_trl.py.
Exit status: 0 every stage passed, 1 some did not, 3 there is no GPU.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / ".gpu-wheels"
# Large, and needed only for tables, Hub data sets, videos and EasyR1's DataProto.
LEFT_OUT = ("pyarrow", "datasets", "av", "tensordict")
ON_THE_MACHINE = ("torch", "torchvision", "numpy", "pillow", "sympy", "mpmath")  # torch brings the last two
# pip would fetch torch for the first two, and for num2words the parser of its command line, which has no wheel.
WITHOUT_DEPENDENCIES = ("peft", "accelerate", "num2words")
FURTHER = ("accelerate", "psutil", "pip")  # peft needs the first two
PLATFORMS = [f"manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_24", "_2_17", "2014", "1")]
TESTS_SHARE = 0.3  # of the time limit, at most
CLOSING_SECONDS = 10  # to stop a stage, remove the model and write the result
MACHINE = """
import json, platform, torch
found = {"python": platform.python_version(), "torch": torch.__version__, "cuda": torch.version.cuda, "gpus": []}
if torch.cuda.is_available():
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    found["gpus"] = [{"name": card.name, "memory_gb": card.total_memory / 1e9} for card in cards]
    found["cudnn"] = torch.backends.cudnn.version()
print(json.dumps(found))
"""


def name_of(requirement):
    return re.match(r"[\w-]+", requirement)[0]


def requirements():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [one for one in declared if name_of(one) not in (*LEFT_OUT, *ON_THE_MACHINE)] + list(FURTHER)


def collect(folder, python_version):
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    download += [f"--python-version={python_version}", *(f"--platform={platform}" for platform in PLATFORMS)]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as fresh:
        alone = [one for one in requirements() if name_of(one) in WITHOUT_DEPENDENCIES]
        subprocess.run([*download, "--dest", fresh, "--no-deps", *alone], check=True)
        subprocess.run(
            [*download, "--dest", fresh, *(one for one in requirements() if one not in alone)], check=True
        )
        for wheel in Path(fresh).iterdir():
            if (name := wheel.name.partition("-")[0]).lower() not in ON_THE_MACHINE:
                for older in folder.glob(f"{name}-*.whl"):  # pip cannot install two versions of a package
                    older.unlink()
                wheel.rename(folder / wheel.name)
    sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
    print(f"{len(sizes)} wheels for Python {python_version}, {sum(sizes) / 1e6:.1f} MB, are in {folder}")


def files_with_gpu_tests():
    """Only these are collected: other test files import packages that the machine may lack."""
    return [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if re.search(r"mark\.gpu", path.read_text())]


class Stages:
    """Runs commands before a deadline, and rewrites the result file after each."""

    def __init__(self, seconds, scratch, path):
        self.started, self.scratch, self.path = time.monotonic(), scratch, path
        self.deadline = self.started + seconds - CLOSING_SECONDS
        self.result = {"ok": False, "stages": {}}
        paths = [ROOT / "runtime", scratch / "packages", *filter(None, [os.environ.get("PYTHONPATH")])]
        self.environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(str, paths)),
            "PYTHONUNBUFFERED": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # or every stage would compile the wheels' modules again
            "HF_HUB_OFFLINE": "1",
            "PIP_CONFIG_FILE": os.devnull,  # its constraints are for the machine's own environment
            "TMPDIR": str(scratch),  # a stage that is stopped leaves nothing behind
        }
        self.record()

    @property
    def seconds_left(self):
        return max(0, self.deadline - time.monotonic())

    def run(self, name, *arguments, share_of_time=1):
        """Runs this interpreter, and returns what it printed on stdout."""
        print(f"== {name}", flush=True)
        started, logs = time.monotonic(), [self.scratch / f"{name}.{stream}" for stream in ("out", "err")]
        with logs[0].open("w") as out, logs[1].open("w") as err:
            options = {"cwd": ROOT, "env": self.environment, "start_new_session": True}
            process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=out, stderr=err, **options)
        try:
            outcome = "failed" if process.wait(self.seconds_left * share_of_time) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            with suppress(ProcessLookupError):  # nothing that it started may keep the GPU
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        out, err = (log.read_text(errors="replace") for log in logs)
        seconds, log = round(time.monotonic() - started, 1), (err + out).splitlines()[-2000:]
        self.result["stages"][name] = {"outcome": outcome, "seconds": seconds, "log": log}
        self.record()
        print(*log[-30:], f"{name}: {outcome}, {seconds} s", sep="\n", flush=True)
        return out

    def record(self, **fields):
        self.result |= fields | {"seconds": round(time.monotonic() - self.started, 1)}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(json.dumps(self.result, indent=1) + "\n")


def last_object(output):
    """Libraries may print on stdout too."""
    lines = [line for line in output.splitlines() if line.startswith('{"')]
    return json.loads(lines[-1]) if lines else None


def count_tests(report):
    if not report.exists():
        return None
    counts = ElementTree.parse(report).find("testsuite").attrib
    return {name: int(counts[name]) for name in ("tests", "failures", "errors", "skipped")}


def run_stages(stages, options, benchmark_arguments):
    """Returns the exit status."""
    if options.wheels and (wheels := sorted(options.wheels.glob("*.whl"))):
        (pip,) = options.wheels.glob("pip-*.whl")  # the machine may have none
        offline = ["--isolated", "install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
        stages.run("install", pip / "pip", *offline, "--target", stages.scratch / "packages", *wheels)
    machine = last_object(stages.run("machine", "-c", MACHINE, share_of_time=0.2))
    stages.record(machine=machine, on_cpu=options.cpu)
    if machine and not machine["gpus"] and not options.cpu:
        print("torch finds no CUDA GPU here. scripts/env_check.py says why; --cpu rehearses.", file=sys.stderr)
        return 3
    report = stages.scratch / "tests.xml"
    pytest = ["-m", "pytest", "-m", "gpu", "-v", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}"]
    stages.run(
        "tests", *pytest, "--continue-on-collection-errors", *files_with_gpu_tests(), share_of_time=TESTS_SHARE
    )
    stages.record(tests=count_tests(report))
    limit = f"--seconds={max(1, stages.seconds_left - CLOSING_SECONDS):.0f}"
    script, workload = ROOT / "tests/benchmarks/against_trl.py", "g" if options.cpu else "G"
    stages.record(benchmark=last_object(stages.run("benchmark", script, workload, limit, *benchmark_arguments)))
    stages.record(ok=all(stage["outcome"] == "passed" for stage in stages.result["stages"].values()))
    return int(not stages.result["ok"])


def main():
    parser = argparse.ArgumentParser(
        "on_gpu.sh", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--collect",
        nargs="?",
        const="3.12",
        metavar="PYTHON",
        help="only download wheels, for x86-64 and Python 3.12",
    )
    parser.add_argument("--wheels", type=lambda text: Path(text).resolve(), default=WHEELS, help="their folder")
    parser.add_argument(
        "--without_wheels", dest="wheels", action="store_const", const=None, help="use only what is installed"
    )
    parser.add_argument("--cpu", action="store_true", help="rehearse: the GPU tests skip, and G is in miniature")
    parser.add_argument("--seconds", type=float, default=480, help="the time limit. Default: 480")
    options, benchmark_arguments = parser.parse_known_args()
    if options.collect:
        if benchmark_arguments or options.cpu or not options.wheels:
            parser.error("--collect takes only --wheels")
        collect(options.wheels, options.collect)
        return 0
    if options.wheels not in (WHEELS, None) and not any(options.wheels.glob("*.whl")):
        parser.error(f"{options.wheels} has no wheels; --collect downloads them")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the stage is stopped too
    path = Path(os.environ.get("OUT") or ROOT / "runs").resolve() / "on_gpu.json"
    with tempfile.TemporaryDirectory() as scratch:
        status = run_stages(Stages(options.seconds, Path(scratch), path), options, benchmark_arguments)
    print(f"The result is in {path}")
    return status


if __name__ == "__main__":
    sys.exit(main())
