from pathlib import Path
from typing import Any

from vlm_grpo.cli.command import Parser, resolve_and_report
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Failure, Outcome
from vlm_grpo.launch.variables import adopt_scheduler
from vlm_grpo.tools.check.run import CheckOptions, run_check

_PARSER = Parser(
    "check",
    "Check whether a run can learn, before you launch it. The command checks every row, image, prompt and "
    "label, as well as the rewards and the memory use. It takes the settings of `vlm-grpo train`, and exits "
    "with status 2 if it finds an error.",
)
_PARSER.switch("data_only", "skip the checks that need the model; torch is then not required")
_PARSER.switch(
    "rehearse", "also sample a few groups and take one training step, with the run's sharding; nothing is saved"
)
_PARSER.flag(
    "contact_sheet",
    type=Path,
    metavar="FILE.png",
    help="draw some rows with their boxes, and save the result in this file",
)
_PARSER.flag(
    "device_memory_gb",
    type=float,
    metavar="GB",
    help="estimate the memory use for an accelerator with this much memory",
)


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    own, settings = _PARSER.parse_known_args(arguments)
    options = CheckOptions(**vars(own))
    if options.data_only and (options.rehearse or options.device_memory_gb):
        _PARSER.error("--rehearse and --device_memory_gb need the model, so they cannot be used with --data_only")
    if options.contact_sheet and options.contact_sheet.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        _PARSER.error("--contact_sheet takes a .png or .jpg file")
    report: dict[str, Any] = {"rows": 0}
    try:
        if options.rehearse:
            adopt_scheduler()
        status = run_check(resolve_and_report(settings, console), options, console, report)
    except Failure as failure:
        status = max(2, failure.exit_status)
        for finding in failure.findings:
            console.report(finding)
    return Outcome(_summary(report, console), report, status)


def _example_lines(example: dict[str, Any]) -> list[str]:
    frames = f"{example['box_frame']} in the label, {example['reply_box_frame']} in the reply"
    parts = [
        *((turn["role"].capitalize(), turn["content"]) for turn in example["prompt"]),
        ("Media", ", ".join(example["media"])),
        ("Label", example["label"]),
        ("Reply that earns the full reward", example["reply"]),
        ("Method", example["method"]),
        ("Boxes", example["box_frame"] and frames),
    ]
    shown = [f"  {name}: {text}".replace("\n", "\n    ") for name, text in parts if text]
    return [f"Example ({example['file']}:{example['line']})", *shown]


def _summary(report: dict[str, Any], console: Console) -> str:
    held_out, bad = report.get("held_out_rows", 0), report.get("bad_rows", 0)
    lines = _example_lines(example) if (example := report.get("example")) else []
    lines.append(f"Rows: {report['rows']:,} usable, {held_out:,} held out, {bad:,} bad")
    for labels in report.get("labels", ()):
        suited = labels["method"] or "a reward file"
        lines.append(f"Labels: {labels['kind']} ({labels['rows']:,}), best graded by {suited}")
    if tokens := report.get("prompt_tokens"):
        lines.append(f"Prompt tokens: {tokens['min']} to {tokens['max']}, median {tokens['median']}")
    if memory := report.get("memory"):
        from vlm_grpo.training.memory.findings import describe_estimate  # it imports torch

        lines.append(describe_estimate(memory))
    warnings = sum(finding.level == "warning" for finding in console.findings)
    return "\n".join([*lines, f"{len(console.errors)} errors, {warnings} warnings"])
