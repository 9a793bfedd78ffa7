"""What the learner does with a rollout: compute its advantages and loss weights once, then run the updates."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from statistics import fmean

from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.core.stopwatch import Metrics, Stopwatch
from vlm_grpo.distributed.optimizer import Update
from vlm_grpo.models.group import Group
from vlm_grpo.training.learner.advantages import (
    assign_advantages,
    assign_loss_weights,
    keep_high_entropy_tokens,
    metrics_of_weights_in_loss,
)
from vlm_grpo.training.learner.learner import Learner
from vlm_grpo.training.learner.micro_batches import plan_updates


def prepare_rollout(learner: Learner, groups: Sequence[Group], clock: Stopwatch) -> Metrics:
    config, owners = learner.config, learner.owners
    if config.loss.supervised:
        return {}
    with clock.phase("reference"):
        is_unscored = owners.by_group(groups, lambda group: group.completions[0].reference_logprobs is None)
        learner.score_with_reference(list(compress(groups, is_unscored)))
    if learner.teacher:
        with clock.phase("teacher"):
            learner.score_with_teacher(groups)
    with clock.phase("old"):
        weighs_first = config.advantages.rollout_is_threshold and not config.advantages.weighs_in_loss
        needs_old_logprobs_first = config.advantages.kl_in_reward or weighs_first
        if needs_old_logprobs_first:
            learner.score_with_old_policy(groups)
        metrics = assign_advantages(groups, config.advantages, learner.beta, owners)
        metrics |= assign_loss_weights(groups, config.advantages, owners)
        if config.advantages.top_entropy_quantile < 1:
            keep_high_entropy_tokens(
                groups, learner.entropies(groups), config.advantages.top_entropy_quantile, owners
            )
        if not needs_old_logprobs_first:
            # The first update computes its own old log-probs. Later updates run on changed weights, so their
            # groups are scored here.
            later = [group for part in plan_updates(groups, config.updates_per_pass)[1:] for group in part]
            # If no group has a gradient, score one reply anyway, so that the sampler gap can be measured.
            gap_probe = (
                [] if learner.contributing(groups) else [replace(groups[0], completions=groups[0].completions[:1])]
            )
            learner.score_with_old_policy(learner.contributing(later) + gap_probe)
    return metrics


def update_on_rollout(
    learner: Learner,
    groups: Sequence[Group],
    learning_rate: float,
    stop: StopRequest,
    before_first_update: Callable[[], object] = lambda: None,
    after_failed_pass: Callable[[int], object] = lambda _: None,
) -> tuple[Metrics, list[Update]]:
    """Run all the updates of one step.

    After the first weight change the step cannot be abandoned, so `stop` is held until the caller releases it.

    If a forward or backward pass fails, `after_failed_pass` receives the number of updates made so far. Each of
    those updates is complete, so the weights can still be saved.
    """
    config, losses = learner.config, []
    updates: list[Update] = []
    for part in plan_updates(groups, config.updates_per_pass) * config.ppo_epochs:
        try:
            losses.append(learner.accumulate_gradients(part))
        except Exception:
            after_failed_pass(len(updates))
            raise
        if len(losses) == 1:
            before_first_update()
        stop.hold()
        updates.append(learner.apply_gradients(learning_rate))
    return {
        **{name: fmean(one[name] for one in losses) for name in losses[0]},
        "grad_norm": fmean(update.grad_norm for update in updates),
        "weights_changed": fmean(update.share_changed for update in updates),
        "updates": len(updates),
        "update_skipped": sum(update.skipped for update in updates),
        **(
            metrics_of_weights_in_loss(groups, config.advantages, learner.owners)
            if config.advantages.weighs_in_loss
            else {}
        ),
    }, updates
