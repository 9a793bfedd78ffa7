"""The log-probabilities of the sampled tokens."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from vlm_grpo.learner.micro_batches import MicroBatch
from vlm_grpo.models.packing import PackedRow
from vlm_grpo.models.policy import FeatureSource, Policy
from vlm_grpo.rollout.group import Group, completions_of


def completion_logprobs(policy: Policy, batch: MicroBatch, features: FeatureSource, chunk_size: int) -> Tensor:
    """fp32, [completions, longest], padded with zeros. Logits exist for `chunk_size` tokens at a time."""
    if policy.shares_prompt:
        segments = [policy.segment(group.prompt, [c.token_ids for c in group.completions]) for group in batch]
        row = PackedRow(segments, policy.device)
        states = policy.run_packed(row, [group.prompt for group in batch], features).index_select(
            0, row.predictors
        )
    else:
        states = torch.cat([_plain_states(policy, group, features) for group in batch])

    def score(chunk: Tensor, tokens: Tensor, positions: Tensor) -> Tensor:
        return policy.distribution.logprobs(policy.head(chunk), positions).gather(1, tokens[:, None])[:, 0]

    replies = [completion.token_ids for completion in completions_of(batch)]
    tokens = torch.tensor([token for reply in replies for token in reply], device=policy.device)
    positions = torch.cat([torch.arange(len(reply)) for reply in replies]).to(policy.device)
    chunks = zip(*(tensor.split(chunk_size) for tensor in (states, tokens, positions)), strict=True)
    # Autograd would keep every chunk's logits, so they are computed again in the backward pass.
    recompute = torch.is_grad_enabled() and len(tokens) > chunk_size
    scored = [checkpoint(score, *chunk, use_reentrant=False) if recompute else score(*chunk) for chunk in chunks]
    return pad_sequence(list(torch.cat(scored).split([len(reply) for reply in replies])), batch_first=True)


def replayed_routing(policy: Policy, batch: MicroBatch) -> AbstractContextManager[None]:
    """Forces the sampler's experts, laid out as the batch's tokens are."""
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
    return policy.routing.replaying(torch.cat(pieces).to(policy.device))


def _plain_states(policy: Policy, group: Group, features: FeatureSource) -> Tensor:
    replies = [torch.tensor(completion.token_ids) for completion in group.completions]
    # Padding on the right comes after every real token, so it needs no mask.
    tails = pad_sequence(replies, batch_first=True, padding_value=policy.distribution.end_ids[0])[:, :-1]
    inputs = policy.plain_inputs(group.prompt, tails, features)
    states = policy.adapter.head_inputs(policy.model, tails.shape[1] + 1, **inputs)
    return torch.cat([row[: len(reply)] for row, reply in zip(states, replies, strict=True)])
