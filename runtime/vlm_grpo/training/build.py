"""Building a trainer, for a new run or from a checkpoint."""

import hashlib
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

import torch

from vlm_grpo.config.batch import count_steps, steps_per_epoch
from vlm_grpo.config.components import (
    DeviceConfig,
    LoopConfig,
    PolicyConfig,
    RolloutConfig,
    SamplerConfig,
    SamplingConfig,
    ScheduleConfig,
    SourceConfig,
    ValidationConfig,
)
from vlm_grpo.config.engine_plan import (
    EnginePlan,
    for_sampling_only,
    plan_engine,
    require_encodable_videos,
)
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError, describe, raise_errors
from vlm_grpo.data.example import Example
from vlm_grpo.distributed.world import require_same_on_all_ranks, require_same_settings_on_all_ranks
from vlm_grpo.generation.choice import Samplers, choose_sampler, choose_sampler_for_videos, opened_samplers
from vlm_grpo.models.cpu.host_heap import keeping_freed_memory
from vlm_grpo.models.device import Placement, choose_placement, reporting_out_of_memory
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.loading import fingerprint, load_for_sharding
from vlm_grpo.models.policy import Policy
from vlm_grpo.models.source import ModelSource, locate_model
from vlm_grpo.rollout.asynchronous import AsynchronousRollouts
from vlm_grpo.rollout.records import read_groups
from vlm_grpo.rollout.sharing import DistributedRolloutWorker
from vlm_grpo.rollout.worker import LocalRolloutWorker
from vlm_grpo.training.checkpoints.inputs import Fingerprints, data_fingerprints
from vlm_grpo.training.checkpoints.manifest import Checkpoint, Progress
from vlm_grpo.training.checkpoints.queued import read_round
from vlm_grpo.training.checkpoints.resuming import (
    changed_settings,
    earlier_split,
    note_new_split,
    require_same_rows,
    require_same_start,
)
from vlm_grpo.training.checkpoints.run_folder import RunFolder, saved_rollout_files
from vlm_grpo.training.checkpoints.saver import Saver
from vlm_grpo.training.checkpoints.weights import UNFINISHED_ROLLOUT
from vlm_grpo.training.health.monitor import HealthMonitor
from vlm_grpo.training.learner.learner import Learner
from vlm_grpo.training.learner.schedule import learning_rate_schedule
from vlm_grpo.training.memory.estimate import Hardware, MemoryEstimator
from vlm_grpo.training.memory.findings import describe_estimate, memory_findings
from vlm_grpo.training.memory.shapes import ModelShape, RowShape
from vlm_grpo.training.model_setup import describe_policy, load_learner, open_model, require_parallel_sizes
from vlm_grpo.training.preflight.prompts import measure_rows
from vlm_grpo.training.preflight.rows import RunRows
from vlm_grpo.training.session import RunInputs
from vlm_grpo.training.source_setup import rollout_source
from vlm_grpo.training.teacher_setup import TeacherFiles, load_teacher
from vlm_grpo.training.tracking.metrics_logger import MetricsLogger
from vlm_grpo.training.tracking.rollout_log import RolloutLog
from vlm_grpo.training.trainer import Trainer
from vlm_grpo.training.validation import Validator, held_out_sampling


@dataclass(frozen=True)
class _Preflight:
    """What is known once the rows have passed through the model's processor, and before any weight is loaded."""

    settings: Settings  # `rollout` names the sampler that will run
    plan: EnginePlan
    source: ModelSource
    encoder: Encoder
    teacher: TeacherFiles | None
    rows: RunRows
    has_video: bool
    longest_row: Example | None
    prompts_fingerprint: str
    data_fingerprints: Fingerprints
    same_rows: bool  # whether the rows match those of the checkpoint; True if there is no checkpoint
    total_steps: int


