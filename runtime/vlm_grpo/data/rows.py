"""Converts a record in any of the row formats to an Example."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from vlm_grpo.config.episode_settings import ZOOM
from vlm_grpo.core.findings import Finding, excerpt
from vlm_grpo.data.boxes import Frame
from vlm_grpo.data.chat_turns import history_turns, is_assistant, reply_text, user_turn, usual_role
from vlm_grpo.data.example import Example, Media, Message, Origin, Part
from vlm_grpo.data.generated import STUB_PROMPT
from vlm_grpo.data.jsonl import parse_json
from vlm_grpo.data.labelled.image_files import IMAGE_SUFFIXES
from vlm_grpo.data.labelled.tasks import LabelledRow
from vlm_grpo.data.row_parts import (
    answer_text,
    apply_templates,
    has_markers,
    joined,
    media_item,
    media_list,
    place_media,
    without_markers,
)
from vlm_grpo.data.swift_objects import ANSWER_FORMS, Grounding, has_objects
from vlm_grpo.data.templates import Templates

_VLM_R1_SHAPE = 'Write "conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}].'
_CHAT_SHAPE = 'Write messages as {"role": "user", "content": TEXT or [{"type": "text", "text": TEXT}, ...]}.'
_CHAT_AS_TEXT = re.compile(r'\[\s*\{\s*"(?:role|content)"\s*:')
_OTHER_PROMPT_KEYS = ("messages", "query")  # of TRL and ms-swift
_REPLY_KEYS = ("completion", "response")
_METHOD_BY_SOURCE_NAME = {"gsm8k": "gsm8k", "geo3k": "geo3k", "geometry3k": "geo3k", "dapo": "xtuner_dapo"}


@dataclass(frozen=True)
class RowOptions:
    """The settings for the rows of one file. For each tuple of keys, the first key that a row has is used."""

    media_root: str = ""
    method: str | None = None
    method_by_source: dict[str, str] = field(default_factory=dict)
    templates: Templates = field(default_factory=Templates)
    system_message: str | None = None
    prompt_keys: tuple[str, ...] = ("prompt", "problem")
    answer_keys: tuple[str, ...] = ("answer", "solution")
    answer_key_is_named: bool = False  # if True, --answer_key takes priority over every other answer field
    image_keys: tuple[str, ...] = ("images", "image")
    video_keys: tuple[str, ...] = ("videos", "video")
    needs_labels: bool = True
    env: str | None = None  # the environment of every row
    env_classes: frozenset[str] = frozenset()  # a row with any other env_class is single-turn


def read_row(record: Any, origin: Origin, options: RowOptions) -> Example:
    if isinstance(record, LabelledRow):
        return _Row(dict(record.columns), origin, options).labelled_example(record)
    if not isinstance(record, dict):
        raise origin.error(
            "bad-row", f"The row is not an object: {excerpt(record)}.", "Write each row as one {...} object."
        )
    if len(record) > 1 and all(isinstance(column, dict) and "0" in column for column in record.values()):
        raise origin.error(
            "bad-row", "The file holds columns, not rows.", 'Save it with to_json(orient="records").'
        )
    return _Row(dict(record), origin, options).example()


@dataclass
class _Row:
    fields: dict[str, Any]  # the fields that are not popped are passed to the rewards
    origin: Origin
    options: RowOptions
    warnings: list[Finding] = field(default_factory=list)
    keys_read: set[str] = field(default_factory=set)
    reply: str | None = None
    # Whether to ask for <think> and <answer> tags, if neither the row nor the settings ask for a format.
    needs_format: bool = False
    default_method: str | None = None
    box_frame: Frame | None = None

    def labelled_example(self, row: LabelledRow) -> Example:
        self.needs_format, self.default_method, self.box_frame = True, row.method, row.box_frame
        self.warnings, self.keys_read = list(row.warnings), set(row.keys_read)
        media = media_list(list(row.images), "image", row.media_root, self.origin)
        media += media_list(list(row.videos), "video", row.media_root, self.origin)
        example = self._finished(self._chat([user_turn(row.question)], media), row.answer, None)
        return replace(example, has_default_question=row.has_default_question)

    def example(self) -> Example:
        origin, options, names = self.origin, self.options, list(self.fields)
        media = media_list(self._take(options.image_keys), "image", options.media_root, origin)
        media += media_list(self._take(options.video_keys), "video", options.media_root, origin)
        is_vlm_r1, tools = self.fields.get("conversations") is not None, None
        named = None
        if is_vlm_r1:
            messages, answer = self._conversation(self.fields.pop("conversations"), media)
            # `curate` adds a completion, and leaves the answer turn as the label.
            self.reply = reply_text(self.fields.get("completion")) or (answer if isinstance(answer, str) else None)
            if options.answer_key_is_named and (named := self._first(options.answer_keys)):
                answer = self.fields[named]
        else:
            prompt = self._take(options.prompt_keys) or self._other_prompt() or (self._env and STUB_PROMPT)
            if isinstance(prompt, str) and _CHAT_AS_TEXT.match(prompt):
                prompt = parse_json(prompt.encode(), origin)
            if isinstance(prompt, dict):
                tools = prompt.get("tools")
                prompt = prompt.get("messages")
            if not prompt or not isinstance(prompt, (str, list)):
                places = f"`conversations`, `messages` or `{options.prompt_keys[0]}`"
                message = f"The row has no question in {places}; its fields are "
                raise origin.error(
                    "bad-row", f"{message}{excerpt(names, 150)}.", "Name the field in --prompt_key."
                )
            turns = [user_turn(prompt)] if isinstance(prompt, str) else prompt
            messages = self._chat(self._without_reply(turns), media)
            label = None
            if self.needs_format and has_objects(self.fields.get("objects")):
                messages, label = self._grounded(messages)
            answer = self._ground_truth(label)
        # The text of a VLM-R1 answer turn is a complete reply with tags, so it is not a raw label.
        raw_answer = None if is_vlm_r1 and isinstance(answer, str) and not named else answer
        return self._finished(messages, answer, raw_answer, tools, is_vlm_r1)

    def _finished(
        self, messages: list[Message], answer: Any, raw_answer: Any, tools: Any = None, is_vlm_r1: bool = False
    ) -> Example:
        origin, options = self.origin, self.options
        last = max(index for index, message in enumerate(messages) if message.role == "user")
        question = messages[last].text
        if not question.strip() and not any(isinstance(part, Media) for m in messages for part in m.parts):
            raise origin.error(
                "bad-row", "The question is empty, and the row has no image.", "Add a question or an image."
            )
        asks_for_tags = is_vlm_r1 or self._gets_default_template(messages)
        messages[last] = Message(
            "user", tuple(apply_templates(messages[last].parts, options.templates, asks_for_tags, origin))
        )
        if options.system_message:
            messages = [Message("system", (options.system_message,)), *(m for m in messages if m.role != "system")]
        if not any(isinstance(part, Media) for message in messages for part in message.parts):
            self._warn_of_unread_images()
        method = self._method()
        return Example(
            tuple(messages),
            question,
            answer_text(answer, origin),
            origin,
            method,
            self.fields,
            tools,
            tuple(self.warnings),
            self._env,
            raw_answer,
            frozenset(self.keys_read),
            self.reply,
            self.box_frame,
        )

    def _grounded(self, messages: list[Message]) -> tuple[list[Message], str | None]:
        """The messages with ms-swift's placeholders filled in, and the label that the reply's boxes make."""
        grounding = Grounding(self.fields["objects"], messages, self.reply, self.origin)
        messages, self.reply = grounding.messages, grounding.reply
        if grounding.boxes_in_prompt:
            message = "The prompt has a box, which is written in the image's pixels whatever the model's frame."
            fix = "If the model reads another frame, write the box in the question in that frame."
            self.warnings.append(self.origin.warning("box-frame", message, fix))
        if self._written_label() is not None or not (found := grounding.label()):
            return messages, None
        (label, self.default_method), self.box_frame = found, "pixels"
        sign, request = ANSWER_FORMS[self.default_method]
        if not any(sign in message.text for message in messages):
            last = max(index for index, message in enumerate(messages) if message.role == "user")
            messages[last] = Message("user", tuple(joined([*messages[last].parts, f"\n{request}"])))
        return messages, label

    def _gets_default_template(self, messages: list[Message]) -> bool:
        if not self.needs_format:
            return False
        text = "".join(message.text for message in messages) + (self.options.system_message or "")
        return "<answer>" not in text and "\\boxed" not in text

    @property
    def _env_sets_task(self) -> bool:
        """Whether the question and the label are optional. Fields such as `query` then go to the environment."""
        return self._env not in (None, ZOOM)  # zoom's rows have a question and a label

    def _other_prompt(self) -> Any:
        if self._env_sets_task or not (prompt := self._take(_OTHER_PROMPT_KEYS)):
            return None
        self.needs_format = True
        if isinstance(prompt, str) and _CHAT_AS_TEXT.match(prompt):
            prompt = parse_json(prompt.encode(), self.origin)
        if isinstance(prompt, str):
            prompt = [*history_turns(self.fields.pop("history", None), self.origin), user_turn(prompt)]
        if not isinstance(prompt, list):
            return prompt
        system = self._take(("system",))
        if system and not any(isinstance(turn, dict) and turn.get("role") == "system" for turn in prompt):
            prompt = [{"role": "system", "content": system}, *prompt]
        return {"messages": prompt, "tools": self._tools()}

    def _tools(self) -> list[Any] | None:
        tools = self._take(("tools",)) or None
        tools = parse_json(tools.encode(), self.origin) if isinstance(tools, str) else tools
        if tools is not None and not isinstance(tools, list):
            message = f"`tools` is not a list: {excerpt(tools)}."
            raise self.origin.error("bad-row", message, "Write a list of JSON schemas, or that list as JSON text.")
        return tools

    def _without_reply(self, turns: list[Any]) -> list[Any]:
        """The turns of the prompt. Sets `reply` from the final assistant turn, `completion` or `response`."""
        if is_assistant(turns[-1]):
            self.needs_format = True
            # ms-swift's rows for inference end in an assistant turn with no content.
            if turns[-1].get("content") is not None or turns[-1].get("tool_calls"):
                self.reply = self._message(turns[-1]).text
            return turns[:-1]
        # The field stays in the columns. A value of any other shape is just a column.
        reply = next((self.fields[key] for key in _REPLY_KEYS if self.fields.get(key) is not None), None)
        self.reply = reply_text(reply)
        return turns

    @property
    def _env(self) -> str | None:
        own = str(self.fields.get("env_class"))
        return self.options.env or (own if own in self.options.env_classes else None)

    def _warn_of_unread_images(self) -> None:
        for name, value in self.fields.items():
            first = value[0] if isinstance(value, list) and value else value
            is_path = isinstance(first, str) and first.lower().endswith(IMAGE_SUFFIXES)
            if is_path or isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first):
                message = f"The field {excerpt(name)} looks like an image, but the row is trained as text."
                self.warnings.append(self.origin.warning("media-count", message, f"Pass --image_key {name}."))

    def _take(self, keys: tuple[str, ...]) -> Any:
        key = self._first(keys)
        return self.fields.pop(key) if key else None

    def _first(self, keys: tuple[str, ...]) -> str | None:
        key = next((key for key in keys if self.fields.get(key) is not None), None)
        self.keys_read.update([key] if key else [])
        return key

    def _conversation(self, turns: Any, media: list[Media]) -> tuple[list[Message], Any]:
        if not isinstance(turns, list) or not all(isinstance(turn, dict) and "value" in turn for turn in turns):
            raise self.origin.error(
                "bad-row", "`conversations` is not a list of turns with values.", _VLM_R1_SHAPE
            )
        messages = []
        if turns and turns[0].get("from") == "system":
            messages, turns = [Message("system", (str(turns[0]["value"]),))], turns[1:]
        if len(turns) < 2 or not isinstance(turns[0]["value"], str):
            raise self.origin.error(
                "bad-row", "`conversations` needs a question as text, and an answer.", _VLM_R1_SHAPE
            )
        if turns[0].get("from") in ("gpt", "assistant") and turns[1].get("from") in ("human", "user"):
            raise self.origin.error("bad-row", "The answer comes before the question.", _VLM_R1_SHAPE)
        question = turns[0]["value"]
        if not media and has_markers(question):
            message = "The question marks an image, but the row has none, so it is trained as text."
            self.warnings.append(self.origin.warning("media-count", message, "Add `image`, or set --image_key."))
        if len(turns) > 2:
            message = "Only the first question and answer of the conversation are used."
            self.warnings.append(
                self.origin.warning("turns-ignored", message, "Put each question in its own row.")
            )
        return [*messages, Message("user", tuple(joined([*media, without_markers(question)])))], turns[1]["value"]

    def _chat(self, turns: list[Any], listed_media: list[Media]) -> list[Message]:
        messages = [self._message(turn) for turn in turns]
        users = [index for index, message in enumerate(messages) if message.role == "user"]
        if not users or messages[-1].role == "assistant":
            roles = excerpt([message.role for message in messages])
            problem = f"The prompt does not end with a turn for the model to answer. Its roles are {roles}."
            raise self.origin.error("bad-row", problem, _CHAT_SHAPE)
        marked = [index for index in users if has_markers(messages[index].text)]
        owner = (marked or users)[0]  # the message that gets the media from the row's image and video fields
        for index in sorted({*marked, owner}):
            parts = messages[index].parts
            media = [part for part in parts if isinstance(part, Media)] + (listed_media if index == owner else [])
            if index in marked or listed_media:
                placed = place_media(messages[index].text, media, self.origin)
                messages[index] = replace(messages[index], parts=tuple(placed))
        return messages

    def _message(self, turn: Any) -> Message:
        content = turn.get("content") if isinstance(turn, dict) else None
        if not isinstance(content, (str, list)) or not isinstance(turn.get("role"), str) or turn.get("tool_calls"):
            raise self.origin.error("bad-row", f"This message cannot be read: {excerpt(turn)}.", _CHAT_SHAPE)
        parts = [content] if isinstance(content, str) else [self._part(part) for part in content]
        return Message(usual_role(turn["role"]), tuple(joined(parts)))

    def _part(self, part: Any) -> Part:
        if isinstance(part, str):
            return part
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "text" and isinstance(part.get("text"), str):
            return part["text"]
        if kind not in ("image", "image_url", "video", "video_url"):
            raise self.origin.error("bad-row", f"This content cannot be read: {excerpt(part)}.", _CHAT_SHAPE)
        medium: Any = kind.removesuffix("_url")
        source = next(filter(None, (part.get(key) for key in (f"{medium}_url", medium, "url", "path"))), None)
        # Without a source, the part stands for the next item of the row's `images` or `videos`.
        return media_item(source, medium, self.options.media_root, self.origin) if source else f"<{medium}>"

    def _written_label(self) -> Any:
        # The field also stays in the columns, because TRL's rewards take it as a named argument.
        if self.options.answer_key_is_named and (named := self._first(self.options.answer_keys)):
            return self.fields[named]
        for key in ("reward_model", "reward_spec"):  # the fields of XTuner and SkyRL
            holder = self.fields.get(key)
            if isinstance(holder, dict) and holder.get("ground_truth") is not None:
                return holder["ground_truth"]
        answer_key = self._first(self.options.answer_keys)
        return self.fields[answer_key] if answer_key else None

    def _ground_truth(self, label_of_reply: str | None) -> Any:
        if (label := self._written_label()) is not None:
            return label
        if self.reply and (self.needs_format or not self._env_sets_task):
            self.needs_format = True
            return label_of_reply or answer_text(self.reply, self.origin)
        if self._env or not self.options.needs_labels:
            return ""
        places = f"`{self.options.answer_keys[0]}`, `reward_model.ground_truth` or `reward_spec.ground_truth`"
        raise self.origin.error(
            "bad-row",
            f"The row has no answer in {places}, and no final assistant turn.",
            "Name the field in --answer_key.",
        )

    def _method(self) -> str:
        source = str(self.fields.get("data_source") or "")
        by_name = next((method for name, method in _METHOD_BY_SOURCE_NAME.items() if name in source.lower()), None)
        own = self.fields.pop("accu_reward_method", None)
        chosen = own or self.options.method_by_source.get(source) or self.options.method
        return str(chosen or self.default_method or by_name or "default")
