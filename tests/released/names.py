"""The names that users' programs rely on. Run this module at each release, to add its names to names.txt."""

import importlib.util
import inspect
import io
import re
from contextlib import redirect_stdout, suppress
from pathlib import Path

import vlm_grpo
from vlm_grpo.cli.main import COMMANDS, main
from vlm_grpo.config.recipes import RECIPES, TEMPLATES
from vlm_grpo.config.schema import Settings

from tests.skill.codes import codes_in

RELEASED = Path(__file__).with_name("names.txt")
_PACKAGE = Path(vlm_grpo.__file__).parent
_EXPORTING = ("vlm_grpo.api", "vlm_grpo.easyr1", "vlm_grpo.envs")
_EASYR1_MODULES = ("core_algos", "logger", "protocol", "seqlen_balancing")


def present_names():
    """Lines such as `setting beta`."""
    root = _PACKAGE.parent.parent
    kinds = {
        "command": COMMANDS,
        "flag": [f"{command} {flag}" for command in COMMANDS for flag in _own_flags(command)],
        "setting": Settings.model_fields,
        "recipe": RECIPES,
        "template": TEMPLATES,
        "script": [path.name for path in root.glob("scripts/[a-z]*.*")],
        "sub-skill": [path.parent.name for path in root.glob("sub-skills/*/SKILL.md")],
        "finding": codes_in(path.read_text() for path in _PACKAGE.rglob("*.py")),
        "module": [
            f"vlm_grpo.{name}"
            for name in ("train", "config.reference")
            if importlib.util.find_spec(f"vlm_grpo.{name}")
        ],
        "python": _python_names(),
    }
    return {f"{kind} {name}" for kind, names in kinds.items() for name in names}


def _own_flags(command):
    with redirect_stdout(text := io.StringIO()), suppress(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"(?m)^ +(--\w+)", text.getvalue()))
    return set() if command in ("train", "config", "launch") else flags  # their flags are the settings


def _python_names():
    for name in _EXPORTING:
        module = importlib.import_module(name)
        for member in module.__all__:
            yield from _with_parts(f"{name}.{member}", getattr(module, member))
    for name in _EASYR1_MODULES:
        module = importlib.import_module(f"vlm_grpo.easyr1.{name}")
        exported = importlib.import_module("vlm_grpo.easyr1").__all__
        yield from (f"{module.__name__}.{member}" for member in exported if hasattr(module, member))
    yield from _with_parts(
        "vlm_grpo.models.adapter.Adapter", importlib.import_module("vlm_grpo.models.adapter").Adapter
    )


def _with_parts(name, value):
    """The name, a function's parameters, and a class's public members with theirs."""
    yield name
    if inspect.isfunction(value):
        yield from (f"{name}({one})" for one in inspect.signature(value).parameters if one not in ("self", "cls"))
    elif inspect.isclass(value) and value.__module__.startswith("vlm_grpo"):
        ours = [kind for kind in value.__mro__ if kind.__module__.startswith("vlm_grpo")]
        for member in {one for kind in ours for one in (*vars(kind), *inspect.get_annotations(kind))}:
            if not member.startswith("_") or member == "__init__":
                found = getattr(value, member, None)
                yield from _with_parts(
                    f"{name}.{member}", getattr(found, "__func__", found) if inspect.isroutine(found) else None
                )


if __name__ == "__main__":
    earlier = set(RELEASED.read_text().splitlines()) if RELEASED.exists() else set()
    RELEASED.write_text("".join(f"{name}\n" for name in sorted(earlier | present_names())))