def assemble_trainer(inputs: RunInputs, resources: ExitStack, console: Console) -> Trainer | None:
    """Returns None if the folder's run has already taken all its steps."""
    world, checkpoint = inputs.world, inputs.checkpoint
    run = _run_preflight(inputs, console)
    settings = run.settings
    if (
        checkpoint
        and not settings.val_only
        and world.broadcast(world.is_main and _is_complete(checkpoint, run.total_steps, inputs.folder, console))
    ):
        return None
    schedule = learning_rate_schedule(ScheduleConfig.of(settings), max(1, run.total_steps))
    placement = choose_placement(DeviceConfig.of(run.plan.with_precision(settings)), console.report)
    if world.is_main and not _samples_only(settings):
        _estimate_memory(run, Hardware.of(placement), world.size, console)
    learner, start_fingerprint = _load_learner(run, inputs, placement, console)
    progress = Progress(run.total_steps)
    if checkpoint:
        progress = _resumed_progress(checkpoint, settings, run.total_steps, run.same_rows)
        learner.beta = progress.beta or learner.beta
    samplers = resources.enter_context(
        opened_samplers(
            SamplerConfig.of(settings),
            run.source,
            run.encoder,
            learner.engine,
            world,
            inputs.stop,
            console,
            run.has_video,
        )
    )
    exact = placement.dtype == torch.float32 and samplers.exact
    scorer, epoch_steps = inputs.rewards.scorer, max(1, steps_per_epoch(settings, len(run.rows.training)))
    scorer.total_steps, scorer.steps_per_epoch = max(1, run.total_steps), epoch_steps
    trainer = Trainer(
        config=LoopConfig.of(settings),
        progress=progress,
        steps_per_epoch=epoch_steps,
        learning_rate=schedule,
        source=rollout_source(
            settings,
            run.rows.training,
            run.encoder,
            run.total_steps,
            inputs,
            learner,
            samplers,
            resources,
            console,
        ),
        learner=learner,
        validator=_validator(run, inputs, learner, samplers, console),
        samplers=samplers,
        saver=Saver(
            settings,
            inputs.folder,
            learner,
            run.encoder.processor,
            console,
            run.prompts_fingerprint,
            start_fingerprint,
            run.data_fingerprints,
            inputs.code_inputs,
            list(run.rows.split_keys),
            progress.step,
        ),
        logger=MetricsLogger(settings, inputs.folder, run.total_steps, console, world.is_main),
        rollout_log=RolloutLog(settings, inputs.folder, run.total_steps, learner.owners, console),
        health=HealthMonitor(console.report, settings, exact),
        console=console,
        stop=inputs.stop,
        exact=exact,
        workers_peak_gb=inputs.rewards.workers_peak_gb,
        memory_tuning=partial(keeping_freed_memory, learner.policy, learner.engine.is_sharded),
    )
    if checkpoint:
        console.say(f"Resuming from {checkpoint.path}")
        # If the rows or the settings have changed, the unfinished rollout is sampled again.
        is_same_run = run.same_rows and not changed_settings(checkpoint, inputs.settings)
        if not _samples_only(settings) and is_same_run and progress.step % settings.num_iterations:
            groups = read_groups(checkpoint.path / UNFINISHED_ROLLOUT, run.rows.training, run.encoder)
            trainer.groups = learner.owners.spread(groups)
        if is_same_run and isinstance(trainer.source, AsynchronousRollouts):
            read = partial(read_round, checkpoint.path, run.rows.training, run.encoder, world)
            trainer.source.restore(progress.step, checkpoint.manifest.queued_rounds, read)
    return trainer


def _run_preflight(inputs: RunInputs, console: Console) -> _Preflight:
    world, checkpoint, requested = inputs.world, inputs.checkpoint, SamplerConfig.of(inputs.settings)
    settings = inputs.settings.with_values(rollout=choose_sampler(requested, console))
    require_same_settings_on_all_ranks(world, settings.model_dump(mode="json"))
    plan = plan_engine(settings, world.size, console.report)
    source, encoder = open_model(settings, checkpoint)
    require_parallel_sizes(settings, source.family, world.size)
    rows = replace(inputs.rows, split_keys=earlier_split(checkpoint, settings) if checkpoint else ())
    measured = measure_rows(rows, encoder, inputs.rewards, settings, console)
    raise_errors(console.errors)
    rows, prompts = measured.rows, measured.prompts
    require_encodable_videos(plan, settings, prompts.has_video)
    if prompts.has_video:
        sampler = choose_sampler_for_videos(requested, encoder.family, console, prompts.has_video_after_text)
        settings = settings.with_values(rollout=sampler)
    if settings.max_staleness and settings.rollout != "vllm_server":
        message = "max_staleness has no effect, because the run has fallen back to the built-in sampler."
        console.report(
            Finding("warning", "setting-no-effect", message, "Pass --rollout vllm_server to require vLLM.")
        )
        settings = settings.with_values(max_staleness=0)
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
    return _Preflight(
        settings,
        plan,
        source,
        encoder,
        measured.teacher,
        rows,
        prompts.has_video,
        prompts.worst,
        prompts_fingerprint,
        data,
        same_rows,
        total_steps,
    )


