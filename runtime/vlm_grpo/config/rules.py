"""Checks that involve several settings."""

from collections.abc import Iterator

from vlm_grpo.config.schema import LoraSettings, Settings
from vlm_grpo.data.templates import QUESTION, TASK_TEMPLATES
from vlm_grpo.findings import Finding, did_you_mean
from vlm_grpo.rewards.catalog import GRADERS, check_method, check_reward_names, plugin_name

_OWN_INIT_KWARGS = {
    "dtype": "bf16",
    "torch_dtype": "bf16",
    "attn_implementation": "attn_implementation",
    "revision": "model_revision",
    "trust_remote_code": "trust_remote_code",
    "device_map": "use_cpu",
}


def check_settings(settings: Settings) -> Iterator[Finding]:
    yield from _list_lengths(settings)
    yield from _conflicts(settings)
    yield from check_reward_names(settings.reward_funcs)
    yield from filter(None, map(check_method, [*settings.reward_method, *settings.reward_by_source.values()]))
    yield from _reward_keywords(settings)
    yield from _without_effect(settings)
    yield from _risks(settings)


def _list_lengths(settings: Settings) -> Iterator[Finding]:
    pairs = (
        ("image_folders", "data_file_paths"),
        ("reward_method", "data_file_paths"),
        ("val_image_folders", "val_file_paths"),
        ("reward_weights", "reward_funcs"),
    )
    for name, leader in pairs:
        count, expected = len(getattr(settings, name)), len(getattr(settings, leader))
        if count not in (0, expected):
            message = f"{name} has {count} entries, but {leader} has {expected}."
            yield Finding("error", "list-lengths-differ", message, f"Give one entry for each of {leader}.")


def _conflicts(settings: Settings) -> Iterator[Finding]:
    def conflict(message: str, fix: str) -> Finding:
        return Finding("error", "settings-conflict", message, fix)

    if settings.min_completion_length > settings.max_completion_length:
        yield conflict("min_completion_length is above max_completion_length.", "Lower it.")
    if settings.min_pixels and settings.max_pixels and settings.min_pixels > settings.max_pixels:
        yield conflict("min_pixels is above max_pixels.", "Lower it.")
    if settings.question_template is not None and QUESTION not in settings.question_template:
        yield conflict(f"question_template lacks {QUESTION}, so no question would be asked.", f"Add {QUESTION}.")
    if settings.val_file_paths and settings.val_split_ratio:
        yield conflict("val_file_paths and val_split_ratio both name held-out rows.", "Keep one of them.")
    if settings.sync_ref_model and settings.use_peft:
        yield conflict("With LoRA the reference is the base model, which cannot move.", "Remove sync_ref_model.")
    if settings.overwrite_output_dir and settings.resume_from_checkpoint:
        yield conflict("overwrite_output_dir would delete the run that is to resume.", "Keep one of the two.")
    if settings.question_template and settings.format_prompt:
        yield conflict("question_template and format_prompt are both templates.", "Keep one of them.")
    if settings.is_reward_customized_from_vlm_module and settings.task_type != "rec":
        yield conflict(
            "is_reward_customized_from_vlm_module has rewards for task_type rec only.", "Add --task_type rec."
        )
    if settings.max_steps == 0:
        yield conflict("max_steps 0 would train nothing.", "Give a positive number, or -1 to count epochs.")
    if settings.top_k == 1:
        yield conflict("With top_k 1 all replies of a group are the same, so nothing is learned.", "Remove top_k.")
    for key in settings.model_init_kwargs.keys() & _OWN_INIT_KWARGS.keys():
        yield conflict(f"model_init_kwargs may not set {key}.", f"Use --{_OWN_INIT_KWARGS[key]}.")


