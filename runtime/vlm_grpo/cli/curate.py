from dataclasses import asdict

from vlm_grpo.cli.command import Parser, resolve_and_report
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Outcome
from vlm_grpo.launch.dispatch import run_on_ranks
from vlm_grpo.launch.variables import adopt_scheduler
from vlm_grpo.tools.curation import PASS_RATES, REPLIES, ROWS, curate

_PARSER = Parser(
    "curate",
    "Sample --num_generations replies to each training row, and score them. The command takes the settings of "
    f"`vlm-grpo train`, and writes three files to --output_dir. {ROWS} has the rows whose replies differ in "
    f"their task reward, for `train`. {REPLIES} has the right replies, for `cold-start`. {PASS_RATES} has every "
    "row's share of right replies. If the command stops, run it again to resume.",
)
_PARSER.usage = "vlm-grpo curate SETTINGS --output_dir DIR [--json]"
_PARSER.flag(
    "replies_per_row",
    type=int,
    default=1,
    metavar="N",
    help="the most right replies to keep for a row (default 1)",
)


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    own, settings = _PARSER.parse_known_args(arguments)
    if own.replies_per_row < 1:
        _PARSER.error("--replies_per_row takes a positive number")
    adopt_scheduler()
    resolved = resolve_and_report(settings, console)
    resolved.require("model_name_or_path", "data_file_paths", "output_dir")
    if outcome := run_on_ranks("curate", [f"--replies_per_row={own.replies_per_row}"], resolved, console):
        return outcome
    if not (result := curate(resolved, own.replies_per_row, console)):
        return Outcome()
    text = (
        f"{result.rows:,} rows, mean pass rate {result.pass_rate:.2f}: {result.always_right:,} always right, "
        f"{result.never_right:,} never right.\n"
        f"{result.output_dir} has {result.kept_rows:,} rows to train on in {ROWS}, "
        f"and {result.replies:,} right replies in {REPLIES}."
    )
    return Outcome(text, asdict(result))
