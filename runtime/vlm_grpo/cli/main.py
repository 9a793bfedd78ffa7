"""`vlm-grpo COMMAND ...`: finds the command, and turns its outcome into output and an exit status."""

import importlib
import io
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import NoReturn

from vlm_grpo import __version__
from vlm_grpo.cli.command import Outcome
from vlm_grpo.config.resolve import is_under_torchrun
from vlm_grpo.cpu_threads import limit_spin_waiting
from vlm_grpo.findings import Failure, InputError, did_you_mean, printable
from vlm_grpo.interrupts import Interrupted, as_failure
from vlm_grpo.tracking.console import Console, is_secondary_rank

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
    "play": "play one episode of an environment with your own replies",
    "prepare": "write Geometry3K as an environment's rows",
    "contract": "check the adapter of a model family",
    "env": "say what is installed, what works and what to install",
    "skill": "install the Agent Skill for a coding assistant, or run its smoke check",
}
_USAGE = """\
usage: vlm-grpo COMMAND [--json] [ARGUMENTS]

{commands}

`vlm-grpo COMMAND --help` says more. --json prints one object with `ok` and `findings`; progress goes to stderr.
Exit status: 0 fine, 1 the run failed, 2 bad input, 3 a missing dependency, 130 or 143 stopped by a signal."""


def run(arguments: Sequence[str] | None = None) -> NoReturn:
    limit_spin_waiting()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # under an ASCII locale
    if is_under_torchrun():  # NCCL, gloo and DeepSpeed write to the descriptor itself
        sys.stdout = os.fdopen(os.dup(1), "w", errors="backslashreplace")
        os.dup2(2, 1)
    try:
        status = main(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as `| head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        status = 128 + signal.SIGPIPE
    if status and is_under_torchrun():
        os._exit(status)  # a normal exit would wait for collectives that can never finish
    sys.exit(status)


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
    console, stdout = Console(), sys.stdout

    def finish(status: int, outcome: Outcome) -> int:
        findings = [finding.to_json() for finding in console.findings]
        result = (
            json.dumps({"ok": status == 0, **outcome.fields, "findings": findings}, indent=1) if as_json else ""
        )
        if (as_json or outcome.text) and not is_secondary_rank():
            print(result or printable(outcome.text), file=stdout, flush=True)
        return status

    console.last_words = lambda cause: finish(_report(cause, console), Outcome())
    with redirect_stdout(sys.stderr):  # whatever a library prints must not mix with the result
        try:
            outcome = _run_command(name, rest, console)
        except (Failure, Interrupted, KeyboardInterrupt, ModuleNotFoundError, OSError) as cause:
            outcome = Outcome(status=_report(cause, console))
    return finish(outcome.status, outcome)


def _run_command(name: str, arguments: list[str], console: Console) -> Outcome:
    if name not in COMMANDS:
        fix = f"{did_you_mean(name, COMMANDS)}The commands are {', '.join(COMMANDS)}."
        raise InputError("bad-argument", f"Unknown command {name!r}.", fix)
    return importlib.import_module(f"vlm_grpo.cli.{name}").run(arguments, console)


def _report(cause: BaseException, console: Console) -> int:
    """Returns the exit status."""
    failure = as_failure(cause)
    assert failure is not None
    for finding in failure.findings:
        console.report(finding)
    return failure.exit_status
