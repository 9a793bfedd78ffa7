"""Putting a trainer together, afresh or from a checkpoint."""

import hashlib
from contextlib import ExitStack, closing
from dataclasses import replace

import torch

from vlm_grpo.checkpoints.inputs import data_fingerprints
from vlm_grpo.checkpoints.manifest import Checkpoint, Progress
from vlm_grpo.checkpoints.resuming import (
    changed_settings,
    earlier_split,
    note_new_split,
    require_same_rows,
    require_same_start,
)
from vlm_grpo.checkpoints.run_folder import RunFolder, saved_rollout_files
from vlm_grpo.checkpoints.saver import Saver
from vlm_grpo.checkpoints.weights import UNFINISHED_ROLLOUT
from vlm_grpo.config.batch import count_steps, steps_an_epoch
from vlm_grpo.config.schema import Settings
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.engines.choice import (
    for_sampling_only,
    plan_engine,
    require_encodable_videos,
)
from vlm_grpo.evaluation.held_out import Validator, held_out_sampling
from vlm_grpo.findings import Finding, InputError, raise_errors
from vlm_grpo.learner.learner import Learner
from vlm_grpo.learner.schedule import learning_rate_schedule
from vlm_grpo.model_setup import describe_policy, load_learner, open_model
from vlm_grpo.models.device import Placement, choose_placement, has_idle_host, naming_out_of_memory
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.loading import fingerprint, load_weights
from vlm_grpo.models.policy import Policy
from vlm_grpo.models.source import locate_model
from vlm_grpo.preflight.prompts import measure_rows
from vlm_grpo.preflight.rows import RunRows
from vlm_grpo.ranks.agreement import require_same_on_all_ranks, require_same_settings_on_all_ranks
from vlm_grpo.ranks.sharing import SharedAnswerer
from vlm_grpo.rollout.answering import LocalAnswerer
from vlm_grpo.rollout.choice import Samplers, choose_rollout, opened_samplers, rollout_for_videos
from vlm_grpo.rollout.lookahead import Lookahead
from vlm_grpo.rollout.records import read_groups
from vlm_grpo.rollout.sources import RolloutSource, SampledRollouts, SavedRollouts
from vlm_grpo.session import RunInputs
from vlm_grpo.tracking.console import Console
from vlm_grpo.tracking.journal import Journal
from vlm_grpo.tracking.watch import Watch
from vlm_grpo.trainer import Trainer


def _saved_steps(settings: Settings) -> int:
    """The steps that the saved rollouts can serve."""
    if not (files := saved_rollout_files(settings)):
        fix = "Save some with --debug_rollout."
        raise InputError("file-missing", "The folder has no step-N.jsonl.", fix, settings.debug_rollout_dir)
    return len(files) * settings.num_iterations


def _confirm_starting_model(
    settings: Settings, checkpoint: Checkpoint, placement: Placement, console: Console
) -> None:
    """With no reference, a full checkpoint never opens model_name_or_path, so a change would go unnoticed."""
    name = str(settings.model_name_or_path)
    if settings.beta or settings.use_peft or name == checkpoint.manifest.settings["model_name_or_path"]:
        return
    try:
        model = load_weights(settings, locate_model(settings, name), placement)
    except InputError:
        message = "model_name_or_path has changed and cannot be opened. The checkpoint's own model trains on."
        console.report(
            Finding("warning", "resume-mismatch", message, "For another model, use a new --output_dir.")
        )
    else:
        require_same_start(checkpoint, fingerprint(model))


def _resumed_progress(checkpoint: Checkpoint, settings: Settings, total_steps: int, same_rows: bool) -> Progress:
    progress = replace(checkpoint.manifest.progress, total_steps=total_steps)
    measures = (
        "val_file_paths",
        "val_num_generations",
        "val_temperature",
        "val_top_p",
        "val_top_k",
        "val_max_rows",
    )
    has_other_split = settings.val_split_ratio and not same_rows
    if has_other_split or any(checkpoint.manifest.settings[name] != getattr(settings, name) for name in measures):
        progress.best_reward = None  # the old best stays until a score of the new kind replaces it
    if changed_settings(checkpoint, settings).keys() & {"beta", "kl_type"}:
        progress.beta = None  # the adapted value gives way to the setting
    return progress


