from pathlib import Path

from vlm_grpo.cli.command import Outcome, Parser
from vlm_grpo.diagnostics.comparison import compare, comparison_warnings, default_checks, parse_check, read_checks
from vlm_grpo.diagnostics.sources import read_history
from vlm_grpo.tracking.console import Console

_PARSER = Parser(
    "compare",
    "Hold a run against a baseline, step by step, and exit with 1 if a check fails or its metric is missing. "
    "Without checks: length within a quarter, and the total and the task's reward within 0.1, also held out.",
)
_PARSER.add_argument("run", type=Path, metavar="RUN", help="a run folder or a log, as for diagnose")
_PARSER.add_argument("baseline", type=Path, metavar="BASELINE", help="the same; its metrics.jsonl is enough")
_PARSER.flag(
    "check",
    action="extend",
    nargs="+",
    metavar="METRIC:METHOD:THRESHOLD[:pNN]",
    help="the method is absolute, relative, slowdown or value; pNN holds a percentile in place of every step",
)
_PARSER.flag("checks", type=Path, metavar="FILE", help="YAML with a list `check_metrics`, as XTuner writes it")
_PARSER.flag("task_reward", nargs="+", default=(), metavar="NAME", help="as for diagnose, in both runs")


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    options = _PARSER.parse_args(arguments)
    checks = read_checks(options.checks.expanduser()) if options.checks else []
    checks += map(parse_check, options.check or [])
    ours, baseline = (read_history(path, options.task_reward) for path in (options.run, options.baseline))
    results, problems = compare(ours, baseline, checks or default_checks(ours, baseline))
    for problem in [*problems, *comparison_warnings(ours, baseline, checks)]:
        console.report(problem)
    lines = [*map(str, results), f"The run {'does not hold' if problems else 'holds'} against its baseline."]
    return Outcome("\n".join(lines), {"checks": [result.to_json() for result in results]}, int(bool(problems)))
