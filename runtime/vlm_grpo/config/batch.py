"""The number of prompts, replies and updates in a step."""

import math
from dataclasses import dataclass

from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import Finding, InputError

DEFAULT_DEVICE_BATCH = 8


@dataclass(frozen=True)
class Batch:
    prompts_per_step: int
    num_generations: int
    completions_per_step: int
    micro_batch_size: int
    ranks: int
    updates_per_step: int


def plan_batch(settings: Settings) -> Batch:
    group = settings.num_generations
    ranks = settings.nproc_per_node * settings.nnodes
    size = settings.per_device_train_batch_size
    if settings.prompts_per_step is None:
        size = size or DEFAULT_DEVICE_BATCH
        prompts = _prompts_in(size, ranks, settings.gradient_accumulation_steps, group)
    else:
        prompts = settings.prompts_per_step
        size = size or (prompts * group if settings.pack_max_length else group)
    updates = _updates_in(prompts, settings) * settings.ppo_epochs
    return Batch(prompts, group, prompts * group, size, ranks, updates)


def count_steps(settings: Settings, num_rows: int) -> int:
    by_epochs = math.ceil(settings.num_train_epochs * steps_per_epoch(settings, num_rows))
    return settings.max_steps if settings.max_steps > 0 else by_epochs


def steps_per_epoch(settings: Settings, num_rows: int) -> int:
    return num_rows // (settings.prompts_per_step or 1) * settings.num_iterations


def idle_ranks(batch: Batch) -> list[Finding]:
    if (idle := batch.ranks - batch.prompts_per_step) <= 0:
        return []
    message = f"Each group is sampled on one rank, so {idle} of {batch.ranks} ranks wait while the others sample."
    fix = f"To sample on every rank, use --prompts_per_step {batch.ranks}."
    return [Finding("note", "idle-ranks", message, fix)]


def _prompts_in(size: int, ranks: int, accumulation: int, group: int) -> int:
    completions = size * ranks * accumulation
    if completions % group:
        raise InputError(
            "batch-not-divisible",
            f"per_device_train_batch_size {size} x ranks {ranks} x gradient_accumulation_steps {accumulation} = "
            f"{completions} replies per step, which is not a multiple of num_generations {group}.",
            "Use one of: " + ", ".join(_nearest_valid(size, ranks, accumulation, group)) + ".",
        )
    return completions // group


def _updates_in(prompts: int, settings: Settings) -> int:
    if (part := settings.prompts_per_update) and prompts % part:
        nearest = max(size for size in range(1, min(part, prompts) + 1) if prompts % size == 0)
        message = f"{prompts} prompts per step (rollout_batch_size) do not divide into updates of {part} prompts."
        fix = f"Use --prompts_per_update {nearest} (worker.actor.global_batch_size={nearest})."
        raise InputError("batch-not-divisible", message, fix)
    if (settings.optimizer_steps or 1) > prompts:
        message = f"{prompts} prompts per step are too few for {settings.optimizer_steps} updates."
        raise InputError("batch-not-divisible", message, f"Use --optimizer_steps {prompts} or fewer.")
    return settings.with_values(prompts_per_step=prompts).updates_per_pass


def _nearest_valid(size: int, ranks: int, accumulation: int, group: int) -> list[str]:
    def nearest(value: int, others: int) -> int:
        candidates = range(max(1, value - group), value + group + 1)
        return min((n for n in candidates if n * others % group == 0), key=lambda n: (abs(n - value), n))

    completions = size * ranks * accumulation
    options = [
        f"--prompts_per_step {max(1, round(completions / group / ranks)) * ranks}",
        f"--gradient_accumulation_steps {nearest(accumulation, size * ranks)}",
        f"--per_device_train_batch_size {nearest(size, ranks * accumulation)}",
    ]
    groups = [n for n in range(2, 2 * group + 1) if completions % n == 0]
    if groups:
        options.append(f"--num_generations {min(groups, key=lambda n: abs(n - group))}")
    return options
