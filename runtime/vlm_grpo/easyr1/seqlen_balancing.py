"""Replaces EasyR1's `verl.utils.seqlen_balancing`: batches with about equal token counts."""

import heapq
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vlm_grpo.easyr1.protocol import DataProto

Parts = list[tuple[int, list[int]]]  # each part's token count and rows, largest part first


def get_seqlen_balanced_partitions(
    seqlen_list: Sequence[int], k_partitions: int, equal_size: bool
) -> list[list[int]]:
    """The Karmarkar-Karp algorithm.

    It merges the two most uneven partitionings until only one is left. A merge pairs the largest part of one with
    the smallest part of the other.
    """
    if len(seqlen_list) < k_partitions or (equal_size and len(seqlen_list) % k_partitions):
        raise AssertionError(
            f"{len(seqlen_list)} rows cannot be split into {k_partitions} partitions with equal_size={equal_size}."
        )
    order = sorted(range(len(seqlen_list)), key=seqlen_list.__getitem__)
    stride = k_partitions if equal_size else 1
    heap: list[tuple[int, int, Parts]] = []

    def push(parts: Parts) -> None:
        parts.sort(key=lambda part: (part[0], len(part[1])), reverse=True)
        heapq.heappush(heap, (parts[-1][0] - parts[0][0], parts[0][1][0], parts))

    for start in range(0, len(order), stride):
        parts: Parts = [(seqlen_list[row], [row]) for row in order[start : start + stride]]
        push(parts + [(0, []) for _ in range(k_partitions - stride)])
    while len(heap) > 1:
        first, second = heapq.heappop(heap)[2], heapq.heappop(heap)[2]
        push([(a + b, rows + more) for (a, rows), (b, more) in zip(first, reversed(second), strict=True)])
    return [sorted(rows) for _, rows in heap[0][2]]


def prepare_dynamic_batch(data: DataProto, max_token_len: int) -> tuple[list[DataProto], list[list[int]]]:
    """Returns micro-batches of at most `max_token_len` tokens, most expensive first, and the rows of each."""
    mask = data.batch["attention_mask"]
    if max_token_len < mask.shape[-1]:
        raise AssertionError(f"max_token_len {max_token_len} is less than the padded width {mask.shape[-1]}.")
    lengths = mask.sum(-1).long().tolist()
    count = min(len(lengths), max(1, math.ceil(sum(lengths) / max_token_len)))
    while True:
        parts = get_seqlen_balanced_partitions(lengths, count, equal_size=False)
        too_large = max(sum(lengths[row] for row in part) for part in parts) > max_token_len
        # Every rank must run the same number of batches.
        needed = _largest_over_ranks(count + too_large, mask.device)
        if needed == _smallest_over_ranks(count, mask.device):
            break
        count = needed
    parts.sort(key=lambda part: -sum(lengths[row] ** 2 for row in part))
    return [data.index_select(part).select(meta_info_keys=()) for part in parts], parts


def restore_dynamic_batch(data: Tensor, batch_idx_list: Sequence[Sequence[int]]) -> Tensor:
    return data[torch.tensor([row for part in batch_idx_list for row in part]).argsort()]


def _largest_over_ranks(value: int, device: torch.device) -> int:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return value
    tensor = torch.tensor(value, device="cuda" if torch.distributed.get_backend() == "nccl" else device)
    torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX)
    return int(tensor)


def _smallest_over_ranks(value: int, device: torch.device) -> int:
    return -_largest_over_ranks(-value, device)
