"""Checks that involve several settings."""

import math
import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from vlm_grpo.config.episode_settings import check_source
from vlm_grpo.config.schema import Settings
from vlm_grpo.config.vllm_settings import VllmSettings, base_url, wanted_sampler
from vlm_grpo.config.warm_start_settings import ANSWER, NO_REWARD
from vlm_grpo.core.findings import Finding, did_you_mean, excerpt
from vlm_grpo.data.templates import QUESTION, TASK_TEMPLATES
from vlm_grpo.resolver.parallelism import check_parallelism
from vlm_grpo.rewards.catalog import GRADERS, SHAPES, check_method, check_reward_names, plugin_name
from vlm_grpo.rewards.task_reward import TaskRule, check_task_reward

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
    yield from _unmatched_data_options(settings)
    yield from _conflicts(settings)
    yield from check_reward_names(settings.reward_funcs)
    yield from check_task_reward(TaskRule.of(settings.reward_funcs, settings.reward_weights, settings.task_reward))
    yield from filter(None, map(check_method, [*settings.reward_method, *settings.reward_by_source.values()]))
    yield from _reward_keywords(settings)
    if settings.learns_from_rewards:
        yield from _inverted_rewards(settings)
    yield from _check_warm_start(settings)
    yield from _algorithm_conflicts(settings)
    yield from _risks(settings)
    yield from _check_episodes(settings)
    yield from _check_vllm(settings)
    yield from _check_launch(settings)
    yield from _check_engine(settings)
    yield from check_parallelism(settings)
    yield from _check_4bit(settings)


def longer_than_the_run(settings: Settings, steps: int) -> Iterator[Finding]:
    warmup = settings.warmup_steps or math.ceil(settings.warmup_ratio * steps)
    if warmup >= steps > 0:
        name, top = "warmup_steps" if settings.warmup_steps else "warmup_ratio", (steps - 1) / warmup
        message = (
            f"The warm-up takes {warmup:,} steps and the run has {steps:,}, "
            f"so the learning rate only reaches {top:.0%} of learning_rate."
        )
        yield Finding("warning", "warmup-too-long", message, f"Lower --{name}, or train for more steps.")
    if settings.sync_ref_model and settings.beta and settings.ref_model_sync_steps > steps > 0:
        message = f"sync_ref_model has no effect: the run's {steps:,} steps end before the first sync."
        fix = f"Lower --ref_model_sync_steps from {settings.ref_model_sync_steps}."
        yield Finding("warning", "setting-no-effect", message, fix)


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
            yield Finding("error", "list-lengths-differ", message, f"Pass one entry for each entry of {leader}.")


def _unmatched_data_options(settings: Settings) -> Iterator[Finding]:
    files = [*settings.data_file_paths, *settings.val_file_paths]
    for name in sorted(settings.data_options.keys() - set(files)):
        message = f"data_options for {excerpt(name)} has no effect: no data file has that name."
        fix = f"{did_you_mean(name, files)}Write the name exactly as in data_file_paths or val_file_paths."
        yield Finding("warning", "setting-no-effect", message, fix)


