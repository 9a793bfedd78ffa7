"""`vlm-grpo COMMAND ...`: finds the command, and turns its outcome into output and an exit status."""

import importlib
import io
import json
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NoReturn

from vlm_grpo import __version__
from vlm_grpo.cli.command import Outcome
from vlm_grpo.findings import Failure, Finding, InputError, describe, did_you_mean, printable
from vlm_grpo.interrupts import Interrupted
from vlm_grpo.tracking.console import Console

COMMANDS = {
    "demo": "train a small model on generated pictures, and show its accuracy before and after",
    "train": "train with GRPO",
    "check": "say before launch whether a run can learn",
    "config": "resolve the settings and print them, for any machine",
    "recipes": "list the recipes that --recipe takes",
    "launch": "check settings and data, and print the training command; --execute runs it",
    "diagnose": "say whether a run is learning, or why it failed",
    "report": "write one HTML page about a run",
    "compare": "hold a run against a baseline",
    "eval": "evaluate a model, or saved predictions",
    "checkpoint": "inspect a checkpoint, or export it as a Hugging Face model",
    "serve": "print a checked server command for a model; --execute runs it",
    "ask": "send an image and a question to a server or a model folder",
    "multinode": "check a host map, and print the command of each node",
    "score": "try rewards on a file of replies",
    "contract": "check the adapter of a model family",
    "env": "say what is installed, what works and what to install",
}
_HOW_TO_GO_ON = "Run the command again, without --overwrite_output_dir and with no checkpoint path."
_USAGE = """\
usage: vlm-grpo COMMAND [--json] [ARGUMENTS]

{commands}

`vlm-grpo COMMAND --help` says more. --json prints one object with `ok` and `findings`; progress goes to stderr.
Exit status: 0 fine, 1 the run failed, 2 bad input, 3 a missing dependency, 130 or 143 stopped by a signal."""


def run(arguments: Sequence[str] | None = None) -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # under an ASCII locale
    sys.exit(main(sys.argv[1:] if arguments is None else arguments))


def main(arguments: Sequence[str]) -> int:
    as_json = "--json" in arguments
    name, *rest = [argument for argument in arguments if argument != "--json"] or ["--help"]
    if name in ("-h", "--help", "help"):
        print(_USAGE.format(commands="\n".join(f"  {command:<12}{job}" for command, job in COMMANDS.items())))
        return 0
    if name == "--version":
        print(f"vlm-grpo {__version__}")
        return 0
    if name in COMMANDS and ("-h" in rest or "--help" in rest):
        print(importlib.import_module(f"vlm_grpo.cli.{name}").help_text())
        return 0
    console = Console()
    with redirect_stdout(sys.stderr):  # whatever a library prints must not mix with the result
        status, outcome = _run_command(name, rest, console)
    if as_json:
        findings = [finding.to_json() for finding in console.findings]
        print(json.dumps({"ok": status == 0, **outcome.fields, "findings": findings}, indent=1))
    elif outcome.text:
        print(printable(outcome.text))
    return status


def _run_command(name: str, arguments: list[str], console: Console) -> tuple[int, Outcome]:
    try:
        if name not in COMMANDS:
            fix = f"{did_you_mean(name, COMMANDS)}The commands are {', '.join(COMMANDS)}."
            raise InputError("bad-argument", f"Unknown command {name!r}.", fix)
        outcome = importlib.import_module(f"vlm_grpo.cli.{name}").run(arguments, console)
        return outcome.status, outcome
    except Failure as failure:
        status, findings = failure.exit_status, failure.findings
    except (Interrupted, KeyboardInterrupt) as stop:
        number = stop.signal_number if isinstance(stop, Interrupted) else signal.SIGINT
        message = f"Stopped by {signal.Signals(number).name}."
        status, findings = (
            128 + number,
            [Finding("error", "interrupted", message, _HOW_TO_GO_ON)],
        )
    except ModuleNotFoundError as error:
        message = f"The package {error.name} is not installed."
        status, findings = (
            3,
            [Finding("error", "dependency-missing", message, "`vlm-grpo env` gives the command.")],
        )
    except OSError as error:
        fix = "Check the free space and the permissions."
        status, findings = 1, [Finding("error", "system-error", describe(error), fix)]
    for finding in findings:
        console.report(finding)
    return status, Outcome()
