"""Saved rollouts of format 2: the per-token values of a rank's groups are in one safetensors file.

That file is next to the step's JSON lines. Each reply names its values, and says where they start.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

VERSION = 2
PER_TOKEN_VALUES = (
    *("sampler_logprobs", "token_advantages", "loss_weights"),
    *("reference_logprobs", "old_logprobs", "teacher_logprobs"),
)


def values_file(lines_file: Path, rank: int) -> Path:
    return lines_file.with_suffix(f".rank-{rank}.safetensors")


def compacted(records: Sequence[dict[str, Any]], rank: int) -> tuple[list[str], bytes]:
    """Returns a line for each group, and the content of the rank's file of values. Changes the records."""
    lines, rows, start = [], [np.empty(0, np.float32)], 0
    for record in records:
        for reply in record["completions"]:
            names = [name for name in PER_TOKEN_VALUES if name in reply]
            rows += [np.array(reply.pop(name), np.float32) for name in names]
            reply["values"], reply["values_start"] = names, start
            start += len(names) * len(reply["token_ids"])
            if all(reply["loss_mask"]):
                del reply["loss_mask"]
        line = json.dumps(
            record | {"format_version": VERSION, "rank": rank}, ensure_ascii=False, separators=(",", ":")
        )
        lines.append(line + "\n")
    return lines, safetensors.numpy.save({"values": np.concatenate(rows)})


def expanded(record: dict[str, Any], lines_file: Path) -> dict[str, Any]:
    """The record with its per-token values, as in format 1."""
    if record["format_version"] < VERSION:
        return record
    with safetensors.safe_open(values_file(lines_file, record.pop("rank")), "np") as file:
        values = file.get_slice("values")
        for reply in record["completions"]:
            start, length = reply.pop("values_start"), len(reply["token_ids"])
            reply.setdefault("loss_mask", [True] * length)
            for number, name in enumerate(reply.pop("values")):
                reply[name] = values[start + number * length : start + (number + 1) * length].tolist()
    return record