def _conflicts(settings: Settings) -> Iterator[Finding]:
    def conflict(message: str, fix: str) -> Finding:
        return Finding("error", "settings-conflict", message, fix)

    if settings.min_completion_length > settings.max_completion_length:
        yield conflict("min_completion_length is above max_completion_length.", "Lower --min_completion_length.")
    if settings.min_pixels and settings.max_pixels and settings.min_pixels > settings.max_pixels:
        yield conflict("min_pixels is above max_pixels.", "Lower --min_pixels.")
    if settings.question_template is not None and QUESTION not in settings.question_template:
        yield conflict(f"question_template lacks {QUESTION}, so no question would be asked.", f"Add {QUESTION}.")
    if settings.val_file_paths and settings.val_split_ratio:
        yield conflict("val_file_paths and val_split_ratio both name held-out rows.", "Keep one of them.")
    if settings.sync_ref_model and settings.use_peft:
        yield conflict(
            "With LoRA, the reference model is the base model, which cannot be updated.", "Remove sync_ref_model."
        )
    if settings.overwrite_output_dir and settings.resume_from_checkpoint:
        yield conflict(
            "overwrite_output_dir would delete the run that resume_from_checkpoint asks to resume.",
            "Keep one of the two.",
        )
    if settings.question_template and settings.format_prompt:
        yield conflict("question_template and format_prompt are both templates.", "Keep one of them.")
    if settings.is_reward_customized_from_vlm_module and settings.task_type != "rec":
        yield conflict(
            "is_reward_customized_from_vlm_module has rewards for task_type rec only.", "Add --task_type rec."
        )
    if settings.max_steps == 0:
        yield conflict(
            "max_steps 0 would train nothing.", "Pass a positive number, or -1 to use num_train_epochs."
        )
    if settings.top_k == 1:
        yield conflict("With top_k 1 all replies of a group are the same, so nothing is learned.", "Remove top_k.")
    for key in settings.model_init_kwargs.keys() & _OWN_INIT_KWARGS.keys():
        yield conflict(f"model_init_kwargs may not set {key}.", f"Use --{_OWN_INIT_KWARGS[key]}.")


def _check_warm_start(settings: Settings) -> Iterator[Finding]:
    s = settings
    conflicts = (
        (
            s.reply_template is not None and ANSWER not in s.reply_template,
            f"reply_template lacks {ANSWER}, so the model would learn the same reply for every row.",
            f"Add {ANSWER}.",
        ),
        (
            s.supervised and (s.debug_rollout or s.debug_train),
            "A cold start has no rollouts to save or to read.",
            "Remove --debug_rollout and --debug_train.",
        ),
        (
            NO_REWARD in s.reward_funcs and s.learns_from_rewards,
            f"The reward {NO_REWARD} is only for a run that has no other reward, and a teacher or given replies.",
            "To train, add --teacher_model or choose other rewards. To evaluate a run that had no reward, pass "
            "a reward such as --reward_funcs accuracy.",
        ),
    )
    for applies, message, fix in conflicts:
        if applies:
            yield Finding("error", "settings-conflict", message, fix)


def _check_4bit(settings: Settings) -> Iterator[Finding]:
    if not settings.load_in_4bit:
        return
    if not settings.use_peft:
        message = "load_in_4bit needs LoRA, because 4-bit weights cannot be trained."
        yield Finding("error", "settings-conflict", message, "Add --use_peft, or remove --load_in_4bit.")
    if settings.deepspeed or settings.engine == "fsdp":
        name, fix = ("DeepSpeed", "Remove --deepspeed") if settings.deepspeed else ("FSDP", "Pass --engine ddp")
        message = f"load_in_4bit cannot be used with {name}, which would shard and cast the packed 4-bit weights."
        fix += ", so that each rank holds the complete 4-bit model. Or remove --load_in_4bit."
        yield Finding("error", "settings-conflict", message, fix)
    if wanted_sampler(settings) == "vllm":
        message = "While it samples, colocated vLLM holds a 16-bit copy of the 4-bit model on the same device."
        fix = "To keep only the 4-bit model on the device, pass --rollout builtin, or use vLLM servers."
        yield Finding("warning", "quantized-base", message, fix)


def _reward_keywords(settings: Settings) -> Iterator[Finding]:
    """The keywords of a reward file are checked later, against its signature, when the file loads."""
    known = {option for grader in GRADERS.values() for option in grader.options}
    for key, value in settings.reward_function_kwargs.items():
        if key in known and (type(value) not in (int, float) or not 0 <= value < 1e9):
            yield Finding(
                "error", "bad-value", f"{key} cannot be {value!r}.", "Pass a number that is not negative."
            )
        elif key not in known and not any(map(plugin_name, settings.reward_funcs)):
            fix = f"{did_you_mean(key, known)}The built-in rewards accept: {', '.join(sorted(known))}."
            yield Finding("error", "setting-unknown", f"No built-in reward has the keyword {key!r}.", fix)


