"""`vlm-grpo COMMAND ...`: finds the command, and turns its outcome into output and an exit status."""

import importlib
import io
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from types import ModuleType
from typing import NoReturn

from vlm_grpo import __version__
from vlm_grpo.core.console import Console, is_secondary_rank
from vlm_grpo.core.findings import Failure, InputError, Outcome, did_you_mean, printable
from vlm_grpo.core.interrupts import Interrupted, as_failure
from vlm_grpo.core.processes import is_under_torchrun, limit_spin_waiting

COMMANDS = {
    "demo": "train a small model on generated images, and show its accuracy before and after",
    "train": "train with GRPO",
    "cold-start": "train on given replies first, if the model never earns a reward",
    "curate": "sample each row, and write the rows and the right replies that are worth training on",
    "plan": "estimate whether a run fits your GPUs, and print the fastest settings that fit",
    "check": "check whether a run can learn, before you launch it",
    "config": "print the settings that training would use; works on any machine",
    "recipes": "list the recipes that you can pass to --recipe",
    "launch": "check settings and data, and print the training command; --execute runs it",
    "diagnose": "report whether a run is learning, or why it failed",
    "report": "write one HTML page about a run",
    "compare": "compare a run with a baseline",
    "eval": "evaluate a model, a server or saved replies",
    "checkpoint": "inspect a checkpoint, or export it as a Hugging Face model",
    "serve": "check a model, and print the command that serves it; --execute runs the command",
    "ask": "send an image and a question to a server or a local model",
    "multinode": "check a host map, and print the command for each node",
    "vllm-server": "run a vLLM server for a run to sample on",
    "score": "score a file of replies, to test rewards",
    "play": "run one episode of an environment with replies that you write",
    "prepare": "convert Geometry3K into rows for its environment",
    "contract": "check the code of a model family against the model's own forward pass",
    "env": "report what is installed, what works and what to install",
    "skill": "install the Agent Skill for a coding assistant, or run its smoke check",
}
_USAGE = """\
usage: vlm-grpo COMMAND [--json] [ARGUMENTS]

{commands}

Run `vlm-grpo COMMAND --help` for the details of a command.
With --json, the result is one JSON object that includes `ok` and `findings`. Progress goes to stderr.
Exit status: 0 success, 1 the run failed, 2 bad input, 3 a missing dependency, 130 or 143 stopped by a signal."""


def run(arguments: Sequence[str] | None = None) -> NoReturn:
    limit_spin_waiting()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # under an ASCII locale
    if is_under_torchrun():  # NCCL, gloo and DeepSpeed write directly to file descriptor 1
        sys.stdout = os.fdopen(os.dup(1), "w", errors="backslashreplace")
        os.dup2(2, 1)
    try:
        status = main(sys.argv[1:] if arguments is None else arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader closed the pipe, as `| head` does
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
        print(command_module(name).help_text())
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

    console.report_exit = lambda cause: finish(_report(cause, console), Outcome())
    with redirect_stdout(sys.stderr):  # whatever a library prints must not mix with the result
        try:
            outcome = _run_command(name, rest, console)
        except (Failure, Interrupted, KeyboardInterrupt, ModuleNotFoundError, OSError) as cause:
            outcome = Outcome(status=_report(cause, console))
    return finish(outcome.status, outcome)


def command_module(name: str) -> ModuleType:
    return importlib.import_module(f"vlm_grpo.cli.{name.replace('-', '_')}")


def _run_command(name: str, arguments: list[str], console: Console) -> Outcome:
    if name not in COMMANDS:
        fix = f"{did_you_mean(name, COMMANDS)}The commands are {', '.join(COMMANDS)}."
        raise InputError("bad-argument", f"Unknown command {name!r}.", fix)
    return command_module(name).run(arguments, console)


def _report(cause: BaseException, console: Console) -> int:
    """Returns the exit status."""
    failure = as_failure(cause)
    assert failure is not None
    for finding in failure.findings:
        console.report(finding)
    return failure.exit_status
