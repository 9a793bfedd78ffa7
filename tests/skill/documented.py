"""Carrying out what a page says, on tiny models. What needs GPUs, a cluster, the Hub or minutes is resolved."""

import argparse
import importlib
import json
import re
import shlex
import shutil
from pathlib import Path

import yaml
from vlm_grpo.cli.main import COMMANDS, command_module, main
from vlm_grpo.resolver.resolve import resolve
from vlm_grpo.tools.diagnostics.environment import PACKAGES
from vlm_grpo.tools.diagnostics.rendezvous import add_options, parse_options

from tests.skill.pages import tokens_of
from tests.support.loopback_server import chat, serving
from tests.support.running import ROOT, command, succeed

SHORT = ["--max_steps", "1", "--prompts_per_step", "1", "--num_generations", "2", "--max_completion_length", "4"]
# How a command of ours starts, outside an sh block. Those of other trainers are quoted there too.
_OURS = re.compile(
    r"vlm-grpo |pip install \S|(python3? )?(scripts|tests)/\S|python3? -m (vlm_grpo|tests)|.*-m vlm_grpo.* --"
)
_ACTIONS = ("inspect", "export", "install", "smoke")


def follow(page):
    """Does what the page says, in order, in the working directory. Returns each command and what became of it."""
    done = []
    for token in tokens_of(page):
        language = token.info if token.type == "fence" else None
        if language in ("sh", "bash", "shell"):
            done += [(words, carry_out(words)) for words in _commands(token.content)]
        elif language in ("text", ""):
            lines = filter(_OURS.match, token.content.replace("\\\n", " ").splitlines())
            done += [(words, carry_out(words)) for words in _commands("\n".join(lines))]
        elif language:
            _use_block(language, token.content)
        elif token.type == "code_inline" and _OURS.match(token.content):
            done += [(words, carry_out(words, is_inline=True)) for words in _commands(token.content)]
    return done


def _use_block(language, text):
    """A block whose first line is a comment with a file's name is that file."""
    if named := re.match(r"# ([\w.-]+\.\w+)\n", text):
        Path(named[1]).write_text(text)
    if language == "python":
        exec(compile(text, "<page>", "exec"), {"__name__": "page"})
    elif "model_name_or_path" in {"yaml": yaml.safe_load, "json": json.loads}[language](text):
        Path("block.yaml").write_text(text)
        resolve(["--config", "block.yaml"])


def _commands(text):
    for line in text.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        for part in "\0".join(words).split("\0&&\0") if words else []:
            words = re.sub(r"^([A-Z_]+=[^\0]*\0)+|\0>\0[^\0]+$", "", part).split("\0")  # variables, `> FILE`
            assert not {"|", ";", "||", "&"} & set(words), f"this test follows no pipelines: {line}"
            yield words


def carry_out(words, is_inline=False):
    program, *rest = words[1:] if words[0] in ("python", "python3") else words
    if program == "vlm-grpo":
        return _vlm_grpo(rest, is_inline)
    if program.startswith("scripts/"):
        return _script(ROOT / program, rest, is_inline)
    if program == "-m":
        assert importlib.util.find_spec(rest[0]), words
        return _vlm_grpo(rest[1:], is_inline) if rest[0] == "vlm_grpo" and rest[1:] else "resolved"
    if program.startswith(("tests/", ".ci/")):
        assert (ROOT / program).exists(), words
        return "resolved"
    assert program in ("pip", "torchrun"), f"neither run nor resolved: {shlex.join(words)}"
    return _pip(rest) if program == "pip" else _torchrun(rest)


def _script(path, arguments, is_inline):
    """The scripts only name a command, which then runs in this process."""
    source = path.read_text()
    if path.name == "env_check.py":  # it would call the page's master
        add_options(parser := argparse.ArgumentParser())
        parse_options(parser, [word for word in arguments if word != "--json"])
        return "resolved"
    if path.name == "test.sh":
        assert all((ROOT / word).exists() for word in arguments if not word.startswith("-"))
        return "resolved"
    named = re.search(r'(?:exec_runtime|/vlm-grpo") (.+) "\$@"|\*program, "(\w+)"', source)
    return _vlm_grpo([*(named[1] or named[2]).split(), *arguments], is_inline)


def _vlm_grpo(words, is_inline):
    name, *arguments = words
    if name.startswith("--") or "--help" in arguments:
        assert main(words) == 0
        return "run"
    assert name in COMMANDS, f"vlm-grpo has no command {name}"
    module = command_module(name)
    if is_inline and all(word.startswith("--") or word in _ACTIONS for word in arguments):
        assert all(word in module.help_text() for word in arguments), words
        return "named"
    if name in ("demo", "env", "prepare") or (name == "serve" and "--execute" in arguments):
        module._PARSER.parse_args(arguments)
        return "resolved"
    if name == "train" or "--execute" in arguments:
        return _train(name, arguments)
    if name in ("cold-start", "curate"):
        succeed(*words, *SHORT[:-2], "--use_cpu", max_completion_length=4 if name == "curate" else None)
        return "run"
    if "--endpoint" in arguments:
        with serving(chat("<answer>[4, 4, 20, 20]</answer>")) as (url, _):
            succeed(*words, "--endpoint", url)
        return "run"
    if words[:2] == ["checkpoint", "export"]:
        assert "--upload" not in arguments
        shutil.rmtree("exports")
    if name == "eval" and "--predictions" not in arguments:
        words = [*words, "--max_completion_length", "4"]
    if name == "launch":  # the project has its finished run already
        words = [*words, "--output_dir", "runs/unused"]
    result = command(*words)
    assert result.status == 0, f"{shlex.join(words)}\n{result.stderr}"
    return "run"


def _train(name, arguments):
    settings = _resolved([word for word in arguments if word != "--execute"])
    needs_more = settings.nproc_per_node * settings.nnodes > 1 or settings.launcher == "ray"
    if needs_more or any("vllm" in word or "deepspeed" in word for word in arguments):
        return "resolved"
    shutil.rmtree(settings.output_dir, ignore_errors=True)
    succeed(name, *arguments, *SHORT, "--use_cpu", val_max_rows=1, max_turns=2 if settings.env else None)
    return "run"


def _resolved(arguments):
    resolved = resolve(arguments)
    resolved.require("model_name_or_path", "data_file_paths", "output_dir")
    return resolved.settings


def _torchrun(arguments):
    from torch.distributed.run import get_args_parser

    given = get_args_parser().parse_args(arguments)
    assert given.module and given.training_script == "vlm_grpo.train"
    size = ["--nnodes", given.nnodes.partition(":")[0], "--nproc_per_node", given.nproc_per_node]
    _resolved([*given.training_script_args, *size])
    return "resolved"


def _pip(arguments):
    project = (ROOT / "pyproject.toml").read_text().partition("[project.optional-dependencies]")[2]
    extras = re.findall(r"(?m)^([\w-]+) = \[", project.partition("\n\n")[0])
    assert arguments[0] == "install"
    for target in (word for word in arguments[1:] if not word.startswith("-")):
        name, *asked = re.split(r"[\[,]", target.rstrip("]"))
        assert name in (".", "vlm-grpo", *(package.name for package in PACKAGES)) and set(asked) <= set(extras), (
            target
        )
    return "resolved"
