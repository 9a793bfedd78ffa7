"""Choosing and connecting the source of a run's groups."""

import copy
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial

from vlm_grpo.config.components import RolloutConfig, SamplingConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.generation.choice import Samplers
from vlm_grpo.models.device import has_idle_host
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.rollout.asynchronous import AsynchronousRollouts
from vlm_grpo.rollout.queue import RolloutQueue
from vlm_grpo.rollout.sharing import DistributedRolloutWorker
from vlm_grpo.rollout.sources import RolloutSource, SampledRollouts, SavedRollouts
from vlm_grpo.rollout.worker import LocalRolloutWorker, Lookahead
from vlm_grpo.training.checkpoints.run_folder import saved_rollout_files
from vlm_grpo.training.cold_start import GivenReplyWorker
from vlm_grpo.training.learner.learner import Learner
from vlm_grpo.training.preflight.given_replies import GivenReplies
from vlm_grpo.training.session import RunInputs


def rollout_source(
    settings: Settings,
    rows: Dataset,
    encoder: Encoder,
    total_steps: int,
    inputs: RunInputs,
    learner: Learner,
    samplers: Samplers,
    resources: ExitStack,
    console: Console,
) -> RolloutSource:
    config, sampling = RolloutConfig.of(settings), SamplingConfig.of(settings)
    shared_by = partial(
        DistributedRolloutWorker, rows=rows, mesh=learner.engine.mesh, console=console, sends_replies=False
    )
    rule = inputs.rewards.scorer.task_rule
    if settings.debug_train:
        return SavedRollouts(config, saved_rollout_files(settings), rows, encoder, learner.owners)
    if settings.supervised:
        given = GivenReplyWorker(rows, encoder, GivenReplies(settings, inputs.rewards.scorer, encoder))
        return SampledRollouts(config, rows, shared_by(given, sampling_batch=nullcontext), console)
    if config.max_staleness:

        def make_worker() -> LocalRolloutWorker:
            assert samplers.make_for_thread
            own = copy.deepcopy(encoder)  # two threads cannot share a tokenizer
            sampler = samplers.make_for_thread(sampling, own)
            return LocalRolloutWorker(rows, own, sampler, inputs.rewards, has_independent_episodes=True)

        queue = resources.enter_context(closing(RolloutQueue(make_worker, inputs.stop, learner.policy.device)))
        worker = shared_by(queue, sampling_batch=nullcontext)
        return AsynchronousRollouts(
            config,
            rows,
            worker,
            console,
            task_rule=rule,
            queue=queue,
            owners=learner.owners,
            total_steps=total_steps,
        )
    local = LocalRolloutWorker(rows, encoder, samplers.make(sampling), inputs.rewards)
    if has_idle_host(learner.policy.device):
        local = replace(local, lookahead=resources.enter_context(closing(Lookahead(encoder))))
    if _overlaps_reference_with_rewards(settings, inputs, learner):
        local = replace(local, reference=learner.score_locally_with_reference)
    shared = shared_by(local, sampling_batch=samplers.sampling_batch)
    return SampledRollouts(config, rows, shared, console, lambda later: local.expect(shared.own(later)), rule)


def _overlaps_reference_with_rewards(settings: Settings, inputs: RunInputs, learner: Learner) -> bool:
    return (
        learner.reference is not None
        and not learner.engine.is_sharded  # a sharded pass needs all ranks
        and (settings.prompts_per_step or 1) % inputs.world.size == 0  # otherwise the ranks get unequal work
        and settings.rollout != "vllm"  # colocated vLLM still holds the device's memory
        and not settings.online_filtering  # filtering uses the rewards to choose the groups to score
        and not inputs.rewards.scorer.calls_functions  # a user's function may need the main thread
    )
