"""Runs a command on the pretend device in a child process, so that the patches do not affect this process."""

import importlib
import multiprocessing
import traceback
from dataclasses import dataclass

from tests.pretend_cuda.record import Record
from tests.support.running import Result, command

_TIMEOUT_SECONDS = 900
# Imported before the fork, so that each child does not import them again.
_PRELOADED = ("peft", "vlm_grpo.training.build", "vlm_grpo.cli.train", "tests.pretend_cuda.device")


@dataclass
class DeviceResult(Result):
    device: Record


def on_pretend_cuda(*words, before=None, **values):
    """Like tests.support.running.command, but fails if the run breaks a rule of the device.

    `use_cpu` is dropped from the values. `before` is called in the child, with the device on, before the command.
    """
    values = values | {"use_cpu": None}
    return in_child_process(lambda: _run_command(words, values, before))


def in_child_process(work):
    """The result of `work()`, which must be picklable. Any exception becomes an AssertionError here."""
    for name in _PRELOADED:
        importlib.import_module(name)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_outcome, args=(work, sender))
    child.start()
    sender.close()  # if the child dies, the wait then ends with an EOFError
    try:
        assert receiver.poll(_TIMEOUT_SECONDS), f"The run did not end within {_TIMEOUT_SECONDS} s."
        result, failure = receiver.recv()
    finally:
        receiver.close()
        child.kill()
        child.join()
    if failure:
        raise AssertionError(failure)
    return result


def _send_outcome(work, sender):
    import torch

    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    try:
        sender.send((work(), None))
    except BaseException:  # noqa: BLE001
        sender.send((None, traceback.format_exc()))


def _run_command(words, values, before):
    from tests.pretend_cuda.device import pretend_device

    with pretend_device() as record:
        try:
            if before:
                before()
            result = command(*words, **values)
        finally:
            record.require_no_violations()
    return DeviceResult(result.status, result.json, result.stderr, record)
