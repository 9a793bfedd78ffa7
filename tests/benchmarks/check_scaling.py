"""Seconds and peak memory of `vlm-grpo check --data_only` as the rows grow. Run it on an idle machine."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# The reward worker is a child process, so its peak is added to the command's own.
MEASURED = """
import resource, sys
from vlm_grpo.cli.main import main
status = main(sys.argv[1:])
print(sum(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)))
sys.exit(status)
"""


def measure(rows, folder):
    path = Path(folder, f"{rows}.jsonl")
    with path.open("w") as stream:
        for n in range(rows):
            turns = [{"from": "human", "value": f"What is {n} + {n % 97}?"}, {"from": "gpt", "value": n + n % 97}]
            stream.write(json.dumps({"id": n, "conversations": turns}) + "\n")
    start = time.perf_counter()
    command = [sys.executable, "-c", MEASURED, "check", "--data_only", "--data_file_paths", path]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    seconds = time.perf_counter() - start
    assert f"{rows:,} usable" in output
    return {
        "rows": rows,
        "seconds": seconds,
        "us_a_row": seconds / rows * 1e6,
        "peak_mb": int(output.split()[-1]) / 1e3,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[100_000, 300_000, 1_000_000])
    with tempfile.TemporaryDirectory() as name:
        for count in parser.parse_args().rows:
            print(json.dumps(measure(count, name)), flush=True)
