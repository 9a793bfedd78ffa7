"""The shell commands and the sbatch file of a job on several nodes."""

import json
import re
import shlex
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from packaging.version import Version

from vlm_grpo.config.schema import Settings
from vlm_grpo.config.yaml_file import ConfigFile
from vlm_grpo.core.findings import InputError
from vlm_grpo.core.network import bracketed
from vlm_grpo.launch.hosts import Host
from vlm_grpo.launch.job import SHUTDOWN_SECONDS, through_torchrun
from vlm_grpo.resolver.flags import parse_flags

_PROGRAM = ("-m", "vlm_grpo.train")
_WARNING_SECONDS = 600
_CORES_PER_RANK = 4
_REQUEUEING = """\
status=0
{srun} || status=$?
# Before the time limit, Slurm signals only the ranks. scancel also ends this script, so it requeues nothing.
if ((status == {stopped} && ${{SLURM_RESTART_COUNT:-0}} < {requeues})); then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status"""
_SERVERS = """\
# The last {nodes} node(s) run vLLM. Its key protects generation only, so the nodes' network must be private.
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
export VLLM_API_KEY=${{VLLM_API_KEY:-$(python -c 'import secrets; print(secrets.token_hex())')}}
port=$((10000 + SLURM_JOB_ID % 500 * 16)) steps=() urls=()
trap 'kill "${{steps[@]}}" 2>/dev/null || true; wait' EXIT
for node in "${{nodes[@]:{first}}}"; do
  host=$(scontrol show node "$node" | grep -oP 'NodeAddr=\\K\\S+')
  srun --nodelist="$node" --nodes=1 --ntasks={servers} --ntasks-per-node={servers} --kill-on-bad-exit=0 --wait=0 \\
    --cpus-per-task=$((SLURM_CPUS_PER_TASK * {gpus})) \\
    python -m vlm_grpo vllm-server --host "$host" --port "$port" {arguments} &
  steps+=($!)
  for ((index = 0; index < {servers}; index++)); do urls+=("http://$host:$((port + index))"); done
done
for url in "${{urls[@]}}"; do
  address=${{url#http://}}
  until (: <"/dev/tcp/${{address%:*}}/${{address##*:}}") 2>/dev/null; do
    for step in "${{steps[@]}}"; do kill -0 "$step" 2>/dev/null || SECONDS={seconds}; done
    if ((SECONDS >= {seconds})); then echo "The vLLM server at $url did not start. See its log." >&2; exit 1; fi
    sleep 2
  done
done"""
_SERVER_START_SECONDS = 3600


@dataclass(frozen=True)
class VllmNodes:
    count: int
    gpus_per_server: int
    options: str | None  # of `vllm serve`


def torchrun_command(settings: Settings, node_rank: int, master: Host, port: int, words: Sequence[str]) -> str:
    options = {
        "nnodes": settings.nnodes,
        "nproc_per_node": settings.nproc_per_node,
        "node_rank": node_rank,
        "master_addr": bracketed(master.address),
        "master_port": port,
    }
    if Version(version("torch")) >= Version("2.14"):  # by default, torchrun kills a saving rank after 30 s
        options["shutdown_timeout"] = SHUTDOWN_SECONDS
    placement = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    return _joined(["torchrun", *placement, *_PROGRAM, *map(through_torchrun, words)])


