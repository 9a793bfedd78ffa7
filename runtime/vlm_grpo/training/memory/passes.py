"""The bytes that passes through the model hold besides the weights. `width` is the bytes per value.

The factors count the tensors of transformers' layers. tests/benchmarks/traced.py compares the sums with a trace.
"""

from collections.abc import Sequence

import torch

from vlm_grpo.config.schema import Settings
from vlm_grpo.models.media_batches import patches_per_pass
from vlm_grpo.models.recurrent import recurrent_state_bytes
from vlm_grpo.training.memory.shapes import LayerShape, ModelShape, RowShape
from vlm_grpo.training.memory.workload import Workload


def _saved(layer: LayerShape, width: int, trains_norms: bool) -> float:
    """What autograd keeps per token. A norm keeps its input in fp32, and its result only if its weight trains."""
    norm = 4 + width * trains_norms
    if layer.state:  # the chunked delta rule keeps about 20 fp32 tensors per head, unless its kernel is installed
        mixing = 4 * 20 * layer.queries + width * (4 * layer.keys + 5 * layer.queries)
    else:
        mixing = width * 2 * (layer.queries + layer.keys)
        mixing += norm * (layer.queries + layer.keys) * layer.has_head_norms
    routed = 2 * layer.experts * layer.hidden  # each expert's input and output
    return 2 * (norm + width) * layer.hidden + mixing + width * (4 * layer.mlp + routed)


def working_memory(layer: LayerShape, width: int) -> float:
    """What a layer holds per token for a moment, without autograd."""
    mlp = width * (3 * layer.mlp + (3 + 3 * layer.experts) * layer.hidden)
    return max(mlp, 4 * 14 * layer.queries) if layer.state else mlp


def _kept_and_backward(
    layers: Sequence[LayerShape], tokens: int, repeated_keys: int, settings: Settings, width: int
) -> tuple[float, float]:
    """The activations at the end of the forward pass, and the most that the backward pass adds to them."""

    def saved(layer: LayerShape) -> float:
        keys = 0 if layer.state else 2 * width * layer.keys * repeated_keys
        return tokens * _saved(layer, width, not settings.use_peft) + keys

    def gradients(layer: LayerShape) -> float:
        return tokens * width * (2 * layer.mlp + layer.hidden)

    outside = tokens * layers[0].hidden * (4 + 2 * width)  # the last norm, and the head's input
    if settings.gradient_checkpointing:
        inputs = tokens * width * sum(layer.hidden for layer in layers)
        return inputs + outside, max(saved(layer) + gradients(layer) for layer in layers) - outside
    return sum(map(saved, layers)) + outside, max(0, gradients(layers[-1]) - outside)


def update_memory(model: ModelShape, work: Workload, settings: Settings, width: int) -> tuple[float, float]:
    # With a shared prompt, attention keeps a copy of the prompt's keys and values for each reply.
    repeated = work.batch_replies * work.prompt * work.shares_prompt
    kept, backward = _kept_and_backward(model.layers, work.batch_tokens, repeated, settings, width)
    # With expert parallelism, a layer also holds the tokens that it sends and receives.
    exchanged = 2 * work.batch_tokens * model.layers[-1].experts * model.hidden * width
    return kept / work.team, (backward + exchanged * (settings.expert_parallel_size > 1)) / work.team


def logits_memory(model: ModelShape, work: Workload, settings: Settings, width: int) -> float:
    """One chunk's logits, their fp32 copy, and the fp32 log-probs."""
    tokens = work.batch_replies * work.reply
    tokens = min(settings.logprob_chunk_size, tokens) if model.family.shares_media else tokens
    return tokens * model.vocabulary * (8 + (4 if settings.fp32_lm_head else width))


def rows_per_vision_pass(row: RowShape, rows: int, device: torch.device) -> int:
    return max(1, min(rows, patches_per_pass(device) // max(1, row.patches)))


def tower_memory(
    model: ModelShape, row: RowShape, rows: int, settings: Settings, width: int, trains: bool = False
) -> float:
    """One pass of the vision tower over the images of this many rows."""
    if not (row.patches and model.tower_layers):
        return 0.0
    pixels, patches = rows * row.pixel_bytes, rows * row.patches
    if trains:
        return 1.5 * pixels + sum(_kept_and_backward(model.tower_layers, patches, 0, settings, width))
    layer = model.tower_layers[0]
    rotary = layer.hidden * (6 * width + 24)  # the tower rotates queries and keys in fp32
    return pixels + patches * max(working_memory(layer, width), rotary)


def cache_per_token(model: ModelShape, key_width: int, width: int) -> float:
    return sum((key_width + width) * layer.keys for layer in model.layers if not layer.state)


def state_per_reply(model: ModelShape) -> float:
    return recurrent_state_bytes(model.family.config.get_text_config())


def optimizer_step_memory(model: ModelShape, settings: Settings, is_compensated: bool) -> float:
    """What the step of an unsharded optimizer adds for its largest weight. Fused AdamW adds nothing."""
    largest = 0 if settings.use_peft else model.largest_weight
    return largest * (12 * is_compensated + 8 * settings.offload_optimizer)
