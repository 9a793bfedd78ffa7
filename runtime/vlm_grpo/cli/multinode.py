import argparse
import re
import shlex
from dataclasses import asdict
from pathlib import Path
from urllib.parse import urlsplit

from vlm_grpo.cli.command import Parser, resolve_and_report
from vlm_grpo.config.schema import Settings
from vlm_grpo.config.vllm_settings import wanted_sampler
from vlm_grpo.config.yaml_file import read_config
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError, Outcome, did_you_mean, excerpt
from vlm_grpo.core.network import DEFAULT_PORT, count, count_or_zero, is_only_local, port_number
from vlm_grpo.launch.commands import VllmNodes, as_flags, reason_not_to_requeue, sbatch_file, torchrun_command
from vlm_grpo.launch.hosts import Host, read_hosts
from vlm_grpo.resolver.dialects.dotted import is_nested, split_overrides
from vlm_grpo.resolver.flags import parse_flags
from vlm_grpo.resolver.resolve import Resolved, resolve

_REQUEUES = 20
_PARSER = Parser(
    "multinode",
    "Check a host map and the batch size for the whole cluster, and print each node's torchrun command. Nothing "
    "is run and no host is contacted. scripts/render_multinode_torchrun.py is a wrapper for `vlm-grpo "
    "multinode`.",
)
_PARSER.usage = "%(prog)s --hosts FILE [OPTIONS] -- SETTINGS"
_PARSER.flag(
    "hosts",
    metavar="FILE",
    help="the host map: a YAML file that maps each node's name to its address, in rank order; the first node is "
    "the master",
)
_PARSER.flag("node", metavar="NAME", help="print only this node's command")
_PARSER.switch("sbatch", help="print an sbatch file instead; you can then pass --nnodes instead of --hosts")
_PARSER.flag(
    "max_requeues",
    type=count_or_zero,
    metavar="N",
    help=f"with --sbatch, how often the job requeues itself at its time limit; default: {_REQUEUES}",
)
_PARSER.flag(
    "vllm_nodes",
    type=count,
    metavar="N",
    help="with --sbatch, run vLLM servers on N more nodes; a host map must include them",
)
_PARSER.flag(
    "gpus_per_server", type=count, metavar="N", help="with --vllm_nodes, the tensor parallel size; default: 1"
)
_PARSER.flag(
    "vllm_options",
    type=lambda text: shlex.join(shlex.split(text)),
    metavar="TEXT",
    help="with --vllm_nodes, more options of `vllm serve`, as in --vllm_options='--max-model-len 8192'",
)
_PARSER.flag(
    "args_file", metavar="FILE", help="VLM-R1's flat YAML file of arguments, which is converted into flags"
)
_PARSER.flag(
    "nproc_per_node",
    type=count,
    metavar="N",
    help="ranks per node; default: taken from the host map or the settings",
)
_PARSER.flag("nnodes", type=count, metavar="N", help="the number of nodes; default: taken from the host map")
_PARSER.flag("master_port", type=port_number, metavar="PORT", help=f"default: {DEFAULT_PORT}")


def help_text() -> str:
    return _PARSER.format_help()


def run(arguments: list[str], console: Console) -> Outcome:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options, words = _options(arguments[:split]), arguments[split + 1 :]
    hosts = read_hosts(Path(options.hosts).expanduser()) if options.hosts else []
    words, resolved = _settings(options, hosts, words, console)
    batch, settings = resolved.batch, resolved.settings
    console.say(
        f"{settings.nnodes} node(s) x {settings.nproc_per_node} rank(s). Each step: {batch.prompts_per_step} "
        f"prompts x {batch.num_generations} = {batch.completions_per_step} completions."
    )
    if options.sbatch:
        requeues, vllm = _requeues(options, settings, console), _vllm_nodes(options, settings)
        text = sbatch_file(settings, hosts, options.master_port, words, requeues, vllm)
        return Outcome(text, {"sbatch": text, "batch": asdict(batch)})
    port = options.master_port or DEFAULT_PORT
    nodes = [
        {"name": host.name, "address": host.address, "node_rank": rank}
        | {"command": torchrun_command(settings, rank, hosts[0], port, words)}
        for rank, host in enumerate(hosts)
        if options.node in (None, host.name)
    ]
    if not nodes:
        fix = f"{did_you_mean(options.node, [host.name for host in hosts])}Use a name from the host map."
        raise InputError("bad-argument", f"There is no node {excerpt(options.node)}.", fix, options.hosts)
    form = "{command}" if options.node else "# {name} ({address})\n{command}"
    return Outcome("\n".join(form.format(**node) for node in nodes), {"nodes": nodes, "batch": asdict(batch)})


