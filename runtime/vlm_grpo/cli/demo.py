from dataclasses import asdict
from pathlib import Path

from vlm_grpo.cli.command import Outcome, Parser
from vlm_grpo.demo import journey
from vlm_grpo.tracking.console import Console

_PARSER = Parser("demo", "Teach a small model to count drawn shapes. It takes about six minutes on two cores.")
_PARSER.flag("output_dir", type=Path, help="default: runs/demo, or the next free runs/demo-N")
_PARSER.flag("model_name_or_path", default=journey.MODEL, help="a SmolVLM model; default: %(default)s")
_PARSER.flag("max_steps", type=int, default=journey.STEPS, help="default: %(default)s")
_PARSER.flag("seed", type=int, default=42, help="default: %(default)s")


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    options = _PARSER.parse_args(arguments)
    if options.max_steps < 1:
        _PARSER.error("--max_steps must be positive")
    folder = options.output_dir or journey.unused_folder()
    result = journey.run_demo(folder, options.model_name_or_path, options.max_steps, options.seed, console)
    lines = (
        f"Accuracy on {result.held_out_rows} new pictures: {result.before:.2f} before, {result.after:.2f} after",
        f"Replies that state a count: {result.parse_rate_before:.0%} before, {result.parse_rate_after:.0%} after",
        f"Verdict: {result.verdict}. {result.summary}",
        f"Its curves, and its replies beside the pictures: {result.report}",
        f"The run is in {result.output_dir}, and its verified export in {result.export}",
    )
    return Outcome("\n".join(lines), asdict(result))