def _inverted_rewards(settings: Settings) -> Iterator[Finding]:
    """Warn about weights with which a correct answer does not score higher than a wrong answer."""
    for key in ("format_weight", "format_score"):
        value, fix = settings.reward_function_kwargs.get(key), "Use a small share of the score, such as 0.1."
        if not isinstance(value, (int, float)):
            continue
        if 1 < value < 1e9:
            message = f"With {key} {value:g}, a wrong answer outscores a right one in the built-in rewards."
            yield Finding("warning", "reward-mismatch", message, fix)
        elif value == 1:
            message = f"With {key} 1, a wrong answer scores as much as a right one."
            yield Finding("warning", "no-learning", message, fix)
        elif key == "format_weight" and 0.5 < value < 1:
            message = (
                f"With format_weight {value:g}, a wrong answer in the required format outscores a right one in "
                "another format."
            )
            yield Finding("warning", "reward-mismatch", message, fix)
    weights = dict(zip(settings.reward_funcs, settings.reward_weights, strict=False))
    of_answers = {name: weight for name, weight in weights.items() if name not in SHAPES}
    right = sum(max(0, weight) for weight in of_answers.values())
    has_known_scale = not any(map(plugin_name, of_answers))
    fix = "Set a positive weight for the reward that grades the answer."
    if weights and not any(weights.values()):
        message = "All reward_weights are 0, so reward_funcs provide no learning signal."
        yield Finding("warning", "no-learning", message, fix)
    elif of_answers and not any(of_answers.values()):
        message = f"The weight of {' and '.join(of_answers)} is 0, so a right answer does not raise the reward."
        yield Finding("warning", "no-learning", message, fix)
    elif has_known_scale and 0 < right < (of_format := weights.get("format", 0) + weights.get("graded_format", 0)):
        message = (
            f"With the weight {of_format:g} for format and {right:g} for the answer, "
            "a wrong answer in the required format outscores a right one in another format."
        )
        yield Finding(
            "warning", "reward-mismatch", message, "Set a smaller weight for format than for the answer."
        )
    for name, weight in of_answers.items():
        if weight < 0 and not plugin_name(name):  # a reward file may be a penalty
            message = f"With the weight {weight:g} for {name}, a wrong answer outscores a right one."
            yield Finding("warning", "reward-mismatch", message, fix)


