"""A client for OpenAI-compatible chat endpoints. No torch."""

import base64
import io
import mimetypes
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from vlm_grpo.core.files import unreadable
from vlm_grpo.core.findings import InputError, RunError, excerpt
from vlm_grpo.core.retries import HttpFailure, retrying
from vlm_grpo.data.example import Example, Origin, Part
from vlm_grpo.data.images import load_image
from vlm_grpo.tools.export.usage import Usage

LOOPBACK = ("127.0.0.1", "localhost", "::1")


@dataclass(frozen=True)
class Reply:
    text: str
    finished: bool  # the reply ended by itself, not at the length limit


class Endpoint:
    """Safe to call from several threads. The key is read from OPENAI_API_KEY, and never appears in a message.

    If `model` is None, the server must offer exactly one model. `usage` is the served model's Usage, if known.
    """

    def __init__(
        self,
        url: str,
        model: str | None = None,
        timeout: float = 600.0,
        retries: int = 3,
        usage: Usage | None = None,
    ) -> None:
        base = _base_url(url)
        self.url = str(base)
        self._model, self._retries, self.usage = model, retries, usage or Usage()
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError("bad-value", "OPENAI_API_KEY has non-ASCII or control characters.", "Set it again.")
        self._lock = threading.Lock()
        self._client = httpx.Client(
            base_url=base,
            timeout=timeout,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            trust_env=base.host not in LOOPBACK,  # a proxy cannot reach this machine's own server
        )

    def close(self) -> None:
        self._client.close()

    @property
    def model(self) -> str:
        with self._lock:
            self._model = self._model or self._only_model()
            return self._model

    def reply(
        self,
        example: Example,
        *,
        count: int = 1,
        temperature: float = 0.0,
        top_p: float = 1.0,
        max_tokens: int = 256,
        seed: int | None = None,
    ) -> list[Reply]:
        body = self._body(example) | {"temperature": temperature, "top_p": top_p, "max_tokens": max_tokens}
        if not temperature:  # greedy replies are identical, and vLLM refuses to generate several
            return self._complete(body, example.origin)[:1] * count
        replies: list[Reply] = []
        while len(replies) < count:  # some servers ignore n
            seeded = {} if seed is None else {"seed": seed + len(replies)}
            replies += self._complete(body | seeded | {"n": count - len(replies)}, example.origin)
        return replies[:count]

    def _body(self, example: Example) -> dict[str, Any]:
        messages = [
            {"role": message.role, "content": [self._part(part, example.origin) for part in message.parts]}
            if any(not isinstance(part, str) for part in message.parts)
            else {"role": message.role, "content": message.text}
            for message in example.messages
        ]
        optional = {"tools": example.tools, "chat_template_kwargs": self.usage.chat_template_kwargs}
        body: dict[str, Any] = {name: value for name, value in optional.items() if value}
        if self.usage.skip_special_tokens is False:
            body["skip_special_tokens"] = False
        return body | {"model": self.model, "messages": messages}

    def _part(self, part: Part, origin: Origin) -> dict[str, Any]:
        if isinstance(part, str):
            return {"type": "text", "text": part}
        if part.kind == "image":
            # The image is decoded here and sent losslessly, so the server gets the same pixels as the trainer.
            stream = io.BytesIO()
            self.usage.fit(load_image(part, origin)).save(stream, "PNG", compress_level=1)
            media_type, data = "image/png", stream.getvalue()
        else:
            media_type, data = mimetypes.guess_type(part.label)[0] or "video/mp4", _video_bytes(part.source)
        url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
        return {"type": f"{part.kind}_url", f"{part.kind}_url": {"url": url}}

    def _complete(self, body: dict[str, Any], origin: Origin) -> list[Reply]:
        response = self._request("chat/completions", body, origin)
        try:
            replies = [self._reply(choice) for choice in response.json()["choices"]]
        except (ValueError, LookupError, TypeError, AttributeError):
            replies = []
        if not replies:
            raise self._failed("answered with something other than a chat completion")
        return replies

    def _reply(self, choice: dict[str, Any]) -> Reply:
        text = (choice["message"]["content"] or "").removeprefix(" ")
        ending = self.usage.reply_endings.get(choice.get("stop_reason", -1), "")  # vLLM names the token
        text = self.usage.reply_prefill + text.removesuffix(ending) + ending
        return Reply(text, choice.get("finish_reason") != "length")

    def _only_model(self) -> str:
        try:
            names = [str(entry["id"]) for entry in self._request("models").json()["data"]]
        except (ValueError, LookupError, TypeError):
            raise self._failed("answered with something other than a list of models") from None
        if len(names) != 1:
            message = f"The server offers {len(names)} models: {excerpt(names, 300)}."
            raise InputError("endpoint-refused", message, "Name one in --endpoint_model.", self.url)
        return names[0]

    def _request(self, path: str, body: Any = None, origin: Origin | None = None) -> httpx.Response:
        try:
            return retrying(self._retries)(self._send, path, body)
        except HttpFailure as failure:
            if failure.is_transient:
                raise self._failed(str(failure)) from None
            raise self._refused(failure.status, str(failure), origin) from None

    def _send(self, path: str, body: Any) -> httpx.Response:
        try:
            response = self._client.request("GET" if body is None else "POST", path, json=body)
        except httpx.HTTPError as error:
            raise HttpFailure(f"did not answer ({type(error).__name__})") from None
        if (status := response.status_code) != 200:
            response_text = " ".join(
                (response.text.replace(self._key, "***") if self._key else response.text).split()
            )
            raise HttpFailure(f"answered with status {status}: {response_text[:400]}", status)
        return response

    def _refused(self, status: int | None, problem: str, origin: Origin | None) -> InputError:
        fix = "Check the model's name, the URL's path, and the server's limits on length and images."
        if status in (401, 403):
            fix = "Set OPENAI_API_KEY to the server's key."
        place = (origin.file, origin.line) if origin else (None, None)
        return InputError("endpoint-refused", f"{self.url} {problem}", fix, *place)

    def _failed(self, problem: str) -> RunError:
        fix = "Check the URL, wait until the server has started, and read its log."
        return RunError("endpoint-failed", f"{self.url} {problem}.", fix)


def _base_url(url: str) -> httpx.URL:
    """Accepts http(s)://host:port with no path, with /v1 or with /v1/chat/completions."""
    fix = "Write it as http://127.0.0.1:8000/v1, and put any key in OPENAI_API_KEY."
    try:
        parsed = httpx.URL(url.strip())
    except httpx.InvalidURL:
        raise InputError("bad-value", "The endpoint's URL is not valid.", fix) from None
    has_host = parsed.host and "%" not in parsed.host
    if parsed.scheme not in ("http", "https") or not has_host or parsed.userinfo or parsed.query:
        raise InputError("bad-value", "The endpoint must be an http(s) URL without a password or query.", fix)
    return parsed.copy_with(path=parsed.path.rstrip("/").removesuffix("/chat/completions") or "/v1")


def _video_bytes(source: str | bytes) -> bytes:
    try:
        return source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise unreadable(Path(str(source)), "video", error) from error
