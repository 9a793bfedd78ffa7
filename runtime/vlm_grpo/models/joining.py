"""The processor's outputs for the parts of several episodes, as one padded batch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlm_grpo.models.encoding import Prompt, Stretch


def joined_inputs(
    rows: Sequence[Sequence[Stretch]], filler: int, pad_left: bool, with_pixels: bool
) -> dict[str, Any]:
    pieces = [stretch for row in rows for stretch in row if isinstance(stretch, Prompt)]
    inputs: dict[str, Any] = {}
    for name in dict.fromkeys(["attention_mask", *(name for piece in pieces for name in piece.inputs)]):
        if name in ("input_ids", "attention_mask") or name.endswith("token_type_ids"):
            lines = [torch.cat([_by_token(stretch, name) for stretch in row]) for row in rows]
            # Padding on the right comes after every real token, so it needs no mask.
            value = {"input_ids": filler, "attention_mask": int(not pad_left)}.get(name, 0)
            gaps = [max(map(len, lines)) - len(line) for line in lines]
            sides = [(gap, 0) if pad_left else (0, gap) for gap in gaps]
            inputs[name] = torch.stack([pad(*pair, value=value) for pair in zip(lines, sides, strict=True)])
        elif with_pixels or not name.startswith("pixel_"):
            inputs[name] = _by_image([piece.inputs[name] for piece in pieces if name in piece.inputs])
    return inputs


def _by_token(stretch: Stretch, name: str) -> Tensor:
    if isinstance(stretch, Prompt) and name in stretch.inputs:
        return stretch.inputs[name][0].long()
    if name == "input_ids":
        return torch.tensor(stretch)
    return torch.full((len(stretch),), int(name == "attention_mask"))


def _by_image(values: Sequence[Any]) -> Any:
    """Processors pad unequal numbers of tiles with zeros, and their models drop those again."""
    if not isinstance(values[0], Tensor):
        return [entry for value in values for entry in value]
    shape = [max(sizes) for sizes in zip(*(value.shape[1:] for value in values), strict=True)]
    padded = []
    for value in values:
        gaps = [full - own for full, own in zip(shape, value.shape[1:], strict=True)]
        padded.append(pad(value, [side for gap in reversed(gaps) for side in (0, gap)]) if any(gaps) else value)
    return torch.cat(padded)
