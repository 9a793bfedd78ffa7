"""The flag dialect: `--a_b value`, `--a-b=value`, bare booleans and space-separated lists."""

import re
import typing
from collections.abc import Sequence
from typing import Any

from vlm_grpo.config.fields import ColonList
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import InputError, excerpt

_FLAG = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
_FOREIGN_LISTS = ("lora_modules_to_save", "lora_target_parameters", "external_plugins", "label_names", "fsdp")
_COLON_LIST = typing.get_args(ColonList)[1]


def parse_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """Raw values by setting name. A repeated flag keeps its last value, as in argparse."""
    words_by_name: dict[str, list[str]] = {}
    name = None
    for argument in arguments:
        if match := _FLAG.fullmatch(argument):
            name = match[1].replace("-", "_")
            words_by_name[name] = [] if match[2] is None else [match[2]]
        elif name is None:
            raise InputError(
                "bad-argument",
                f"{excerpt(argument)} is not a flag.",
                "Write settings as --name value, or put them in a YAML file and pass --config FILE.",
            )
        else:
            words_by_name[name].append(argument)
    return {name: _value(name, words) for name, words in words_by_name.items()}


def _value(name: str, words: list[str]) -> Any:
    field = Settings.model_fields.get(name)
    types = (field.annotation, *typing.get_args(field.annotation)) if field else ()
    if not words:
        if field and bool not in types:
            raise InputError("bad-argument", f"--{name} needs a value.", f"{field.description}")
        return True
    is_list = any(typing.get_origin(kind) is list for kind in types)
    if name in _FOREIGN_LISTS or (field and is_list and _COLON_LIST not in field.metadata):
        return words
    if len(words) > 1:
        raise InputError(
            "bad-argument",
            f"--{name} takes one value and got {len(words)}: {excerpt(words)}.",
            "Quote a value that has spaces, and join several paths with colons.",
        )
    return None if type(None) in types and words[0] in ("None", "null") else words[0]
