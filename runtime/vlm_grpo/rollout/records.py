"""Groups as JSON lines: for reading, for training on later, and for a checkpoint taken within a rollout."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import TypeAdapter
from torch import Tensor

from vlm_grpo.checkpoints.manifest import FORMAT_VERSION, require_known_version
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Origin
from vlm_grpo.files import write_atomically
from vlm_grpo.findings import describe
from vlm_grpo.models.encoding import Encoder, Prompt
from vlm_grpo.rewards.scorer import Score
from vlm_grpo.rollout.episode_records import episode_fields, episode_from, media_source, opened_example
from vlm_grpo.rollout.group import Completion, Group
from vlm_grpo.rollout.plays import observed

_SCORE = TypeAdapter(Score)


def write_groups(path: Path, groups: Sequence[Group], with_experts: bool = False) -> None:
    """The experts are large, so they are left out of files that are only for reading."""
    lines = [json.dumps(group_record(group, with_experts), ensure_ascii=False) + "\n" for group in groups]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, "".join(lines))


def read_groups(path: Path, rows: Dataset, encoder: Encoder) -> list[Group]:
    """Prompts are encoded again from the rows, and must come out as they were."""
    groups = []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            record = json.loads(line)
            require_known_version(record["format_version"], path)
            group = encoded(group_from_record(record, Prompt(rows[record["row"]], {}, ())), encoder)
            if _digest(group.prompt) != record["prompt_digest"]:
                raise ValueError("its row now gives another prompt")
            groups.append(group)
        except (ValueError, TypeError, LookupError, safetensors.SafetensorError) as error:
            message = f"This saved group cannot be used ({describe(error, 150)})."
            fix = "Use the data, template, model and seed of the run that saved it."
            raise Origin(str(path), number).error("rollout-mismatch", message, fix) from error
    return groups


def group_record(group: Group, with_experts: bool) -> dict[str, Any]:
    def packed(experts: Tensor | None) -> str | None:
        if experts is None or not with_experts:
            return None
        return base64.b64encode(safetensors.torch.save({"experts": experts.contiguous()})).decode()

    example = group.prompt.example
    completions = [
        {**vars(c), "score": asdict(c.score), "experts": packed(c.experts), **episode_fields(c.episode)}
        for c in group.completions
    ]
    record = {
        "format_version": FORMAT_VERSION,
        "file": example.origin.file,
        "line": example.origin.line,
        "row": group.row,
        "prompt": example.chat(),
        "prompt_digest": _digest(group.prompt),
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
    """Cheap: no image is decoded. The group can be counted and written; `encoded` readies it for the learner."""
    completions = [_completion(fields) for fields in record["completions"]]
    if "env" in record:  # whose first messages may have replaced the row's
        prompt = replace(prompt, example=opened_example(prompt.example, record))
    experts = _unpacked(record.get("prompt_experts"))
    return Group(prompt, completions, record.get("row"), record.get("greedy_reward"), experts)


def encoded(group: Group, encoder: Encoder) -> Group:
    """The group with all its tensors. Its completions are the same objects."""
    prompt = encoder.encode(group.prompt.example)
    for completion in group.completions:
        for seen in completion.observations:
            ids = observed(prompt, seen.messages, encoder).token_ids.tolist()
            if completion.token_ids[seen.start : seen.start + len(ids)] != ids:
                raise ValueError("an observation now gives other tokens")
    return replace(group, prompt=prompt)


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
        raise ValueError("a completion's lists differ in length")
    return completion


def _unpacked(text: str | None) -> Tensor | None:
    return safetensors.torch.load(base64.b64decode(text))["experts"] if text else None


def _digest(prompt: Prompt) -> str | None:
    if not prompt.inputs:
        return None
    return hashlib.sha256(repr((prompt.token_ids.tolist(), [m.key for m in prompt.media])).encode()).hexdigest()[
        :16
    ]


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}
