"""Loading the parts of a trainer, afresh or from a checkpoint."""

import math
from collections import Counter

import transformers

from vlm_grpo.checkpoints.manifest import Checkpoint
from vlm_grpo.checkpoints.resuming import require_same_rows, require_same_start
from vlm_grpo.checkpoints.run_folder import RunFolder
from vlm_grpo.checkpoints.weights import restore_lora, restore_training_state
from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import Finding, InputError, raise_errors
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.learner.learner import Learner
from vlm_grpo.learner.schedule import learning_rate_schedule
from vlm_grpo.models.device import Placement, choose_placement
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.loading import fingerprint, load_weights, make_policy, make_reference
from vlm_grpo.models.policy import Policy
from vlm_grpo.models.source import ModelSource, load_processor, locate_model
from vlm_grpo.preflight.prompts import measure_rows
from vlm_grpo.preflight.rows import RunRows
from vlm_grpo.rollout.sampler import BuiltinSampler
from vlm_grpo.session import RunInputs
from vlm_grpo.tracking.console import Console
from vlm_grpo.trainer import Plan, Trainer


def open_model(settings: Settings, checkpoint: Checkpoint | None = None) -> tuple[ModelSource, Encoder]:
    """Where the policy's weights will come from, and its encoder. A full checkpoint stands on its own."""
    transformers.logging.disable_progress_bar()
    from_checkpoint = checkpoint is not None and not settings.use_peft
    source = locate_model(
        settings, str(checkpoint.path if checkpoint and from_checkpoint else settings.model_name_or_path)
    )
    return source, Encoder(settings, source.adapter, load_processor(settings, source))


def count_steps(settings: Settings, num_rows: int) -> int:
    steps_an_epoch = num_rows // (settings.prompts_per_step or 1) * settings.num_iterations
    return settings.max_steps if settings.max_steps > 0 else math.ceil(settings.num_train_epochs * steps_an_epoch)


def load_learner(
    settings: Settings,
    source: ModelSource,
    encoder: Encoder,
    placement: Placement,
    checkpoint: Checkpoint | None = None,
    stop: StopRequest | None = None,
) -> tuple[Learner, str]:
    """The learner, and the fingerprint of the weights that its run began with."""
    model = load_weights(settings, source, placement)
    resumes_in_full = checkpoint is not None and not settings.use_peft
    start = None
    if settings.beta and not settings.use_peft:
        origin = locate_model(settings, str(settings.model_name_or_path)) if resumes_in_full else source
        start = load_weights(settings, origin, placement)
    if checkpoint and resumes_in_full and start is None:
        began_with = checkpoint.manifest.start_fingerprint
    else:
        began_with = fingerprint(model if start is None else start)
    if checkpoint:
        require_same_start(checkpoint, began_with)
    policy = make_policy(settings, model, encoder, placement)
    if checkpoint and policy.lora:
        restore_lora(policy, checkpoint.path)
    learner = Learner(policy, make_reference(settings, policy, start) if settings.beta else None, settings, stop)
    if checkpoint:
        restore_training_state(learner, checkpoint.path)
    return learner, began_with


def assemble_trainer(inputs: RunInputs, console: Console) -> Trainer | None:
    """None when the folder's run has taken all its steps already."""
    settings, folder, checkpoint, stop = inputs.settings, inputs.folder, inputs.checkpoint, inputs.stop
    source, encoder = open_model(settings, checkpoint)
    rows = measure_rows(inputs.rows, encoder, inputs.scorer, settings, console).rows
    raise_errors(console.errors)
    if checkpoint:
        require_same_rows(checkpoint, rows.fingerprint)
    total_steps = count_steps(settings, len(rows.training))
    if checkpoint and _is_complete(checkpoint, total_steps, folder, console):
        return None
    schedule = learning_rate_schedule(settings, total_steps)
    placement = choose_placement(settings, console.report)
    learner, began_with = load_learner(settings, source, encoder, placement, checkpoint, stop)
    describe_policy(learner.policy, placement, console)
    _describe_run(settings, learner.policy, rows, total_steps, console)
    sampler = BuiltinSampler(learner.policy, encoder, settings, stop)
    plan = Plan(settings, rows, total_steps, schedule, began_with)
    trainer = Trainer(plan, encoder, sampler, inputs.scorer, learner, folder, console, stop)
    if checkpoint:
        trainer.continue_from(checkpoint)
    return trainer


def _is_complete(checkpoint: Checkpoint, total_steps: int, folder: RunFolder, console: Console) -> bool:
    step, planned = checkpoint.manifest.step, checkpoint.manifest.total_steps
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


def describe_policy(policy: Policy, placement: Placement, console: Console) -> None:
    counts: Counter[str] = Counter()
    for name, weight in policy.trainable().items():
        counts[policy.adapter.part_of(name)] += weight.numel()
    precision = str(placement.dtype).removeprefix("torch.")
    console.say(f"Model: {policy.model.config.model_type} on {placement.device} in {precision}")
    console.say(
        f"Trainable: tower {counts['tower']:,}, projector {counts['projector']:,}, "
        f"language model {counts['language']:,}"
    )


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
