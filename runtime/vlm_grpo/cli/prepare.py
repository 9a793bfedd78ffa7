from pathlib import Path

from vlm_grpo.cli.command import Parser
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Outcome
from vlm_grpo.tools.geometry3k_files import HUB_NAME, write_geometry3k

_PARSER = Parser(
    "prepare",
    "Convert a data set into rows for its environment, and write train.parquet, val.parquet and test.parquet.",
)
_PARSER.add_argument("name", choices=["geometry3k"])
_PARSER.flag("output_dir", type=Path, required=True, metavar="DIR")
_PARSER.flag("source", default=HUB_NAME, help=f"a Hub name or a folder; default: {HUB_NAME}")
_PARSER.switch("overwrite", "replace existing files")


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    options = _PARSER.parse_args(arguments)
    rows = write_geometry3k(options.source, options.output_dir.expanduser(), options.overwrite)
    return Outcome("\n".join(f"{file}: {count:,} rows" for file, count in rows.items()), {"rows": rows})
