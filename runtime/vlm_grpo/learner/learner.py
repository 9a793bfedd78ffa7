"""From groups with advantages to gradients."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlm_grpo.algorithms.losses import clipped_policy_loss, k3_kl
from vlm_grpo.config.schema import Settings
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.learner.logprobs import completion_logprobs
from vlm_grpo.learner.micro_batches import MicroBatch, completions_of, plan_micro_batches
from vlm_grpo.learner.optimizer import Optimizer, Update
from vlm_grpo.learner.vision_gradients import VisionGradients
from vlm_grpo.models.policy import Policy
from vlm_grpo.rollout.group import Completion, Group


class Learner:
    def __init__(
        self, policy: Policy, reference: Policy | None, settings: Settings, stop: StopRequest | None = None
    ) -> None:
        self.policy = policy
        self.reference = reference
        self.optimizer = Optimizer(policy.trainable(), settings)
        self._settings = settings
        self._stop = stop or StopRequest()
        self._trains_vision = policy.trains_vision

    def score_with_reference(self, groups: Sequence[Group]) -> None:
        if self.reference is not None:
            for completion, row in zip(completions_of(groups), self.logprobs(self.reference, groups), strict=True):
                completion.reference_logprobs = row

    @torch.no_grad()
    def logprobs(self, policy: Policy, groups: Sequence[Group]) -> list[list[float]]:
        """Of each completion's tokens, under the policy or the reference."""
        found = []
        with policy.active():
            for batch in self._micro_batches(groups):
                self._stop.check()
                rows = completion_logprobs(policy, batch, policy.features.get, self._settings.logprob_chunk_size)
                found += [
                    row[: len(c.token_ids)] for c, row in zip(completions_of(batch), rows.tolist(), strict=True)
                ]
        return found

    def accumulate_gradients(self, groups: Sequence[Group]) -> dict[str, float]:
        """Backpropagate the loss: the mean over all completions of each one's mean over its tokens."""
        count = len(completions_of(groups))
        if self.reference is None:
            groups = [group for group in groups if any(c.advantage for c in group.completions)]
        batches = self._micro_batches(groups)
        vision = VisionGradients(self.policy.features)
        features = vision.features if self._trains_vision else self.policy.features.get
        uses_left = Counter(key for batch in batches for key in _media_keys(batch))
        totals = {"loss": 0.0, "clip_ratio": 0.0}
        gaps: list[float] = []
        for batch in batches:
            self._stop.check()
            logprobs = completion_logprobs(self.policy, batch, features, self._settings.logprob_chunk_size)
            gaps += _adopt_as_old(completions_of(batch), logprobs)
            terms = self._loss_terms(completions_of(batch), logprobs, count)
            if terms["loss"].requires_grad:  # not so for text rows when only vision trains
                terms["loss"].backward()
            uses_left -= Counter(_media_keys(batch))
            vision.finish(still_needed=uses_left)
            for name, value in terms.items():
                totals[name] = totals.get(name, 0.0) + value.item()
        return totals | ({"sampler_gap": sum(gaps) / len(gaps)} if gaps else {})

    def apply_gradients(self, learning_rate: float) -> Update:
        update = self.optimizer.step(learning_rate)
        if self._trains_vision and not update.skipped:
            self.policy.features.weights_changed()
        return update

    @torch.no_grad()
    def move_reference(self, policy_share: float) -> None:
        assert self.reference is not None
        trained = self.policy.trainable()
        for name, weight in self.reference.model.named_parameters():
            if name in trained:
                weight.lerp_(trained[name], policy_share)
        if self._trains_vision:
            self.reference.features.weights_changed()

    def end_rollout(self) -> None:
        for policy in filter(None, (self.policy, self.reference)):
            policy.features.end_batch()

    def _micro_batches(self, groups: Sequence[Group]) -> list[MicroBatch]:
        return plan_micro_batches(
            groups, self._settings.per_device_train_batch_size or self._settings.num_generations
        )

    def _loss_terms(self, completions: list[Completion], logprobs: Tensor, count: int) -> dict[str, Tensor]:
        def padded(rows: Sequence[Any]) -> Tensor:
            return pad_sequence([torch.tensor(row, dtype=torch.float32) for row in rows], True).to(logprobs.device)

        settings = self._settings
        mask = padded([c.loss_mask for c in completions])
        weights = mask / mask.sum(dim=1, keepdim=True).clamp(min=1) / count
        losses, is_clipped = clipped_policy_loss(
            logprobs,
            padded([c.old_logprobs for c in completions]),
            padded([[c.advantage] for c in completions]),
            settings.epsilon,
            settings.epsilon if settings.epsilon_high is None else settings.epsilon_high,
        )
        terms = {"loss": (losses * weights).sum(), "clip_ratio": (is_clipped * weights).sum()}
        if self.reference is not None:
            terms["kl"] = (k3_kl(logprobs, padded([c.reference_logprobs for c in completions])) * weights).sum()
            terms["loss"] = terms["loss"] + settings.beta * terms["kl"]
        return terms


def _adopt_as_old(completions: list[Completion], logprobs: Tensor) -> list[float]:
    """A rollout's first pass runs on the weights that sampled it, so it is the old policy's pass as well.

    Returns how far each token's value lies from the sampler's.
    """
    gaps = []
    for completion, row in zip(completions, logprobs.tolist(), strict=True):
        if completion.old_logprobs is None:
            completion.old_logprobs = row[: len(completion.token_ids)]
            tokens = zip(completion.old_logprobs, completion.sampler_logprobs, completion.loss_mask, strict=True)
            gaps += [abs(learner - sampler) for learner, sampler, counts in tokens if counts]
    return gaps


def _media_keys(batch: MicroBatch) -> list[str]:
    return [media.key for group in batch for media in group.prompt.media]
