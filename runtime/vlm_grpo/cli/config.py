from dataclasses import asdict

from vlm_grpo.cli.command import Outcome, resolve_and_report
from vlm_grpo.config.resolve import settings_yaml
from vlm_grpo.tracking.console import Console


def help_text() -> str:
    return """\
usage: vlm-grpo config [--config FILE] [--json] SETTINGS

Print the settings of `vlm-grpo train` as resolved, in the form that --config reads, with the batch arithmetic.
It opens only the config file, so it answers for any machine: give --nproc_per_node and --nnodes for a cluster.
`vlm-grpo train --help` lists the settings."""


def run(arguments: list[str], console: Console) -> Outcome:
    resolved = resolve_and_report(arguments, console)
    batch = resolved.batch
    summary = (
        f"# A step: {batch.prompts_per_step} prompts x {batch.num_generations} = {batch.completions_per_step} "
        f"completions, in {batch.updates_per_step} update(s), on {batch.ranks} rank(s).\n"
    )
    tokens = resolved.settings.pack_max_length
    summary += (
        f"# A pass: at most {batch.micro_batch_size} completions{f' and {tokens} tokens' if tokens else ''}.\n"
    )
    fields = {"settings": resolved.settings.model_dump(), "batch": asdict(batch)}
    return Outcome(summary + settings_yaml(resolved.settings).rstrip(), fields)
