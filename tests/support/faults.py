"""Things that go wrong on one rank. rank_server.py calls one in every rank, before the command runs."""

import ctypes
import errno
import itertools
import json
import os
import signal
import sys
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
    from vlm_grpo.core.findings import InputError

    raise InputError("image-unreadable", "The picture has vanished.", "Put it back.")


def _run_out_of_memory():
    import torch

    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


_ACTIONS = {
    "hang_up": lambda: os.kill(os.getpid(), signal.SIGHUP),
    "out_of_memory": _run_out_of_memory,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "terminate": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "hang": lambda: time.sleep(3600),
    "crash": lambda: {}["a bug"],
    "fill_disk": _fill_disk,
    "refuse_row": _refuse_row,
}


def in_update(rank, victim, action, number):
    from vlm_grpo.training.learner.learner import Learner

    if rank == victim:
        _on_call(Learner, "_backpropagate", number, _ACTIONS[action])


def in_pass(rank, victim, action, step):
    """Inside a forward pass of that step's update. The other ranks of a sharded model wait there for this one."""
    from vlm_grpo.training.learner.learner import Learner

    original = Learner._loss

    def loss(self, batch, *arguments):
        if rank == victim and batch[0].completions[0].policy_version == step - 1:
            _ACTIONS[action]()
        return original(self, batch, *arguments)

    Learner._loss = loss


def on_slow_disk(rank, name=None, *arguments):
    """The named fault, and a save that outlasts each of the watchdog's limits, which are shortened for it.

    The writer holds the GIL meanwhile, so its heartbeat stops too.
    """
    from vlm_grpo.distributed import watchdog
    from vlm_grpo.training.checkpoints import weights

    save_policy, watchdog._GRACE_SECONDS = weights.save_policy, 1.0

    def slowly(engine, *arguments):
        dog = engine.world.watchdog
        limits, dog._timeout, dog._silence = (dog._timeout, dog._silence), 1.0, 2.0
        if rank == 0:
            ctypes.PyDLL(None).sleep(4)
        engine.world.barrier()
        dog._timeout, dog._silence = limits
        save_policy(engine, *arguments)

    weights.save_policy = slowly
    if name:
        globals()[name](rank, *arguments)


def in_sampling(rank, victim, action, number):
    from vlm_grpo.generation.builtin.sampler import BuiltinSampler

    if rank == victim:
        _on_call(BuiltinSampler, "sample", number, _ACTIONS[action])


def in_episodes(rank, victim, action, number):
    from vlm_grpo.generation.sampler import TurnSampler

    if rank == victim:
        _on_call(TurnSampler, "sample_episodes", number, _ACTIONS[action])


def in_save(rank, victim, action, number):
    """After the model's files are written, and before the optimizer's."""
    from vlm_grpo.training.checkpoints import weights

    if rank == victim:
        _on_call(weights, "write_safetensors", number, _ACTIONS[action])


def nan_loss(rank, victim, step):
    from vlm_grpo.training.learner.learner import Learner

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


def vision_batches_on_the_cpu(rank, patches):
    """No fault: images share vision passes as on an accelerator. Each rank reports the passes that they share."""
    from vlm_grpo.models import features

    encode_together = features.FeatureStore.encode_together

    def reporting(self, media):
        import torch

        if len(media) > 1:
            print(f"A shared vision pass, gradients: {torch.is_grad_enabled()}", file=sys.stderr)
        return encode_together(self, media)

    features.patches_per_pass = lambda device: patches
    features.FeatureStore.encode_together = reporting


def widening_head_on_the_cpu(rank):
    """No fault: fp32_lm_head runs as on CUDA. DeepSpeed cannot run on the pretend device."""
    import torch
    from vlm_grpo.models import fp32_head

    def mm(left, right, out_dtype):
        return (left.float() @ right.float()).to(out_dtype)

    torch.library.register_kernel("aten::mm.dtype", "cpu", mm)
    fp32_head._takes_out_dtype = lambda tensor: True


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


def wrong_experts(rank, victim, kind):
    """One rank loads its experts in another order, or with the axes of each square matrix swapped."""
    from vlm_grpo.distributed import fsdp

    read = fsdp.values_of

    def values_of(weight, rows):
        values = read(weight, rows)
        if values.ndim != 3:
            return values
        return values.flip(0) if kind == "reordered" else values.mT if len(set(values.shape[1:])) == 1 else values

    if rank == victim:
        fsdp.values_of = values_of


def log_vision_gradients(rank, file):
    """No fault: appends the images of each vision pass with gradients."""
    from vlm_grpo.training.learner.vision_gradients import VisionGradients

    surrogate = VisionGradients._surrogate

    def logged(self, media):
        with open(file, "a") as stream:
            print(json.dumps({"rank": rank, "keys": [one.key for one in media]}), file=stream)
        return surrogate(self, media)

    VisionGradients._surrogate = logged


