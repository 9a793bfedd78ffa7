"""How many prompts and completions make a step."""

from dataclasses import dataclass

from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import InputError

DEFAULT_DEVICE_BATCH = 8


@dataclass(frozen=True)
class Batch:
    prompts_per_step: int
    num_generations: int
    completions_per_step: int
    micro_batch_size: int
    ranks: int


def plan_batch(settings: Settings) -> Batch:
    group = settings.num_generations
    ranks = settings.nproc_per_node * settings.nnodes
    if settings.prompts_per_step is not None:
        prompts = settings.prompts_per_step
        return Batch(prompts, group, prompts * group, settings.per_device_train_batch_size or group, ranks)
    size = settings.per_device_train_batch_size or DEFAULT_DEVICE_BATCH
    accumulation = settings.gradient_accumulation_steps
    completions = size * ranks * accumulation
    if completions % group:
        raise InputError(
            "batch-not-divisible",
            f"per_device_train_batch_size {size} x ranks {ranks} x gradient_accumulation_steps {accumulation} = "
            f"{completions} completions a step, which does not divide into groups of num_generations {group}.",
            "Use one of: " + ", ".join(_nearest_valid(size, ranks, accumulation, group)) + ".",
        )
    return Batch(completions // group, group, completions, size, ranks)


def _nearest_valid(size: int, ranks: int, accumulation: int, group: int) -> list[str]:
    def nearest(value: int, others: int) -> int:
        candidates = range(max(1, value - group), value + group + 1)
        return min((n for n in candidates if n * others % group == 0), key=lambda n: (abs(n - value), n))

    completions = size * ranks * accumulation
    options = [
        f"--prompts_per_step {max(1, round(completions / group))}",
        f"--gradient_accumulation_steps {nearest(accumulation, size * ranks)}",
        f"--per_device_train_batch_size {nearest(size, ranks * accumulation)}",
    ]
    groups = [n for n in range(2, 2 * group + 1) if completions % n == 0]
    if groups:
        options.append(f"--num_generations {min(groups, key=lambda n: abs(n - group))}")
    return options
