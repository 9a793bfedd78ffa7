import textwrap
from pathlib import Path

from vlm_grpo.cli.command import Outcome, Parser, resolve_and_report
from vlm_grpo.envs.trying import try_episode
from vlm_grpo.tracking.console import Console

_PARSER = Parser(
    "play",
    "Play one episode with replies of your own, and no model. It takes the settings of `vlm-grpo train`, such "
    "as --env, --env_config and --data_file_paths, and exits with 1 if the environment fails.",
)
_PARSER.flag("replies", nargs="+", default=[], metavar="TEXT", help="one a turn; without any, only the start")
_PARSER.flag("row", type=int, default=0, metavar="N", help="the row, from 0; also the seed of a row without one")
_PARSER.flag("frames", type=Path, metavar="DIR", help="write the images there, as turn-T-N.png")


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    own, settings = _PARSER.parse_known_args(arguments)
    report = try_episode(resolve_and_report(settings, console), own.row, own.replies, own.frames, console)
    lines = []
    for turn in report["turns"]:
        heading = turn["role"] + (f", reward {turn['reward']:g}" if "reward" in turn else "")
        body = "\n".join([*(f"[image {image}]" for image in turn["images"]), turn["text"]])
        lines += [f"{heading}:", textwrap.indent(body, "  ")]
    metrics = "".join(f", {name} {value:g}" for name, value in report["metrics"].items())
    lines.append(f"Ending: {report['ending']}, reward {report['reward']:g}{metrics}")
    return Outcome("\n".join(lines), report, int(bool(console.errors)))
