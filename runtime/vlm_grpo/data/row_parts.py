"""Parsing that all row formats share: answers, media, and text with markers such as <image>."""

import base64
import binascii
import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal
from urllib.parse import unquote

from vlm_grpo.core.findings import excerpt
from vlm_grpo.data.example import Media, Origin, Part
from vlm_grpo.data.templates import Templates

_MARKER = re.compile(r"(<image>|<video>|<IMG_CONTEXT>)")


def answer_text(value: Any, origin: Origin) -> str:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        raise origin.error("bad-row", f"The answer is {json.dumps(value)}.", "Add an answer to the row.")
    if isinstance(value, str):
        if "</answer>" in value:  # R1-style labels have reasoning before the <answer> block
            value = value.rpartition("</answer>")[0].rpartition("<answer>")[2]
        return value.replace("<answer>", "").replace("</answer>", "").strip()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))  # pandas converts an integer column with missing values to floats
    if isinstance(value, (bool, int, float, list, dict)):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)  # such as Parquet's decimals and dates


def media_list(value: Any, kind: Literal["image", "video"], root: str, origin: Origin) -> list[Media]:
    """Read a media field, which may hold one item, a list of items, or nothing."""
    if value is None or value == "" or (isinstance(value, float) and math.isnan(value)):
        return []
    return [media_item(item, kind, root, origin) for item in (value if isinstance(value, list) else [value])]


def media_item(item: Any, kind: Literal["image", "video"], root: str, origin: Origin) -> Media:
    source = (item.get("bytes") or item.get("path") or item.get("url")) if isinstance(item, dict) else item
    if isinstance(source, bytes):
        return Media(source, kind)
    if not isinstance(source, str) or not source:
        message = f"The {kind} is neither a path nor a file's bytes: {excerpt(item)}."
        raise origin.error("bad-row", message, "Use a path, a data: URL or bytes.")
    if source.startswith(("/9j/4", "iVBORw0KGgo")):  # a JPEG or a PNG in bare base64
        source = f"data:;base64,{source}"
    if source.startswith("data:"):
        try:
            return Media(base64.b64decode(source.partition(";base64,")[2]), kind)
        except (binascii.Error, ValueError) as error:
            fix = "Write it as data:image/png;base64,... in full."
            raise origin.error(f"{kind}-broken", "The data: URL is not valid base64.", fix) from error
    if source.startswith("file://"):
        source = unquote(source.removeprefix("file://"))
    elif re.match(r"[a-z][a-z0-9]+://", source):
        message = f"The {kind} is a URL, and vlm-grpo does not download URLs: {excerpt(source.partition('?')[0])}."
        raise origin.error("bad-row", message, "Download the file, and put its path in the row.")
    return Media(os.path.join(root, source.replace("\\", "/")), kind)


def has_markers(text: str) -> bool:
    return bool(_MARKER.search(text))


def without_markers(text: str) -> str:
    return _MARKER.sub("", text)


def place_media(text: str, media: Sequence[Media], origin: Origin) -> list[Part]:
    """Put each image and video at its marker.

    If the text has no marker for a kind of media, that kind goes first.
    """
    pieces = _MARKER.split(text)
    kinds = ["video" if marker == "<video>" else "image" for marker in pieces[1::2]]
    parts: list[Part] = [one for one in media if one.kind not in kinds]
    waiting = {kind: [one for one in media if one.kind == kind] for kind in kinds}
    for kind, found in waiting.items():
        if len(found) != kinds.count(kind):
            message = f"The text marks {kinds.count(kind)} {kind}(s), and the row has {len(found)}."
            raise origin.error(
                "media-count", message, f"Write one marker per {kind}, or name the field in --{kind}_key."
            )
    parts.append(pieces[0])
    for kind, following in zip(kinds, pieces[2::2], strict=True):
        parts += [waiting[kind].pop(0), following]
    return joined(parts)


def apply_templates(
    parts: Sequence[Part], templates: Templates, is_vlm_r1_row: bool, origin: Origin
) -> list[Part]:
    if templates.format_prompt:
        marked = "".join(part if isinstance(part, str) else f"<{part.kind}>" for part in parts)
        media = [part for part in parts if isinstance(part, Media)]
        return place_media(templates.format_prompt.render(marked), media, origin)
    first_text = next((index for index, part in enumerate(parts) if isinstance(part, str)), len(parts))
    before, after, *again = templates.around(is_vlm_r1_row)
    question = "".join(part for part in parts if isinstance(part, str))
    # Media at the start of the question stay in front of the template, as in VLM-R1.
    return joined([*parts[:first_text], before, *parts[first_text:], question.join([after, *again])])


def joined(parts: Iterable[Part]) -> list[Part]:
    """Drop empty text parts, and merge adjacent text parts."""
    result: list[Part] = []
    for part in parts:
        if isinstance(part, str) and result and isinstance(result[-1], str):
            result[-1] += part
        elif part != "":
            result.append(part)
    return result
