"""Runs torchrun for one node, in a separate process. How the ranks ended goes to a file, not to a traceback."""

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

from vlm_grpo.core.files import write_atomically
from vlm_grpo.core.findings import describe
from vlm_grpo.core.network import bracketed, family_of
from vlm_grpo.core.processes import python_command
from vlm_grpo.launch.job import Slot, through_torchrun
from vlm_grpo.launch.node import AGENT_FILE, JOB_FILE, kill_ranks


def main() -> None:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    folder, launcher = Path(sys.argv[1]), int(sys.argv[2])
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    # torchrun would kill the ranks 30 s after a signal. So signals go to the launcher, which stops the
    # ranks and waits until they have saved.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, partial(_forward_signal, launcher))
    ending: dict[str, Any] = {}
    try:
        _torchrun(Slot(**json.loads((folder / JOB_FILE).read_bytes())["slot"]), folder)
    except ChildFailedError as error:
        ending["exit_codes"] = {rank: failure.exitcode for rank, failure in error.failures.items()}
    except SignalException as stop:
        ending["signal"] = int(stop.sigval)
    except (OSError, RuntimeError) as error:  # torch's rendezvous errors are RuntimeErrors
        ending["error"] = describe(error, 300)
    write_atomically(folder / AGENT_FILE, json.dumps(ending))
    if os.getppid() != launcher:  # the launcher was killed, so this process has to clean up
        kill_ranks(folder)
        shutil.rmtree(folder)


def _forward_signal(launcher: int, number: int, _frame: object) -> None:
    if os.getppid() == launcher:
        os.kill(launcher, number)


def _torchrun(slot: Slot, folder: Path) -> None:
    from torch.distributed import run

    store = _store(slot) if slot.node_rank == 0 else None
    options = {
        "nnodes": slot.nodes,
        "nproc_per_node": slot.ranks,
        "node_rank": slot.node_rank,
        "master_addr": bracketed(slot.master_addr),
        "master_port": store.port if store else slot.master_port,
        "log_dir": folder / "torchrun",
        "signals_to_handle": "SIGQUIT",
    }
    program = map(through_torchrun, python_command("vlm_grpo.cli.rank", folder))
    run.run(run.parse_args([*(f"--{name}={value}" for name, value in options.items()), "--no_python", *program]))


def _store(slot: Slot) -> Any:
    """A store that listens only on the master address.

    torchrun's own store would listen on every interface. torchrun reuses this one, because the port is the same.
    """
    from torch.distributed import TCPStore

    listener = socket.socket(family_of(slot.master_addr))
    listener.bind((slot.master_addr, slot.master_port))
    return TCPStore(
        slot.master_addr,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
