from vlm_grpo.cli.command import Outcome, Parser
from vlm_grpo.diagnostics.environment import exit_status, inspect_environment, summary
from vlm_grpo.diagnostics.rendezvous import add_options, parse_options
from vlm_grpo.tracking.console import Console

_PARSER = Parser("env", "Import each package in a subprocess, and report devices, memory, disk and conflicts.")
add_options(_PARSER)


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    report, findings = inspect_environment(parse_options(_PARSER, arguments))
    for finding in findings:
        console.report(finding)
    return Outcome(summary(report), report, exit_status(findings))