def _algorithm_conflicts(settings: Settings) -> Iterator[Finding]:
    s = settings
    by_group = s.adv_estimator not in ("remax", "reinforce_plus_plus")
    has_bounds = s.filter_low is not None and s.filter_high is not None
    conflicts = (
        (
            s.num_generations < 2 and by_group and s.learns_from_rewards,
            f"{s.adv_estimator} compares the replies of a group, so a group needs at least 2 replies.",
            "Raise the group size, --num_generations.",
        ),
        (
            s.adv_estimator == "gdpo" and s.kl_in_reward,
            "gdpo normalises each reward separately, so the KL penalty cannot be part of the reward.",
            "Pass --use_kl_loss true.",
        ),
        (
            s.skip_flat_prompts and (s.num_generations < 2 or not s.learns_from_rewards),
            "skip_flat_prompts compares the rewards within a group, so it needs rewards and at least 2 replies.",
            "Remove --skip_flat_prompts.",
        ),
        (
            s.prompts_per_update and s.optimizer_steps,
            "prompts_per_update and optimizer_steps both split a step into updates.",
            "Keep one of them.",
        ),
        (
            has_bounds and (s.filter_low or 0) >= (s.filter_high or 0),
            "filter_low is not below filter_high.",
            "Lower --filter_low.",
        ),
        (
            s.overlong_buffer_length > s.max_completion_length,
            "overlong_buffer_length is above max_completion_length.",
            "Lower --overlong_buffer_length.",
        ),
        (
            s.overlong_buffer_length and s.reward_function_kwargs.get("overlong_buffer_length"),
            "overlong_buffer_length is also in reward_function_kwargs, so the penalty would apply twice.",
            "Keep one of them.",
        ),
        (
            (s.pack_max_length or 10**12) <= s.max_completion_length,
            "pack_max_length is too small for a prompt and one reply of max_completion_length.",
            "Raise --pack_max_length.",
        ),
        (
            s.optim == "adamw_bf16" and s.bf16 is False,
            "adamw_bf16 needs bf16 weights.",
            "Remove --optim or --bf16 false.",
        ),
        (
            s.val_only and not (s.val_file_paths or s.val_split_ratio),
            "val_only is set, but there are no held-out rows.",
            "Add --val_file_paths.",
        ),
        (
            s.val_num_generations > 1 and not s.val_temperature,
            "val_num_generations is above 1, but with val_temperature 0 all replies to a row would be the same.",
            "Set --val_temperature.",
        ),
        (
            s.debug_rollout and s.debug_train,
            "debug_rollout and debug_train exclude each other.",
            "Keep one of them.",
        ),
        (
            s.debug_rollout and (s.num_iterations > 1 or s.hf_interval > 0),
            "debug_rollout does not train, so it cannot be combined with num_iterations or hf_interval.",
            "Remove num_iterations and hf_interval.",
        ),
        (
            s.debug_train and not s.debug_rollout_dir,
            "debug_train has no rollouts to read.",
            "Add --debug_rollout_dir.",
        ),
    )
    for applies, message, fix in conflicts:
        if applies:
            yield Finding("error", "settings-conflict", message, fix)
    for name in ("rollout_is_threshold", "rollout_is_mask_threshold", "rollout_is_veto_threshold"):
        if (bounds := getattr(s, name)) and not (len(bounds) == 2 and bounds[0] >= 1 >= bounds[1] >= 0):
            yield Finding(
                "error",
                "bad-value",
                f"{name} cannot be {bounds}.",
                "Pass the upper bound and then the lower bound, as in 5 0.5.",
            )
    try:
        re.compile(s.lora_exclude_modules or "")
    except re.error as error:
        yield Finding(
            "error",
            "bad-value",
            f"lora_exclude_modules is not a valid regular expression: {error}.",
            "Write a pattern such as .*visual.*",
        )


def _risks(settings: Settings) -> Iterator[Finding]:
    if settings.task_type and settings.task_type not in TASK_TEMPLATES:
        message = f"task_type {settings.task_type!r} has no template of its own, so the default one is used."
        fix = (
            f"{did_you_mean(settings.task_type, TASK_TEMPLATES)}To use another template, pass --question_template."
        )
        yield Finding("note", "setting-no-effect", message, fix)
    filters = {
        "top_p": settings.top_p < 1,
        "top_k": (settings.top_k or 0) > 0,
        "min_p": bool(settings.min_p),
        "repetition_penalty": settings.repetition_penalty != 1,
    }
    if names := [name for name, active in filters.items() if active]:
        yield Finding(
            "warning",
            "sampling-truncated",
            f"With {' and '.join(names)}, replies are not sampled from the distribution that is trained, "
            "which biases the gradient.",
            "Lower the temperature instead, because both the sampler and the learner apply it.",
        )
    if settings.save_only_model:
        message = "save_only_model leaves out the optimizer, so this run cannot be resumed."
        yield Finding(
            "warning",
            "cannot-resume",
            message,
            "Remove --save_only_model, and limit disk use with --save_total_limit.",
        )
    if settings.max_steps > 0:  # otherwise the length of the run is not known until the rows are read
        yield from longer_than_the_run(settings, settings.max_steps)
    if settings.learning_rate == 0:
        yield Finding(
            "warning", "no-learning", "learning_rate is 0, so no weight will change.", "Raise --learning_rate."
        )