def _estimate_memory(run: _Preflight, hardware: Hardware, ranks: int, console: Console) -> None:
    """A run that may not fit only gets a warning, because its replies may be far shorter than their limit."""
    if run.longest_row is None:
        return
    settings, family = run.settings, run.encoder.family
    try:
        row = RowShape.of(run.encoder.encode(run.longest_row), family)
        model = ModelShape(family, settings.trust_remote_code)
        teacher = ModelShape(run.teacher.source.family, settings.trust_remote_code) if run.teacher else None
        estimator = MemoryEstimator(model, row, len(run.rows.training), run.plan, ranks, teacher)
        estimate, findings = estimator.estimate(settings, hardware), memory_findings(estimator, settings, hardware)
    except InputError:  # all ranks report a bad row or a bad LoRA setting when they use it
        return
    # The config has unfamiliar fields, or the model's own code cannot be built on the meta device.
    except (AttributeError, ImportError, KeyError, RuntimeError, TypeError, ValueError) as error:
        console.say(f"The memory use of this model cannot be estimated ({describe(error, 150)}).")
        return
    console.say(describe_estimate(estimate.in_gb()))
    for finding in findings:
        console.report(finding)


def _saved_steps(settings: Settings) -> int:
    """The number of steps for which there are saved rollouts."""
    if not (files := saved_rollout_files(settings)):
        fix = "Save rollouts with --debug_rollout first."
        raise InputError(
            "file-missing",
            "The folder has no saved rollouts (step-N.jsonl files).",
            fix,
            settings.debug_rollout_dir,
        )
    return len(files) * settings.num_iterations


def _samples_only(settings: Settings) -> bool:
    return settings.val_only or settings.debug_rollout


def _load_learner(
    run: _Preflight, inputs: RunInputs, placement: Placement, console: Console
) -> tuple[Learner, str]:
    settings, checkpoint, world = run.settings, inputs.checkpoint, inputs.world
    plan = for_sampling_only(run.plan, settings) if _samples_only(settings) else run.plan
    if checkpoint:
        _confirm_starting_model(settings, checkpoint, placement, plan.trains and settings.beta > 0, console)
    with reporting_out_of_memory(lambda: "loading"):
        learner, start_fingerprint = load_learner(
            settings, run.source, run.encoder, placement, checkpoint, inputs.stop, plan, world
        )
        if run.teacher and plan.trains:
            learner.teacher = load_teacher(run.teacher, settings, learner.engine, placement)
    describe_policy(learner.policy, placement, console)
    if world.size > 1 or plan.is_sharded:
        sizes = {"sequence": plan.sequence_parallel_size, "expert": plan.expert_parallel_size}
        parallel = "".join(f", {kind} parallel size {size}" for kind, size in sizes.items() if size > 1)
        console.say(f"Engine: {plan.name} on {world.size} ranks{parallel}")
    _describe_run(settings, learner.policy, run.rows, run.total_steps, console)
    return learner, start_fingerprint


def _validator(
    run: _Preflight, inputs: RunInputs, learner: Learner, samplers: Samplers, console: Console
) -> Validator:
    settings, rows, mesh = held_out_sampling(run.settings), run.rows.held_out, learner.engine.mesh
    local = LocalRolloutWorker(rows, run.encoder, samplers.make(SamplingConfig.of(settings)), inputs.rewards)
    # The background rounds use the same environments, which a failed validation must therefore not close.
    local = replace(local, has_independent_episodes=RolloutConfig.of(settings).max_staleness > 0)
    worker = DistributedRolloutWorker(local, rows, mesh, samplers.sampling_batch, console)
    rule, end_batch = inputs.rewards.scorer.task_rule, learner.policy.features.end_batch
    return Validator(ValidationConfig.of(settings), rule, rows, worker, end_batch, console, mesh.data_size)


