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


def host_tensor_in_forward(rank, victim):
    """Each linear layer adds zeros that it made on the host. On the CPU that is no fault."""
    import torch

    def add_zeros(module, inputs, output):
        is_linear = isinstance(module, torch.nn.Linear)
        return output + torch.zeros(output.shape[-1], dtype=output.dtype) if is_linear else None

    if rank == victim:
        torch.nn.modules.module.register_module_forward_hook(add_zeros)


def gradients_not_summed(rank):
    """FSDP's reduce-scatter gives each rank its part of its own gradients."""
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter

    reduce_scatter = DefaultReduceScatter.__call__

    def keep_own(self, output_tensor, input_tensor, group, **options):
        for other, part in enumerate(input_tensor.chunk(group.size())):
            if other != rank:
                part.zero_()
        return reduce_scatter(self, output_tensor, input_tensor, group, **options)

    DefaultReduceScatter.__call__ = keep_own


def masters_not_updated(rank, victim):
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def stand_still(optimizer, *_):
        for group in optimizer.param_groups:
            group["lr"] = 0.0

    if rank == victim:
        register_optimizer_step_pre_hook(stand_still)


def masters_in_bf16(rank):
    """Each update is rounded as if there were no fp32 masters."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def round_masters(optimizer, *_):
        for master in (master for group in optimizer.param_groups for master in group["params"]):
            master.data.copy_(master.data.bfloat16())

    register_optimizer_step_post_hook(round_masters)
