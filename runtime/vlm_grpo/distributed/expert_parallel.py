"""Expert parallelism: each rank keeps some experts, and transformers sends every token to its experts' ranks."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.expert_parallel import apply_expert_parallelism

from vlm_grpo.core.findings import RunError
from vlm_grpo.distributed.engine import Engine
from vlm_grpo.models.encoding import Prompt
from vlm_grpo.models.experts import DISPATCH, expert_blocks
from vlm_grpo.models.policy import Policy
from vlm_grpo.models.stored_weights import part_of_weight, values_of

_Routing = tuple[Tensor, Tensor]  # each token's experts, and their weights
_TOKENS = 2  # of the check after loading. Every rank reads the experts of these tokens from the files
_LIMIT_FP32, _LIMIT_HALF = 1e-4, 0.1


def can_divide_experts(model: Any, size: int) -> bool:
    blocks = expert_blocks(model).values()
    return bool(blocks) and not any(block.num_experts % size for block in blocks)


class DividedExperts:
    """Leaves only this rank's experts in the model. FSDP may shard those further."""

    def __init__(self, model: Any, mesh: DeviceMesh) -> None:
        self.blocks, self.mesh = expert_blocks(model), mesh["expert"]
        self.size, self.rank = self.mesh.size(), self.mesh.get_local_rank()
        self._complete = {one: _with_weights(one, dict(one.named_parameters())) for one in self.blocks.values()}
        for block, complete in self._complete.items():
            block.num_experts //= self.size
            own = range(self.rank * block.num_experts, (self.rank + 1) * block.num_experts)
            for name, weight in complete.named_parameters():
                setattr(block, name, part_of_weight(weight, own))
        plan = dict.fromkeys(self.blocks, DISPATCH)
        apply_expert_parallelism(model, self.mesh, mesh["tensor"], plan, "all_to_all")

    def logits_error(self, logits: Callable[[], Tensor]) -> float:
        """The relative difference that expert parallelism makes to `logits()`. Call this once, on all ranks.

        In a second pass, each rank computes every expert itself, from the weights as they were loaded. That pass
        uses the experts that the first one chose, because rounding could change the choice.
        """
        chosen: dict[nn.Module, _Routing] = {}
        with ExitStack() as hooks:
            for block in self._complete:
                hooks.enter_context(block.register_forward_pre_hook(partial(_record, chosen)))
            divided = logits().float()
        with ExitStack() as hooks:
            for block, complete in self._complete.items():
                hooks.enter_context(block.register_forward_hook(partial(_undivided, complete, chosen[block])))
            expected = logits().float()
        self._complete = {}
        return float((divided - expected).norm() / expected.norm())


def require_same_logits(engine: Engine, policy: Policy, experts: DividedExperts, text: Prompt) -> None:
    """An expert on the wrong rank, or with swapped axes, would raise no error. All ranks call this together."""
    cut = {name: one[:, :_TOKENS] for name, one in text.inputs.items() if isinstance(one, Tensor)}
    prompt, features = replace(text, inputs=cut), policy.features.get

    @torch.no_grad()
    def logits() -> Tensor:
        with engine.scoring(policy):
            if policy.shares_prompt:
                return policy.head(policy.run_packed(policy.pack([policy.segment(prompt)]), [], features))
            inputs = policy.plain_inputs(prompt, torch.empty(1, 0, dtype=torch.long), features)
            return policy.head(policy.runner.head_inputs(_TOKENS, **inputs))

    limit = _LIMIT_FP32 if policy.model.get_input_embeddings().weight.dtype == torch.float32 else _LIMIT_HALF
    error = experts.logits_error(logits)

    def require_small() -> None:
        if not error <= limit:
            message = f"Expert parallelism changes the model's logits by {error:.2%}, more than rounding explains."
            raise RunError("experts-differ", message, "Remove --expert_parallel_size, and report this as a bug.")

    engine.world.run_and_gather(require_small)


def _record(chosen: dict[nn.Module, _Routing], block: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    chosen[block] = (inputs[1], inputs[2])


def _undivided(
    complete: Any, routing: _Routing, _block: Any, inputs: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    """Reads only the experts that are used."""
    used, indices = routing[0].cpu().unique(return_inverse=True)
    weights = {
        name: torch.cat([values_of(weight, range(one, one + 1)) for one in used.tolist()]).to(output)
        for name, weight in complete.named_parameters()
    }
    block = _with_weights(complete, weights)
    return block.forward(inputs[0], indices.to(output.device), routing[1]).to(output.dtype)


def _with_weights(block: Any, weights: dict[str, Any]) -> Any:
    other = copy.copy(block)
    other._parameters, other.num_experts = weights, len(next(iter(weights.values())))
    return other
