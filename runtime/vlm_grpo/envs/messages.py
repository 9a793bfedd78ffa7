"""Converts messages to and from the chat format that environments use. Images are encoded as data URIs."""

import base64
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vlm_grpo.core.findings import InputError, excerpt
from vlm_grpo.data.example import Media, Message, Origin, Part
from vlm_grpo.data.row_parts import joined, media_item
from vlm_grpo.envs.base import Chat

_SIGNATURES = {b"\xff\xd8": "jpeg", b"GIF8": "gif", b"RIFF": "webp", b"BM": "bmp"}


def data_uri(media: Media) -> str:
    data = media.source if isinstance(media.source, bytes) else Path(media.source).read_bytes()
    form = next((name for start, name in _SIGNATURES.items() if data.startswith(start)), "png")
    kind = "video/mp4" if media.kind == "video" else f"image/{form}"
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def to_chat(messages: Sequence[Message]) -> Chat:
    """Text-only content becomes a plain string, as in SkyRL's rows."""
    return [
        {
            "role": message.role,
            "content": [_content(part) for part in message.parts]
            if any(isinstance(part, Media) for part in message.parts)
            else message.text,
        }
        for message in messages
    ]


def from_chat(chat: Any) -> tuple[Message, ...]:
    """Raises ValueError for anything that is not a list of messages."""
    if not isinstance(chat, (list, tuple)):
        raise ValueError(f"expected a list of messages, and got {excerpt(chat)}")
    return tuple(map(_message, chat))


def read_media(source: Any, kind: Any = "image") -> Media:
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8:
            raise ValueError(f"an image array must be uint8, not {source.dtype}")
        source = Image.fromarray(source)
    if isinstance(source, Image.Image):
        buffer = io.BytesIO()
        source.save(buffer, "PNG")
        source = buffer.getvalue()
    try:
        return media_item(os.fspath(source) if isinstance(source, Path) else source, kind, "", Origin("", 0))
    except InputError as error:
        raise ValueError(error.findings[0].message) from error


def _content(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = part.source if part.kind == "video" and isinstance(part.source, str) else data_uri(part)
    return {"type": f"{part.kind}_url", f"{part.kind}_url": {"url": url}}


def _message(message: Any) -> Message:
    content = message.get("content") if isinstance(message, dict) else None
    if not isinstance(content, (str, list)) or not isinstance(message.get("role"), str):
        raise ValueError(f"a message needs a `role` and `content`, but got {excerpt(message)}")
    return Message(message["role"], tuple(joined(map(_part, [content] if isinstance(content, str) else content))))


def _part(part: Any) -> Part:
    kind = part.get("type") if isinstance(part, dict) else None
    text = part.get("text") if kind == "text" else part
    if isinstance(text, str):
        return text.encode(errors="replace").decode()  # tokenizers refuse lone surrogates
    if kind not in ("image", "image_url", "video", "video_url"):
        raise ValueError(f"this content is neither a text nor an image: {excerpt(part)}")
    sources = (part.get(key) for key in (kind, "url", "path"))
    return read_media(next((one for one in sources if one is not None), None), kind.removesuffix("_url"))
