"""The parts of a saved group that only episodes have. Their images are in the record, as data URIs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vlm_grpo.data.example import Example, Media, Message, Origin
from vlm_grpo.envs.base import Chat
from vlm_grpo.envs.messages import data_uri, read_media
from vlm_grpo.rollout.group import Episode, Observation


def media_source(media: Media) -> str:
    return media.source if isinstance(media.source, str) else data_uri(media)


def episode_fields(episode: Episode | None) -> dict[str, Any]:
    if episode is None:
        return {}
    turns: list[dict[str, Any]] = []
    for index, (text, reward) in enumerate(zip(episode.replies, episode.rewards, strict=True)):
        turns.append({"role": "assistant", "text": text, "images": [], "reward": reward})
        turns += map(_observation_turn, episode.observations[index : index + 1])
    return {"episode": {"ending": episode.ending, "problem": episode.problem}, "turns": turns}


def episode_from(fields: dict[str, Any], turns: Sequence[dict[str, Any]]) -> Episode:
    replies, seen = turns[::2], turns[1::2]
    observations = [Observation(turn["start"], _messages(turn["messages"], turn["images"])) for turn in seen]
    return Episode(
        [turn["text"] for turn in replies], observations, [turn["reward"] for turn in replies], **fields
    )


def opened_example(row: Example, record: dict[str, Any]) -> Example:
    """Where the messages are the row's, so are the paths: the data may have moved."""
    if record["prompt"] == row.chat() and not any(source.startswith("data:") for source in record["images"]):
        return replace(row, env=record["env"])
    return replace(row, env=record["env"], messages=_messages(record["prompt"], record["images"]))


def _observation_turn(observation: Observation) -> dict[str, Any]:
    seen = Example(observation.messages, "", "", Origin("", 0))
    return {
        "role": "user",
        "text": "\n".join(message.text for message in seen.messages),
        "images": [data_uri(media) for media in seen.media],
        "start": observation.start,
        "messages": seen.chat(),
    }


def _messages(chat: Chat, sources: Sequence[str]) -> tuple[Message, ...]:
    waiting = list(sources)
    return tuple(
        Message(
            message["role"],
            tuple(
                part["text"] if part["type"] == "text" else read_media(waiting.pop(0), part["type"])
                for part in message["content"]
            ),
        )
        for message in chat
    )
