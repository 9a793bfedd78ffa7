"""The ranks of a run.

A single process is a world of size 1, so callers need no special case. This module must not import torch.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from vlm_grpo.config.components import WorldConfig
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import InputError
from vlm_grpo.core.processes import is_under_torchrun


class World:
    rank = 0
    size = 1
    local_rank = 0
    local_size = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order. The values are sent as JSON."""
        return [value]

    def reduce(self, values: Sequence[float], operation: Literal["sum", "max"] = "sum") -> list[float]:
        """Combines each number over the ranks. Unlike `gather`, this takes no more bytes with more ranks."""
        return list(values)

    def broadcast(self, value: Any) -> Any:
        """The main rank's value."""
        return self.gather(value if self.is_main else None)[0]

    def exchange(self, messages: Mapping[int, bytes]) -> dict[int, bytes]:
        """Sends each message to the rank of its key, and to no other. Returns this rank's messages by sender."""
        return dict(messages)

    def post(self, key: str, value: Any) -> None:
        """Leaves a JSON value for `take`. Neither is a collective, so a background thread may call them."""
        raise NotImplementedError("Only other ranks than the main one post, and a single process has none.")

    def take(self, keys: Sequence[str]) -> list[Any] | None:
        """Removes and returns the values, or returns None if one has not been posted yet."""
        return None if keys else []

    def barrier(self) -> None:
        self.gather(None)

    def run_and_gather(self, work: Callable[[], Any]) -> list[Any]:
        """Runs `work` and gathers the results.

        If `work` fails or is interrupted on any rank, all ranks raise that exception.
        """
        return [work()]

    def raised_on_all_ranks(self, cause: BaseException) -> bool:
        """Whether every rank is handling this exception. If so, the ranks can still save a checkpoint."""
        return True

    def connect_devices(self) -> None:
        """Runs the first collective between the devices.

        NCCL allocates its buffers here, so call this before a model fills the devices' memory.
        """

    def announce(self, phase: str) -> None:
        """Publishes this rank's phase. If this rank dies or stalls, the other ranks report that phase."""

    @contextmanager
    def using_disk(self) -> Iterator[None]:
        """Wraps writing or reading a checkpoint.

        Meanwhile, the other ranks wait for this rank without a time limit.
        """
        yield

    def tick(self) -> None:
        """Records that this rank has made progress. Raises if another rank has failed."""


@contextmanager
def joined_world(config: WorldConfig, console: Console | None = None) -> Iterator[World]:
    if not is_under_torchrun():
        yield World()
        return
    from vlm_grpo.distributed.process_group import joined_process_group

    with joined_process_group(config, console or Console()) as world:
        yield world


# Without these checks, ranks with different settings, rows or weights would silently train a wrong model.

# Paths may differ between nodes. The contents of the rows and the model are compared separately.
_PATHS = (
    *("model_name_or_path", "processor_name_or_path", "data_file_paths", "image_folders", "val_file_paths"),
    *("val_image_folders", "chat_template", "format_prompt", "model_adapter", "teacher_model", "output_dir"),
)
_PER_NODE_SETTINGS = (*_PATHS, "nproc_per_node", "nnodes", "run_name")


def require_same_on_all_ranks(world: World, what: str, value: Any) -> None:
    values = world.gather(value)
    for rank in (rank for rank, other in enumerate(values) if other != values[0]):
        raise _mismatch_error(rank, f"its {what}")


def require_same_settings_on_all_ranks(world: World, own: Mapping[str, Any]) -> None:
    """`own` holds this rank's settings, as JSON values."""
    values = world.gather({name: value for name, value in own.items() if name not in _PER_NODE_SETTINGS})
    for rank, other in enumerate(values):
        if names := [name for name in other if other[name] != values[0].get(name)]:
            raise _mismatch_error(rank, ", ".join(names))


def _mismatch_error(rank: int, what: str) -> InputError:
    fix = "Use the same settings, the same files and the same version of vlm-grpo on every node."
    return InputError("ranks-differ", f"Rank {rank} differs from rank 0 in {what}.", fix)
