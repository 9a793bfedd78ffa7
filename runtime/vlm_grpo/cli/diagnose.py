from pathlib import Path
from typing import get_args

from vlm_grpo.cli.command import Parser
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Outcome
from vlm_grpo.tools.diagnostics.examination import Verdict
from vlm_grpo.tools.diagnostics.sources import read_history
from vlm_grpo.tools.diagnostics.verdict import diagnose

_PARSER = Parser(
    "diagnose",
    "Report whether a run is learning, or why it failed, with the evidence and the next thing to try. The exit "
    "status is 0 for every verdict, unless you pass --expect.",
)
_PARSER.add_argument(
    "run",
    type=Path,
    metavar="RUN_OR_LOG",
    help="a run folder, console log or metrics file from vlm-grpo, VLM-R1, TRL, EasyR1, verl, ms-swift or XTuner",
)
_PARSER.flag(
    "task_reward",
    nargs="+",
    default=(),
    metavar="NAME",
    help="the rewards that measure the task, if their names do not make that clear",
)
_PARSER.flag(
    "expect",
    nargs="+",
    choices=get_args(Verdict),
    metavar="VERDICT",
    help="exit with status 1 unless the verdict is one that you list; choose from: %(choices)s",
)


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    options = _PARSER.parse_args(arguments)
    history = read_history(options.run, options.task_reward)
    diagnosis = diagnose(history)
    for finding in diagnosis.findings:
        console.report(finding)
    fields = {name: getattr(diagnosis, name) for name in ("verdict", "summary", "evidence", "next")}
    fields |= {"source": str(history.path), "trainer": history.trainer, "steps": len(history.steps)}
    return Outcome(str(diagnosis), fields, int(bool(options.expect) and diagnosis.verdict not in options.expect))