def _describe_run(settings: Settings, policy: Policy, rows: RunRows, total_steps: int, console: Console) -> None:
    size = (
        "rows with their replies" if settings.supervised else f"prompts x {settings.num_generations} completions"
    )
    console.say(
        f"Data: {len(rows.training):,} rows, {len(rows.held_out):,} held out, {rows.skipped:,} skipped. "
        f"{total_steps:,} steps of {settings.prompts_per_step} {size}"
    )
    if settings.supervised:
        console.say(f"Cold start: supervised training, at a peak learning rate of {settings.learning_rate:g}")
    else:
        console.say(
            f"Sampling: temperature {settings.temperature}, top_p {settings.top_p}, "
            f"top_k {settings.top_k or 'off'}, "
            f"at most {settings.max_completion_length} tokens, ending on token {list(policy.distribution.end_ids)}"
        )
    if policy.shares_prompt and settings.attn_implementation:
        message = (
            "attn_implementation applies only to the vision tower, because the language model uses its own "
            "attention to share prompts."
        )
        console.report(Finding("note", "setting-no-effect", message, "None needed."))


# Resuming


def _is_complete(checkpoint: Checkpoint, total_steps: int, folder: RunFolder, console: Console) -> bool:
    step, planned = checkpoint.manifest.progress.step, checkpoint.manifest.progress.total_steps
    if step > total_steps:
        message = f"The checkpoint is at step {step}, but the settings ask for only {total_steps} steps."
        raise InputError("resume-mismatch", message, "Raise --max_steps.", str(checkpoint.path))
    status = folder.status()
    if status.get("finished") and status["step"] == step == total_steps:
        message = f"The run has already taken all {step} steps, so nothing was changed."
        console.report(Finding("note", "already-finished", message, "To continue training, raise --max_steps."))
        return True
    if planned != total_steps:
        message = (
            f"The run was planned for {planned} steps and now has {total_steps}. "
            "The learning-rate schedule uses the new total."
        )
        console.report(
            Finding("note", "schedule-changed", message, "If you expect to extend a run, use a constant schedule.")
        )
    return False


def _confirm_starting_model(
    settings: Settings, checkpoint: Checkpoint, placement: Placement, has_reference: bool, console: Console
) -> None:
    """Check that model_name_or_path still holds the weights that the run started with.

    A run without LoRA and without a reference resumes from the checkpoint alone. Nothing else opens
    model_name_or_path, so a change would go unnoticed.
    """
    name = str(settings.model_name_or_path)
    if has_reference or settings.use_peft or name == checkpoint.manifest.settings["model_name_or_path"]:
        return
    try:
        model = load_for_sharding(
            PolicyConfig.of(settings), locate_model(SourceConfig.of(settings), name), placement
        )
    except InputError:
        message = (
            "model_name_or_path has changed and cannot be opened. Training continues with the checkpoint's model."
        )
        console.report(
            Finding("warning", "resume-mismatch", message, "To train a different model, use a new --output_dir.")
        )
    else:
        require_same_start(checkpoint, fingerprint(model))


def _resumed_progress(checkpoint: Checkpoint, settings: Settings, total_steps: int, same_rows: bool) -> Progress:
    progress = replace(checkpoint.manifest.progress, total_steps=total_steps)
    validation_settings = (
        "val_file_paths",
        "val_num_generations",
        "val_temperature",
        "val_top_p",
        "val_top_k",
        "val_max_rows",
    )
    has_other_split = settings.val_split_ratio and not same_rows
    if has_other_split or any(
        checkpoint.manifest.settings[name] != getattr(settings, name) for name in validation_settings
    ):
        progress.best_reward = None  # scores are not comparable, so the next validation replaces the best step
    if not same_rows:  # the table refers to rows by their index
        progress.skip_table = {}
    if changed_settings(checkpoint, settings).keys() & {"beta", "kl_type"}:
        progress.beta = None  # use the new setting instead of the adapted value
    return progress
