"""The value types of settings, and the function that declares a setting."""

import json
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

CPU_SAMPLING_BATCH_SIZE = 128  # the default of sampling_batch_size where free memory is not measured


def split_on_colons(value: Any) -> Any:
    """The colon of a slice, as in `rows.jsonl@train[:90%]`, is not a separator."""
    if isinstance(value, str):
        return re.split(r":(?![^:/\[\]]*\])", value) if value else []
    return value


def _split_words(value: Any) -> Any:
    if isinstance(value, (int, float)):
        return [value]
    return value.split() if isinstance(value, str) else value


def parse_json(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"""expected a JSON object in single quotes, as in '{{"a": 1}}' ({error})""") from error


def boolean_word(value: Any) -> Any:
    words = {"true": True, "t": True, "yes": True, "y": True, "1": True}
    words |= {"false": False, "f": False, "no": False, "n": False, "0": False}
    return words.get(value.lower(), value) if isinstance(value, str) else value


def _no_for_false(value: Any) -> Any:
    return "no" if value is False else value  # YAML reads a bare `no` as false


ColonList = Annotated[list[str], BeforeValidator(split_on_colons)]
Words = Annotated[list[str], BeforeValidator(_split_words)]
Numbers = Annotated[list[float], BeforeValidator(_split_words)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(parse_json)]
Strategy = Annotated[Literal["steps", "epoch", "no"], BeforeValidator(_no_for_false)]


def setting(default: Any, description: str, *, may_change: bool = False, **limits: Any) -> Any:
    """`may_change` means that the setting may change on resume."""
    return Field(
        default, description=description, json_schema_extra={"may_change_on_resume": may_change}, **limits
    )


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, protected_namespaces=()
    )


class FileOptions(Section):
    """An entry of the setting data_options."""

    sample_ratio: float = Field(1.0, ge=0, le=1000)
    system_message: str | None = None
