from argparse import Namespace
from pathlib import Path
from typing import get_args

from vlm_grpo.cli.command import Parser
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Outcome
from vlm_grpo.data.boxes import Frame
from vlm_grpo.tools.diagnostics.sources import read_history
from vlm_grpo.tools.diagnostics.verdict import diagnose
from vlm_grpo.tools.report.comparison import COMPARISON_PAGE, training_table, write_comparison
from vlm_grpo.tools.report.page import ReportOptions, write_report
from vlm_grpo.tools.report.table import short_names
from vlm_grpo.training.health.reward_roles import unknown_task

_MAX_GROUPS = 256
_PARSER = Parser(
    "report",
    "Write one self-contained HTML page about a run: its verdict, its curves, and groups of replies. For several "
    "runs, the page has one table, with the settings that differ, and one set of curves.",
)
_PARSER.add_argument(
    "runs",
    type=Path,
    nargs="+",
    metavar="RUN",
    help="a run folder, or a log; for a log, the page has only the verdict and the curves",
)
_PARSER.flag(
    "output",
    type=Path,
    metavar="FILE.html",
    help=f"default: RUN/report.html for a folder, LOG.html for a log, or {COMPARISON_PAGE} for several runs",
)
_PARSER.flag(
    "steps",
    type=int,
    nargs="+",
    default=(),
    metavar="N",
    help="the steps whose groups are shown; default: the first, middle and last step",
)
_PARSER.flag("groups", type=int, help=f"how many groups to show per step; default: {ReportOptions.groups}")
_PARSER.flag(
    "base_dir",
    type=Path,
    metavar="DIR",
    help="the folder that the run's relative paths start from, if the run has moved",
)
_PARSER.flag(
    "reply_box_frame",
    choices=get_args(Frame),
    help="the coordinate frame of the model's boxes; default: taken from the run or its model family",
)
_PARSER.flag(
    "task_reward",
    nargs="+",
    default=(),
    metavar="NAME",
    help="the rewards that measure the task, if their names do not make that clear",
)


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    options = _PARSER.parse_args(arguments)
    sources = [source.expanduser() for source in options.runs]
    return _compare(sources, options, console) if len(sources) > 1 else _report(sources[0], options, console)


def _output(path: Path, sources: list[Path]) -> Path:
    path = path.expanduser()
    if (
        path.suffix.lower() not in (".html", ".htm")
        or path.is_dir()
        or path.resolve() in map(Path.resolve, sources)
    ):
        _PARSER.error("--output takes an .html file, other than the log itself")
    return path


def _compare(sources: list[Path], options: Namespace, console: Console) -> Outcome:
    path = _output(options.output or Path(COMPARISON_PAGE), sources)
    for name in ("steps", "groups", "base_dir", "reply_box_frame"):
        if getattr(options, name) not in (None, [], ()):
            _PARSER.error(f"--{name} applies to the replies, which are shown only in the report of a single run")
    names = short_names(sources)
    histories = [read_history(source, options.task_reward) for source in sources]
    diagnoses = [diagnose(history) for history in histories]
    table = training_table(names, histories, diagnoses)
    write_comparison(path, table, dict(enumerate(histories)))
    for history in histories:
        for problem in [*history.reading_problems, *filter(None, [unknown_task(history)])]:
            console.report(problem)
    runs = [
        {"name": name, "source": str(source), "verdict": diagnosis.verdict, "figures": table.column(number)}
        for number, (name, source, diagnosis) in enumerate(zip(names, sources, diagnoses, strict=True))
    ]
    return Outcome(
        f"{table}\n\nThe report is {path}", {"report": str(path), "runs": runs, "settings": table.settings}
    )


def _report(source: Path, options: Namespace, console: Console) -> Outcome:
    beside = source / "report.html" if source.is_dir() else source.with_name(f"{source.name}.html")
    path = _output(options.output or beside, [source])
    groups = ReportOptions.groups if options.groups is None else options.groups
    base = options.base_dir and options.base_dir.expanduser()
    if not 0 <= groups <= _MAX_GROUPS:
        _PARSER.error(f"--groups must be from 0 to {_MAX_GROUPS}")
    if base and not base.is_dir():
        _PARSER.error(f"--base_dir takes a folder, and {base} is not a folder")
    history = read_history(source, options.task_reward)
    diagnosis = diagnose(history)
    choices = ReportOptions(options.steps, groups, base, options.reply_box_frame)
    problems = write_report(history, diagnosis, path, choices)
    for problem in [*history.reading_problems, *filter(None, [unknown_task(history)]), *problems]:
        console.report(problem)
    text = f"Verdict: {diagnosis.verdict}. The report is {path}"
    return Outcome(text, {"report": str(path), "verdict": diagnosis.verdict})
