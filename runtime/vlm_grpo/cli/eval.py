import os
from dataclasses import asdict
from itertools import takewhile

from vlm_grpo.cli.command import Parser
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Outcome
from vlm_grpo.launch.dispatch import run_on_ranks
from vlm_grpo.launch.variables import adopt_scheduler
from vlm_grpo.tools.evaluation.request import Options, Request, resolve_request
from vlm_grpo.tools.evaluation.run import evaluate
from vlm_grpo.tools.evaluation.several_runs import evaluate_runs
from vlm_grpo.tools.evaluation.text import report_text

_PARSER = Parser(
    "eval",
    "Evaluate a model, a server or saved replies, with the trainer's own encoding, sampler and rewards. The "
    "command takes the settings of `vlm-grpo train`. If you pass a run folder or checkpoint as RUN, its saved "
    "settings are used. The held-out rows are evaluated if there are any, and otherwise the rows of "
    "--data_file_paths. Decoding is greedy unless you set --val_temperature. Set --val_num_generations to get "
    "pass@k, and --val_max_rows to evaluate fewer rows. Several runs are evaluated one after another, each "
    "with its own settings, and are compared in one table.",
)
_PARSER.usage = "vlm-grpo eval [RUN ...] [--json] [OPTIONS] [SETTINGS]"
_PARSER.flag(
    "predictions",
    metavar="FILE",
    help="score saved replies: plain rows, or a file in the format of vlm-grpo, VLM-R1 or COCO",
)
_PARSER.flag(
    "endpoint", metavar="URL", help="evaluate an OpenAI-compatible server; the API key is read from OPENAI_API_KEY"
)
_PARSER.flag("endpoint_model", metavar="NAME", help="which of the server's models to use")
_PARSER.flag(
    "baseline_model",
    nargs="?",
    const="",
    metavar="NAME",
    help="compare with this model; without NAME, compare with the model that training started from",
)
_PARSER.flag("baseline_predictions", metavar="FILE", help="compare with these saved replies")
_PARSER.flag(
    "coco_annotations",
    metavar="FILE",
    help="the ground truth for average precision (AP); if you pass no data files, the rows also come from this "
    "file",
)
_PARSER.flag("vlm_r1_rows", type=int, metavar="N", help="evaluate the N rows that VLM-R1's scripts would pick")
_PARSER.flag(
    "output_dir",
    metavar="DIR",
    help="save each row's result here, so that the same command can resume an interrupted evaluation",
)
_PARSER.switch("overwrite_output_dir", "replace the results in --output_dir")


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    runs = list(takewhile(_is_run, arguments))
    options, settings = _parse(runs[0] if runs else None, arguments[len(runs) :])
    adopt_scheduler()
    if len(runs) > 1:
        return evaluate_runs(runs, options, settings, lambda request: _evaluate(request, console), console)
    return _evaluate(resolve_request(options, settings), console)


def _evaluate(request: Request, console: Console) -> Outcome:
    options = request.options
    for finding in request.resolved.findings:
        console.report(finding)
    if not (options.predictions or options.endpoint):
        request.resolved.require("model_name_or_path")
    if options.loads_weights and (
        outcome := run_on_ranks("eval", _flags(request.options), request.resolved, console)
    ):
        return outcome
    report = evaluate(request, console)
    return Outcome(report_text(report), report) if report else Outcome()


def _flags(options: Options) -> list[str]:
    """The flags for the ranks. RUN is left out, because the ranks get the resolved settings."""
    return [f"--{name}={value}" for name, value in asdict(options).items() if value and name != "run"]


def _is_run(word: str) -> bool:
    """A word with `=` is an override, unless it is a folder, such as runs/lr=1e-5."""
    return not word.startswith("-") and ("=" not in word or os.path.isdir(word))


def _parse(run: str | None, arguments: list[str]) -> tuple[Options, list[str]]:
    own, settings = _PARSER.parse_known_args(arguments)
    options = Options(run, **vars(own))
    given = {name for name, value in asdict(options).items() if value is not None and value is not False}
    for name in given - {"baseline_model"}:
        if getattr(options, name) == "":
            _PARSER.error(f"--{name} is empty")
    for one, other in (("predictions", "endpoint"), ("baseline_model", "baseline_predictions")):
        if {one, other} <= given:
            _PARSER.error(f"--{one} and --{other} cannot be used together")
    for one, needed in (("endpoint_model", "endpoint"), ("overwrite_output_dir", "output_dir")):
        if one in given and needed not in given:
            _PARSER.error(f"--{one} needs --{needed}")
    if options.vlm_r1_rows is not None and options.vlm_r1_rows < 1:
        _PARSER.error("--vlm_r1_rows takes a positive number")
    return options, settings
