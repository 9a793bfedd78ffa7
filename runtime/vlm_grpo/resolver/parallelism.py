"""What sequence parallelism, expert parallelism and asynchronous sampling need of the other settings."""

from collections.abc import Iterator

from vlm_grpo.config.schema import Settings
from vlm_grpo.config.vllm_settings import wanted_sampler
from vlm_grpo.core.findings import Finding
from vlm_grpo.resolver.layers import Layers


def _unmet(s: Settings) -> Iterator[tuple[str, str, str]]:
    """Each setting that is on but cannot work, with the reason and the fix."""
    lacks_fsdp = s.engine != "fsdp" or s.deepspeed
    fsdp = ("it needs FSDP", "Pass --engine fsdp, without --deepspeed.")
    servers = ("it needs vLLM servers", "Pass --vllm_server_urls, or use `vlm-grpo multinode --vllm_nodes`.")
    needs = (
        ("sequence_parallel_size", lacks_fsdp, *fsdp),
        ("sequence_parallel_size", not s.share_prompt, "it needs prompt sharing", "Remove --share_prompt false."),
        ("expert_parallel_size", lacks_fsdp, *fsdp),
        ("max_staleness", wanted_sampler(s) != "vllm_server", *servers),
        (
            "max_staleness",
            s.num_iterations > 1,
            "num_iterations would use a rollout beyond that limit",
            "To use each rollout several times, pass --ppo_epochs instead.",
        ),
    )
    return ((name, reason, fix) for name, applies, reason, fix in needs if applies and s.changed(name))


def check_parallelism(settings: Settings) -> Iterator[Finding]:
    for name, reason, fix in _unmet(settings):
        yield Finding("error", "settings-conflict", f"{name} cannot be used: {reason}.", fix)


def for_evaluation(settings: Settings) -> Settings:
    """An evaluation often takes a run's settings, and these only concern training."""
    return settings.with_values(sequence_parallel_size=1, expert_parallel_size=1, max_staleness=0)


def without_unmet_of_dialects(settings: Settings, layers: Layers) -> tuple[Settings, list[Finding]]:
    """Another project's config still runs without these features, which only save memory or time."""
    findings = []
    for name, reason, fix in list(_unmet(settings)):
        if (place := layers.place(name)).spelling != name and settings.changed(name):
            settings = settings.with_values(**{name: Settings.model_fields[name].default})
            message = f"{place.spelling} has no effect: {reason}."
            findings.append(place.finding(Finding("warning", "setting-no-effect", message, fix)))
    return settings, findings
