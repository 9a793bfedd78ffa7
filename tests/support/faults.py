"""Things that go wrong on one rank. rank_server.py calls one in every rank, before the command runs."""

import errno
import itertools
import os
import signal
import time


def _on_call(owner, name, number, action):
    original, calls = getattr(owner, name), itertools.count(1)

    def wrapped(*arguments, **keywords):
        if next(calls) == number:
            action()
        return original(*arguments, **keywords)

    setattr(owner, name, wrapped)


def _fill_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _refuse_row():
    from vlm_grpo.findings import InputError

    raise InputError("image-unreadable", "The picture has vanished.", "Put it back.")


_ACTIONS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "terminate": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "hang": lambda: time.sleep(3600),
    "crash": lambda: {}["a bug"],
    "fill_disk": _fill_disk,
    "refuse_row": _refuse_row,
}


def in_update(rank, victim, action, number):
    from vlm_grpo.learner.learner import Learner

    if rank == victim:
        _on_call(Learner, "_backpropagate", number, _ACTIONS[action])


def in_sampling(rank, victim, action, number):
    from vlm_grpo.rollout.sampler import BuiltinSampler

    if rank == victim:
        _on_call(BuiltinSampler, "sample", number, _ACTIONS[action])


def in_episodes(rank, victim, action, number):
    from vlm_grpo.rollout.engine_sampler import EngineSampler

    if rank == victim:
        _on_call(EngineSampler, "play", number, _ACTIONS[action])


def in_save(rank, victim, action, number):
    """After the model's files are written, and before the optimizer's."""
    from vlm_grpo.checkpoints import weights

    if rank == victim:
        _on_call(weights, "write_safetensors", number, _ACTIONS[action])


def nan_loss(rank, victim, step):
    from vlm_grpo.learner.learner import Learner

    original = Learner._loss

    def loss(self, batch, *arguments):
        is_due = rank == victim and batch[0].completions[0].policy_version == step - 1
        return original(self, batch, *arguments) * (float("nan") if is_due else 1)

    Learner._loss = loss
