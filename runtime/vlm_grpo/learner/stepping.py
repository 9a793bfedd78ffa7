"""What the learner does with a rollout: weigh it once, then update on it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean

from vlm_grpo.config.schema import Settings
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.learner.learner import Learner
from vlm_grpo.learner.micro_batches import plan_updates
from vlm_grpo.learner.optimizer import Update
from vlm_grpo.learner.weighing import assign_advantages, assign_loss_weights
from vlm_grpo.rollout.group import Group
from vlm_grpo.tracking.metrics import Metrics, Stopwatch


def weigh_rollout(learner: Learner, groups: Sequence[Group], settings: Settings, clock: Stopwatch) -> Metrics:
    with clock.phase("reference"):
        learner.score_with_reference([g for g in groups if g.completions[0].reference_logprobs is None])
    with clock.phase("old"):
        needs_all_first = settings.kl_in_reward or bool(settings.rollout_is_threshold)
        if needs_all_first:
            learner.score_with_old_policy(groups)
        metrics = assign_advantages(groups, settings, learner.beta) | assign_loss_weights(groups, settings)
        if not needs_all_first:
            # The first update supplies its own old log-probs; the later ones run on weights that have moved.
            later = [group for part in plan_updates(groups, settings)[1:] for group in part]
            # With nothing to update on, one completion still shows the gap to the sampler.
            witness = (
                [] if learner.contributing(groups) else [replace(groups[0], completions=groups[0].completions[:1])]
            )
            learner.score_with_old_policy(learner.contributing(later) + witness)
    return metrics


def update_on_rollout(
    learner: Learner,
    groups: Sequence[Group],
    settings: Settings,
    learning_rate: float,
    stop: StopRequest,
    before_first_update: Callable[[], object] = lambda: None,
    after_failed_pass: Callable[[int], object] = lambda _: None,
) -> tuple[Metrics, list[Update]]:
    """Once a weight has moved the step cannot be dropped, so `stop` is held until the caller releases it.

    `after_failed_pass` is told how many updates were made. Each is whole, so the weights can still be saved.
    """
    losses = []
    updates: list[Update] = []
    for part in plan_updates(groups, settings) * settings.ppo_epochs:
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
    }, updates
