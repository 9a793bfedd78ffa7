from pathlib import Path
from typing import get_args

from vlm_grpo.cli.command import Outcome, Parser
from vlm_grpo.diagnostics.sources import read_history
from vlm_grpo.diagnostics.verdict import Verdict, diagnose
from vlm_grpo.tracking.console import Console

_PARSER = Parser(
    "diagnose",
    "Say whether a run is learning, or why it failed, with the evidence and the next thing to try. It exits "
    "with 0 whatever the verdict, unless --expect is given.",
)
_PARSER.add_argument(
    "run",
    type=Path,
    metavar="RUN_OR_LOG",
    help="a run folder, console log or metrics file of vlm-grpo, VLM-R1, TRL, EasyR1, verl, ms-swift or XTuner",
)
_PARSER.flag(
    "task_reward",
    nargs="+",
    default=(),
    metavar="NAME",
    help="the reward that is the task's, if the names do not say",
)
_PARSER.flag(
    "expect",
    nargs="+",
    choices=get_args(Verdict),
    metavar="VERDICT",
    help="exit with 1 unless the verdict is one of these, from: %(choices)s",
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
