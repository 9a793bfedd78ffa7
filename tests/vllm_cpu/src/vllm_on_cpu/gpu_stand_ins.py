"""CPU replacements for GPU features: NCCL's broadcast (over sockets), and a sleep that discards the weights."""

import socket
import time
from contextlib import nullcontext, suppress

import torch
from vllm.distributed.weight_transfer import nccl_common, packed_tensor
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.cpu_worker import CPUWorker


class SocketCommunicator:
    """As with NCCL, rank 0 waits until every worker has a tensor, and only `destroy` ends that wait."""

    def __init__(self, address, port, rank, size, device):
        self.rank, self.device, self._is_destroyed = rank, torch.device("cpu"), False
        if rank:
            self._peers = [_connect(address, port)]
            return
        with socket.create_server((address, port)) as listener:
            listener.settimeout(300)
            self._peers = [listener.accept()[0] for _ in range(size - 1)]

    def broadcast(self, tensor, src, stream=None):
        data = memoryview(tensor.view(-1).view(torch.uint8).numpy())
        for peer in self._peers:
            if self.rank != src:
                assert peer.recv_into(data, len(data), socket.MSG_WAITALL) == len(data)
                peer.sendall(b".")
                continue
            with suppress(OSError):
                peer.sendall(data)
                if peer.recv(1):
                    continue
            while not self._is_destroyed:
                time.sleep(0.05)

    def destroy(self):
        self._is_destroyed = True
        for peer in self._peers:
            with suppress(OSError), peer:
                peer.shutdown(socket.SHUT_RDWR)


def _connect(address, port):
    for _ in range(3000):
        with suppress(ConnectionRefusedError):
            return socket.create_connection((address, port))
        time.sleep(0.1)
    raise TimeoutError("The trainer did not start listening.")


def _sleep(worker, level=1):
    if level == 2:
        for weight in worker.model_runner.get_model().parameters():
            weight.data.fill_(torch.nan)


class _NoWaiting:
    """Stands for a stream or an event. On the CPU, all work is complete when its call returns."""

    def __getattr__(self, name):
        return lambda *_: None


def install():
    packed_tensor._get_streams = lambda _device, count: [_NoWaiting()] * count
    torch.Event = torch.accelerator.current_stream = _NoWaiting
    torch.cuda.stream, torch.Tensor.record_stream = nullcontext, lambda *_: None
    nccl_common.stateless_init_process_group = SocketCommunicator
    torch.cuda.current_stream = lambda device=None: None
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda: None
    CpuPlatform.is_sleep_mode_available = lambda _platform: True
    CPUWorker.sleep, CPUWorker.wake_up = _sleep, lambda _worker, tags=None: None