def assemble_trainer(inputs: RunInputs, resources: ExitStack, console: Console) -> Trainer | None:
    """None when the folder's run has taken all its steps already."""
    settings, folder, checkpoint, stop = inputs.settings, inputs.folder, inputs.checkpoint, inputs.stop
    world, settings = inputs.world, choose_rollout(settings, console)
    require_same_settings_on_all_ranks(world, settings)
    plan = plan_engine(settings, world.size, console.report)
    source, encoder = open_model(settings, checkpoint)
    rows = replace(inputs.rows, split_keys=earlier_split(checkpoint, settings) if checkpoint else ())
    measured = measure_rows(rows, encoder, inputs.scorer, settings, console)
    raise_errors(console.errors)
    require_encodable_videos(plan, settings, measured.prompts.has_video)
    if measured.prompts.has_video:
        settings = rollout_for_videos(
            inputs.settings, encoder.adapter, console, measured.prompts.has_video_after_text
        )
    rows = measured.rows
    prompts_fingerprint = hashlib.sha256(
        f"{rows.fingerprint}{encoder.processor.chat_template}".encode()
    ).hexdigest()
    require_same_on_all_ranks(world, "rows", [prompts_fingerprint, len(rows.held_out)])
    data = world.broadcast(
        world.is_main and data_fingerprints(rows.training, settings, rows.image_sizes.checksum_of, world.tick)
    )
    same_rows = not checkpoint or require_same_rows(
        checkpoint, prompts_fingerprint, data, settings, console.report
    )
    if checkpoint and not same_rows:
        note_new_split(checkpoint, rows.split_keys, console.report)
    total_steps = count_steps(settings, len(rows.training))
    if settings.debug_train:
        total_steps = min(total_steps, _saved_steps(settings))
    if (
        checkpoint
        and not settings.val_only
        and world.broadcast(world.is_main and _is_complete(checkpoint, total_steps, folder, console))
    ):
        return None
    schedule = learning_rate_schedule(settings, max(1, total_steps))
    placement = choose_placement(plan.with_precision(settings), console.report)
    samples_only = settings.val_only or settings.debug_rollout
    loaded = settings.model_copy(update={"beta": 0}) if samples_only else settings
    plan = for_sampling_only(plan, settings) if samples_only else plan
    if checkpoint:
        _confirm_starting_model(loaded, checkpoint, placement, console)
    with naming_out_of_memory(lambda: "loading"):
        learner, began_with = load_learner(loaded, source, encoder, placement, checkpoint, stop, plan, world)
    policy = learner.policy
    describe_policy(policy, placement, console)
    if world.size > 1 or plan.is_sharded:
        console.say(f"Engine: {plan.name} on {world.size} ranks")
    _describe_run(settings, policy, rows, total_steps, console)
    progress = Progress(total_steps)
    if checkpoint:
        progress = _resumed_progress(checkpoint, settings, total_steps, same_rows)
        learner.beta = progress.beta or learner.beta
    rollouts: RolloutSource = SavedRollouts(settings, rows.training, encoder)
    samplers = resources.enter_context(
        opened_samplers(
            settings, source, encoder, learner.engine, world, stop, console, measured.prompts.has_video
        )
    )
    if not settings.debug_train:
        rollouts = _sampled_rollouts(
            settings, inputs, rows.training, encoder, learner, samplers, resources, console
        )
    validation = held_out_sampling(settings)
    local = LocalAnswerer(rows.held_out, encoder, samplers.make(validation), inputs.scorer)
    held_out = SharedAnswerer(local, rows.held_out, world, samplers.answering, validation, console)
    exact = placement.dtype == torch.float32 and samplers.exact
    trainer = Trainer(
        settings,
        progress,
        max(1, steps_an_epoch(settings, len(rows.training))),
        schedule,
        rollouts,
        learner,
        Validator(settings, rows.held_out, held_out, policy.features.end_batch, console, world.size),
        samplers,
        Saver(
            settings,
            folder,
            learner,
            encoder.processor,
            console,
            prompts_fingerprint,
            began_with,
            data,
            inputs.code_inputs,
            list(rows.split_keys),
            progress.step,
        ),
        Journal(settings, folder, total_steps, console, world.is_main),
        Watch(console.report, settings, exact),
        console,
        stop,
        exact,
        inputs.scorer.workers_peak_gb,
    )
    if checkpoint:
        console.say(f"Resuming from {checkpoint.path}")
        # With other rows or settings, the unfinished rollout is sampled again.
        is_same_run = same_rows and not changed_settings(checkpoint, inputs.settings)
        if not samples_only and is_same_run and progress.step % settings.num_iterations:
            unfinished = checkpoint.path / UNFINISHED_ROLLOUT
            trainer.groups = read_groups(unfinished, rows.training, encoder)
    return trainer