def killed_with_full_queue(rank, step):
    """Each step waits until the rounds ahead are sampled. The rank dies in the update of `step`."""
    from vlm_grpo.training.trainer import Trainer

    collect = Trainer._collect

    def collect_and_wait(self, clock):
        rollout, queue = collect(self, clock), self.source.queue
        while len(queue.finished()) < len(queue.tasks):
            time.sleep(0.01)
        if self.progress.step + 1 == step:
            self.saver.finish()
            self.rollout_log.finish()
            self.world.barrier()
            _ACTIONS["kill"]()
        return rollout

    Trainer._collect = collect_and_wait


def cache_in(rank, folder):
    os.environ["XDG_CACHE_HOME"] = folder


def slow_writer(rank, victim, until):
    """The rank's first write of a checkpoint waits until a file has that many lines."""
    from pathlib import Path

    from vlm_grpo.training.checkpoints import weights

    def wait():
        while Path(until[0]).read_text().count("\n") < until[1]:
            time.sleep(0.05)

    if rank == victim:
        _on_call(weights, "write_safetensors", 1, wait)


def fails_during_slow_save(rank, victim, slow):
    """One rank crashes in step 2, while another takes longer than the grace time to write checkpoint-1."""
    from vlm_grpo.distributed import watchdog
    from vlm_grpo.training import background
    from vlm_grpo.training.checkpoints import weights

    background._GRACE_SECONDS = watchdog._GRACE_SECONDS = 2
    in_update(rank, victim, "crash", 2)
    if rank == slow:
        _on_call(weights, "write_safetensors", 1, lambda: time.sleep(7))


def little_host_memory(rank, victim, available=0):
    from vlm_grpo.training.checkpoints import rank_share

    if rank == victim:
        rank_share.available_host_bytes = lambda: available


def count_traffic(rank, file):
    """No fault: each step appends the bytes that this rank has received outside the engine's own collectives."""
    from vlm_grpo.distributed.process_group import ProcessGroupWorld
    from vlm_grpo.training.tracking.rollout_log import RolloutLog

    counts = {"gathered": 0, "exchanged": 0}
    gather, exchange, step = ProcessGroupWorld._gather_bytes, ProcessGroupWorld.exchange, RolloutLog.step

    reduce = ProcessGroupWorld._all_reduce

    def gathering(self, own, length):
        counts["gathered"] += length * (self.size - 1)
        return gather(self, own, length)

    def reducing(self, values, operation):
        counts["gathered"] += 2 * values.nbytes  # a ring all-reduce receives at most this
        return reduce(self, values, operation)

    def exchanging(self, messages):
        received = exchange(self, messages)
        counts["exchanged"] += sum(len(one) for sender, one in received.items() if sender != rank)
        return received

    def logging(self, metrics, groups):
        step(self, metrics, groups)
        with open(file, "a") as stream:
            print(json.dumps({"step": metrics["step"], **counts}), file=stream)
        counts.update(gathered=0, exchanged=0)

    ProcessGroupWorld._gather_bytes, ProcessGroupWorld.exchange, RolloutLog.step = gathering, exchanging, logging
    ProcessGroupWorld._all_reduce = reducing


def count_dummy_passes(rank, file):
    """No fault: appends a line for each dummy pass. No image's features are kept from sampling, as with vLLM."""
    from vlm_grpo.distributed.sharded import ShardedEngine
    from vlm_grpo.training.learner.learner import Learner

    run, score = ShardedEngine._run_dummy_pass, Learner.score_with_reference

    def running(self, wanted):
        with open(file, "a") as stream:
            print(int(wanted.kind), file=stream)
        run(self, wanted)

    def scoring(self, groups):
        self.policy.features.weights_changed()
        score(self, groups)

    ShardedEngine._run_dummy_pass, Learner.score_with_reference = running, scoring


def count_agreements(rank, file):
    """No fault: appends a line whenever this rank agrees with the others on the next passes."""
    from vlm_grpo.distributed.lockstep import Lockstep

    agree = Lockstep._agree

    def agreeing(self, wanted):
        with open(file, "a") as stream:
            print(rank, file=stream)
        return agree(self, wanted)

    Lockstep._agree = agreeing


def time_saves(rank, file, name=None, *arguments):
    """The named fault, and rank 0 appends the seconds that training waited for each checkpoint."""
    from vlm_grpo.training.checkpoints.saver import Saver

    checkpoint = Saver.checkpoint

    def timed(self, progress, *others, **named):
        start = time.perf_counter()
        checkpoint(self, progress, *others, **named)
        if rank == 0:
            with open(file, "a") as stream:
                print(json.dumps({"step": progress.step, "seconds": time.perf_counter() - start}), file=stream)

    Saver.checkpoint = timed
    if name:
        globals()[name](rank, *arguments)
