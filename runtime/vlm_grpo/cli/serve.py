import argparse
import re
import shlex
import typing

from vlm_grpo.cli.command import Parser
from vlm_grpo.cli.usage_flags import positive, share
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Outcome
from vlm_grpo.tools.serving.commands import (
    ASCEND_IMAGE,
    DEFAULT_LENGTH,
    ServeOptions,
    Target,
    address,
    served_name,
    server_command,
)
from vlm_grpo.tools.serving.running import run_server
from vlm_grpo.tools.serving.served_model import checked_model


def _devices(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+(,\d+)*", text):
        raise argparse.ArgumentTypeError("write numbers such as 0,1")
    return tuple(dict.fromkeys(map(int, text.split(","))))


_PARSER = Parser(
    "serve",
    "Check a model, and print the command that starts an OpenAI-compatible server for it. Arguments after -- "
    "are passed to the server.",
)
_PARSER.add_argument("model", metavar="MODEL", help="an exported folder, or a Hub name")
_PARSER.switch("execute", "also run the server command")
_PARSER.flag("target", choices=typing.get_args(Target), default="vllm", help="default: vllm, for CUDA")
_PARSER.flag("host", default="127.0.0.1", help="default: %(default)s, which only this machine can reach")
_PARSER.flag("port", type=positive, default=8000, help="default: %(default)s")
_PARSER.flag(
    "served_model_name", metavar="NAME", help="the model's name in requests; default: the name of the folder"
)
_PARSER.flag("dtype", choices=("bfloat16", "float16", "float32"), help="default: the server's choice")
_PARSER.flag(
    "max_model_len",
    type=positive,
    metavar="N",
    help=f"the maximum number of tokens in the prompt and reply together; default: {DEFAULT_LENGTH}",
)
_PARSER.flag("devices", type=_devices, default=(), metavar="0,1", help="the accelerators to use")
_PARSER.flag("tensor_parallel_size", type=positive, metavar="N", help="default: the number of --devices")
_PARSER.flag(
    "memory_utilization",
    type=share,
    metavar="SHARE",
    help="the fraction of each device's memory that the server may use",
)
_PARSER.flag("max_images", type=positive, metavar="N", help="the maximum number of images per request")
_PARSER.switch("trust_remote_code", "run Python code that comes with the model")
_PARSER.flag("program", metavar="PATH", help="the server's executable; default: vllm or xllm on PATH")
_PARSER.switch("docker", "start vllm-ascend in its container")
_PARSER.flag("docker_image", metavar="IMAGE", help=f"default: {ASCEND_IMAGE}, with -310p for the 300I Duo")


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    given = vars(_PARSER.parse_args(arguments[:end]))
    name, execute = given.pop("model"), given.pop("execute")
    options = ServeOptions(**given, extra=tuple(arguments[end + 1 :]))
    if options.port > 65535 or not re.fullmatch(r"[\w:][\w.:-]*", options.host, re.ASCII):
        _PARSER.error("--host takes a name or an address, and --port a number up to 65535")
    if any(word.startswith(("--api-key", "--api_key")) for word in options.extra):
        _PARSER.error("an API key in the arguments would be printed; set VLLM_API_KEY instead")
    model = checked_model(name, console.report)
    command = server_command(model, options, console.report)
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(options.host, options.host)
    url = f"http://{address(reachable, options.port)}/v1"
    fields = {"command": str(command), "url": url, "model": served_name(model, options)}
    ask = shlex.join(["vlm-grpo", "ask", "--endpoint", url, "--model_name_or_path", model.name])
    console.say(
        f"Once the server runs, query it with: {ask}{' --image image.jpg' * model.takes_images} --question '...'"
    )
    if not execute:
        return Outcome(str(command), fields)
    console.say(str(command))
    return Outcome("", fields, run_server(command, options.host, options.port))
