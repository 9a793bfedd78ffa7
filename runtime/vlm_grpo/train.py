"""The entry point for torchrun: `python -m vlm_grpo.train SETTINGS`."""

import sys

from vlm_grpo.cli.main import run

if __name__ == "__main__":
    run(["train", *sys.argv[1:]])
