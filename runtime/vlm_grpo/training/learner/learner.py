"""Computing gradients from groups with advantages. All ranks call the learner's methods together."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from vlm_grpo.config.components import LearnerConfig
from vlm_grpo.core.interrupts import Interrupted, StopRequest
from vlm_grpo.distributed.engine import Engine, Pass
from vlm_grpo.distributed.optimizer import Update
from vlm_grpo.models.group import Completion, Group, MicroBatch, completions_of
from vlm_grpo.models.logprobs import replayed_routing, token_scores
from vlm_grpo.models.policy import FeatureSource, Policy
from vlm_grpo.rollout.moving import WorkSplitter
from vlm_grpo.rollout.owners import Owners
from vlm_grpo.training.learner.advantages import weights_for_sampler
from vlm_grpo.training.learner.loss import loss_terms
from vlm_grpo.training.learner.micro_batches import plan_micro_batches, tokens_of
from vlm_grpo.training.learner.teacher import Teacher
from vlm_grpo.training.learner.vision_gradients import VisionGradients
from vlm_grpo.training.learner.vision_passes import encoding_passes


class Learner:
    def __init__(
        self,
        engine: Engine,
        reference: Policy | None,
        config: LearnerConfig,
        splitter: WorkSplitter,
        stop: StopRequest | None = None,
    ) -> None:
        self.engine, self.policy, self.reference, self.config = engine, engine.policy, reference, config
        loss = config.loss
        self.beta = loss.beta  # kl_type adaptive changes it during the run
        self._splitter, self._stop = splitter, stop or StopRequest()
        self.owners = Owners(engine.mesh)
        self._trains_vision = self.policy.trains_vision
        self._has_kl_term = reference is not None and loss.use_kl_loss
        self.teacher: Teacher | None = None

    @cached_property
    def optimizer(self) -> Any:
        """Created on first use, because a run that only samples does not need master weights."""
        return self.engine.make_optimizer()

    def score_with_reference(self, groups: Sequence[Group]) -> None:
        if self.reference is not None:
            for completion, row in zip(self._own(groups), self.logprobs(self.reference, groups), strict=True):
                completion.reference_logprobs = row

    @torch.no_grad()
    def score_locally_with_reference(self, groups: Sequence[Group]) -> None:
        """Score groups that this rank sampled and has not yet sent to other ranks. Not for a sharded model."""
        assert self.reference is not None and not self.engine.is_sharded
        with self.engine.scoring(self.reference):
            rows = self._score(self.reference, self._micro_batches(groups))
        for completion, row in zip(completions_of(groups), rows, strict=True):
            completion.reference_logprobs = row

    def score_with_old_policy(self, groups: Sequence[Group]) -> None:
        """Call before the rollout's first update."""
        for completion, row in zip(self._own(groups), self.logprobs(self.policy, groups), strict=True):
            completion.old_logprobs = row

    @torch.no_grad()
    def logprobs(self, policy: Policy, groups: Sequence[Group]) -> list[list[float]]:
        """The log-probs of the tokens of this rank's own replies, under the policy or the reference."""
        return self._over_ranks(groups, partial(self.engine.scoring, policy), partial(self._score, policy))

    @torch.no_grad()
    def entropies(self, groups: Sequence[Group]) -> list[list[float]]:
        """The policy's entropy at the tokens of this rank's own replies."""
        work = partial(self._score, self.policy, of_entropy=True)
        return self._over_ranks(groups, partial(self.engine.scoring, self.policy), work)

    @torch.no_grad()
    def score_with_teacher(self, groups: Sequence[Group]) -> None:
        if (teacher := self.teacher) is None:
            return

        def score(policy: Policy, own: Sequence[Group]) -> list[list[float]]:
            return self._score(policy, self._micro_batches(own, policy))

        def work(batches: list[MicroBatch]) -> list[list[float]]:
            return teacher.logprobs([group for batch in batches for group in batch], score)

        rows = self._over_ranks(groups, partial(self.engine.scoring, teacher.policy), work)
        teacher.policy.features.end_batch()
        for completion, row in zip(self._own(groups), rows, strict=True):
            completion.teacher_logprobs = row

    def contributing(self, groups: Sequence[Group]) -> list[Group]:
        """The groups that have a gradient."""
        if self._has_kl_term or self.teacher or self.config.loss.entropy_coef:  # these need no advantage
            return list(groups)
        return list(
            compress(groups, self.owners.by_group(groups, lambda g: any(c.has_signal for c in g.completions)))
        )

    def accumulate_gradients(self, groups: Sequence[Group]) -> dict[str, float]:
        """Backpropagate the loss of one update."""
        self.optimizer.zero_grad()
        kept = [len(row) - row.count(False) for row in (c.loss_weights or c.loss_mask for c in self._own(groups))]
        tokens, replies = self.owners.sums(sum(kept), sum(map(bool, kept)))
        counts = (int(tokens), int(replies))
        totals = {"loss": 0.0} if self.config.loss.supervised else {"loss": 0.0, "clip_ratio": 0.0}
        groups = self.contributing(groups)
        vision = VisionGradients(self.policy, partial(self.engine.dummy_media, self.policy))
        backpropagate = partial(self._backpropagate, vision=vision, counts=counts, totals=totals)
        rows = self._over_ranks(groups, self.engine.accumulating, backpropagate)
        if self._trains_vision and self.policy.shares_media:
            # All ranks start these passes together. Otherwise a sharded rank would run a dummy pass for each one.
            self.engine.world.run_and_gather(partial(self._backpropagate_vision, vision))
        for completion, row in zip(self._own(groups), rows, strict=True):
            completion.old_logprobs = row
        names = list(dict.fromkeys(name for one in self.engine.world.gather(list(totals)) for name in one))
        copies = self.engine.mesh.sequence_size  # each rank of a team has computed the team's complete loss
        return dict(zip(names, self.owners.sums(*(totals.get(name, 0.0) / copies for name in names)), strict=True))

    def apply_gradients(self, learning_rate: float) -> Update:
        update = self.optimizer.step(learning_rate)
        if self._trains_vision and not update.skipped:
            self.policy.features.weights_changed()
        return update

    @torch.no_grad()
    def move_reference(self, policy_share: float) -> None:
        assert self.reference is not None
        for name in self.policy.trainable():
            moved = self.reference.runner.weight(name).lerp(self.engine.weight(name), policy_share)
            self.reference.runner.set_weight(name, moved)
        if self._trains_vision:
            self.reference.features.weights_changed()

    def end_rollout(self) -> None:
        for policy in filter(None, (self.policy, self.reference)):
            policy.features.end_batch()

    def _over_ranks(
        self,
        groups: Sequence[Group],
        context: Callable[[], AbstractContextManager[None]],
        work: Callable[[list[MicroBatch]], list[list[float]]],
    ) -> list[list[float]]:
        """Run `work` on this rank's share of the replies. Returns the per-token values of its own replies."""

        def work_on(share: Callable[[], list[Group]]) -> list[list[float]]:
            with context():
                return work(self._micro_batches(share()))

        return self._splitter.run(groups, work_on)

    def _own(self, groups: Sequence[Group]) -> list[Completion]:
        return completions_of(self.owners.own(groups))

    def _score(self, policy: Policy, batches: list[MicroBatch], of_entropy: bool = False) -> list[list[float]]:
        self._begin_passes(policy, batches, with_gradients=False)
        found = []
        for batch in batches:
            self._check_stop()
            with replayed_routing(policy, batch):
                scores = token_scores(
                    policy, batch, policy.features.get, self.config.logprob_chunk_size, of_entropy
                )
            found += _unpadded(
                completions_of(batch), scores.logprobs if scores.entropies is None else scores.entropies
            )
        return found

    def _backpropagate(
        self, batches: list[MicroBatch], vision: VisionGradients, counts: tuple[int, int], totals: dict[str, float]
    ) -> list[list[float]]:
        """Adds to `totals`, and returns the old log-probs."""
        policy = self.policy
        self._begin_passes(policy, batches, with_gradients=True)
        features = vision.features if self._trains_vision else policy.features.get
        uses_left = Counter(key for batch in batches for key in _media_keys(batch))
        for batch in batches:
            self._check_stop()
            with replayed_routing(policy, batch):
                loss = partial(self._loss, batch, features, counts, totals)
                self.engine.backward(_kind_of(policy, batch), loss)
            uses_left -= Counter(_media_keys(batch))
            vision.end_micro_batch(tokens_of(batch, policy.shares_prompt), still_needed=uses_left)
        return [completion.old_logprobs or [] for batch in batches for completion in completions_of(batch)]

    def _backpropagate_vision(self, vision: VisionGradients) -> None:
        with self.engine.accumulating():
            losses = vision.losses()
            self.engine.expect(self.policy, [(Pass.VISION, True)] * len(losses))
            for loss in losses:
                self._check_stop()
                self.engine.backward(Pass.VISION, loss)

    def _begin_passes(self, policy: Policy, batches: list[MicroBatch], with_gradients: bool) -> None:
        """Encodes all images first, so that they share passes. A vision pass cannot start inside another pass."""
        media = [one for batch in batches for group in batch for one in group.media if policy.shares_media]
        vision = encoding_passes(policy, media, partial(self.engine.dummy_media, policy))
        passes = [(Pass.VISION, False)] * len(vision)
        self.engine.expect(policy, passes + [(_kind_of(policy, batch), with_gradients) for batch in batches])
        for encode in vision:
            self._check_stop()
            encode()

    def _check_stop(self) -> None:
        """The ranks of a sequence-parallel team must stop before the same pass."""
        if (team := self.policy.team) is None:
            self._stop.check()
            return
        try:
            self._stop.check()
            own = 0
        except Interrupted as stop:
            own = stop.signal_number
        if signal_number := team.largest([own])[0]:
            raise Interrupted(signal_number)

    def _loss(
        self, batch: MicroBatch, features: FeatureSource, counts: tuple[int, int], totals: dict[str, float]
    ) -> Tensor:
        completions, config = completions_of(batch), self.config.loss
        with_entropy = config.supervised or config.entropy_coef > 0
        scores = token_scores(self.policy, batch, features, self.config.logprob_chunk_size, with_entropy)
        # The first update on a rollout uses the weights that sampled it, so these are also the old log-probs.
        for completion, row in zip(completions, _unpadded(completions, scores.logprobs), strict=True):
            completion.old_logprobs = completion.old_logprobs or row
        advantages = self.config.advantages
        importance = weights_for_sampler(completions, advantages) if advantages.weighs_in_loss else None
        terms = loss_terms(
            completions, scores, counts, config, self.beta if self._has_kl_term else None, importance
        )
        for name, value in terms.items():
            totals[name] = totals.get(name, 0.0) + value.item()
        return terms["loss"]

    def _micro_batches(self, groups: Sequence[Group], policy: Policy | None = None) -> list[MicroBatch]:
        size, tokens = self.config.micro_batch_size, self.config.pack_max_length
        return plan_micro_batches(groups, size, tokens, (policy or self.policy).shares_prompt)


def _unpadded(completions: list[Completion], rows: Tensor) -> list[list[float]]:
    return [row[: len(c.token_ids)] for c, row in zip(completions, rows.tolist(), strict=True)]


def _kind_of(policy: Policy, batch: MicroBatch) -> Pass:
    inputs = (name for group in batch for piece in group.pieces for name in piece.inputs)
    has_pixels = not policy.shares_media and any(name.startswith("pixel_") for name in inputs)
    return Pass.BOTH if has_pixels else Pass.LANGUAGE


def _media_keys(batch: MicroBatch) -> list[str]:
    return [media.key for group in batch for media in group.media]
