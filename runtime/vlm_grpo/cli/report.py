from pathlib import Path
from typing import get_args

from vlm_grpo.cli.command import Outcome, Parser
from vlm_grpo.data.boxes import Frame
from vlm_grpo.diagnostics.reward_roles import unknown_task
from vlm_grpo.diagnostics.sources import read_history
from vlm_grpo.diagnostics.verdict import diagnose
from vlm_grpo.report.page import ReportOptions, write_report
from vlm_grpo.tracking.console import Console

_MOST_GROUPS = 256
_PARSER = Parser(
    "report", "Write one self-contained HTML page about a run: its verdict, its curves, and groups of replies."
)
_PARSER.add_argument("run", type=Path, metavar="RUN", help="a run folder; a log gives the verdict and curves")
_PARSER.flag("output", type=Path, metavar="FILE.html", help="default: RUN/report.html, or LOG.html")
_PARSER.flag("steps", type=int, nargs="+", default=(), metavar="N", help="default: the first, middle and last")
_PARSER.flag("groups", type=int, default=ReportOptions.groups, help="groups of each step; default: %(default)s")
_PARSER.flag("base_dir", type=Path, metavar="DIR", help="where the run's relative paths start, if it has moved")
_PARSER.flag("reply_box_frame", choices=get_args(Frame), help="default: the run's, or its model family's")
_PARSER.flag("task_reward", nargs="+", default=(), metavar="NAME", help="as for diagnose")


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    options = _PARSER.parse_args(arguments)
    source = options.run.expanduser()
    beside = source / "report.html" if source.is_dir() else source.with_name(f"{source.name}.html")
    path = (options.output or beside).expanduser()
    base = options.base_dir and options.base_dir.expanduser()
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir() or path.resolve() == source.resolve():
        _PARSER.error("--output takes an .html file, other than the log itself")
    if not 0 <= options.groups <= _MOST_GROUPS:
        _PARSER.error(f"--groups must be from 0 to {_MOST_GROUPS}")
    if base and not base.is_dir():
        _PARSER.error(f"--base_dir takes a folder, and {base} is none")
    history = read_history(source, options.task_reward)
    diagnosis = diagnose(history)
    choices = ReportOptions(options.steps, options.groups, base, options.reply_box_frame)
    problems = write_report(history, diagnosis, path, choices)
    for problem in [*history.reading_problems, *filter(None, [unknown_task(history)]), *problems]:
        console.report(problem)
    text = f"Verdict: {diagnosis.verdict}. The report is {path}"
    return Outcome(text, {"report": str(path), "verdict": diagnosis.verdict})
