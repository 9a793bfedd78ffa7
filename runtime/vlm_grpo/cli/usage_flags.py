"""The flags that say how a model is used, where its folder does not, or says otherwise."""

import argparse
import typing
from typing import Any

from vlm_grpo.cli.command import Parser
from vlm_grpo.data.boxes import Frame
from vlm_grpo.data.templates import QUESTION, FormatPrompt
from vlm_grpo.export.usage import format_prompt_path
from vlm_grpo.findings import InputError

_NAMES = ("min_pixels", "max_pixels", "question_template", "format_prompt", "reply_box_frame")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be positive")
    return int(text)


def share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError("must be above 0 and at most 1")
    return float(text)


def add_usage_flags(parser: Parser) -> None:
    usual = "default: as in training"
    parser.flag("min_pixels", type=positive, metavar="N", help=f"smallest image area; {usual}")
    parser.flag("max_pixels", type=positive, metavar="N", help=f"largest image area; {usual}")
    parser.flag("question_template", metavar="TEXT", help=f"with {QUESTION} in it; {usual}")
    parser.flag("format_prompt", metavar="FILE", help="a Jinja template instead, or math, r1v, dapo, android_gui")
    parser.flag("reply_box_frame", choices=typing.get_args(Frame), help=f"frame of the model's boxes; {usual}")
    parser.switch("trust_remote_code", "run Python code that comes with the model")
    parser.flag("model_adapter", metavar="FILE.py", help="the adapter of a family that is not built in")


def given_usage(given: argparse.Namespace) -> dict[str, Any]:
    if given.question_template is not None and given.format_prompt is not None:
        raise InputError(
            "settings-conflict", "question_template and format_prompt are both templates.", "Keep one."
        )
    if given.question_template is not None and QUESTION not in given.question_template:
        raise InputError("bad-value", "--question_template leaves the question out.", f"Put {QUESTION} in it.")
    if given.format_prompt is not None:
        FormatPrompt(format_prompt_path(given.format_prompt))
    return {name: getattr(given, name) for name in _NAMES if getattr(given, name) is not None}