def _check_engine(settings: Settings) -> Iterator[Finding]:
    s, ranks = settings, settings.nproc_per_node * settings.nnodes
    conflicts = (
        (
            s.use_cpu and s.accelerator not in (None, "cpu"),
            f"use_cpu and accelerator {s.accelerator} name different devices.",
            "Keep one of them.",
        ),
        (
            s.engine == "fsdp" and s.fsdp_size and ranks > s.fsdp_size and ranks % s.fsdp_size,
            f"{ranks} ranks do not divide into sets of fsdp_size {s.fsdp_size}.",
            "Set --fsdp_size to the number of devices per node.",
        ),
    )
    for applies, message, fix in conflicts:
        if applies:
            yield Finding("error", "settings-conflict", message, fix)
    if shards_weights(s) and not s.ds3_gather_for_generation and wanted_sampler(s) == "builtin":
        message = (
            f"Sampling will be slow: all weights are gathered again for each of up to {s.max_completion_length} "
            "tokens in every step."
        )
        fix = "Remove --ds3_gather_for_generation false. If the weights do not fit one device, sample with vLLM."
        yield Finding("warning", "slow-generation", message, fix)


def shards_weights(settings: Settings) -> bool:
    return settings.deepspeed != "zero2" if settings.deepspeed else settings.engine == "fsdp"


def _check_episodes(settings: Settings) -> Iterator[Finding]:
    if settings.env_of_all_rows:
        yield from filter(None, [check_source(settings.env_of_all_rows, settings.env_classes)])
    yield from filter(None, (check_source(source, {}) for source in settings.env_classes.values()))
    if (settings.max_episode_length or 10**12) <= settings.max_completion_length:
        message = "max_episode_length is too small for a prompt and one reply of max_completion_length."
        yield Finding(
            "error",
            "settings-conflict",
            message,
            "Raise --max_episode_length. max_completion_length limits only one turn.",
        )


def _check_launch(settings: Settings) -> Iterator[Finding]:
    if settings.launcher == "ray" and settings.ray_address == "local" and settings.nnodes > 1:
        message = f"A local Ray cluster has one node, but nnodes is {settings.nnodes}."
        yield Finding("error", "settings-conflict", message, "Name a cluster in --ray_address, or use --nnodes 1.")


# Arguments of vllm.LLM that the trainer sets, and that vllm_engine_kwargs may not override.
_RESERVED = {
    "model",
    "tokenizer",
    "load_format",
    "logprobs_mode",
    "distributed_executor_backend",
    "weight_transfer_config",
}


def _check_vllm(settings: Settings) -> Iterator[Finding]:
    urls, router = settings.vllm_server_urls, settings.vllm_router_url
    for name, given in (("vllm_server_urls", urls), ("vllm_router_url", [router] if router else [])):
        if not all(map(_is_plain_url, given)):  # the URL is not printed, because it may hold a password
            fix = (
                "Write a URL as http://127.0.0.1:8000. Separate several URLs with spaces. Put API keys in "
                "environment variables."
            )
            yield Finding("error", "bad-value", f"{name} takes http(s) URLs without a password or query.", fix)
    if len(set(map(base_url, urls))) < len(urls):
        yield Finding("error", "bad-value", "vllm_server_urls names a server twice.", "Name each server once.")
    if wanted_sampler(settings) == "vllm_server" and not urls:
        message = (
            "rollout vllm_server needs the servers' URLs even with a router, because the weights are sent "
            "directly to each server."
        )
        yield Finding("error", "setting-missing", message, "Add --vllm_server_urls http://127.0.0.1:8000.")
    for key in sorted(settings.vllm_engine_kwargs):
        own = f"vllm_{key}" in VllmSettings.model_fields
        if own or key in _RESERVED:
            fix = f"Use --vllm_{key}." if own else "Remove it: the trainer sets it."
            yield Finding("error", "settings-conflict", f"vllm_engine_kwargs cannot set {key}.", fix)


def _is_plain_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    is_clean = url.isascii() and url.isprintable() and not set(url) & set("@?#, ")
    return parts.scheme in ("http", "https") and has_address and is_clean
