"""Reads a YAML file of settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from vlm_grpo.core.files import read_text
from vlm_grpo.core.findings import InputError

MAX_VALUES = 100_000
YAML_SUFFIXES = (".yaml", ".yml")
_NAMES = ("run_name", "project_name", "output_dir", "model_name_or_path", "model_revision", "debug_rollout_dir")


class _Loader(yaml.SafeLoader):
    """Reads 2024-01-05 as text, as OmegaConf does. No setting is a date."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


@dataclass(frozen=True)
class ConfigFile:
    path: str
    values: dict[str, Any]
    lines: dict[str, int]


def read_config(path: Path, what: str = "config file", form: str = "Write `name: value` lines.") -> ConfigFile:
    text = read_text(path, what)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise InputError("bad-config", "The file holds no settings.", form, str(path))
        _check_size(root, path)
        values = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        raise InputError(
            "bad-config",
            f"This is not valid YAML: {_problem(error, text)}.",
            "Indent with spaces, and put single quotes around values that have ': ', '{' or backslashes.",
            str(path),
            mark.line + 1 if mark else None,
        ) from error
    values = {_name(key): value for key, value in values.items()}
    return ConfigFile(str(path), values | _names_as_written(root, values), _lines(root, "", path))


def parse_yaml_value(text: str, name: str) -> Any:
    """Parse the VALUE of an override `a.b=VALUE`."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if root:
            _check_size(root, Path(name))
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        message = f"The value of {name} is not valid YAML: {_problem(error, text)}."
        raise InputError("bad-value", message, """Quote it for the shell, as in a.b='{"n": 16}'.""") from error


def _names_as_written(root: yaml.MappingNode, values: dict[str, Any]) -> dict[str, str]:
    """Keep names as text. YAML would read the run name 1.10 as the number 1.1, 0105 as 69, and 12:30 as 750."""
    written = {_name(key.value): value.value for key, value in root.value}
    return {name: written[name] for name in _NAMES if name in written and isinstance(values[name], (int, float))}


def _lines(mapping: yaml.MappingNode, prefix: str, path: Path) -> dict[str, int]:
    """The line number of every key. Nested keys get dotted names, and list items get names such as `name[0]`."""
    lines: dict[str, int] = {}
    for key, value in mapping.value:
        name, line = prefix + _name(key.value), key.start_mark.line + 1
        if name in lines:
            message = f"{name} is set twice, also on line {lines[name]}."
            raise InputError("bad-config", message, "Keep one of them.", str(path), line)
        lines[name] = line
        if isinstance(value, yaml.MappingNode):
            lines |= _lines(value, f"{name}.", path)
        elif isinstance(value, yaml.SequenceNode):
            lines |= {f"{name}[{number}]": item.start_mark.line + 1 for number, item in enumerate(value.value)}
    return lines


def _problem(error: Exception, text: str) -> str:
    if ":\xa0" in text:
        return "a no-break space follows a colon"
    return (
        "the text starts with a Markdown fence"
        if text.startswith("```")
        else str(getattr(error, "problem", None) or error)
    )


def _name(key: object) -> str:
    return str(key).replace("-", "_")


def _check_size(root: yaml.Node, path: Path) -> None:
    """With YAML aliases, a small file can expand to an unlimited number of values."""
    pending: list[Any] = [root]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.CollectionNode):
            pending.extend(node.value)
        elif isinstance(node, tuple):
            pending.extend(node)
    raise InputError("bad-config", f"The file holds over {MAX_VALUES} values.", "Remove the aliases.", str(path))
