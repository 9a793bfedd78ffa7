"""The log-probabilities of the sampled tokens."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from vlm_grpo.models.group import Group, MicroBatch, completions_of
from vlm_grpo.models.packing import Segment
from vlm_grpo.models.policy import FeatureSource, Policy
from vlm_grpo.models.sequence_parallel import SplitRow


class TokenScores(NamedTuple):
    """fp32 tensors of shape [completions, longest], with zeros for padding and observations."""

    logprobs: Tensor
    entropies: Tensor | None


def completion_logprobs(policy: Policy, batch: MicroBatch, features: FeatureSource, chunk_size: int) -> Tensor:
    return token_scores(policy, batch, features, chunk_size).logprobs


def token_scores(
    policy: Policy, batch: MicroBatch, features: FeatureSource, chunk_size: int, with_entropy: bool = False
) -> TokenScores:
    """Logits are computed only for sampled tokens, and for at most `chunk_size` tokens at a time."""
    completions = completions_of(batch)
    places = [place for completion in completions for place in completion.positions_in_turn]
    tokens = torch.tensor([token for one in completions for token in one.token_ids], device=policy.device)
    positions = torch.tensor(places, device=policy.device)
    sampled = (positions >= 0).nonzero()[:, 0] if min(places) < 0 else slice(None)
    if policy.shares_prompt:
        row = policy.pack([_segment(policy, group) for group in batch])
        pieces = [piece for group in batch for piece in group.pieces]
        predictors, split = row.predictors[sampled], SplitRow(row, policy.team) if policy.team else None
        if split:  # each rank scores the tokens that its slice predicts
            own, predictors = split.own_predictors(predictors)
            sampled = torch.arange(len(tokens), device=policy.device)[sampled][own]
        states = policy.run_packed(row, pieces, features, split).index_select(0, predictors)
    else:
        states = torch.cat([_plain_states(policy, group, features) for group in batch])[sampled]

    def score(chunk: Tensor, tokens: Tensor, positions: Tensor) -> tuple[Tensor, Tensor | None]:
        return policy.distribution.score(tokens, policy.head(chunk), positions, with_entropy)

    def by_completion(parts: tuple[Tensor, ...]) -> Tensor:
        values = parts[0].new_zeros(len(tokens))
        values[sampled] = torch.cat(parts)
        values = policy.team.add_up(values) if policy.team else values
        return pad_sequence(list(values.split([len(one.token_ids) for one in completions])), batch_first=True)

    *chunks, last = zip(*(t.split(chunk_size) for t in (states, tokens[sampled], positions[sampled])), strict=True)
    # Autograd would keep every chunk's logits. So all chunks but the last are recomputed in the backward pass.
    recomputed = partial(checkpoint, score, use_reentrant=False) if torch.is_grad_enabled() else score
    logprobs, entropies = zip(*(recomputed(*chunk) for chunk in chunks), score(*last), strict=True)
    return TokenScores(by_completion(logprobs), by_completion(entropies) if with_entropy else None)


def replayed_routing(policy: Policy, batch: MicroBatch) -> AbstractContextManager[None]:
    """Forces the routers to use the sampler's experts, arranged in the same order as the batch's tokens."""
    if policy.routing is None:
        return nullcontext()
    pieces: list[Tensor] = []
    for group in batch:
        prompt = group.prompt_experts
        tails = [c.experts for c in group.completions if c.experts is not None]
        assert prompt is not None and len(tails) == len(group.completions)
        if policy.shares_prompt:
            pieces += [prompt, *tails]
        else:
            longest = max(map(len, tails))
            pieces += [p for tail in tails for p in (prompt, tail, prompt[:1].expand(longest - len(tail), -1, -1))]
    experts = torch.cat(pieces)
    if policy.team:
        experts = experts[policy.team.own_tokens(len(experts))]
    return policy.routing.replaying(experts.to(policy.device))


def _segment(policy: Policy, group: Group) -> Segment:
    segment = policy.segment(group.prompt, [completion.token_ids for completion in group.completions])
    if not any(completion.observations for completion in group.completions):
        return segment
    axes = segment.prompt_positions.shape[:-1]
    positions = [policy.positions(group.episode_parts(completion), axes) for completion in group.completions]
    return replace(segment, completion_positions=positions)


def _plain_states(policy: Policy, group: Group, features: FeatureSource) -> Tensor:
    replies = [torch.tensor(completion.token_ids) for completion in group.completions]
    # Padding on the right comes after every real token, so it needs no mask.
    tails = pad_sequence(replies, batch_first=True, padding_value=policy.distribution.end_ids[0])[:, :-1]
    if not any(completion.observations for completion in group.completions):
        inputs = policy.plain_inputs(group.prompt, tails, features)
    else:
        rows = [[group.prompt, *group.episode_parts(c, stop=len(c.token_ids) - 1)] for c in group.completions]
        inputs = policy.episode_inputs(rows, features, pad_left=False)
    states = policy.runner.head_inputs(tails.shape[1] + 1, **inputs)
    return torch.cat([row[: len(reply)] for row, reply in zip(states, replies, strict=True)])
