"""Flags for a model's prompt template, image sizes and box frame. They override what its folder records."""

import argparse
import typing
from typing import Any

from vlm_grpo.cli.command import Parser
from vlm_grpo.core.findings import InputError
from vlm_grpo.data.boxes import Frame
from vlm_grpo.data.templates import QUESTION, FormatPrompt
from vlm_grpo.tools.export.usage import format_prompt_path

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
    parser.flag("min_pixels", type=positive, metavar="N", help=f"the minimum image area in pixels; {usual}")
    parser.flag("max_pixels", type=positive, metavar="N", help=f"the maximum image area in pixels; {usual}")
    parser.flag(
        "question_template",
        metavar="TEXT",
        help=f"a template for the question, which must contain {QUESTION}; {usual}",
    )
    parser.flag(
        "format_prompt",
        metavar="FILE",
        help="a Jinja template to use instead of --question_template: a file, or one of math, r1v, dapo and "
        "android_gui",
    )
    parser.flag(
        "reply_box_frame",
        choices=typing.get_args(Frame),
        help=f"the coordinate frame of the model's boxes; {usual}",
    )
    parser.switch("trust_remote_code", "run Python code that comes with the model")
    parser.flag("model_adapter", metavar="FILE.py", help="a file that defines a model family that is not built in")


def given_usage(given: argparse.Namespace) -> dict[str, Any]:
    if given.question_template is not None and given.format_prompt is not None:
        raise InputError(
            "settings-conflict",
            "question_template and format_prompt are both templates.",
            "Pass only one of them.",
        )
    if given.question_template is not None and QUESTION not in given.question_template:
        raise InputError("bad-value", "--question_template leaves the question out.", f"Put {QUESTION} in it.")
    if given.format_prompt is not None:
        FormatPrompt(format_prompt_path(given.format_prompt))
    return {name: getattr(given, name) for name in _NAMES if getattr(given, name) is not None}
