from vlm_grpo.cli.command import Parser
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Outcome
from vlm_grpo.tools.diagnostics.environment import exit_status, inspect_environment, summary
from vlm_grpo.tools.diagnostics.rendezvous import add_options, parse_options

_PARSER = Parser(
    "env",
    "Check the installation: import each package in a subprocess, and report devices, memory, disk space and "
    "package conflicts.",
)
add_options(_PARSER)


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    report, findings = inspect_environment(parse_options(_PARSER, arguments))
    for finding in findings:
        console.report(finding)
    return Outcome(summary(report), report, exit_status(findings))