def _sampled_rollouts(
    settings: Settings,
    inputs: RunInputs,
    rows: Dataset,
    encoder: Encoder,
    learner: Learner,
    samplers: Samplers,
    resources: ExitStack,
    console: Console,
) -> SampledRollouts:
    world = inputs.world
    local = LocalAnswerer(rows, encoder, samplers.make(settings), inputs.scorer)
    if has_idle_host(learner.policy.device):
        local = replace(local, lookahead=resources.enter_context(closing(Lookahead(encoder))))
    if _scores_beside_reference(settings, inputs, learner):
        local = replace(local, reference=learner.score_alone_with_reference)
    shared = SharedAnswerer(local, rows, world, samplers.answering, settings, console)
    return SampledRollouts(settings, rows, shared, console, lambda next_rows: local.expect(shared.own(next_rows)))


def _scores_beside_reference(settings: Settings, inputs: RunInputs, learner: Learner) -> bool:
    return (
        learner.reference is not None
        and not learner.engine.is_sharded  # its passes need all ranks
        and (settings.prompts_per_step or 1) % inputs.world.size == 0  # or the ranks would not share the work
        and settings.rollout != "vllm"  # it still holds the device's memory
        and not settings.online_filtering  # the rewards decide which groups the reference sees
        and not inputs.scorer.calls_functions  # they may count on the main thread
    )


def _is_complete(checkpoint: Checkpoint, total_steps: int, folder: RunFolder, console: Console) -> bool:
    step, planned = checkpoint.manifest.progress.step, checkpoint.manifest.progress.total_steps
    if step > total_steps:
        message = f"The checkpoint is at step {step}, past the {total_steps} steps that the settings ask for."
        raise InputError("resume-mismatch", message, "Raise --max_steps.", str(checkpoint.path))
    status = folder.status()
    if status.get("finished") and status["step"] == step == total_steps:
        message = f"The run has taken its {step} steps already, so nothing was changed."
        console.report(Finding("note", "already-finished", message, "Raise --max_steps to train on."))
        return True
    if planned != total_steps:
        message = f"The run was planned for {planned} steps and now has {total_steps}; its schedule follows suit."
        console.report(
            Finding("note", "schedule-changed", message, "Use a constant schedule for open-ended runs.")
        )
    return False


def _describe_run(settings: Settings, policy: Policy, rows: RunRows, total_steps: int, console: Console) -> None:
    console.say(
        f"Data: {len(rows.training):,} rows, {len(rows.held_out):,} held out, {rows.skipped:,} skipped. "
        f"{total_steps:,} steps of {settings.prompts_per_step} prompts x {settings.num_generations} completions"
    )
    console.say(
        f"Sampling: temperature {settings.temperature}, top_p {settings.top_p}, top_k {settings.top_k or 'off'}, "
        f"at most {settings.max_completion_length} tokens, ending on token {list(policy.distribution.end_ids)}"
    )
    if policy.shares_prompt and settings.attn_implementation:
        message = "attn_implementation applies to the vision tower only: the language model shares its prompts."
        console.report(Finding("note", "setting-no-effect", message, "None needed."))