def _reward_keywords(settings: Settings) -> Iterator[Finding]:
    """Those of a reward file are checked against its signature when it loads."""
    known = {option for grader in GRADERS.values() for option in grader.options}
    for key, value in settings.reward_function_kwargs.items():
        if key in known and (type(value) not in (int, float) or not 0 <= value < 1e9):
            yield Finding(
                "error", "bad-value", f"{key} cannot be {value!r}.", "Give a number that is not negative."
            )
        elif key not in known and not any(map(plugin_name, settings.reward_funcs)):
            fix = f"{did_you_mean(key, known)}They take: {', '.join(sorted(known))}."
            yield Finding("error", "setting-unknown", f"No built-in reward has the keyword {key!r}.", fix)


def _without_effect(settings: Settings) -> Iterator[Finding]:
    held_out = bool(settings.val_file_paths or settings.val_split_ratio)
    has_template = settings.question_template or settings.format_prompt
    module_rewards = settings.is_reward_customized_from_vlm_module
    by_method = {"accuracy", "length"} & set(settings.reward_funcs)
    situations = (
        (not settings.use_peft, list(LoraSettings.model_fields), "use_peft is off"),
        (settings.prompts_per_step, ["gradient_accumulation_steps"], "prompts_per_step sets the accumulation"),
        (settings.max_steps > 0, ["num_train_epochs"], "max_steps is set"),
        (settings.warmup_steps, ["warmup_ratio"], "warmup_steps is set"),
        (settings.num_iterations == 1, ["epsilon", "epsilon_high"], "with num_iterations 1 the ratio is always 1"),
        (not settings.beta, ["sync_ref_model"], "with beta 0 there is no reference"),
        (not settings.sync_ref_model, ["ref_model_sync_steps", "ref_model_mixup_alpha"], "sync_ref_model is off"),
        (has_template and not module_rewards, ["task_type"], "your template replaces the task's"),
        (module_rewards, ["reward_method", "reward_by_source"], "the REC rewards grade every row"),
        (not by_method, ["reward_method", "reward_by_source"], "accuracy is not among the rewards"),
        (not held_out, ["eval_steps", "eval_on_start"], "there are no held-out rows"),
        (not held_out and settings.eval_strategy != "no", ["eval_strategy"], "there are no held-out rows"),
        (settings.eval_strategy != "steps", ["eval_steps"], "eval_strategy is not steps"),
        (settings.save_strategy != "steps", ["save_steps"], "save_strategy is not steps"),
        (not settings.share_prompt, ["vision_cache_mb", "sampling_batch_size"], "share_prompt is off"),
    )
    for applies, names, reason in situations:
        for name in names:
            if applies and settings.changed(name):
                yield Finding("note", "setting-no-effect", f"{name} has no effect: {reason}.", f"Remove --{name}.")
    if settings.task_type and settings.task_type not in TASK_TEMPLATES:
        yield Finding(
            "note",
            "setting-no-effect",
            f"task_type {settings.task_type!r} has no template of its own, so the default one is used.",
            f"{did_you_mean(settings.task_type, TASK_TEMPLATES)}--question_template sets any other.",
        )


def _risks(settings: Settings) -> Iterator[Finding]:
    narrowing = {
        "top_p": settings.top_p < 1,
        "top_k": (settings.top_k or 0) > 0,
        "min_p": bool(settings.min_p),
        "repetition_penalty": settings.repetition_penalty != 1,
    }
    if names := [name for name, active in narrowing.items() if active]:
        yield Finding(
            "warning",
            "sampling-truncated",
            f"With {' and '.join(names)}, replies are not drawn from the distribution that is trained, "
            "which biases the gradient.",
            "Lower the temperature instead: sampler and learner both apply it.",
        )
    if settings.save_only_model:
        message = "save_only_model leaves out the optimizer, so this run cannot be resumed."
        yield Finding("warning", "cannot-resume", message, "Remove it, and bound the disk with save_total_limit.")
    if settings.learning_rate == 0:
        yield Finding("warning", "no-learning", "learning_rate is 0, so no weight will change.", "Raise it.")