def _options(arguments: list[str]) -> argparse.Namespace:
    options, unknown = _PARSER.parse_known_args(arguments)
    if unknown:
        _PARSER.error(f"{excerpt(unknown[0])} is not an option; put training settings after a `--`")
    if not (options.hosts or options.sbatch):
        _PARSER.error("--hosts is required")
    if options.node and options.sbatch:
        _PARSER.error("--sbatch prints one file for all nodes, so it takes no --node")
    needs = {
        "max_requeues": "sbatch",
        "vllm_nodes": "sbatch",
        "gpus_per_server": "vllm_nodes",
        "vllm_options": "vllm_nodes",
    }
    for name, needed in needs.items():
        if getattr(options, name) is not None and not getattr(options, needed):
            _PARSER.error(f"--{name} needs --{needed}")
    return options


def _vllm_nodes(options: argparse.Namespace, settings: Settings) -> VllmNodes | None:
    if not options.vllm_nodes:
        return None
    if re.search("--api[-_]key", options.vllm_options or ""):
        _PARSER.error("an API key in --vllm_options would be printed; set VLLM_API_KEY instead")
    if settings.nproc_per_node % (gpus := options.gpus_per_server or 1):
        _PARSER.error(f"--gpus_per_server {gpus} does not divide a node's {settings.nproc_per_node} devices")
    return VllmNodes(options.vllm_nodes, gpus, options.vllm_options)


def _requeues(options: argparse.Namespace, settings: Settings, console: Console) -> int:
    wanted = _REQUEUES if options.max_requeues is None else options.max_requeues
    if not (wanted and (reason := reason_not_to_requeue(settings))):
        return int(wanted)
    message = f"The job will not be requeued at its time limit, because {reason}."
    console.report(Finding("warning", "no-requeue", message, "Remove that setting, or pass --max_requeues 0."))
    return 0


def _settings(
    options: argparse.Namespace, hosts: list[Host], words: list[str], console: Console
) -> tuple[list[str], Resolved]:
    """The arguments that each rank gets, and the settings that they resolve to on the whole cluster."""
    flags = parse_flags(split_overrides(words)[1])
    devices = next((host.devices for host in hosts if host.devices), None)
    if 0 < len(hosts) <= (options.vllm_nodes or 0):
        _PARSER.error(f"--vllm_nodes {options.vllm_nodes} leaves none of the {len(hosts)} hosts for training")
    nodes = _agreed("nnodes", len(hosts[options.vllm_nodes :]), options.nnodes, flags.get("nnodes"))
    size = nodes + _agreed("nproc_per_node", devices, options.nproc_per_node, flags.get("nproc_per_node"))
    # The job learns the servers' addresses only when it starts.
    size += ["--rollout", "vllm_server", "--vllm_server_urls", "http://vllm-node"] if options.vllm_nodes else []
    if options.args_file:
        file = read_config(Path(options.args_file).expanduser())
        if is_nested(file):
            fix = "Pass it after the `--`, as config=FILE, with a path that every node can read."
            raise InputError("bad-config", "This is a nested file, not a flat one.", fix, file.path)
        resolve([*words, *size, "--config", file.path])  # so that errors name the file's lines
        overrides, flag_words = split_overrides(words)
        words = [*overrides, *as_flags(file), *flag_words]
    if options.vllm_nodes and (
        given := {"rollout", "vllm_server_urls"} & parse_flags(split_overrides(words)[1]).keys()
    ):
        _PARSER.error(f"--vllm_nodes starts the servers itself, so remove --{min(given)}")
    resolved = resolve_and_report([*words, *size], console)
    resolved.require("model_name_or_path", "data_file_paths", "output_dir")
    if resolved.settings.launcher == "ray":
        fix = "Run `vlm-grpo train` once, on the head node, or remove --launcher."
        raise InputError("settings-conflict", "With --launcher ray, Ray starts the ranks of every node.", fix)
    _require_reachable_servers(resolved.settings)
    if resolved.settings.nproc_per_node == 1 and "--nproc_per_node" not in size:
        fix = "Set --nproc_per_node to the number of devices per node."
        console.report(Finding("note", "one-rank-a-node", "Each node runs one rank, on one device.", fix))
    return words, resolved


def _require_reachable_servers(settings: Settings) -> None:
    if settings.nnodes == 1 or wanted_sampler(settings) != "vllm_server":
        return
    for url in filter(None, [*settings.vllm_server_urls, settings.vllm_router_url]):
        if is_only_local(str(urlsplit(url).hostname)):
            message = (
                f"{url} is a loopback or unspecified address, so each of the {settings.nnodes} nodes would send "
                "its requests to itself."
            )
            fix = "Use the server's address on the network that the nodes share (`hostname -I`)."
            raise InputError("settings-conflict", message, fix)


def _agreed(name: str, in_map: int | None, *given: object) -> list[str]:
    values = list(dict.fromkeys(str(value) for value in (in_map, *given) if value))
    if len(values) > 1:
        source = f"the host map has {in_map}" if in_map else f"it is also {values[0]}"
        raise InputError(
            "settings-conflict", f"--{name} is {values[-1]}, but {source}.", "Set it in only one place."
        )
    return [f"--{name}", *values] if values else []
