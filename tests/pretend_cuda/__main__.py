"""`python -m tests.pretend_cuda COMMAND FLAGS` is `vlm-grpo COMMAND FLAGS` on the pretend device.

The device's counts are printed on stderr. If the command fails, the exit status is the command's. Otherwise it is
1 if the command broke a rule of the device.
"""

import sys

from vlm_grpo.cli.main import main

from tests.pretend_cuda.device import pretend_device


def run(arguments):
    with pretend_device() as record:
        try:
            status = main(arguments)
        finally:
            counts = {**record.counts, "syncs": record.syncs.total(), "violations": record.violations.total()}
            print("Pretend device:", ", ".join(f"{name} {n}" for name, n in counts.items()), file=sys.stderr)
            for text, times in record.violations.items():
                print(f"  {text} ({times} times)", file=sys.stderr)
    return status or int(bool(record.violations))


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]))
