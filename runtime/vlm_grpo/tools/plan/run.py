"""`vlm-grpo plan`: the search, and its result as a config file."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from vlm_grpo.config.engine_plan import EnginePlan
from vlm_grpo.config.schema import Settings
from vlm_grpo.config.zero import read_zero
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError, Outcome
from vlm_grpo.models.families.qwen import GridFamily
from vlm_grpo.models.source import reading_model
from vlm_grpo.resolver.resolve import changed_values, settings_yaml
from vlm_grpo.resolver.unused import unused_settings
from vlm_grpo.tools.plan.inputs import ASSUMED_PIXELS, assumed_row, model_family
from vlm_grpo.tools.plan.search import EFFECTS_ON_LEARNING, Candidate, Search
from vlm_grpo.training.memory.estimate import GB, Hardware, MemoryEstimator
from vlm_grpo.training.memory.shapes import ModelShape, RowShape
from vlm_grpo.training.model_setup import require_parallel_sizes
from vlm_grpo.training.teacher_setup import teacher_settings

_ASSUMED_ROWS = 10_000  # only the host's cache of image features depends on this


@dataclass(frozen=True)
class PlanOptions:
    device_memory_gb: float
    images_per_row: int = 1
    text_tokens: int = 256


def run_plan(settings: Settings, options: PlanOptions, fixed: Collection[str], console: Console) -> Outcome:
    """The settings that `fixed` names keep their values."""
    ranks = settings.nproc_per_node * settings.nnodes
    plan = _engine_plan(settings, ranks, console)
    hardware = Hardware(options.device_memory_gb, bf16=plan.with_precision(settings).bf16 is not False)
    model = _shape(settings)
    require_parallel_sizes(settings, model.family, ranks)
    row = assumed_row(model.family, settings, options.images_per_row, options.text_tokens)
    if settings.load_in_4bit and not model.quantizable:
        message = (
            "load_in_4bit cannot be used: the model has experts, is already quantized, or has no suitable layer."
        )
        raise InputError("setting-unsupported", message, "Remove --load_in_4bit.")
    _require_room(row, model, settings)
    teacher = _shape(teacher_settings(settings)) if settings.teacher_model else None
    best = Search(MemoryEstimator(model, row, _ASSUMED_ROWS, plan, ranks, teacher), hardware, fixed).best(settings)
    chosen = _without_unused(best.settings, kept=set(fixed) - unused_settings(settings).keys())
    choices = [
        {"name": name, "value": value, "changes_learning": name in EFFECTS_ON_LEARNING}
        for name, value in best.settings.model_dump().items()
        if getattr(settings, name) != value == getattr(chosen, name)
    ]
    for finding in _findings(best, choices, hardware):
        console.report(finding)
    fields = {
        "fits": best.fits,
        "settings": changed_values(chosen),
        "peak_gb": round(best.estimate.peak / GB, 2),
        "usable_gb": round(hardware.tensor_limit / GB, 2),
        "choices": choices,
        "assumed": {"prompt_tokens": row.tokens, "image_tokens": row.image_tokens},
        "memory": best.estimate.in_gb(),
    }
    lines = _summary(best, row, hardware, ranks, isinstance(model.family, GridFamily)) + _choice_lines(choices)
    comments = "".join(f"# {line}\n" for line in lines)
    return Outcome(comments + settings_yaml(changed_values(chosen)).rstrip(), fields)


def _shape(settings: Settings) -> ModelShape:
    family = model_family(settings)
    with reading_model(str(settings.model_name_or_path)):
        return ModelShape(family, settings.trust_remote_code)


def _engine_plan(settings: Settings, ranks: int, console: Console) -> EnginePlan:
    """Unlike `plan_engine`, this does not need DeepSpeed to be installed. The search chooses any other engine."""
    zero = read_zero(settings, console.report) if settings.deepspeed else None
    if zero and (ranks > 1 or zero.offloads_optimizer or zero.offloads_weights):
        return EnginePlan(f"zero{zero.stage}", zero)
    return EnginePlan()


def _require_room(row: RowShape, model: ModelShape, settings: Settings) -> None:
    limits = {"the model's context": model.context, "pack_max_length": settings.pack_max_length}
    for name, limit in limits.items():
        if limit and row.tokens + settings.max_completion_length > limit + 1:
            message = (
                f"The assumed prompt of {row.tokens:,} tokens and a reply of {settings.max_completion_length:,} "
                f"tokens are longer than {name}, which is {limit:,}."
            )
            fix = "Lower --max_prompt_length, --max_pixels, --text_tokens or --max_completion_length."
            raise InputError("settings-conflict", message, fix)


def _without_unused(settings: Settings, kept: set[str]) -> Settings:
    """For example, a recipe's vllm_* settings are left out if the plan uses the built-in sampler."""
    names = unused_settings(settings).keys() - kept
    return settings.with_values(**{name: Settings.model_fields[name].default for name in names})


