"""Rendering messages with a model's own chat template.

Published templates expect a message's content in different forms, and the form can differ between the roles of one
template. GLM prints a system message's content unchanged, so it needs a string. SmolVLM loops over the content, so
it needs a list of parts. The renderer finds each role's form by trying the template.
"""

from typing import Any, Literal

from jinja2 import TemplateError

from vlm_grpo.config.components import EncoderConfig
from vlm_grpo.core.findings import describe
from vlm_grpo.data.example import Example

# "dropped": the template leaves out this role's text in both forms.
Form = Literal["parts", "string", "dropped"]

_MARK = "zqTEXTqz"
_PRINTED_PART = "{'type': '"  # how Python prints a part of a message
_FIX = "Use another role, or set --chat_template to a template that renders this role."


class ChatRenderer:
    def __init__(self, processor: Any, config: EncoderConfig, takes_media: bool) -> None:
        self._processor, self._options = processor, dict(config.chat_template_kwargs)
        if config.chat_template:  # SmolVLM2's processor would otherwise use a built-in template for videos
            self._options["chat_template"] = processor.chat_template
        self._candidates: tuple[Form, ...] = ("parts", "string") if takes_media else ("string",)
        self._forms: dict[str, Form] = {}

    def render(self, example: Example, open_reply: bool) -> str:
        chat = example.chat()
        for message, entry in zip(example.messages, chat, strict=True):
            form, has_media = self._form_of(message.role), not all(isinstance(p, str) for p in message.parts)
            if form == "dropped" or (form == "string" and has_media):
                what = "" if form == "dropped" else "the images and videos of "
                problem = f"The model's chat template leaves out {what}{message.role} messages."
                raise example.origin.error("bad-template", problem, _FIX)
            if form == "string":
                entry["content"] = message.text
        try:
            text = self._apply(chat, open_reply, **({"tools": example.tools} if example.tools else {}))
        except (TemplateError, TypeError) as error:
            problem = f"The model's chat template rejects this row ({describe(error)})."
            raise example.origin.error(
                "bad-row", problem, "Use the roles that the template expects, in the order that it expects."
            ) from error
        quoted = sum(message.text.count(_PRINTED_PART) for message in example.messages)
        if text.count(_PRINTED_PART) > quoted + str(example.tools).count(_PRINTED_PART):
            problem = "The model's chat template prints a message of this row as a Python list."
            raise example.origin.error("bad-template", problem, "Reorder the messages, or use --chat_template.")
        return text

    def _form_of(self, role: str) -> Form:
        if role not in self._forms:
            self._forms[role] = self._find_form(role)
        return self._forms[role]

    def _find_form(self, role: str) -> Form:
        rejected = False
        for form in self._candidates:
            try:
                text = self._apply(self._trial_chat(role, form), open_reply=True)
            except (TemplateError, TypeError, AttributeError):
                rejected = True
                continue
            if _MARK in text and f"'{_MARK}'" not in text:
                return form
        # A template may reject the trial and still accept the real conversation. If it rejects the real
        # conversation too, that error is reported.
        return self._candidates[0] if rejected else "dropped"

    def _trial_chat(self, role: str, form: Form) -> list[dict[str, Any]]:
        """The shortest conversation that has this role in its usual position."""
        usual = {"user": ["user"], "assistant": ["user", "assistant", "user"]}
        opening = [role, "user"] if role in ("system", "developer") else ["user", "assistant", role]
        chat = []
        for one in usual.get(role, opening):
            text, own_form = (_MARK, form) if one == role else ("?", self._form_of(one))
            content = [{"type": "text", "text": text}] if own_form == "parts" else text
            chat.append({"role": one, "content": content})
        return chat

    def _apply(self, chat: list[dict[str, Any]], open_reply: bool, **options: Any) -> str:
        return self._processor.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=open_reply, **options, **self._options
        )
