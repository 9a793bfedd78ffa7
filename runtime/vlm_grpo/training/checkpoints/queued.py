"""The groups that asynchronous sampling has finished and no step has trained on yet, as files of a checkpoint."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path

from vlm_grpo.core.files import flush_to_disk
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.distributed.world import World
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.group import Group
from vlm_grpo.rollout.records import group_line, read_groups, write_lines
from vlm_grpo.rollout.sources import Backlog
from vlm_grpo.training.checkpoints.manifest import file_checksum

Files = Mapping[str, list[str]]  # lines, by the file's path in the checkpoint
_NAME = "training/queue/round-{}.rank-{}-of-{}.jsonl"


def own_files(backlog: Backlog, world: World) -> Files:
    return {
        _NAME.format(number, world.rank, world.size): [group_line(group, with_experts=True) for group in groups]
        for number, groups in backlog.groups.items()
        if groups
    }


def files_on_main(own: Files, world: World) -> Files:
    """All ranks call this together, if the main rank writes the checkpoint alone."""
    messages = world.exchange({0: json.dumps(own).encode()}).values()
    return {name: lines for message in messages for name, lines in json.loads(message).items()}


def write_files(folder: Path, files: Files) -> dict[str, str]:
    """Returns their checksums."""
    for name, lines in files.items():
        write_lines(folder / name, lines)
        flush_to_disk(folder / name)
    return {name: file_checksum(folder / name) for name in files}


def read_round(
    folder: Path, rows: Dataset, encoder: Encoder, world: World, number: int, only: Collection[int]
) -> list[Group]:
    """With as many ranks as before, a rank's groups are all in its own file."""
    has_same_ranks = any(folder.glob(_NAME.format(number, "*", world.size)))
    groups = []
    for path in sorted(folder.glob(_NAME.format(number, world.rank if has_same_ranks else "*", "*"))):
        world.tick()
        groups += read_groups(path, rows, encoder, only)
    return groups
