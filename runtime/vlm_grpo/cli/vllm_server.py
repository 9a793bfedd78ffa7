import os
import shlex

from vlm_grpo.cli.command import Parser
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Outcome
from vlm_grpo.core.network import count, count_or_zero, port_number
from vlm_grpo.resolver.resolve import resolve

_PARSER = Parser(
    "vllm-server",
    "Run one vLLM server for a run to sample on, with that run's model, precision and image settings. It runs "
    "until it is stopped.",
)
_PARSER.usage = "%(prog)s [OPTIONS] -- SETTINGS"
_PARSER.flag("host", default="127.0.0.1", help="the address to listen on; default: 127.0.0.1")
_PARSER.flag("port", type=port_number, default=8000, help="the port of server 0; default: 8000")
_PARSER.flag("gpus_per_server", type=count, default=1, metavar="N", help="the tensor parallel size; default: 1")
_PARSER.flag(
    "index",
    type=count_or_zero,
    metavar="I",
    help="this server's number on its node. It listens on the port plus I, and uses the I-th set of visible "
    "GPUs; default: SLURM_LOCALID, or 0",
)
_PARSER.flag(
    "vllm_options",
    type=shlex.split,
    default=[],
    metavar="TEXT",
    help="more options of `vllm serve`, as in --vllm_options='--max-model-len 8192'",
)


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = _PARSER.parse_args(arguments[:split])
    # The settings are checked as those of a run that samples on a server.
    resolved = resolve(
        [*arguments[split + 1 :], "--rollout", "vllm_server", "--vllm_server_urls", "http://server"]
    )
    resolved.require("model_name_or_path")
    os.environ.update(resolved.environment)
    from vlm_grpo.tools.serving.for_training import server_for_training
    from vlm_grpo.tools.serving.running import run_server

    index = int(os.environ.get("SLURM_LOCALID", 0)) if options.index is None else options.index
    port, gpus = (
        options.port + index,
        range(index * options.gpus_per_server, (index + 1) * options.gpus_per_server),
    )
    command = server_for_training(resolved.settings, options.host, port, gpus, options.vllm_options)
    console.say(f"Starting {shlex.join(command.arguments)}")
    return Outcome(status=run_server(command, options.host, port))
