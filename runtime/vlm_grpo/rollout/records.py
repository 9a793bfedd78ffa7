"""Saves and loads groups as JSON lines.

The files are for people to read, for training on later, and for checkpoints that are saved before a rollout is
used up.
"""

import base64
import hashlib
import json
from collections.abc import Container, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import TypeAdapter
from torch import Tensor

from vlm_grpo.core.files import (
    FORMAT_VERSION,
    require_known_version,
    write_atomically,
)
from vlm_grpo.core.findings import describe
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example, Media, Message, Origin
from vlm_grpo.envs.base import Chat
from vlm_grpo.envs.messages import data_uri, read_media
from vlm_grpo.generation.sampler import observed
from vlm_grpo.models.encoding import Encoder, Prompt
from vlm_grpo.models.group import Completion, Episode, Group, Observation
from vlm_grpo.rewards.scorer import Score
from vlm_grpo.rollout.compact import expanded
from vlm_grpo.rollout.owners import Owners

_SCORE = TypeAdapter(Score)


def write_groups(path: Path, groups: Sequence[Group]) -> None:
    """For groups whose replies are all on this rank."""
    write_lines(path, [group_line(group, with_experts=False) for group in groups])


def write_lines(path: Path, lines: Sequence[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, lines)


def lines_on_main(groups: Sequence[Group], owners: Owners, with_experts: bool) -> list[str]:
    """A line for each group. All ranks call this together, and only the main rank gets the lines.

    Routed-expert ids are large, so they are left out unless `with_experts` is set.
    """
    own = "".join(group_line(group, with_experts) for group in owners.own(groups))
    received = owners.mesh.world.exchange({0: own.encode()})
    by_rank = {rank: iter(message.splitlines(keepends=True)) for rank, message in received.items()}
    return [next(by_rank[group.owner]).decode() for group in groups] if owners.mesh.data_rank == 0 else []


def group_line(group: Group, with_experts: bool) -> str:
    return json.dumps(group_record(group, with_experts), ensure_ascii=False) + "\n"


def read_groups(path: Path, rows: Dataset, encoder: Encoder, only: Container[int] | None = None) -> list[Group]:
    """Encodes each prompt again from its row. The result must equal the prompt that was saved.

    With `only`, the groups of other rows are left out.
    """
    groups = []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            require_known_version(record["format_version"], path)
            if only is not None and record["row"] not in only:
                continue
            record = expanded(record, path)
            group = encoded(group_from_record(record, Prompt(rows[record["row"]], {}, ())), encoder)
            if prompt_digest(group.prompt) != record["prompt_digest"]:
                raise ValueError("its row encodes to a different prompt than the saved one")
            groups.append(group)
        except (OSError, ValueError, TypeError, LookupError, safetensors.SafetensorError) as error:
            message = f"This saved group cannot be used ({describe(error, 150)})."
            fix = "Use the data, template, model and seed of the run that saved it, and all files of its step."
            raise Origin(str(path), number).error("rollout-mismatch", message, fix) from error
    return groups


def group_record(group: Group, with_experts: bool) -> dict[str, Any]:
    def packed(experts: Tensor | None) -> str | None:
        if experts is None or not with_experts:
            return None
        return base64.b64encode(safetensors.torch.save({"experts": experts.contiguous()})).decode()

    example = group.prompt.example
    completions = [
        {
            **vars(c),
            "summary": None,
            "score": dict(vars(c.score)),
            "experts": packed(c.experts),
            **episode_fields(c.episode),
        }
        for c in group.completions
    ]
    record = {
        "format_version": FORMAT_VERSION,
        "file": example.origin.file,
        "line": example.origin.line,
        "row": group.row,
        "prompt": example.chat(),
        "prompt_digest": prompt_digest(group.prompt),
        "images": [media_source(media) if example.env else media.label for media in example.media],
        "env": example.env,
        "answer": example.answer,
        "raw_answer": example.saved_ground_truth,
        "greedy_reward": group.greedy_reward,
        "prompt_experts": packed(group.prompt_experts),
        "completions": [_without_none(completion) for completion in completions],
    }
    return _without_none(record)


def group_from_record(record: dict[str, Any], prompt: Prompt) -> Group:
    """This is cheap, because no image is decoded.

    The group can be used for metrics and saved again. Call `encoded` before passing it to the learner.
    """
    completions = [_completion(fields) for fields in record["completions"]]
    if "env" in record:  # the environment's first messages may have replaced the row's
        prompt = replace(prompt, example=opened_example(prompt.example, record))
    experts = _unpacked(record.get("prompt_experts"))
    return Group(prompt, completions, record.get("row"), record.get("greedy_reward"), experts)


def encoded(group: Group, encoder: Encoder) -> Group:
    """Returns a copy of the group with all its tensors. The copy shares its Completion objects with `group`."""
    group = replace(group, prompt=encoder.encode(group.prompt.example))
    encode_observations(group, encoder)
    return group


def encode_observations(group: Group, encoder: Encoder) -> None:
    """Adds the tensors of the replies' observations to the group's encoded prompt."""
    for completion in group.completions:
        for observation in completion.observations:
            ids = observed(group.prompt, observation.messages, encoder).token_ids.tolist()
            if completion.token_ids[observation.start : observation.start + len(ids)] != ids:
                raise ValueError("an observation encodes to different tokens than the saved ones")


def _completion(fields: dict[str, Any]) -> Completion:
    decoded: dict[str, Any] = {
        "score": _SCORE.validate_python(fields["score"]),
        "experts": _unpacked(fields.get("experts")),
    }
    if "episode" in fields:
        fields = dict(fields)
        decoded["episode"] = episode_from(fields["episode"], fields.pop("turns"))
    completion = Completion(**fields | decoded)
    if not 0 < len(completion.token_ids) == len(completion.loss_mask) == len(completion.sampler_logprobs):
        raise ValueError("a reply's token_ids, loss_mask and sampler_logprobs are empty or differ in length")
    return completion


def _unpacked(text: str | Tensor | None) -> Tensor | None:
    if isinstance(text, Tensor):
        return text
    return safetensors.torch.load(base64.b64decode(text))["experts"] if text else None


def prompt_digest(prompt: Prompt) -> str | None:
    if not prompt.inputs:
        return None
    return hashlib.sha256(repr((prompt.token_ids.tolist(), [m.key for m in prompt.media])).encode()).hexdigest()[
        :16
    ]


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


# The rest of this file handles the fields that only episodes have. Their images are saved as data URIs.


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
    replies, observation_turns = turns[::2], turns[1::2]
    observations = [
        Observation(turn["start"], _messages(turn["messages"], turn["images"])) for turn in observation_turns
    ]
    return Episode(
        [turn["text"] for turn in replies], observations, [turn["reward"] for turn in replies], **fields
    )


def opened_example(row: Example, record: dict[str, Any]) -> Example:
    """The row with the first messages of the saved episode.

    If those messages are the row's own, the row's media paths are used, because the data may have moved.
    """
    if record["prompt"] == row.chat() and not any(source.startswith("data:") for source in record["images"]):
        return replace(row, env=record["env"])
    return replace(row, env=record["env"], messages=_messages(record["prompt"], record["images"]))


def _observation_turn(observation: Observation) -> dict[str, Any]:
    example = Example(observation.messages, "", "", Origin("", 0))
    return {
        "role": "user",
        "text": "\n".join(message.text for message in example.messages),
        "images": [data_uri(media) for media in example.media],
        "start": observation.start,
        "messages": example.chat(),
    }


def _messages(chat: Chat, sources: Sequence[str]) -> tuple[Message, ...]:
    remaining = list(sources)
    return tuple(
        Message(
            message["role"],
            tuple(
                part["text"] if part["type"] == "text" else read_media(remaining.pop(0), part["type"])
                for part in message["content"]
            ),
        )
        for message in chat
    )
