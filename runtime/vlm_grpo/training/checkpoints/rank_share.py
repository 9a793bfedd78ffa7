"""One rank's share of a checkpoint of format 2: copied to the host first, and written later."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from vlm_grpo.core.files import flush_to_disk
from vlm_grpo.core.host import available_host_bytes
from vlm_grpo.distributed.engine import Engine
from vlm_grpo.distributed.optimizer import PendingTensor
from vlm_grpo.distributed.world import World
from vlm_grpo.training.checkpoints import weights
from vlm_grpo.training.checkpoints.manifest import file_checksum
from vlm_grpo.training.checkpoints.shard_files import Piece, write_pieces

TrainingState = Mapping[str, Mapping[str, PendingTensor]]  # by the name that it is stored under
_SPARE_MEMORY = 1.5


def fits_on_host(engine: Engine, state: TrainingState) -> bool:
    """Whether every node has the memory for its ranks' copies. All ranks call this together."""
    world = engine.world
    tensors = [tensor for part in state.values() for tensor in part.values()]
    own = sum(one.shard.rows.nbytes for one in tensors if one.shard and one.shard.is_first_copy)
    divided = sum(math.prod(one.shape) * one.dtype.itemsize for one in tensors if not one.shard)
    if not engine.policy.lora:  # under ZeRO-3, only ds_numel has a weight's size
        divided += sum(
            getattr(one, "ds_numel", one.numel()) * one.itemsize for one in engine.policy.model.parameters()
        )
    needed = _SPARE_MEMORY * (own + divided / world.size) * world.local_size
    return all(world.gather(needed < available_host_bytes()))


@dataclass
class RankShare:
    """The model's weights stay complete tensors in the model's own layout, so from_pretrained loads the folder."""

    world: World
    model: dict[str, Tensor] = field(default_factory=dict)
    state: dict[str, dict[str, Piece]] = field(default_factory=dict)
    _writer_of_weight: dict[str, int] = field(default_factory=dict)
    _model_bytes: int = 0

    @classmethod
    def copied(cls, engine: Engine, state: TrainingState) -> "RankShare":
        """All ranks call this together. With LoRA, the share has no weights, because an adapter is small."""
        share, loads = cls(engine.world), [0] * engine.world.size

        def next_writer(size: int) -> int:
            rank = loads.index(min(loads))
            loads[rank] += size
            return rank

        for name, tensor in () if engine.policy.lora else engine.file_tensors():
            share._add_weights([(name, tensor)], next_writer(tensor.nbytes))
        share._add_weights(() if engine.policy.lora else engine.unused_tensors.items(), 0)
        for stored_as, tensors in state.items():
            pieces = share.state[stored_as] = {}
            for name, pending in tensors.items():
                engine.world.tick()
                if shard := pending.shard:
                    if shard.is_first_copy and len(shard.rows):
                        pieces[name] = Piece(_host_copy(shard.rows), shard.first_row)
                    continue
                tensor = pending.fetch()
                if next_writer(tensor.nbytes) == engine.world.rank:
                    pieces[name] = Piece(_host_copy(tensor))
        return share

    def write(self, folder: Path) -> dict[str, str]:
        """Returns the checksums of this rank's files."""
        checksums = {}
        if self.model:
            tensors = {name: PendingTensor.of(tensor) for name, tensor in self.model.items()}
            name = self._file_of(self.world.rank)
            checksums[name] = weights.write_safetensors(tensors, folder / name, lambda: None)
            flush_to_disk(folder / name)
        for stored_as, pieces in self.state.items():
            for path in write_pieces(folder / stored_as, pieces, self.world.rank):
                checksums[str(path.relative_to(folder))] = file_checksum(path)
        if self.world.is_main and self._writer_of_weight:
            files = {name: self._file_of(rank) for name, rank in self._writer_of_weight.items()}
            index = {"metadata": {"total_size": self._model_bytes}, "weight_map": files}
            (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=1), encoding="utf-8")
        self.model.clear()
        self.state.clear()
        return checksums

    def _add_weights(self, tensors: Iterable[tuple[str, Tensor]], writer: int) -> None:
        for name, tensor in tensors:
            self._writer_of_weight[name] = writer
            self._model_bytes += tensor.nbytes
            if writer == self.world.rank:
                self.model[name] = _host_copy(tensor)

    def _file_of(self, rank: int) -> str:
        return f"model-{rank + 1:05d}-of-{self.world.size:05d}.safetensors"


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
