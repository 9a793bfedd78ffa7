"""`python -m vlm_grpo.train SETTINGS`, the form that torchrun starts."""

import sys

from vlm_grpo.cli.main import run

if __name__ == "__main__":
    run(["train", *sys.argv[1:]])
