"""The actor that holds one node's devices, and starts that node's ranks as a local launch would."""

import codecs
import os
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path

from vlm_grpo import __version__
from vlm_grpo.core.network import family_of
from vlm_grpo.launch.job import Job, NodeState, Slot
from vlm_grpo.launch.node import Node
from vlm_grpo.launch.shipping import Shipment


@dataclass(frozen=True)
class Survey:
    version: str
    address: str
    free_port: int
    sees_run_folder: bool
    lacks: list[str]  # paths of the shipments that this node does not have


class RayNode:
    def __init__(self, working_directory: str, variables: dict[str, str]) -> None:
        if os.path.isdir(working_directory):
            os.chdir(working_directory)
        for name, value in variables.items():
            os.environ.setdefault(name, value)
        self._node: Node | None = None
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it lasts as long as the actor
        self._decoder, self._relayed = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def survey(self, marker: str | None, shipments: list[Shipment]) -> Survey:
        import ray

        address = ray.util.get_node_ip_address()
        with socket.create_server((address, 0), family=family_of(address)) as probe:
            port = probe.getsockname()[1]
        lacks = [shipment.path for shipment in shipments if not shipment.is_here()]
        return Survey(__version__, address, port, marker is None or Path(marker).exists(), lacks)

    def start(self, job: Job, slot: Slot, shipments: list[Shipment]) -> None:
        for shipment in shipments:
            shipment.unpack()
        self._node = Node(job, slot, self._output)

    def state(self) -> tuple[NodeState, str]:
        """The node's state, and what the ranks have printed since the last call."""
        assert self._node
        state, descriptor = self._node.state(), self._output.fileno()
        printed = os.pread(descriptor, os.fstat(descriptor).st_size - self._relayed, self._relayed)
        self._relayed += len(printed)
        return state, self._decoder.decode(printed)

    def stop(self) -> None:
        assert self._node
        self._node.stop()

    def kill(self) -> None:
        assert self._node
        self._node.kill()

    def close(self) -> None:
        if self._node:
            self._node.close()
