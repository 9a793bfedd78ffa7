"""torchrun for one node, in a process of its own. It says in a file how the ranks ended, not in a traceback."""

import json
import logging
import os
import shutil
import signal
import socket
import sys
from functools import partial
from pathlib import Path
from typing import Any

from vlm_grpo.children import python_command
from vlm_grpo.files import write_atomically
from vlm_grpo.findings import describe
from vlm_grpo.launch.job import Seat, through_torchrun
from vlm_grpo.launch.network import bracketed, family_of
from vlm_grpo.launch.node import AGENT_FILE, JOB_FILE, kill_ranks


def main() -> None:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    folder, launcher = Path(sys.argv[1]), int(sys.argv[2])
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    # torchrun would kill the ranks 30 s after a signal. The launcher stops them, and waits for their save.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, partial(_pass_on, launcher))
    ending: dict[str, Any] = {}
    try:
        _torchrun(Seat(**json.loads((folder / JOB_FILE).read_bytes())["seat"]), folder)
    except ChildFailedError as error:
        ending["exit_codes"] = {rank: failure.exitcode for rank, failure in error.failures.items()}
    except SignalException as stop:
        ending["signal"] = int(stop.sigval)
    except (OSError, RuntimeError) as error:  # torch's errors of the rendezvous are RuntimeErrors
        ending["error"] = describe(error, 300)
    write_atomically(folder / AGENT_FILE, json.dumps(ending))
    if os.getppid() != launcher:  # it was killed, so nobody else will tidy up
        kill_ranks(folder)
        shutil.rmtree(folder)


def _pass_on(launcher: int, number: int, _frame: object) -> None:
    if os.getppid() == launcher:
        os.kill(launcher, number)


def _torchrun(seat: Seat, folder: Path) -> None:
    from torch.distributed import run

    store = _store(seat) if seat.node_rank == 0 else None
    options = {
        "nnodes": seat.nodes,
        "nproc_per_node": seat.ranks,
        "node_rank": seat.node_rank,
        "master_addr": bracketed(seat.master_addr),
        "master_port": store.port if store else seat.master_port,
        "log_dir": folder / "torchrun",
        "signals_to_handle": "SIGQUIT",
    }
    program = map(through_torchrun, python_command("vlm_grpo.launch.rank", folder))
    run.run(run.parse_args([*(f"--{name}={value}" for name, value in options.items()), "--no_python", *program]))


def _store(seat: Seat) -> Any:
    """torchrun's own store listens on every interface. It shares this one instead, which has the same port."""
    from torch.distributed import TCPStore

    listener = socket.socket(family_of(seat.master_addr))
    listener.bind((seat.master_addr, seat.master_port))
    return TCPStore(
        seat.master_addr,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
