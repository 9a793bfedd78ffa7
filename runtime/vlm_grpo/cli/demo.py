from dataclasses import asdict
from pathlib import Path

from vlm_grpo.cli.command import Parser
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Outcome
from vlm_grpo.tools.demo import run as demo

_PARSER = Parser(
    "demo",
    "Train a small model to count the shapes in generated images. This takes about six minutes on two CPU cores.",
)
_PARSER.flag("output_dir", type=Path, help="default: runs/demo, or the next free runs/demo-N")
_PARSER.flag("model_name_or_path", default=demo.MODEL, help="a SmolVLM model; default: %(default)s")
_PARSER.flag("max_steps", type=int, default=demo.STEPS, help="default: %(default)s")
_PARSER.flag("seed", type=int, default=42, help="default: %(default)s")


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    options = _PARSER.parse_args(arguments)
    if options.max_steps < 1:
        _PARSER.error("--max_steps must be positive")
    folder = options.output_dir or demo.unused_folder()
    result = demo.run_demo(folder, options.model_name_or_path, options.max_steps, options.seed, console)
    lines = (
        f"Accuracy on {result.held_out_rows} new images: {result.before:.2f} before, {result.after:.2f} after",
        f"Replies that state a count: {result.parse_rate_before:.0%} before, {result.parse_rate_after:.0%} after",
        f"Verdict: {result.verdict}. {result.summary}",
        f"Report with curves, images and replies: {result.report}",
        f"The run is in {result.output_dir}, and its verified export in {result.export}",
    )
    return Outcome("\n".join(lines), asdict(result))
