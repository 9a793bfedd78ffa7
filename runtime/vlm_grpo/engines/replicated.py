"""DDP: gradients are summed over the ranks once an update.

torch's wrapper sums in every backward pass, and needs all ranks to run the same ones. Here each runs what it has.
"""

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from vlm_grpo.learner.optimizer import Optimizer

_BUCKET_BYTES = 128 << 20


class ReplicatedOptimizer(Optimizer):
    def _gradients(self) -> dict[str, Tensor]:
        gradients = super()._gradients()
        for bucket in _buckets(gradients.values()):
            flat = torch.cat([gradient.flatten().float() for gradient in bucket])
            dist.all_reduce(flat)
            for gradient, summed in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
                gradient.copy_(summed.view_as(gradient))
        return gradients


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    yield bucket
