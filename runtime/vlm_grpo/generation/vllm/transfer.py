"""Sends weights to one server over NCCL. Each server has its own group, so its failure affects no other server."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from torch import Tensor
from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

from vlm_grpo.generation.vllm.remote import Remote, RemoteError

Stream = Iterator[tuple[str, Tensor]]


def layout_of(stream: Stream) -> list[ParamMeta]:
    return [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in stream]


class _Source(WeightSource):
    def __init__(self, layout: list[ParamMeta]) -> None:
        self._layout = layout
        self.stream: Stream = iter(())

    @cached_property
    def metadata(self) -> list[ParamMeta]:
        return self._layout

    def iter_full(self) -> Stream:
        return self.stream


class Transfer:
    """The last four methods are the client interface that vLLM's sender calls."""

    def __init__(self, server: Remote, layout: list[ParamMeta]) -> None:
        self._server, self._source, self._label = server, _Source(layout), ""
        address, port = _rendezvous_address(server.url)
        size = 1 + server.get("/get_world_size")["world_size"]
        # With packed=False, the tensors stay in order on the stream that gathers them, and no buffer is reserved.
        init_info = NCCLTrainerInitInfo(address, port, size, packed=False, rank=0)
        self._sender = WeightTransferTrainerFactory.trainer_init(init_info, client=self, source=self._source)

    def send(self, stream: Stream, label: str) -> None:
        self._source.stream, self._label = stream, label
        self._sender.send_weights()

    def close(self) -> None:
        self._sender.shutdown()
        with suppress(RemoteError):  # a server that is gone has nothing to release
            self._server.post("/shutdown_weight_transfer_engine", timeout=10)

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._server.post("/init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        try:
            self._server.post("/start_weight_update")
        except RemoteError:
            # A trainer that was killed may have left an update open. This call fails too, but closes the update.
            with suppress(RemoteError):
                self._server.post("/finish_weight_update")
            self._server.post("/start_weight_update")

    def update_weights(self, update_info: Any) -> None:
        try:
            self._server.post("/update_weights", {"update_info": update_info})
        except RemoteError:
            # This runs concurrently with the broadcast, which would wait forever for a dead server.
            if group := self._sender.model_update_group:
                group.destroy()
            raise

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._server.post("/finish_weight_update", {"weight_version": weight_version or self._label})


def _rendezvous_address(url: str) -> tuple[str, int]:
    """A free port on the address from which this machine reaches the server (loopback for a local server)."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((urlsplit(url).hostname, 9))  # for a datagram socket this only looks up the route
        address = route.getsockname()[0]
    with socket.create_server((address, 0)) as listener:
        return address, listener.getsockname()[1]
