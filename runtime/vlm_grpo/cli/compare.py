from pathlib import Path

from vlm_grpo.cli.command import Parser
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Outcome
from vlm_grpo.tools.diagnostics.comparison import (
    compare,
    comparison_warnings,
    default_checks,
    parse_check,
    read_checks,
)
from vlm_grpo.tools.diagnostics.sources import read_history

_PARSER = Parser(
    "compare",
    "Compare a run with a baseline, step by step. The exit status is 1 if a check fails or its metric is "
    "missing. If you pass no checks, the reply length must be within 25% of the baseline's. The total reward "
    "and the task reward must then be within 0.1, on both the training rows and the held-out rows.",
)
_PARSER.add_argument("run", type=Path, metavar="RUN", help="a run folder or a log, as for `vlm-grpo diagnose`")
_PARSER.add_argument(
    "baseline",
    type=Path,
    metavar="BASELINE",
    help="the baseline's run folder or log; its metrics.jsonl alone is enough",
)
_PARSER.flag(
    "check",
    action="extend",
    nargs="+",
    metavar="METRIC:METHOD:THRESHOLD[:pNN]",
    help="METHOD is absolute, relative, slowdown or value; with pNN, the threshold applies to that percentile "
    "of the steps instead of to every step; reward and completion_length default to p80",
)
_PARSER.flag(
    "checks", type=Path, metavar="FILE", help="a YAML file with a `check_metrics` list, in XTuner's format"
)
_PARSER.flag(
    "task_reward",
    nargs="+",
    default=(),
    metavar="NAME",
    help="the rewards that measure the task in both runs, if their names do not make that clear",
)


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
    lines = [*map(str, results), f"The run {'fails' if problems else 'passes'} the comparison with its baseline."]
    return Outcome("\n".join(lines), {"checks": [result.to_json() for result in results]}, int(bool(problems)))
