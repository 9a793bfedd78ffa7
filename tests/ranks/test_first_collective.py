"""The first all-reduce between the devices. On the CPU it uses gloo, and a mock simulates a broken network."""

import json
import subprocess
import sys

import pytest

from tests.support.network import isolated
from tests.support.running import flags

# Loading any weight would fail with another error, so `nccl-failed` shows that the collective ran first.
RANK = """
import os, sys, time
import torch.distributed as dist
from vlm_grpo.cli.main import run
from vlm_grpo.distributed import process_group
from vlm_grpo.distributed import watchdog

def refuse(tensor):
    raise dist.DistBackendError("NCCL error: unhandled system error")

fabrics = {"refuses": refuse, "hangs": lambda _: time.sleep(600), "corrupts": lambda tensor: tensor.zero_()}
dist.all_reduce = fabrics[sys.argv[1]]
process_group._MIN_CONNECT_SECONDS = 1 if sys.argv[1] == "hangs" else 300
watchdog._SUSPECT_SILENCE_SECONDS = 1
sys.modules["vlm_grpo.training.build"] = None
os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
run(sys.argv[2:])
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fabric", "problem"),
    [("refuses", "unhandled system error"), ("hangs", "no answer in 2 s"), ("corrupts", "sum is wrong")],
)
def test_a_broken_fabric_ends_the_run_before_the_model_is_loaded(run, fabric, problem):
    words = ["train", "--json", *flags(**run, ddp_timeout=12 if fabric == "hangs" else None)]
    command = isolated([sys.executable, "-c", RANK, fabric, *words])
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    (error,) = [finding for finding in json.loads(done.stdout)["findings"] if finding["level"] == "error"]
    assert (done.returncode, error["code"]) == (1, "nccl-failed"), done.stderr
    assert problem in error["message"] and "NCCL_SOCKET_IFNAME" in error["fix"]
