"""What the trainer asks of a GPU: NCCL's broadcast, done by gloo, and a sleep that really loses the weights."""

from datetime import timedelta

import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import nccl_common
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.cpu_worker import CPUWorker


class GlooCommunicator:
    def __init__(self, address, port, rank, size, device):
        self.rank, self.device = rank, device
        self._meeting = nccl_common.stateless_init_metadata_group(address, port, rank, size)
        self._group = dist.ProcessGroupGloo(self._meeting.store, rank, size, timedelta(minutes=2))

    def broadcast(self, tensor, src, stream):
        if self._group:  # like NCCL's, a destroyed communicator does nothing
            self._group.broadcast(tensor, src).wait()

    def destroy(self):
        self._group = self._meeting = None


def _sleep(worker, level=1):
    if level == 2:
        for weight in worker.model_runner.get_model().parameters():
            weight.data.fill_(torch.nan)


def install():
    nccl_common.stateless_init_process_group = GlooCommunicator
    torch.cuda.current_stream = lambda: None
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda: None
    CpuPlatform.is_sleep_mode_available = lambda _platform: True
    CPUWorker.sleep, CPUWorker.wake_up = _sleep, lambda _worker, tags=None: None
