from pathlib import Path

from vlm_grpo.cli.command import Outcome, Parser
from vlm_grpo.envs.geometry3k_files import HUB_NAME, write_geometry3k
from vlm_grpo.tracking.console import Console

_PARSER = Parser("prepare", "Write a data set as an environment's rows: train, val and test.parquet.")
_PARSER.add_argument("name", choices=["geometry3k"])
_PARSER.flag("output_dir", type=Path, required=True, metavar="DIR")
_PARSER.flag("source", default=HUB_NAME, help=f"a Hub name or a folder; default {HUB_NAME}")
_PARSER.switch("overwrite", "replace files that are there")


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    options = _PARSER.parse_args(arguments)
    rows = write_geometry3k(options.source, options.output_dir.expanduser(), options.overwrite)
    return Outcome("\n".join(f"{file}: {count:,} rows" for file, count in rows.items()), {"rows": rows})
