"""Groups as JSON lines, for rollouts/ and for a checkpoint taken between the steps of one rollout."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from vlm_grpo.files import write_atomically
from vlm_grpo.models.encoding import Prompt
from vlm_grpo.rewards.scorer import Score
from vlm_grpo.rollout.group import Completion, Group


def write_groups(path: Path, groups: Sequence[Group]) -> None:
    lines = []
    for group in groups:
        example = group.prompt.example
        record = {
            "file": example.origin.file,
            "line": example.origin.line,
            "prompt": example.chat(),
            "images": [media.label for media in example.media],
            "answer": example.answer,
            "completions": [
                {key: value for key, value in asdict(completion).items() if value is not None}
                for completion in group.completions
            ],
        }
        lines.append(json.dumps(record, ensure_ascii=False) + "\n")
    path.parent.mkdir(exist_ok=True)
    write_atomically(path, "".join(lines))


def read_groups(path: Path, prompts: Sequence[Prompt]) -> list[Group]:
    records = map(json.loads, path.read_bytes().splitlines())
    return [
        Group(prompt, [Completion(**{**c, "score": Score(**c["score"])}) for c in record["completions"]])
        for prompt, record in zip(prompts, records, strict=True)
    ]
