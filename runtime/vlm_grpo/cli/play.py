import textwrap
from pathlib import Path

from vlm_grpo.cli.command import Parser, resolve_and_report
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Outcome
from vlm_grpo.tools.try_environment import try_episode

_PARSER = Parser(
    "play",
    "Run one episode with replies that you write, without a model. The command takes the settings of `vlm-grpo "
    "train`, such as --env, --env_config and --data_file_paths. The exit status is 1 if the environment fails.",
)
_PARSER.flag(
    "replies",
    nargs="+",
    default=[],
    metavar="TEXT",
    help="one reply per turn; without replies, only the start of the episode is shown",
)
_PARSER.flag(
    "row",
    type=int,
    default=0,
    metavar="N",
    help="the index of the row, counted from 0; also used as the seed if the row has none",
)
_PARSER.flag("frames", type=Path, metavar="DIR", help="save the episode's images in this folder, as turn-T-N.png")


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