def sbatch_file(
    settings: Settings,
    hosts: Sequence[Host],
    port: int | None,
    words: Sequence[str],
    requeues: int,
    vllm: VllmNodes | None = None,
) -> str:
    """Each rank is an srun task. Slurm signals the rank directly, so no torchrun can kill it while it saves."""
    device = "npu" if settings.accelerator == "npu" else "gpu"
    options = {
        "job-name": re.sub(r"[^\w.-]+", "-", settings.run_name or "vlm-grpo", flags=re.ASCII),
        "nodes": settings.nnodes + (vllm.count if vllm else 0),
        "nodelist": ",".join(host.name for host in hosts),
        "ntasks-per-node": settings.nproc_per_node,
        "cpus-per-task": _CORES_PER_RANK,
        "gres": "" if settings.use_cpu or settings.accelerator == "cpu" else f"{device}:{settings.nproc_per_node}",
        "signal": f"TERM@{_WARNING_SECONDS}",
        "open-mode": "append",
    }
    start, program = 'srun --cpus-per-task="$SLURM_CPUS_PER_TASK"', _joined(["python", *_PROGRAM, *words])
    if vllm:
        start += f" --nodes={settings.nnodes} --ntasks={settings.nnodes * settings.nproc_per_node}"
        start += f' --nodelist="$(IFS=,; echo "${{nodes[*]:0:{settings.nnodes}}}")"'
        program += ' --rollout vllm_server --vllm_server_urls "${urls[@]}"'
    srun = f"{start} {program}"
    lines = [
        "#!/usr/bin/env bash",
        *(f"#SBATCH --{name}={value}" for name, value in options.items() if value),
        f"#SBATCH --{'requeue' if requeues else 'no-requeue'}",
        "set -euo pipefail",
        *([f"export MASTER_PORT={port}"] if port else []),
        *([_servers(settings, vllm, words)] if vllm else []),
        _REQUEUEING.format(srun=srun, stopped=128 + signal.SIGTERM, requeues=requeues) if requeues else srun,
    ]
    return "\n".join(lines)


def _servers(settings: Settings, vllm: VllmNodes, words: Sequence[str]) -> str:
    own = [
        "--gpus_per_server",
        str(vllm.gpus_per_server),
        *([f"--vllm_options={vllm.options}"] * bool(vllm.options)),
    ]
    size = ["--nnodes", str(settings.nnodes), "--nproc_per_node", str(settings.nproc_per_node)]
    return _SERVERS.format(
        nodes=vllm.count,
        first=settings.nnodes,
        servers=settings.nproc_per_node // vllm.gpus_per_server,
        gpus=vllm.gpus_per_server,
        arguments=_joined([*own, "--", *words, *size]),
        seconds=_SERVER_START_SECONDS,
    )


def reason_not_to_requeue(settings: Settings) -> str | None:
    """A requeued job runs the same command, which must then continue from its newest checkpoint."""
    reasons = {
        "overwrite_output_dir would delete the run": settings.overwrite_output_dir,
        "resume_from_checkpoint would not take the newest checkpoint": settings.resume_from_checkpoint
        not in (None, True),
        "save_only_model leaves no checkpoint to resume from": settings.save_only_model,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def as_flags(file: ConfigFile) -> list[str]:
    """The values of a flat config file as flags, so that no node needs the file."""
    if isinstance(file.values.get("env"), dict):
        message = "The `env` mapping may contain API keys, so it cannot be printed as flags."
        fix = "Pass the file after the `--`, as --config FILE, with a path that every node can read."
        raise InputError("bad-config", message, fix, file.path, file.lines["env"])
    return [word for name, value in file.values.items() if value is not None for word in _flag(name, value)]


def _flag(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, list):
        words = [_word(item) for item in value]
        if words and isinstance(parse_flags([f"--{name}", "a"])[name], list):
            yield from (f"--{name}", *words)
            return
        if not words and name in Settings.model_fields:  # every list setting that may be empty is empty by default
            return
        value = ":".join(words)
    word = _word(value)
    # As a separate word, some values would be read as a flag or as one of EasyR1's overrides.
    yield from [f"--{name}={word}"] if word.startswith("-") or "=" in word else [f"--{name}", word]


def _word(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, (bool, dict)) else str(value)


def _joined(words: Sequence[str]) -> str:
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    """Quote any word as one line of printable text. Bash, zsh and ksh understand $'...'."""
    if word.isprintable():
        return shlex.quote(word)
    escapes = {"\n": r"\n", "\t": r"\t", "'": r"\'", "\\": r"\\"}

    def escaped(character: str) -> str:
        raw = character.encode(errors="surrogateescape")
        return escapes.get(character) or (character if character.isprintable() else _octal(raw))

    return f"$'{''.join(map(escaped, word))}'"


def _octal(raw: bytes) -> str:
    return "".join(f"\\{byte:03o}" for byte in raw)
