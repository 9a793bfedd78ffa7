import math
from pathlib import Path

from vlm_grpo.cli.command import Parser, resolve_and_report
from vlm_grpo.core.console import Console
from vlm_grpo.core.files import write_atomically
from vlm_grpo.core.findings import Finding, InputError, Outcome
from vlm_grpo.resolver.dialects.dotted import split_overrides
from vlm_grpo.resolver.flags import parse_flags

_PARSER = Parser(
    "plan",
    "Estimate whether a run fits your GPUs, and print the fastest settings that fit, as YAML that --config can "
    "read. The command takes the settings of `vlm-grpo train`, and keeps every setting that you pass as a flag. "
    "For several GPUs, set --nproc_per_node and --nnodes. It reads no data and no weights. For a model that it "
    "does not know, it reads config.json.",
)
_PARSER.flag("device_memory_gb", type=float, required=True, metavar="GB", help="the memory of one GPU")
_PARSER.flag("images_per_row", type=int, default=1, metavar="N", help="the most images in a prompt (default: 1)")
_PARSER.flag(
    "text_tokens",
    type=int,
    metavar="N",
    help="the most tokens of text in a prompt (default: 256); --max_prompt_length sets the total instead",
)
_PARSER.flag("output_file", type=Path, metavar="FILE.yaml", help="also write the settings to this new file")


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    own, words = _PARSER.parse_known_args(arguments)
    if not 0 < own.device_memory_gb < math.inf:
        _PARSER.error("--device_memory_gb takes a number above 0")
    if own.images_per_row < 0 or (own.text_tokens is not None and own.text_tokens < 1):
        _PARSER.error("--images_per_row must be at least 0, and --text_tokens at least 1")
    if own.output_file and own.output_file.expanduser().exists():
        fix = "Pass another --output_file, or delete the file."
        raise InputError("bad-argument", "The output file already exists.", fix, str(own.output_file))
    resolved = resolve_and_report(words, console)
    resolved.require("model_name_or_path")
    if own.text_tokens and resolved.settings.max_prompt_length:
        message = "text_tokens has no effect: max_prompt_length sets the length of the prompt."
        console.report(Finding("note", "setting-no-effect", message, "Remove --text_tokens."))
    if resolved.environment:
        message = "The plan leaves out the config file's environment variables, because they may be API keys."
        console.report(Finding("warning", "setting-no-effect", message, "Copy the `env` mapping into the plan."))

    from vlm_grpo.tools.plan.run import PlanOptions, run_plan

    options = PlanOptions(own.device_memory_gb, own.images_per_row, own.text_tokens or PlanOptions.text_tokens)
    outcome = run_plan(resolved.settings, options, parse_flags(split_overrides(words)[1]).keys(), console)
    if own.output_file:
        write_atomically(own.output_file.expanduser(), outcome.text + "\n")
    return outcome