def _findings(best: Candidate, choices: list[dict[str, Any]], hardware: Hardware) -> list[Finding]:
    if not best.fits:
        message = (
            f"No settings fit. The smallest estimate is {best.estimate.peak / GB:.1f} GB, and tensors can use "
            f"{hardware.tensor_limit / GB:.1f} GB."
        )
        fix = (
            "Lower --max_pixels, --max_completion_length or --num_generations, use more GPUs with "
            "--nproc_per_node, or use a smaller model. The plan never changes a setting that you pass as a flag."
        )
        return [Finding("warning", "memory-forecast", message, fix)]
    if not (names := [one["name"] for one in choices if one["changes_learning"]]):
        return []
    effects = "; ".join(f"{name} ({EFFECTS_ON_LEARNING[name]})" for name in names)
    message = f"The run fits only with settings that change the learning: {effects}."
    fix = "To avoid these changes, use more GPUs or a smaller model. To keep a setting, pass it as a flag."
    return [Finding("warning", "learning-changed", message, fix)]


def _summary(best: Candidate, row: RowShape, hardware: Hardware, ranks: int, any_image_size: bool) -> list[str]:
    estimate, settings = best.estimate, best.settings
    gpus = f"{ranks} GPU{'s' if ranks > 1 else ''} of {hardware.device_gb:g} GB"
    lines = [
        f"{'Fits' if best.fits else 'Does NOT fit'} {gpus}. This is an estimate, not a measurement.",
        f"Peak per GPU: {estimate.peak / GB:.1f} GB of {hardware.tensor_limit / GB:.1f} GB usable "
        f"(sampling {estimate.sampling_peak / GB:.1f} GB, update {estimate.update_peak / GB:.1f} GB).",
        f"Host memory per GPU: {estimate.host / GB:.0f} GB.",
        f"Assumed: prompts of {row.tokens:,} tokens, of which {row.image_tokens:,} are image tokens, and replies "
        f"of {settings.max_completion_length:,} tokens.",
    ]
    if row.image_tokens and any_image_size and not (settings.max_pixels or settings.max_prompt_length):
        lines.append(f"Images above {ASSUMED_PIXELS:,} pixels may need more memory. --max_pixels sets a limit.")
    return lines


def _choice_lines(choices: list[dict[str, Any]]) -> list[str]:
    def spelled(choice: dict[str, Any]) -> str:
        return settings_yaml({choice["name"]: choice["value"]}).strip()

    learning = [
        f"  {spelled(one)} ({EFFECTS_ON_LEARNING[one['name']]})" for one in choices if one["changes_learning"]
    ]
    speed = [f"  {spelled(one)}" for one in choices if not one["changes_learning"]]
    return [
        *(["Choices that change the learning:", *learning] if learning else ["No choice changes the learning."]),
        *(["Choices that change only speed, memory and rounding:", *speed] if speed else []),
    ]
