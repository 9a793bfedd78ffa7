"""Rank 0 among any number of ranks, in one process: FSDP2 on torch's fake process group and the meta device.

Collectives move no data. Where the trainer needs the other ranks' values, they are copies of this rank's.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.testing._internal.distributed.fake_pg import FakeStore
from vlm_grpo.distributed.process_group import ProcessGroupWorld

_FSDP = "torch.distributed.fsdp._fully_shard"


class EchoingWorld(ProcessGroupWorld):
    """`received` counts bytes. A value with a number in it is sent as if every rank had a different one."""

    def __init__(self, size):
        self.rank, self.size, self.received = 0, size, 0

    def tick(self):
        pass

    def gather(self, value):
        self._differs = _has_numbers(value)
        return super().gather(value)

    def exchange(self, messages):
        self.received += 8 * self.size  # the sizes of the messages
        return {}

    def _all_reduce(self, values, operation):
        self.received += 2 * values.nbytes
        if values.dtype == torch.long and self._differs:
            values[1] += 1
        return (values * (self.size if operation == "sum" else 1)).tolist()

    def _gather_bytes(self, own, length):
        self.received += length * (self.size - 1)
        return [own] * self.size


def _has_numbers(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, (list, tuple)) else ()
    return isinstance(value, (int, float)) or any(map(_has_numbers, items))


@contextmanager
def one_rank_among(size):
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
        stack.callback(dist.destroy_process_group)
        # FSDP takes the meta device to mean that a model is not loaded yet, and has no streams for it.
        stack.enter_context(patch.object(FSDPParamGroup, "_validate_no_meta_params", lambda _: None))
        stack.enter_context(patch.object(FSDPParamGroup, "_validate_cpu_offload_params", lambda _: None))
        stack.enter_context(patch(f"{_FSDP}._fully_shard._get_device_from_mesh", lambda _: torch.device("meta")))
        stack.enter_context(patch.object(torch, "meta", torch.cpu, create=True))
        stack.enter_context(patch("vlm_grpo.distributed.mesh.wait_without_limit", lambda _: None))
        yield EchoingWorld(size)
