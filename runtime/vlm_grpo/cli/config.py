from dataclasses import asdict

from vlm_grpo.cli.command import Parser, resolve_and_report
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Outcome
from vlm_grpo.resolver.resolve import changed_values, settings_yaml


def help_text() -> str:
    return """\
usage: vlm-grpo config [--config FILE] [--changed_only] [--json] SETTINGS

Print the size of a step and the settings that `vlm-grpo train` would use, as YAML that --config can read.
--changed_only prints only the settings that differ from the defaults. That shorter file describes the same run.
The command needs no model or data, so it works on any machine. But it runs an XTuner config, which may need them.
To see the settings for a cluster, set --nproc_per_node and --nnodes.
`vlm-grpo train --help` lists the settings."""


def run(arguments: list[str], console: Console) -> Outcome:
    parser = Parser("config", None)
    parser.switch("changed_only", "")
    options, settings = parser.parse_known_args(arguments)
    resolved = resolve_and_report(settings, console)
    values = changed_values(resolved.settings) if options.changed_only else resolved.settings.model_dump()
    batch = resolved.batch
    summary = (
        f"# Each step: {batch.prompts_per_step} prompts x {batch.num_generations} = {batch.completions_per_step} "
        f"completions, in {batch.updates_per_step} update(s), on {batch.ranks} rank(s).\n"
    )
    tokens = resolved.settings.pack_max_length
    summary += (
        f"# Each pass: at most {batch.micro_batch_size} completions{f' and {tokens} tokens' if tokens else ''}.\n"
    )
    fields = {"settings": values, "batch": asdict(batch)}
    return Outcome(summary + settings_yaml(values).rstrip(), fields)
