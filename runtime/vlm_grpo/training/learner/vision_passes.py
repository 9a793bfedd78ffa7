"""Which images each vision pass of the learner encodes. A sequence-parallel team divides them among its ranks."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch

from vlm_grpo.models.encoding import EncodedMedia
from vlm_grpo.models.policy import Policy
from vlm_grpo.models.sequence_parallel import Team

Shares = Sequence[Sequence[EncodedMedia]]  # the images of one pass, for each rank of the team


def plan_shares(policy: Policy, media: Sequence[EncodedMedia], max_patches: int) -> list[Shares]:
    """All ranks of a team run equally many passes, so a rank's share of a pass may be empty."""
    by_rank: list[list[EncodedMedia]] = [[] for _ in range(policy.team.size if policy.team else 1)]
    loads = [0] * len(by_rank)
    for one in sorted(media, key=_values, reverse=True) if policy.team else media:
        rank = loads.index(min(loads))
        by_rank[rank].append(one)
        loads[rank] += _values(one)
    return list(itertools.zip_longest(*(policy.features.plan(own, max_patches) for own in by_rank), fillvalue=[]))


def encoding_passes(
    policy: Policy, media: Sequence[EncodedMedia], dummy_media: Callable[[], EncodedMedia]
) -> list[Callable[[], None]]:
    """After these passes, every rank of the team has the features of all the images."""
    store, team = policy.features, policy.team
    if team is None or not media:
        return [partial(store.store, together) for together in store.missing(media)]
    distinct = list({one.key: one for one in media}.values())
    missing = list(itertools.compress(distinct, team.largest([not store.has(one) for one in distinct])))
    passes = plan_shares(policy, missing, store.max_patches)
    return [partial(_encode_and_share, policy, team, shares, dummy_media) for shares in passes]


@torch.no_grad()
def _encode_and_share(policy: Policy, team: Team, shares: Shares, dummy_media: Callable[[], EncodedMedia]) -> None:
    own, dtype = shares[team.rank], policy.model.get_input_embeddings().weight.dtype
    encoded = policy.features.encode_together(own or [dummy_media()])
    stacked = {one.key: torch.stack(features).to(dtype) for one, features in zip(own, encoded, strict=False)}
    media = [one for share in shares for one in share]
    shapes = team.largest([list(stacked[one.key].shape) if one.key in stacked else [0] * 3 for one in media])
    for one, shape in zip(media, shapes, strict=True):
        part = stacked.pop(one.key) if one.key in stacked else torch.zeros(shape, dtype=dtype, device=team.device)
        policy.features.put(one, team.add_up(part).unbind())


def _values(media: EncodedMedia) -> int:
    return sum(tensor.numel() for tensor in media.inputs.values())
