import argparse
import math
import os
from pathlib import Path

from vlm_grpo.cli.command import Parser, boolean
from vlm_grpo.cli.usage_flags import add_usage_flags, given_usage, positive, share
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, Outcome
from vlm_grpo.data.example import Media
from vlm_grpo.data.images import load_image
from vlm_grpo.tools.serving.asking import ORIGIN, Asker, AskOptions
from vlm_grpo.tools.serving.drawing import draw_boxes

_PARSER = Parser(
    "ask", "Send images and a question to a server or a local model. The prompt is built as it was in training."
)
_PARSER.flag(
    "question",
    required=True,
    metavar="TEXT",
    help="the question; the images come before it, unless <image> marks their positions",
)
_PARSER.flag(
    "image",
    nargs="+",
    action="extend",
    default=[],
    type=os.path.expanduser,
    metavar="FILE",
    help="the images to send",
)
_PARSER.flag(
    "model_name_or_path",
    metavar="MODEL",
    help="the model to run on this machine; with --endpoint, only the model's settings are read",
)
_PARSER.flag(
    "endpoint", metavar="URL", help="an OpenAI-compatible server; the API key is read from OPENAI_API_KEY"
)
_PARSER.flag("endpoint_model", metavar="NAME", help="which of the server's models to use")
_PARSER.flag(
    "draw",
    type=Path,
    metavar="FILE.png",
    help="draw the reply's boxes on the first image, and save the result in this file",
)
_PARSER.flag(
    "max_completion_length",
    type=positive,
    metavar="N",
    help="the maximum number of tokens in the reply; default: as in training, or else 256",
)
_PARSER.flag("temperature", type=float, default=0.0, help="default: 0, which means greedy decoding")
_PARSER.flag("top_p", type=share, default=1.0, help="default: 1")
_PARSER.flag("seed", type=int, default=42, help="default: %(default)s")
_PARSER.flag(
    "timeout", type=positive, metavar="SECONDS", help="how long to wait for the server's reply; default: 600"
)
_PARSER.switch("use_cpu", "run a local model on the CPU")
_PARSER.flag(
    "bf16",
    nargs="?",
    const=True,
    type=boolean,
    metavar="BOOL",
    help="run a local model in bfloat16; default: true on an accelerator, false on the CPU",
)
add_usage_flags(_PARSER)


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    given = _PARSER.parse_args(arguments)
    _check(given)
    options = AskOptions(
        given.model_name_or_path,
        given.endpoint,
        given.endpoint_model,
        given.temperature,
        given.top_p,
        given.seed,
        given.timeout or AskOptions.timeout,
        given_usage(given) | {"max_completion_length": given.max_completion_length},
        {name: getattr(given, name) for name in ("use_cpu", "bf16", "trust_remote_code", "model_adapter")},
    )
    answer = Asker(options, console.report).ask(given.question, given.image)
    if given.draw:
        draw_boxes(load_image(Media(given.image[0]), ORIGIN), answer.boxes, given.draw.expanduser())
        console.say(f"Drew {len(answer.boxes)} boxes in {given.draw}")
        if not answer.boxes:
            message = "The reply contains no box, so none was drawn on the image."
            console.report(Finding("warning", "no-boxes", message, "Word the question as in training."))
    fields = {
        "reply": answer.reply.text,
        "finished": answer.reply.finished,
        "prompt": answer.prompt,
        "reply_box_frame": answer.frame,
        "boxes": [{"bbox_2d": one.box, "label": one.label} for one in answer.boxes],
    }
    return Outcome(answer.reply.text, fields)


def _check(given: argparse.Namespace) -> None:
    if not (given.endpoint or given.model_name_or_path):
        _PARSER.error("pass a server with --endpoint, or a model with --model_name_or_path")
    if not given.question.strip() and not given.image:
        _PARSER.error("the question is empty")
    if any("\ud800" <= character <= "\udfff" for character in given.question):
        _PARSER.error("the question is not UTF-8 text")
    if not 0 <= given.temperature < math.inf or not 0 <= given.seed < 2**32:
        _PARSER.error("--temperature and --seed cannot be negative, and the seed must be below 2**32")
    if not given.endpoint and (given.endpoint_model or given.timeout):
        _PARSER.error("--endpoint_model and --timeout need --endpoint")
    if given.endpoint and (given.use_cpu or given.bf16 is not None):
        _PARSER.error("--use_cpu and --bf16 are for a local model, not for --endpoint")
    if given.top_p < 1 and not given.temperature:
        _PARSER.error("--top_p needs a --temperature above 0")
    if given.draw:
        if not given.image or given.draw.suffix.lower() not in (".png", ".jpg", ".jpeg"):
            _PARSER.error("--draw takes a .png or .jpg file, and needs an --image")
        if given.draw.expanduser().resolve() in [Path(image).resolve() for image in given.image]:
            _PARSER.error("--draw would overwrite the image")
        if not (given.model_name_or_path or given.reply_box_frame):
            _PARSER.error(
                "--draw needs the coordinate frame of the model's boxes: pass --model_name_or_path or "
                "--reply_box_frame"
            )
