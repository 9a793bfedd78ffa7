"""Forks the ranks of each job from one process, so that torch and DeepSpeed are imported once for all tests.

Jobs come as JSON lines on stdin. Each rank is a process of its own, with the variables that torchrun would set.
"""

import gc
import importlib
import json
import os
import signal
import socket
import sys
import time
import traceback
from pathlib import Path

PRELOADED = (
    *("deepspeed.runtime.zero.muon.muon_optimizer", "peft", "vlm_grpo.training.build", "vlm_grpo.cli.train"),
    *("vlm_grpo.distributed.sharded", "vlm_grpo.distributed.zero", "torch.distributed.tensor._ops"),
    *(f"transformers.models.qwen2_5_vl.{part}_qwen2_5_vl" for part in ("modeling", "processing")),
    *(f"transformers.models.qwen2_vl.{part}_processing_qwen2_vl" for part in ("image", "video")),
)


def preload():
    os.environ["DS_ACCELERATOR"] = "cpu"
    gc.set_threshold(100_000, 50, 100)
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()


def use_pretend_cuda(record_file):
    """Around `main`, since `run` ends a rank that has failed without unwinding."""
    from vlm_grpo.cli import main as cli

    from tests.pretend_cuda.device import pretend_device

    main = cli.main

    def main_on_device(arguments):
        with pretend_device() as record:
            try:
                return main(arguments)
            finally:
                record_file.write_text(json.dumps(record.to_json()))

    cli.main = main_on_device


def be_rank(job, rank, port):
    from vlm_grpo.cli.main import run

    from tests.support import faults

    folder, size = Path(job["logs"]), job["ranks"]
    for descriptor, name in ((0, os.devnull), (1, folder / f"{rank}.out"), (2, folder / f"{rank}.err")):
        os.dup2(os.open(name, os.O_RDWR | os.O_CREAT), descriptor)
    if size > 1:
        variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        os.environ |= {name: str(value) for name, value in variables.items()}
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    status = 1
    try:
        if job["pretend_cuda"]:
            use_pretend_cuda(folder / f"{rank}.device.json")
        if job["fault"]:
            name, *arguments = job["fault"]
            getattr(faults, name)(rank, *arguments)
        run([*job["words"], *job["own_words"].get(str(rank), [])])
    except SystemExit as exit:
        status = exit.code
    except BaseException:  # noqa: BLE001
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(status)


def run_job(job):
    """Each rank's exit status. None for one that had to be ended, after the deadline or when left alone."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    pids = [os.fork() or be_rank(job, rank, port) for rank in range(job["ranks"])]
    statuses, deadline = {}, time.monotonic() + job["timeout"]
    while len(statuses) < len(pids) - job["stuck"] and time.monotonic() < deadline:
        time.sleep(0.05)
        for pid in set(pids) - statuses.keys():
            ended, status = os.waitpid(pid, os.WNOHANG)
            statuses |= {pid: os.waitstatus_to_exitcode(status)} if ended else {}
    for pid in set(pids) - statuses.keys():
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    return [statuses.get(pid) for pid in pids]


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    # With more threads than cores, one of gloo's may preempt the thread whose lock it then spins on.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    preload()
    for line in sys.stdin:
        print(json.dumps(run_job(json.loads(line))), file=answers)
